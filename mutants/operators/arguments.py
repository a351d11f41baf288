"""Mistakes with settings: one that is accepted and then ignored, or a loss set up wrongly."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from headcheck.mutants.operators.source import Function, Rewrite, defaults, keyword, last_name, number
from headcheck.mutants.operators.tensors import TensorCode

_LOSS = re.compile(r"(_loss|Loss|cross_entropy(_with_logits)?|kl_div)$")
_IGNORES = ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss")


def _is_setting(node: ast.expr | None) -> bool:
    """A literal other than `None`, which mutmut already puts in every argument's place."""
    return number(node) is not None or (isinstance(node, ast.Constant) and node.value not in (None, ...))


def literal_defaults(function: Function) -> dict[str, ast.expr]:
    """Those that are literals other than None, by parameter."""
    return {name: value for name, value in defaults(function).items() if _is_setting(value)}


@functools.lru_cache(maxsize=1)
def _module_defaults(code: TensorCode) -> dict[str, ast.expr]:
    """Each parameter or class field whose default is the same throughout the module."""
    found: dict[str, dict[str, ast.expr]] = defaultdict(dict)
    for node in code.nodes:
        if isinstance(node, Function):
            for name, value in literal_defaults(node).items():
                found[name][ast.dump(value)] = value
        elif isinstance(node, ast.ClassDef):
            for field in node.body:
                if isinstance(field, ast.AnnAssign) and field.value and _is_setting(field.value):
                    found[last_name(field.target)][ast.dump(field.value)] = field.value
    return {name: values.popitem()[1] for name, values in found.items() if len(values) == 1}


def default(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """One use of a parameter reads its default, and so does one of `self.name` or `settings["name"]`."""
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript) or not isinstance(node.ctx, ast.Load):
        return
    scope, parent = code.scope(node), code.parents[node]
    if not isinstance(scope, Function) or isinstance(parent, ast.Attribute):
        return
    value = None
    match node:
        case ast.Name(id=name) if not code.rebound(node):
            value = literal_defaults(scope).get(name)
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            called = isinstance(parent, ast.Call) and parent.func is node
            if not called and not code.dotted(node) and not code.is_tensor(node.value):
                value = _module_defaults(code).get(name)
    if value and code.in_tensor_code(node):
        yield code.replace(node, code.text(value))


def _is_loss(code: TensorCode, node: ast.Call) -> bool:
    return code.dotted(node.func).startswith("torch") and bool(_LOSS.search(last_name(node)))


def loss_reduction(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """A loss is summed where it was averaged, and averaged where it was not."""
    if not isinstance(node, ast.Call) or not _is_loss(code, node):
        return
    if given := keyword(node, "reduction"):
        averaged = isinstance(given.value, ast.Constant) and given.value.value == "mean"
        yield code.replace(given.value, '"sum"' if averaged else '"mean"')
    else:
        yield code.add_argument(node, 'reduction="sum"')


def ignore_index(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """A loss ignores another label: torch's default in place of the one given, or class 0."""
    if not isinstance(node, ast.Call) or not _is_loss(code, node) or last_name(node) not in _IGNORES:
        return
    if given := keyword(node, "ignore_index"):
        # A name such as IGNORE_INDEX is nearly always -100 already.
        usual = number(given.value) == -100 or "ignore" in last_name(given.value).lower()
        yield code.replace(given.value, "0" if usual else "-100")
    else:
        yield code.add_argument(node, "ignore_index=0")

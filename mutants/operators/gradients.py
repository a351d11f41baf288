"""Mistakes of training: a cut graph, the wrong mode, stale gradients."""

import ast
from collections.abc import Iterator

from headcheck.mutants.operators.axes import negated
from headcheck.mutants.operators.source import Function, Rewrite, keyword, last_name
from headcheck.mutants.operators.tensors import TensorCode, words

_NO_GRAD = words("no_grad inference_mode")
_LEAVES_TORCH = words("item tolist")
_CARRY_GRADIENTS = words(
    "cat clamp einsum exp log log_softmax logsumexp masked_fill matmul mean sigmoid softmax squeeze stack "
    "sum tanh where"
)


def _without_gradients(code: TensorCode, node: ast.AST) -> bool:
    for outer in code.ancestors(node):
        guards = [item.context_expr for item in outer.items] if isinstance(outer, ast.With) else []
        guards += outer.decorator_list if isinstance(outer, Function) else []
        if any(last_name(guard) in _NO_GRAD for guard in guards):
            return True
    return False


def _carries_gradient(code: TensorCode, value: ast.expr) -> bool:
    if code.is_discrete(value) or not code.is_tensor(value) or code.library(value) != "torch":
        return False
    match value:
        case ast.Call(func=function):
            functional = code.dotted(function).startswith("torch.nn.functional.")
            return functional or code.calls_submodule(value) or bool(code.operation(value, _CARRY_GRADIENTS))
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.MatMult()):
            return True
        case ast.UnaryOp(op=ast.USub()) | ast.Subscript():
            return True
    return False


def detach_added(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """A float tensor is cut from the graph where a function assigns or returns it."""
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.Return) or node.value is None:
        return
    scope = code.scope(node)
    if not isinstance(scope, Function) or scope.name == "__init__" or _without_gradients(code, node):
        return
    if isinstance(node, ast.Assign) and any(map(code.is_discrete, node.targets)):
        return
    values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
    for value in values:
        if _carries_gradient(code, value):
            yield code.replace(value, f"{code.operand(value)}.detach()")


def detach_removed(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`x.detach()` becomes `x`, where the graph could go on from it."""
    match node:
        case ast.Call(func=ast.Attribute(value=tensor, attr="detach"), args=[]) if code.in_tensor_code(node):
            chain = code.parents[node]
            while last_name(chain) in ("cpu", "clone", "float", "double"):
                chain = code.parents[chain]
            telling = "torch" in code.libraries or code.library(tensor) == "torch"
            if telling and last_name(chain) not in _LEAVES_TORCH and not _without_gradients(code, node):
                yield code.keep_only(node, tensor)


def mode(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`model.eval()` and `model.train()` are left out."""
    match node:
        case ast.Call(func=ast.Attribute(value=model, attr="eval" | "train"), args=[] | [_], keywords=[]):
            flag = not node.args or (last_name(node) == "train" and isinstance(code.parents[node], ast.Expr))
            if flag and "torch" in code.libraries:
                yield code.keep_only(node, model)


def no_grad(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`no_grad` and `inference_mode` are left out, as a block or as a decorator."""

    def stops_gradients(guard: ast.expr) -> bool:
        function = guard.func if isinstance(guard, ast.Call) else guard
        return code.dotted(function).startswith("torch") and last_name(function) in _NO_GRAD

    if isinstance(node, ast.With):
        for guard in filter(stops_gradients, (item.context_expr for item in node.items)):
            if len(node.items) == 1 and not node.items[0].optional_vars:
                head = code.source[code.span(node)[0] : code.span(guard)[0]]
                yield Rewrite(code.span(node)[0], code.span(guard)[1], "if" + head[len("with") :] + "True")
            else:
                yield code.replace(guard, '__import__("contextlib").nullcontext()')
    elif isinstance(node, Function):
        for guard in filter(stops_gradients, node.decorator_list):
            start, end = code.span(guard)
            yield Rewrite(code.source.rindex("@", 0, start), end, "")


def update(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`zero_grad()`, `backward()` or an optimizer's `step()` is left out."""
    match node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=name))):
            steps = name == "step" and any(word in last_name(owner).lower() for word in ("opt", "sched"))
            if name == "zero_grad" or ("torch" in code.libraries and (name == "backward" or steps)):
                yield code.replace(node, "pass")


def requires_grad(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """What was frozen trains, and what trained is frozen."""
    match node:
        case ast.Call(func=ast.Attribute(attr="requires_grad_"), args=[], keywords=[]):
            yield code.add_argument(node, "False")
        case (
            ast.Call(func=ast.Attribute(attr="requires_grad_"), args=[flag])
            | ast.Assign(targets=[ast.Attribute(attr="requires_grad")], value=flag)
        ):
            yield code.replace(flag, negated(code, flag))
        case ast.Call() if given := keyword(node, "requires_grad"):
            yield code.replace(given.value, negated(code, given.value))
        case ast.Attribute(attr="requires_grad", ctx=ast.Load()):
            yield code.replace(node, negated(code, node))

"""Mistakes of shape: the wrong axis, the wrong aggregate, a missing transpose."""

import ast
from collections.abc import Iterator

from headcheck.mutants.operators.numerics import subtracts_own_max
from headcheck.mutants.operators.source import Rewrite, keyword, last_name, number
from headcheck.mutants.operators.tensors import TensorCode, only_new_axes, words

_REDUCTIONS = words("all amax amin any argmax argmin logsumexp max mean median min nanmean nansum prod sum")
_AXIS_FIRST = _REDUCTIONS | words(
    "argsort cat concat concatenate cumprod cumsum expand_dims flatten gather index_select log_softmax size "
    "softmax sort squeeze stack std unbind unflatten unsqueeze var"
)
_SWAPS = {"sum": ("mean", "max"), "mean": ("sum", "max"), "max": ("sum", "mean"), "amax": ("sum", "mean")}
_TRANSPOSES = words("moveaxis movedim permute swapaxes t transpose")
_SQUEEZES = words("expand_dims squeeze unsqueeze")
_STACKS = words("cat column_stack concat concatenate hstack stack vstack")


def axis_of(code: TensorCode, call: ast.Call) -> ast.expr | None:
    """The argument that names the axis, by keyword or by position."""
    if given := keyword(call, "dim", "axis"):
        return given.value
    found = code.operation(call, _AXIS_FIRST)
    return found[1][0] if found and found[1] and isinstance(number(found[1][0]), int) else None


def other_axis(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`dim=1` becomes `dim=0`. A positive axis never becomes -1, which is so often the same one."""
    axis = None
    match node:
        case ast.Call(func=ast.Attribute(value=owner)) if code.dotted(owner) or code.is_tensor(owner):
            axis = axis_of(code, node)
        case ast.Call(func=function) if code.dotted(function):
            axis = axis_of(code, node)
        case ast.Subscript(value=ast.Attribute(attr="shape", value=owner)) if code.is_tensor(owner):
            axis = node.slice
    if axis and isinstance(value := number(axis), int):
        yield code.replace(axis, str(value - 1 if value > 0 else value + 1))


def keepdim(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """A reduced axis is kept where it was dropped, and dropped where it was kept."""
    if not isinstance(node, ast.Call):
        return
    if given := keyword(node, "keepdim", "keepdims"):
        yield code.replace(given.value, negated(code, given.value))
    elif (found := code.operation(node, _REDUCTIONS)) and axis_of(code, node) and len(found[1]) < 2:
        yield code.add_argument(node, "keepdim=True" if code.library(node) == "torch" else "keepdims=True")


def negated(code: TensorCode, flag: ast.expr) -> str:
    """The text of a flag's opposite."""
    return str(not flag.value) if isinstance(flag, ast.Constant) else f"not {code.operand(flag)}"


def aggregate(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """Sum, mean and max stand in for each other, and argmax for argmin."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return
    name = node.func.attr
    if code.operation(node, words("argmax argmin")):
        yield code.rename(node.func, "argmin" if name == "argmax" else "argmax")
    found = code.operation(node, frozenset(_SWAPS))
    if not found or (found[1] and not axis_of(code, node)):  # torch.max(a, b) reduces nothing
        return
    if any(subtracts_own_max(code, outer) for outer in code.ancestors(node)):
        return  # any shift gives the same softmax
    torch = code.library(node) == "torch"
    whole: ast.expr = node
    if torch and name == "max" and axis_of(code, node):  # it returns the values and their indices
        match code.parents[node]:
            case (ast.Attribute(attr="values") | ast.Subscript(slice=ast.Constant(value=0))) as values:
                whole = values
            case _:
                return
    for other in _SWAPS[name]:
        if (other == "max" and keyword(node, "dtype")) or (
            other == "mean" and torch and code.is_mask(found[0])
        ):
            continue  # torch would only raise
        start, end, text = code.rename(node.func, "amax" if torch and other == "max" else other)
        if whole is node:
            yield Rewrite(start, end, text)
        else:
            yield Rewrite(start, code.span(whole)[1], text + code.source[end : code.span(node)[1]])


def transpose(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`x.T`, `x.transpose(1, 2)` and `x.permute(...)` become `x`."""
    if isinstance(node, ast.Attribute) and node.attr in ("T", "mT") and code.is_tensor(node.value):
        yield code.keep_only(node, node.value)
    elif isinstance(node, ast.Call) and (found := code.operation(node, _TRANSPOSES)):
        yield code.keep_only(node, found[0])


def squeeze(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`x.squeeze(1)`, `x.unsqueeze(1)` and `x[:, None]` become `x`."""
    match node:
        case ast.Call() if found := code.operation(node, _SQUEEZES):
            yield code.keep_only(node, found[0])
        case ast.Subscript(ctx=ast.Load(), slice=ast.Tuple(elts=[first, *_])) if only_new_axes(node.slice):
            if (
                not isinstance(first, ast.Constant) or first.value is not None
            ):  # broadcasting adds those anyway
                yield code.keep_only(node, node.value)


def stack_order(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """The first and last parts of a `stack` or `cat` change places."""
    match node:
        case ast.Call(args=[ast.List(elts=[first, *_, last]) | ast.Tuple(elts=[first, *_, last]), *_]):
            if code.dotted(node.func) and last_name(node) in _STACKS:
                (start, gap), (resume, end) = code.span(first), code.span(last)
                yield Rewrite(start, end, code.text(last) + code.source[gap:resume] + code.text(first))

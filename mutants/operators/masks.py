"""Mistakes with padding: a mask that is ignored, inside out or left behind."""

import ast
import re
from collections.abc import Iterator

from headcheck.mutants.operators.axes import axis_of
from headcheck.mutants.operators.source import Rewrite, keyword, last_name, number
from headcheck.mutants.operators.tensors import TensorCode, words

_FILLS = words("masked_fill masked_fill_ masked_select")
_SUM = words("sum count_nonzero")
_LENGTHS = re.compile(r"(^|_)(lengths|lens)$")


def _is_filler(code: TensorCode, node: ast.expr) -> bool:
    filler = words("float full_like inf min nan ones_like tensor zeros_like")
    value = code.value(node)
    value = value.operand if isinstance(value, ast.UnaryOp) else value
    return number(value) is not None or last_name(value) in filler


def _uses(code: TensorCode, node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Where `node` applies a mask: the mask, and what would be left without it."""
    match node:
        case ast.Call(args=[mask, yes, no]) if last_name(node) == "where" and code.dotted(node.func):
            yield from ((mask, kept) for kept in (yes, no) if not _is_filler(code, kept))
        case ast.Call(func=ast.Attribute(value=kept, attr=name), args=[mask, *_]) if name in _FILLS:
            if not code.dotted(kept):
                yield mask, kept
        case ast.BinOp(op=ast.Mult() | ast.Add() | ast.BitAnd(), left=left, right=right):
            both = isinstance(node.op, ast.BitAnd) and code.is_mask(node)
            for mask, kept in ((left, right), (right, left)):
                if (both or code.is_mask(mask)) and number(kept) is None:
                    yield mask, kept
        case ast.Subscript(value=kept, slice=mask, ctx=ast.Load()) if code.is_mask(mask):
            yield mask, kept


def dropped(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`where(mask, x, 0)`, `x * mask`, `masked_fill` and `x[mask]` become `x`; `a & b` loses a side."""
    if isinstance(node, ast.expr):
        for _, kept in _uses(code, node):
            yield code.keep_only(node, kept)
    match node:
        case ast.Assign(targets=[ast.Subscript(slice=mask)]) | ast.AugAssign(value=mask) if code.is_mask(
            mask
        ):
            yield code.replace(node, "pass")


def _passed(code: TensorCode, node: ast.AST) -> Iterator[ast.expr]:
    """The masks that a call hands to a model or to a function of the project's own."""
    if isinstance(node, ast.Call) and (not code.dotted(node.func) or "attention" in last_name(node)):
        if isinstance(node.func, ast.Attribute) and code.is_tensor(node.func.value):
            return
        if last_name(node) not in ("len", "isinstance", "print", "zip", "list"):
            yield from filter(code.is_mask, node.args)
            for given in node.keywords:
                named = (given.arg or "").endswith("mask") and code.in_tensor_code(node)
                if named or code.is_mask(given.value):
                    yield given.value


def inverted(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """A mask selects what it hid. `mask == 0` inverts bool and 0/1 masks alike."""
    applied = [mask for mask, _ in _uses(code, node)]
    for mask in dict.fromkeys([*applied, *filter(code.is_tensor, _passed(code, node))]):
        if isinstance(mask, ast.UnaryOp) and isinstance(mask.op, ast.Invert):
            yield code.keep_only(mask, mask.operand)
        else:
            yield code.replace(mask, f"{code.operand(mask)} == 0")
    match node:
        case ast.BinOp(op=ast.Sub(), left=left, right=mask) if number(left) == 1 and code.is_mask(mask):
            yield code.keep_only(node, mask)


def withheld(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """A call gets `None` for its mask."""
    for mask in _passed(code, node):
        yield code.replace(mask, "None")


def _counted_mask(code: TensorCode, node: ast.expr) -> tuple[ast.expr, ast.Call] | None:
    """The mask and the call, where `node` is a count of real positions such as `mask.sum(1).clamp(min=1)`."""
    core = code.core(node)
    while found := code.operation(core, words("clamp clamp_min clip maximum")):
        core = code.core(found[0])
    if isinstance(core, ast.Call) and (found := code.operation(core, _SUM)) and code.is_mask(found[0]):
        return found[0], core
    return None


def plain_mean(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`(x * mask).sum(1) / mask.sum(1)` becomes `x.mean(1)`: padding is both summed and counted."""
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Div):
        return
    total = code.core(node.left)
    summed = code.operation(total, _SUM)
    if isinstance(total, ast.Call) and summed and _counted_mask(code, node.right):
        options = [code.text(argument) for argument in summed[1]]
        options += [code.text(given) for given in total.keywords if given is not keyword(total, "dtype")]
        for _, kept in _uses(code, code.core(summed[0])):
            yield code.replace(node, f"{code.operand(kept)}.mean({', '.join(options)})")


def position(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """The last real index becomes the last position, and the first real index becomes 0."""

    def last(index: ast.expr, mask: ast.expr, along: ast.Call) -> Rewrite:
        axis = axis_of(code, along)
        size = f"{code.operand(mask)}.shape[{code.text(axis) if axis else -1}]"
        return code.replace(index, f"0 * {code.operand(index)} + {size} - 1")  # the same shape and dtype

    match node:
        case ast.BinOp(op=ast.Sub(), left=left, right=right) if number(right) == 1:
            if counted := _counted_mask(code, left):
                yield last(node, *counted)
            elif _LENGTHS.search(last_name(left)) and code.in_tensor_code(node):
                yield code.replace(node, f"0 * {code.operand(left)} - 1")
        case ast.Call() if found := code.operation(node, words("argmax")):
            core = code.core(found[0])
            running = code.operation(core, words("cumsum"))
            if running and code.is_mask(running[0]):
                yield last(node, running[0], node)
            elif isinstance(core, ast.BinOp) and (use := next(_uses(code, core), None)):
                if code.is_discrete(use[1]):  # (positions * mask).argmax()
                    yield last(node, use[0], node)
            elif code.is_mask(found[0]):
                yield code.replace(node, f"0 * {code.operand(node)}")

"""Mistakes in the patterns of einops and einsum: swapped axes, regrouped factors, another reduction."""

import ast
import itertools
import re
from collections.abc import Iterator

from headcheck.mutants.operators.source import Rewrite, keyword, last_name
from headcheck.mutants.operators.tensors import TensorCode, words

_TAKE_PATTERNS = words("einsum rearrange reduce repeat EinMix Rearrange Reduce pack unpack parse_shape")
_PATTERN = re.compile(r"[\w\s(),.*]*(->[\w\s().]*)?")
_NAMED_AXIS = re.compile(r"\([^()]*\)|\.\.\.|\w+")
_LETTER_AXIS = re.compile(r"\.\.\.|\w")
_OTHER_REDUCTIONS = {
    "mean": ("sum", "max"),
    "sum": ("mean", "max"),
    "max": ("mean", "min"),
    "min": ("mean", "max"),
    "prod": ("sum",),
    "any": ("all",),
    "all": ("any",),
}

Axis = re.Match[str]


def _literal(code: TensorCode, node: ast.expr) -> ast.Constant | None:
    """The text that an argument is, or that a variable of the function or the module was given."""
    value = code.value(node)
    if isinstance(value, ast.Name) and not code.rebound(value):
        assigned = (statement for statement in code.tree.body if isinstance(statement, ast.Assign))
        value = next((one.value for one in assigned if last_name(one.targets[0]) == value.id), value)
    return value if isinstance(value, ast.Constant) and isinstance(value.value, str) else None


def _texts(code: TensorCode, call: ast.AST) -> list[ast.Constant]:
    """The pattern of a call to einops or einsum, and then its reduction. Empty for any other node."""
    if not isinstance(call, ast.Call) or last_name(call) not in _TAKE_PATTERNS:
        return []
    named = (given.value for name in ("pattern", "reduction") if (given := keyword(call, name)))
    found = [text for argument in (*call.args, *named) if (text := _literal(code, argument))]
    pattern = str(found[0].value) if found else "?"
    known = "->" in pattern or last_name(call) in ("einsum", "parse_shape") or "*" in pattern.split()
    return found if known and _PATTERN.fullmatch(pattern) else []


def pattern_texts(code: TensorCode) -> Iterator[ast.Constant]:
    """Every pattern and reduction. In another case, or with other letters, one is the same or invalid."""
    for node in code.nodes:
        yield from _texts(code, node)


class _Pattern:
    """The axes of each input and of the output, each at its place in the module's text."""

    def __init__(self, code: TensorCode, call: ast.Call, text: ast.Constant) -> None:
        self._source = code.source
        start = code.source.index(str(text.value), code.span(text)[0])
        # torch and NumPy take the pattern first, and a letter for each axis. einops takes words.
        by_letters = last_name(call) == "einsum" and _literal(code, call.args[0]) is text
        axis = _LETTER_AXIS if by_letters else _NAMED_AXIS
        self.inputs: list[list[Axis]] = []
        for term in re.split(r",|->", str(text.value)):
            start = code.source.index(term, start)
            self.inputs.append(list(axis.finditer(code.source, start, start + len(term))))
            start += len(term)
        self.output = self.inputs.pop() if "->" in str(text.value) else []

    def swapped(self, first: Axis, second: Axis) -> Rewrite:
        between = self._source[first.end() : second.start()]
        return Rewrite(first.start(), second.end(), second[0] + between + first[0])


def _pattern(code: TensorCode, node: ast.AST) -> _Pattern | None:
    texts = _texts(code, node)
    if not texts or str(texts[0].value) not in code.text(texts[0]):  # it is escaped, or in several pieces
        return None
    assert isinstance(node, ast.Call)
    return _Pattern(code, node, texts[0]) if node.args and "*" not in str(texts[0].value) else None


def _names(axes: list[Axis]) -> list[str]:
    return [name for axis in axes for name in re.findall(r"[^\W\d]\w*", axis[0])]


def swapped_axes(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """The output's last two axes change places, as do two that it reorders, and an operand's last two."""
    if (pattern := _pattern(code, node)) is None:
        return
    order = _names([axis for term in pattern.inputs for axis in term])
    pairs = list(itertools.pairwise(pattern.output))
    for first, second in pairs:
        places = [order.index(name) for name in _names([first])[:1] + _names([second])[:1] if name in order]
        is_reordered = len(pattern.inputs) == 1 and len(places) == 2 and places[0] > places[1]
        if (is_reordered or second is pattern.output[-1]) and _names([first, second]):
            yield pattern.swapped(first, second)
    if len(pattern.inputs) > 1:
        everywhere = order + _names(pattern.output)
        for term in pattern.inputs:
            # Two axes that are only summed over may stand in any order.
            if len(term) > 1 and any(everywhere.count(name) > 1 for name in _names(term[-2:])):
                yield pattern.swapped(*term[-2:])


def regrouped_factors(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`(h d)` becomes `(d h)`, unless neither factor is on the other side of the arrow."""
    if (pattern := _pattern(code, node)) is None:
        return
    inputs = [axis for term in pattern.inputs for axis in term]
    for side, other in ((inputs, pattern.output), (pattern.output, inputs)):
        for group in side:
            factors = list(re.compile(r"\w+").finditer(code.source, group.start(), group.end()))[:2]
            real = [factor for factor in factors if factor[0] != "1"]
            if len(real) == 2 and not set(_names(real)).isdisjoint(_names(other)):
                yield pattern.swapped(*real)


def other_reduction(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """The "mean" of einops's `reduce` becomes "sum" and "max", and so on."""
    for text in _texts(code, node)[1:2]:
        for other in _OTHER_REDUCTIONS.get(str(text.value), ()):
            yield code.replace(text, code.text(text).replace(str(text.value), other))

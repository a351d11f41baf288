"""mutmut's general Python mutations, as small edits of the text. No other file imports mutmut.

Only its table of operators is used. Its own walk skips decorated functions and constants, which its
trampolines cannot reach, and reads settings from the working directory.
"""

import itertools
import re
from collections.abc import Iterator

import libcst as cst
from libcst.metadata import MetadataWrapper, WhitespaceInclusivePositionProvider
from mutmut.mutation.mutators import mutation_operators

from headcheck.mutants.operators.source import Rewrite

_TOKEN = re.compile(
    r"""\w*"(?:\\.|[^"\\\n])*"|\w*'(?:\\.|[^'\\\n])*'|[\w.]*\d[\w.]*|\w+|[-+*/<>=!&|^%]+|\s""" r"|."
)


def _nodes(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """mutmut leaves `len(...)` and `isinstance(...)` alone: their mutants can only crash."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not (isinstance(node, cst.Call) and getattr(node.func, "value", None) in ("len", "isinstance")):
            yield node
            pending.extend(reversed(node.children))


def _difference(old: str, new: str) -> Rewrite:
    """The shortest run of whole tokens that turns `old` into `new`."""

    def shared(left: list[str], right: list[str]) -> int:
        return sum(
            len(a) for a, _ in itertools.takewhile(lambda p: p[0] == p[1], zip(left, right, strict=False))
        )

    head = shared(_TOKEN.findall(old), _TOKEN.findall(new))
    tail = shared(_TOKEN.findall(old[head:])[::-1], _TOKEN.findall(new[head:])[::-1])
    return Rewrite(head, len(old) - tail, new[head : len(new) - tail])


def _in_source(rendered: str, written: str, offset: int) -> int:
    """libcst renders a node without its block's indentation, so a place is counted from its line's end."""
    row = rendered.count("\n", 0, offset)
    to_end = len(rendered[offset:].partition("\n")[0])
    return len("\n".join(written.split("\n")[: row + 1])) - to_end


def _whole_lines(old: str, new: str, written: str) -> Rewrite:
    """The lines of `written` that a statement loses. Blank ones have no indentation to count from."""
    before, after = old.split("\n"), new.split("\n")
    first = next(row for row, (a, b) in enumerate(zip(before, [*after, None], strict=False)) if a != b)
    starts = [0, *itertools.accumulate(len(line) + 1 for line in written.split("\n"))]
    return Rewrite(starts[first], starts[first + len(before) - len(after)], "")


def rewrites(source: str) -> Iterator[tuple[str, Rewrite]]:
    """Each operator's name with each change that it makes to `source`, which has LF line ends."""
    length = len(source)
    source += "" if source.endswith("\n") else "\n"
    wrapper = MetadataWrapper(cst.parse_module(source), unsafe_skip_copy=True)
    places = wrapper.resolve(WhitespaceInclusivePositionProvider)
    line_starts = [0, *itertools.accumulate(len(line) + 1 for line in source.split("\n"))]
    for node in _nodes(wrapper.module):
        mutated = [
            (name, new)
            for kind, name, operator in mutation_operators
            if isinstance(node, kind)
            for new in operator(node)
        ]
        if not mutated:
            continue
        start, end = (line_starts[p.line - 1] + p.column for p in (places[node].start, places[node].end))
        old = wrapper.module.code_for_node(node)
        for name, new in mutated:
            if isinstance(node, cst.Match):
                first, last, _ = _whole_lines(old, wrapper.module.code_for_node(new), source[start:end])
                yield name, Rewrite(start + first, min(start + last, length), "")
                continue
            change = _difference(old, wrapper.module.code_for_node(new))
            if (old[change.start : change.end], change.text) == ("False", "None"):
                continue  # as false as before
            first, last = (start + _in_source(old, source[start:end], at) for at in change[:2])
            if not change.text and source[first - 2 : first] == ", " and source[last] == ")":
                first -= 2  # a last argument takes its comma with it
            yield name, Rewrite(first, last, change.text)

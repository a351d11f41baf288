"""mutmut's general Python mutations, as small edits of the text. No other file imports mutmut.

Only its table of operators is used. Its own walk skips decorated functions and constants, which its
trampolines cannot reach, and reads settings from the working directory.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

import libcst as cst
from libcst.metadata import MetadataWrapper, WhitespaceInclusivePositionProvider
from mutmut.mutation.mutators import mutation_operators

from headcheck.gate.finding.depth import recursion_room
from headcheck.mutants.operators.source import Rewrite, line_starts

OPERATORS = tuple(dict.fromkeys(name for _, name, _ in mutation_operators))
# A call or `match` with more arguments or cases than WIDE is rendered only NEAR the one that changed.
WIDE, NEAR = 50, 3
_FRAMES = 20_000  # libcst nests adjacent string literals, up to its own limit of 3,000
_TOKEN = re.compile(
    r"""\w*"(?:\\.|[^"\\\n])*"|\w*'(?:\\.|[^'\\\n])*'|[\w.]*\d[\w.]*|\w+|[-+*/<>=!&|^%]+|\s""" r"|."
)


def _nodes(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Every node but those within `len(...)` and `isinstance(...)`, whose mutants can only crash."""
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


class _Rendered:
    """A node as libcst renders it, without its block's indentation, beside the text that it came from."""

    def __init__(self, module: cst.Module, node: cst.CSTNode, written: str) -> None:
        self._render, self._node = module.code_for_node, node
        self._text = self._render(node)
        self._rows, self._written_rows = line_starts(self._text), line_starts(written)
        self._field = "args" if isinstance(node, cst.Call) else "cases"
        self._items: Sequence[cst.CSTNode] = getattr(node, self._field, ())
        self._latest = 0

    @functools.cached_property
    def _item_offsets(self) -> list[int]:
        if isinstance(self._node, cst.Match):  # cases are rendered with the block's indentation
            alone = [len(self._render(self._node.with_changes(cases=[case]))) for case in self._items]
            twice = len(self._render(self._node.with_changes(cases=[self._items[0]] * 2)))
            return [0, *itertools.accumulate(length - (2 * alone[0] - twice) for length in alone)]
        return [0, *itertools.accumulate(len(self._render(item)) for item in self._items)]

    def _texts(self, new: cst.CSTNode) -> tuple[str, str, int]:
        """The texts before and after, and how many characters were left out ahead of the change."""
        items, changed = self._items, getattr(new, self._field, ())
        if len(items) <= WIDE:
            return self._text, self._render(new), 0
        if len(changed) < len(items):
            index = bisect.bisect_left(range(len(changed)), True, key=lambda at: changed[at] is not items[at])
        else:  # an operator goes through the items in order
            order = itertools.chain(range(self._latest, len(items)), range(self._latest))
            found = next((at for at in order if changed[at] is not items[at]), None)
            if found is None:
                return self._text, self._render(new), 0
            index = self._latest = found
        low, high = max(index - NEAR, 0), index + NEAR + 1
        before = self._node.with_changes(**{self._field: items[low:high]})
        after = new.with_changes(**{self._field: changed[low : high - len(items) + len(changed)]})
        return self._render(before), self._render(after), self._item_offsets[low]

    def _in_source(self, offset: int) -> int:
        """The place is counted from its line's end, as the indentation differs."""
        row = bisect.bisect_right(self._rows, offset)
        return self._written_rows[min(row, len(self._written_rows) - 1)] - (self._rows[row] - offset)

    def rewrite(self, new: cst.CSTNode) -> Rewrite:
        """The edit of the written text that turns the node into `new`."""
        old, text, skipped = self._texts(new)
        if isinstance(self._node, cst.Match):  # whole lines go, and blank ones have no indentation to count
            before, after = old.split("\n"), text.split("\n")
            row = next(i for i, (a, b) in enumerate(zip(before, [*after, None], strict=False)) if a != b)
            first = bisect.bisect_right(self._rows, line_starts(old)[row] + skipped) - 1
            return Rewrite(
                self._written_rows[first], self._written_rows[first + len(before) - len(after)], ""
            )
        start, end, text = _difference(old, text)
        return Rewrite(self._in_source(start + skipped), self._in_source(end + skipped), text)


def _rewrites(source: str) -> Iterator[tuple[str, Rewrite]]:
    length = len(source)
    source += "" if source.endswith("\n") else "\n"
    try:
        wrapper = MetadataWrapper(cst.parse_module(source), unsafe_skip_copy=True)
    except cst.ParserSyntaxError as error:
        raise SyntaxError(error.message, ("", error.editor_line, 0, "")) from None
    places = wrapper.resolve(WhitespaceInclusivePositionProvider)
    starts = line_starts(source)
    for node in _nodes(wrapper.module):
        rendered = None
        for kind, name, operator in mutation_operators:
            if not isinstance(node, kind):
                continue
            for new in operator(node):
                start, end = (starts[p.line - 1] + p.column for p in (places[node].start, places[node].end))
                rendered = rendered or _Rendered(wrapper.module, node, source[start:end])
                first, last, text = rendered.rewrite(new)
                first, last = start + first, start + last
                if isinstance(node, cst.Match):
                    last = min(last, length)
                elif (text, last - first) == ("None", len("False")) and source.startswith("False", first):
                    continue  # as false as before
                elif not text and source[first - 2 : first] == ", " and source[last] == ")":
                    first -= 2  # a last argument takes its comma with it
                yield name, Rewrite(first, last, text)


def rewrites(source: str) -> list[tuple[str, Rewrite]]:
    """Each operator's name with each change that it makes to `source`, which has LF line ends.

    Raises SyntaxError for the little valid Python that libcst cannot parse.
    """
    with recursion_room(_FRAMES):
        return list(_rewrites(source))

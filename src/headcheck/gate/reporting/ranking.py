"""Put the survivors that are most worth a test first, and make one entry of a block that no test runs."""

import enum
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from headcheck.gate.reporting.report import Entry, GateDocument, is_alive
from headcheck.support.reporting.blocks import plural

MAX_BLOCK_LINES = 12
_GRADIENT_OR_MASK = re.compile(r"tensor\.(detach-\w+|no-grad|requires-grad|update|mask[\w-]+|position)")
_SETS_UP = re.compile(r"(^|\.)(__init__|__post_init__|_*(init|reset)\w*(param|weight)\w*)$")
_INITIALISES = re.compile(r"\binit\.\w+_\(|\.(normal|uniform|fill|zero)_\(")
_CONDITION = re.compile(r"-\s*(if|elif|while|assert)\b")


class Rank(enum.IntEnum):
    """How likely a mutant is to show a gap that matters. The likeliest is the lowest."""

    PROVEN = enum.auto()
    GRADIENT_OR_MASK = enum.auto()
    UNCOVERED = enum.auto()
    NO_VERDICT = enum.auto()
    UNKNOWN = enum.auto()
    INITIAL_VALUE = enum.auto()
    INDISTINCT = enum.auto()
    SETTLED = enum.auto()


_TITLES = {
    Rank.PROVEN: "a proven difference",
    Rank.GRADIENT_OR_MASK: "a gradient or a mask that no input tests",
    Rank.UNCOVERED: "no test reaches these",
    Rank.NO_VERDICT: "no verdict",
    Rank.UNKNOWN: "survived",
    Rank.INITIAL_VALUE: "an initial value",
    Rank.INDISTINCT: "no difference seen",
    Rank.SETTLED: "killed or equivalent",
}


class Group(NamedTuple):
    """The mutants of one rank in one function."""

    rank: Rank
    file: str
    function: str

    def title(self) -> str:
        """Such as "tax in prices.py: a proven difference"."""
        return f"{self.function + ' in ' if self.function else ''}{self.file}: {_TITLES[self.rank]}"


def is_proven(entry: Entry) -> bool:
    """Whether a recorded call or a written test tells it from the original."""
    return entry["kind"] == "unnoticed" or bool("written" in entry and entry["written"]["test"])


def _is_gradient_or_mask(entry: Entry) -> bool:
    return bool(_GRADIENT_OR_MASK.fullmatch(entry["operator"]))


def _is_initial_value(entry: Entry) -> bool:
    """A number in a constructor, or a change to how weights are first filled."""
    if _CONDITION.match(entry["diff"]) or _is_gradient_or_mask(entry):
        return False
    sets_up = bool(_SETS_UP.search(entry["function"]))
    return sets_up and (entry["operator"] == "mutmut.number" or bool(_INITIALISES.search(entry["diff"])))


def rank(entry: Entry) -> Rank:
    """Where one mutant stands."""
    if not is_alive(entry):
        return Rank.SETTLED
    if entry["status"] == "error":
        return Rank.NO_VERDICT
    if entry["status"] == "uncovered" and not is_proven(entry):
        return Rank.UNCOVERED
    if _is_initial_value(entry) and (is_proven(entry) or not entry["kind"]):
        return Rank.INITIAL_VALUE
    if is_proven(entry):
        return Rank.PROVEN
    if _is_gradient_or_mask(entry):
        return Rank.GRADIENT_OR_MASK
    return Rank.INDISTINCT if entry["kind"] else Rank.UNKNOWN


def _block(entries: list[Entry], source: str) -> Entry:
    """One entry for neighbours. Its id selects their function, and its diff is the code as it is."""
    first, last = (
        entries[0],
        max((entry["location"]["end"] for entry in entries), key=lambda end: end["line"]),
    )
    lines = source.split("\n")[first["location"]["start"]["line"] - 1 : last["line"]]
    if len(lines) > MAX_BLOCK_LINES:
        lines[MAX_BLOCK_LINES - 1 :] = ["..."]
    return first | {
        "id": first["id"].partition(":")[0],
        "operator": plural(len(entries), "mutant"),
        "location": {"start": first["location"]["start"], "end": last},
        "diff": "\n".join(f" {line[:200]}" for line in lines),
    }


def _new_survivors(report: GateDocument) -> Iterator[Entry]:
    def block_of(entry: Entry) -> object:
        is_new = rank(entry) is Rank.UNCOVERED and not entry["accepted"]
        return (entry["file"], entry["function"]) if is_new else None

    for block, neighbours in itertools.groupby(report["mutants"], block_of):
        entries = [entry for entry in neighbours if is_alive(entry) and not entry["accepted"]]
        if block and len(entries) > 1:
            yield _block(entries, report["sources"][entries[0]["file"]])
        else:
            yield from entries


def ranked(report: GateDocument, every_mutant: bool = False) -> dict[Group, list[Entry]]:
    """The new survivors by rank, grouped by function. Within a rank, gradients and masks come first."""
    entries = report["mutants"] if every_mutant else _new_survivors(report)
    groups: dict[Group, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (rank(entry), not _is_gradient_or_mask(entry))):
        groups[Group(rank(entry), entry["file"], entry["function"])].append(entry)
    return groups

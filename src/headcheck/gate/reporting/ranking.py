"""Put the survivors that are most worth a test first."""

import enum
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from headcheck.gate.reporting.report import Entry, is_alive


class Rank(enum.IntEnum):
    """How strong the evidence is that a mutant shows a gap in the tests. The strongest is the lowest."""

    PROVEN = enum.auto()
    UNCOVERED = enum.auto()
    NO_VERDICT = enum.auto()
    UNKNOWN = enum.auto()
    INDISTINCT = enum.auto()
    SETTLED = enum.auto()


_TITLES = {
    Rank.PROVEN: "a proven difference",
    Rank.UNCOVERED: "no test reaches these",
    Rank.NO_VERDICT: "no verdict",
    Rank.UNKNOWN: "survived",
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


def rank(entry: Entry) -> Rank:
    """Where one mutant stands."""
    if not is_alive(entry):
        return Rank.SETTLED
    if entry["status"] != "survived":
        return Rank.UNCOVERED if entry["status"] == "uncovered" else Rank.NO_VERDICT
    if (written := entry.get("written")) and written["test"]:  # it fails on the mutant and passes without
        return Rank.PROVEN
    return {"unnoticed": Rank.PROVEN, "indistinct": Rank.INDISTINCT, None: Rank.UNKNOWN}[entry["kind"]]


def ranked(entries: Iterable[Entry]) -> dict[Group, list[Entry]]:
    """By rank and then in the order given, grouped by function."""
    groups: dict[Group, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[Group(rank(entry), entry["file"], entry["function"])].append(entry)
    return dict(sorted(groups.items(), key=lambda item: item[0].rank))

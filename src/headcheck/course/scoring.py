"""From the properties that hold to an implementation's score."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from headcheck.course.parts import Points

Result = tuple[str, str, bool]  # a property's file, its name, and whether it holds


@dataclass(frozen=True)
class Tally:
    """How many of a part's properties hold."""

    name: str
    weight: float
    held: float
    counted: int


def overall(points: Points, results: Iterable[Result]) -> Tally:
    """Every case of every property counts once, but for those that hold and earn nothing."""
    counted = [held for file, name, held in results if not held or points.scores(file, name)]
    return Tally("all", points.implementation, sum(counted), len(counted))


def by_part(points: Points, results: Iterable[Result]) -> list[Tally]:
    """A tally for each part. A parametrised property counts once, by the share of its cases that hold."""
    cases: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)
    for file, name, held in results:
        if name != file and points.scores(file, name):  # a file that cannot be loaded is no property
            cases[file, name.partition("[")[0]].append(held)
    tallies = []
    for part in points.parts:
        shares = [sum(held) / len(held) for where, held in cases.items() if points.part_of(*where) is part]
        tallies.append(Tally(part.name, part.points, sum(shares), len(shares)))
    return tallies


def score(points: Points, results: list[Result]) -> float | None:
    """The share of the implementation's points that is earned, or None if no property counts."""
    if not points.parts:
        tally = overall(points, results)
        return tally.held / tally.counted if tally.counted else None
    tallies = by_part(points, results)
    return sum(t.weight * (t.held / (t.counted or 1)) for t in tallies) / sum(t.weight for t in tallies)

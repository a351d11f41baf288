"""How an assignment's points are shared out: between tests and implementation, and among the properties."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from headcheck.support.errors import UsageError


def function_of(name: str) -> str:
    """The test function in a property's name: "test_a" for "TestX::test_a[1]"."""
    return name.partition("[")[0].rpartition("::")[2]


def matches(patterns: Iterable[str], file: str, name: str) -> bool:
    """Whether a pattern fits a property's file, its name, its function, or `file::function`."""
    texts = (file, name, function_of(name), f"{file}::{function_of(name)}")
    return any(fnmatchcase(text, pattern) for pattern in patterns for text in texts)


@dataclass(frozen=True)
class Part:
    """A share of the implementation's points, and the properties that earn it."""

    name: str
    points: float
    properties: tuple[str, ...]  # patterns


@dataclass(frozen=True)
class Points:
    """The `[points]` table of an assignment."""

    tests: float = 100
    implementation: float = 0
    cap: float = 1.0  # the share of the test points that can be kept when a required mutant survives
    unscored: tuple[str, ...] = ()  # patterns for files and names of properties that earn nothing by passing
    parts: tuple[Part, ...] = ()

    def scores(self, file: str, name: str) -> bool:
        """Whether this property earns something by holding."""
        return not matches(self.unscored, file, name)

    def part_of(self, file: str, name: str) -> Part | None:
        """The first part that claims this property."""
        return next((part for part in self.parts if matches(part.properties, file, name)), None)


def read_points(table: Mapping[str, Any], has_mutants: bool, path: Path) -> Points:
    """The table with its defaults, which depend on whether there are tests to grade."""
    parts = tuple(
        Part(name, part["points"], tuple(part["properties"])) for name, part in table.get("parts", {}).items()
    )
    total = sum(part.points for part in parts)
    implementation = table.get("implementation", total or (0 if has_mutants else 100))
    if parts and not math.isclose(total, implementation):
        raise UsageError(
            f"{path}: points.parts add up to {total:g}, but points.implementation is {implementation:g}"
        )
    tests = table.get("tests", 100 if has_mutants else 0)
    return Points(tests, implementation, table.get("cap", 1.0), tuple(table.get("unscored", ())), parts)


def check_parts(points: Points, properties: Iterable[tuple[str, str]], path: Path) -> None:
    """Refuse parts that leave out a scored property, given by file and function, or that have none."""
    owners = {
        (file, name): points.part_of(file, name) for file, name in properties if points.scores(file, name)
    }
    if left := [f"{file}::{name}" for (file, name), part in owners.items() if part is None]:
        raise UsageError(f"{path}: {left[0]} is in no part: add it to points.parts, or to points.unscored")
    if empty := [part.name for part in points.parts if part not in owners.values()]:
        raise UsageError(f"{path}: points.parts.{empty[0]} matches no scored property of its own")


Judged = tuple[str, str, bool]  # a property's file, its name, and whether it holds


@dataclass(frozen=True)
class Tally:
    """How many of a part's properties hold."""

    name: str
    weight: float
    held: float
    counted: int


def overall(points: Points, results: Iterable[Judged]) -> Tally:
    """Every case of every scored property counts once."""
    counted = [held for file, name, held in results if points.scores(file, name)]
    return Tally("all", points.implementation, sum(counted), len(counted))


def by_part(points: Points, results: Iterable[Judged]) -> list[Tally]:
    """A tally for each part. A parametrised property counts once, by the share of its cases that hold."""
    cases: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)
    for file, name, held in results:
        if points.scores(file, name):
            cases[file, name.partition("[")[0]].append(held)
    tallies = []
    for part in points.parts:
        shares = [sum(held) / len(held) for where, held in cases.items() if points.part_of(*where) is part]
        tallies.append(Tally(part.name, part.points, sum(shares), len(shares)))
    return tallies


def score(points: Points, results: list[Judged]) -> float | None:
    """The share of the implementation's points that is earned, or None if no property counts."""
    if not points.parts:
        tally = overall(points, results)
        return tally.held / tally.counted if tally.counted else None
    tallies = by_part(points, results)
    return sum(t.weight * (t.held / (t.counted or 1)) for t in tallies) / sum(t.weight for t in tallies)

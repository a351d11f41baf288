"""Refuse a keyword's value that is out of range, in the words that the command line uses for its flag."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from headcheck.support.errors import UsageError


class Range(NamedTuple):
    """The numbers that a keyword takes: whole ones if `kind` is int."""

    kind: type[int] | type[float]
    low: float
    high: float


SEEDS = Range(int, 0, 2**63)


def flag(keyword: str) -> str:
    """The flag of a keyword: `flag("no_cache")` is "--no-cache"."""
    return f"--{keyword.replace('_', '-')}"


def require_numbers(ranges: Mapping[str, Range], values: Mapping[str, object]) -> None:
    """Refuse each value that `ranges` has a range for and that lies outside it. None means "not given"."""
    for name, (kind, low, high) in ranges.items():
        value = values.get(name)
        fits = isinstance(value, int | kind) and not isinstance(value, bool) and low <= value <= high
        if value is not None and not fits:
            noun = "whole number" if kind is int else "number"
            raise UsageError(f"{flag(name)}: {value!r} is not a {noun} from {low} to {high}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of `choices`. None means "not given"."""
    if value is not None and not (isinstance(value, str) and value in choices):
        raise UsageError(f"{flag(name)}: {value!r} is not one of {', '.join(choices)}")

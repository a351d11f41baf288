"""The mutants of a target, each with its place and its diff."""

import dataclasses
import difflib
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from headcheck.engine.cache import Cache
from headcheck.engine.model import Edit, Mutant
from headcheck.generated.candidates import Candidate, candidates
from headcheck.generated.ignored import ignored_lines
from headcheck.generated.report import Entry, Position
from headcheck.generated.target import Target
from headcheck.generated.wording import wording_spans
from headcheck.mutants.operators.source import Source


@dataclass(frozen=True)
class Planned:
    candidate: Candidate
    module: str
    file: str
    source: str = dataclasses.field(repr=False)

    @property
    def id(self) -> str:
        return self.candidate.id

    @property
    def mutant(self) -> Mutant:
        change = self.candidate
        return Mutant(self.id, self.module, (Edit(change.start, change.end, change.text),))

    def _position(self, offset: int) -> Position:
        return {
            "line": self.source.count("\n", 0, offset) + 1,
            "column": offset - self.source.rfind("\n", 0, offset),
        }

    @functools.cached_property
    def lines(self) -> range:
        first, last = (self._position(at)["line"] for at in (self.candidate.start, self.candidate.end))
        return range(first, last + 1)

    def diff(self) -> str:
        """The changed lines, as `-` and `+` lines."""
        change, source = self.candidate, self.source
        start = source.rfind("\n", 0, change.start) + 1
        tail = source[change.end :].partition("\n")[0]
        before = (source[start : change.end] + tail).split("\n")
        after = (source[start : change.start] + change.text + tail).split("\n")
        return "\n".join(list(difflib.unified_diff(before, after, n=len(before), lineterm=""))[3:])

    def entry(self) -> Entry:
        """Its part of the report, before any test has run."""
        change = self.candidate
        return {
            "id": self.id,
            "status": "uncovered",
            "killed_by": None,
            "crash": False,
            "reason": "",
            "accepted": False,
            "operator": change.operator,
            "function": change.function,
            "file": self.file,
            "location": {"start": self._position(change.start), "end": self._position(change.end)},
            "replacement": change.text,
            "diff": self.diff(),
            "reached_by": [],
            "kind": None,
            "evidence": "",
        }


def _cached(name: str, code: Source, cache: Cache, slow: Callable[[], None]) -> list[Candidate]:
    key = ("candidates", name, code.source)
    if (stored := cache.get(key)) is not None:
        return [Candidate(**fields | {"origins": tuple(fields["origins"])}) for fields in stored]
    slow()
    found = candidates(name, code)
    cache.put(key, [dataclasses.asdict(candidate) for candidate in found])
    return found


def plan(target: Target, cache: Cache, slow: Callable[[], None] = lambda: None) -> list[Planned]:
    """Every mutant of either origin, in the order of files and lines. `slow` hears of each cache miss."""
    sources = {name: Source(source) for name, source in target.subject.modules.items()}
    wording = wording_spans(sources)
    planned = []
    for name, file in target.mutated.items():
        code = sources[name]
        ignored = ignored_lines(code, file)
        for candidate in _cached(target.proper_names.get(name, name), code, cache, slow):
            mutant = Planned(candidate, name, file, code.source)
            words = any(start <= candidate.start and candidate.end <= end for start, end in wording[name])
            if not words and (not ignored or ignored.isdisjoint(mutant.lines)):
                planned.append(mutant)
    return planned


def shard_of(mutant: str, shards: int) -> int:
    """From 1. It depends on the id alone, so a shard's cache stays useful as the project grows."""
    return int(hashlib.sha256(mutant.encode()).hexdigest(), 16) % shards + 1

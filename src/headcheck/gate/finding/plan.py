"""The mutants of a target, each with its place and its diff."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from headcheck.engine.cache import Cache
from headcheck.engine.model import Edit, Mutant
from headcheck.engine.reach import outer_functions
from headcheck.gate.finding.candidates import Candidate, candidates
from headcheck.gate.finding.depth import check_depth, recursion_room, refuse_as_too_deep
from headcheck.gate.finding.equivalent import Equivalents
from headcheck.gate.finding.ignored import Spans, ignored_lines
from headcheck.gate.finding.noise import Noise
from headcheck.gate.finding.wording import imported_helpers, wording_spans
from headcheck.gate.project.target import Target
from headcheck.gate.reporting.report import Entry, Position
from headcheck.mutants.operators.source import Function, Source, lines_of
from headcheck.mutants.operators.tensors import TensorCode
from headcheck.support.errors import UsageError

MAX_CONTEXT = 300  # characters of a line that a diff shows on either side of the change
_parsed = functools.lru_cache(maxsize=64)(Source)


@dataclass(frozen=True)
class Planned:
    """A mutant of one of the target's modules."""

    candidate: Candidate
    module: str
    file: str
    source: str = dataclasses.field(repr=False)
    muted: bool = False  # left out as noise; a list that names it is not stale

    @property
    def id(self) -> str:
        return self.candidate.id

    @property
    def mutant(self) -> Mutant:
        """As the engine takes it."""
        change = self.candidate
        return Mutant(self.id, self.module, (Edit(change.start, change.end, change.text),))

    @property
    def code(self) -> Source:
        """Its module, unchanged."""
        return _parsed(self.source)

    def _position(self, offset: int) -> Position:
        line = self.code.line_of(offset)
        return {"line": line, "column": offset - self.code.line_starts[line - 1] + 1}

    @functools.cached_property
    def lines(self) -> range:
        """The numbers of the lines that it changes."""
        return range(self.code.line_of(self.candidate.start), self.code.line_of(self.candidate.end) + 1)

    @functools.cached_property
    def function(self) -> Function | None:
        """The outermost function that holds it, be it in the body, a default or a decorator."""
        functions = (function for function, _ in outer_functions(self.code.tree))
        return next((function for function in functions if self.lines[0] in lines_of(function)), None)

    def diff(self) -> str:
        """The changed lines, as `-` and `+` lines. Of a very long one, only the part near the change."""
        change, source, starts = self.candidate, self.source, self.code.line_starts
        start, end = starts[self.lines[0] - 1], starts[self.lines[-1]] - 1
        head, tail = source[start : change.start], source[change.end : end]
        if len(head) > MAX_CONTEXT:
            head = f"...{head[-MAX_CONTEXT:]}"
        if len(tail) > MAX_CONTEXT:
            tail = f"{tail[:MAX_CONTEXT]}..."
        before = (head + source[change.start : change.end] + tail).split("\n")
        after = (head + change.text + tail).split("\n")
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
    equivalents = Equivalents(TensorCode(code.source))
    found = [
        dataclasses.replace(candidate, redundant=True) if equivalents.has(candidate) else candidate
        for candidate in candidates(name, code)
    ]
    cache.put(key, [vars(candidate) for candidate in found])
    return found


@contextlib.contextmanager
def _naming(file: str) -> Iterator[None]:
    """Turn the failures that valid Python can cause into a refusal of this file."""
    try:
        yield
    except (RecursionError, MemoryError):
        refuse_as_too_deep(file)
    except SyntaxError as error:
        advice = "Rewrite that line, or list the file under exclude in [tool.headcheck]"
        raise UsageError(f"{file}:{error.lineno}: libcst cannot parse this: {error.msg}. {advice}") from None


@recursion_room()
def generate(target: Target, cache: Cache, slow: Callable[[], None] = lambda: None) -> list[Planned]:
    """Every mutant, muted or not, in the order of files and lines. `slow` is called at each cache miss."""
    sources = {}
    for name, source in target.subject.modules.items():
        with _naming(file := target.mutated.get(name) or target.subject.paths.get(name, name)):
            sources[name] = Source(source)
            check_depth(sources[name].tree, file)
    wordings = wording_spans(imported_helpers(sources, target) | sources)
    planned = []
    for name, file in target.mutated.items():
        code, wording = sources[name], Spans(wordings[name])
        ignored, noise = ignored_lines(code, file), Noise(code, wording, file, target)
        with _naming(file):
            found = _cached(target.proper_names.get(name, name), code, cache, slow)
        for candidate in found:
            mutant = Planned(candidate, name, file, code.source, noise.covers(candidate))
            if ignored.isdisjoint(mutant.lines):
                planned.append(mutant)
    return planned


def plan(target: Target, cache: Cache) -> list[Planned]:
    """The mutants of every origin that are not muted."""
    return [mutant for mutant in generate(target, cache) if not mutant.muted]

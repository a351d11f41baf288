"""Every distinct change to one module, with an id that outlasts edits elsewhere in the file."""

import ast
import functools
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from headcheck.gate.finding.effects import Effects, NoEffect
from headcheck.gate.finding.ignored import Spans, inert_spans
from headcheck.gate.finding.naming import Anonymous, shape, short_hash, squeezed
from headcheck.gate.finding.statements import Statements
from headcheck.mutants import operators
from headcheck.mutants.operators import structure
from headcheck.mutants.operators.source import Function, Rewrite, Source


@dataclass(frozen=True)
class Candidate:
    """One change: characters `start` to `end` of the module become `text`."""

    id: str
    function: str  # the qualified name of the function or class around it; empty at module level
    operator: str
    origins: tuple[str, ...]  # which of "mutmut", "tensor" and "structural" make it
    start: int
    end: int
    text: str
    fingerprint: str = ""  # like the id's digits, but it also outlasts renaming parameters and locals
    redundant: bool = False  # it means the same as the original, or as another candidate
    merged_id: str = ""  # its id where `_forcing_false` merged two mutants, if that is another


@dataclass
class _Unnamed:
    candidate: Candidate
    statement: ast.stmt
    likeness: str  # what the fingerprint is made from


def _changes(statements: Statements) -> Iterator[tuple[str, str, Rewrite]]:
    """Each origin's operators with their changes, outside what never runs."""
    # libcst is slow to import, and a cached module needs none of it.
    from headcheck.gate.finding import adapter

    code = statements.code
    inert = inert_spans(code)
    decorators = [code.span(d) for s in statements.all for d in getattr(s, "decorator_list", ())]
    for origin, rewrites, skipped in (
        ("mutmut", adapter.rewrites, Spans(inert + decorators)),
        ("tensor", operators.rewrites, Spans(inert)),
        ("structural", structure.rewrites, Spans(inert + decorators)),
    ):
        for name, change in rewrites(code.source):
            if not skipped.hold(change.start, change.end):
                yield origin, name, change


def _distinct(module: str, code: Source) -> list[_Unnamed]:
    """Of changes that mean the same, the first stands for all, and the others are redundant."""
    statements = Statements(code)
    effects, anonymous = Effects(statements), Anonymous(module, code)
    found: dict[Rewrite, _Unnamed] = {}
    first_with: dict[object, Rewrite] = {}  # by effect
    made: Counter[tuple[ast.stmt, str]] = Counter()
    for origin, name, change in _changes(statements):
        chain, operator = statements.around(change), f"{origin}.{name}"
        made[chain[0], operator] += 1
        if (effect := effects.of(change, chain[0])) is NoEffect.INVALID:
            continue
        first = None if effect is NoEffect.UNCHANGED else first_with.setdefault(effect, change)
        if change not in found:
            function = ".".join(s.name for s in reversed(chain) if isinstance(s, Function | ast.ClassDef))
            likeness = f"{function} {anonymous.digest(chain[0])} {operator} {made[chain[0], operator]}"
            candidate = Candidate("", function, operator, (origin,), *change, redundant=first != change)
            found[change] = _Unnamed(candidate, chain[0], likeness)
        if first and origin not in (known := found[first].candidate).origins:
            shown = operator if origin == "tensor" else known.operator  # a tensor operator's name says more
            found[first].candidate = replace(known, operator=shown, origins=(*known.origins, origin))
    return [found[change] for change in sorted(found)]


def _forcing_false(code: Source, unnamed: _Unnamed) -> Rewrite | None:
    """For the removal of all that `if x := f():` guards, the change to that condition that does the same.

    headcheck 0.1 merged the two where they compiled alike, which depended on the version of Python.
    """
    match code.parents[unnamed.statement]:
        case ast.If(test=test, body=[_], orelse=[]) if unnamed.candidate.text == "pass":
            return Rewrite(*code.span(test), f"({code.text(test)}) and False")
    return None


def candidates(module: str, code: Source) -> list[Candidate]:
    """In source order. A redundant one is there only so that a list may go on naming it.

    Users store the ids, so what goes into one must never change.
    """

    @functools.cache
    def hash_of(function: str, statement: ast.stmt) -> "hashlib._Hash":
        return hashlib.sha256(f"{module}\0{function}\0{shape(statement)}\0".encode())

    def id_of(function: str, hashed: "hashlib._Hash", number: int) -> str:
        numbered = hashed.copy()
        numbered.update(f"\0{number}".encode())
        place = ".".join(filter(None, (module.rpartition(".")[2], function)))
        return f"{place}:{numbered.hexdigest()[:8]}"

    named: dict[Rewrite | None, Candidate] = {}
    seen: Counter[object] = Counter()
    merged: Counter[bytes] = Counter()
    for unnamed in _distinct(module, code):
        candidate, merged_id = unnamed.candidate, ""
        hashed = hash_of(candidate.function, unnamed.statement).copy()
        # Structural changes are counted apart, so that they move no id of the other operators.
        if candidate.origins[0] == "structural":
            hashed.update(b"structural\0")
        old = code.source[candidate.start : candidate.end]
        hashed.update(f"{squeezed(old)}\0{squeezed(candidate.text)}".encode())
        key = hashed.digest()
        if not candidate.redundant and (forced := named.get(_forcing_false(code, unnamed))):
            merged[key] += 1
            merged_id = forced.id
        elif merged[key]:
            merged_id = id_of(candidate.function, hashed, seen[key] + 1 - merged[key])
        named[Rewrite(candidate.start, candidate.end, candidate.text)] = replace(
            candidate,
            id=id_of(candidate.function, hashed, seen[key] + 1),
            fingerprint=short_hash(f"{module} {unnamed.likeness} {seen[unnamed.likeness] + 1}"),
            merged_id=merged_id,
        )
        if not candidate.redundant:
            seen.update([key, unnamed.likeness])
    taken = {candidate.id for candidate in named.values() if not candidate.redundant}
    return [one for one in named.values() if not (one.redundant and one.id in taken)]

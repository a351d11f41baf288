"""Every distinct change to one module, with an id that outlasts edits elsewhere in the file."""

import ast
import functools
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from headcheck.gate.finding.ignored import Spans, inert_spans
from headcheck.gate.finding.naming import Anonymous, shape, short_hash, squeezed
from headcheck.gate.finding.statements import Effects, Statements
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


@dataclass(frozen=True)
class _Unnamed:
    candidate: Candidate
    statement: ast.stmt
    likeness: str  # what the fingerprint is made from


def _changes(statements: Statements) -> Iterator[tuple[str, str, Rewrite]]:
    """Each origin's operators with their changes, outside what never runs."""
    from headcheck.gate.finding import (
        adapter,  # libcst is slow to import, and a cached module needs none of it
    )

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
    """One candidate for each set of changes that compile alike, with the edit of the first."""
    statements = Statements(code)
    effects, anonymous = Effects(statements), Anonymous(module, code)
    found: dict[object, _Unnamed] = {}
    made: Counter[tuple[ast.stmt, str]] = Counter()
    for origin, name, change in _changes(statements):
        chain, operator = statements.around(change), f"{origin}.{name}"
        made[chain[0], operator] += 1
        if (effect := effects.of(change, chain)) is None:
            continue
        if (known := found.get(effect)) is None:
            function = ".".join(s.name for s in reversed(chain) if isinstance(s, Function | ast.ClassDef))
            likeness = f"{function} {anonymous.digest(chain[0])} {operator} {made[chain[0], operator]}"
            found[effect] = _Unnamed(
                Candidate("", function, operator, (origin,), *change), chain[0], likeness
            )
        elif origin not in (first := known.candidate).origins:
            shown = operator if origin == "tensor" else first.operator  # a tensor operator's name says more
            found[effect] = replace(
                known, candidate=replace(first, operator=shown, origins=(*first.origins, origin))
            )
    return sorted(
        found.values(), key=lambda one: (one.candidate.start, one.candidate.end, one.candidate.text)
    )


def candidates(module: str, code: Source) -> list[Candidate]:
    """In source order. Changes that compile alike are one mutant, and none compiles like the original.

    Users store the ids, so what goes into one must never change.
    """

    @functools.cache
    def hash_of(function: str, statement: ast.stmt) -> "hashlib._Hash":
        return hashlib.sha256(f"{module}\0{function}\0{shape(statement)}\0".encode())

    named = []
    seen: Counter[object] = Counter()
    for unnamed in _distinct(module, code):
        candidate = unnamed.candidate
        hashed = hash_of(candidate.function, unnamed.statement).copy()
        old = code.source[candidate.start : candidate.end]
        # Structural changes are counted apart, so that they move no id of the other operators.
        mark = "structural\0" * (candidate.origins[0] == "structural")
        hashed.update(f"{mark}{squeezed(old)}\0{squeezed(candidate.text)}".encode())
        seen.update([key := hashed.digest(), unnamed.likeness])
        hashed.update(f"\0{seen[key]}".encode())
        place = ".".join(filter(None, (module.rpartition(".")[2], candidate.function)))
        fingerprint = short_hash(f"{module} {unnamed.likeness} {seen[unnamed.likeness]}")
        named.append(replace(candidate, id=f"{place}:{hashed.hexdigest()[:8]}", fingerprint=fingerprint))
    return named

"""Choose among the planned mutants, as far as that needs no test run."""

import difflib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from headcheck.gate.finding.plan import Planned
from headcheck.gate.project.target import Target
from headcheck.gate.request import Request
from headcheck.gate.settings import ORIGINS, Config
from headcheck.support.errors import UsageError


@dataclass(frozen=True)
class Selection:
    """Which mutants a run takes, and how much it does with them."""

    origins: tuple[str, ...] = ORIGINS
    only: tuple[str, ...] = ()  # ids, or what stands before an id's colon
    since: str | None = None
    shard: tuple[int, int] | None = None
    quick: bool = False  # a survivor gets only the tests that reach it
    spared: frozenset[str] = frozenset()  # ids that get only the tests that reach them
    spread: bool = False  # the run may be cut short, so the functions take turns

    @classmethod
    def of(cls, request: Request, config: Config) -> Self:
        """What the request chooses, with the project's settings where it is silent."""
        return cls(
            request.operators or config.operators,
            request.only,
            request.since,
            request.shard,
            request.quick,
            spread=request.time_budget is not None,
        )


def _names(mutant: Planned) -> set[str]:
    """What selects a mutant: its id, the hash in it, and each module, class or function before that."""
    whole = mutant.id
    return {whole, whole.partition(":")[2], *(whole[:at] for at, char in enumerate(whole) if char in ":.")}


def shard_of(mutant: str, shards: int) -> int:
    """The mutant's shard, from 1. It depends on the id alone, so a shard's cache outlasts edits."""
    return int(hashlib.sha256(mutant.encode()).hexdigest(), 16) % shards + 1


def select(planned: Sequence[Planned], selection: Selection) -> list[Planned]:
    """The mutants of the chosen operators, names and shard."""
    only = set(selection.only)
    known = set().union(*map(_names, planned)) if only else set()
    for name in selection.only:
        if name not in known:
            close = difflib.get_close_matches(name, [mutant.id for mutant in planned], n=1)
            nearest = f" (the nearest is {close[0]})" if close else ""
            raise UsageError(f"no mutant is named {name}{nearest}: --list shows them all")
    shard = selection.shard
    return [
        mutant
        for mutant in planned
        if not set(mutant.candidate.origins).isdisjoint(selection.origins)
        and (not only or not only.isdisjoint(_names(mutant)))
        and (not shard or shard_of(mutant.id, shard[1]) == shard[0])
    ]


def in_turns(planned: Sequence[Planned]) -> list[Planned]:
    """The first mutant of each function, then the second of each, and so on."""
    functions = defaultdict(list)
    for mutant in planned:
        functions[mutant.module, mutant.candidate.function].append(mutant)
    return [mutant for turn in itertools.zip_longest(*functions.values()) for mutant in turn if mutant]


def renumbered(listed: Mapping[str, str], planned: Sequence[Planned]) -> dict[str, str]:
    """The list under today's ids, where it counted two mutants that mean the same as one.

    That shows in its naming only one of the two: they live or die together.
    """
    live = {mutant.id: mutant.candidate for mutant in planned if not mutant.muted}
    functions = {
        candidate.id.partition(":")[0]
        for candidate in live.values()
        if (other := live.get(candidate.merged_id))
        and other.text != candidate.text
        and (candidate.id in listed) != (other.id in listed)
    }
    moved = {id: c.merged_id for id, c in live.items() if c.merged_id and id.partition(":")[0] in functions}
    kept = {id: text for id, text in listed.items() if id not in moved}
    return kept | {id: listed[old].replace(old, id, 1) for id, old in moved.items() if old in listed}


def gone(target: Target, planned: Sequence[Planned]) -> Callable[[str], bool]:
    """Whether a listed id is no more. One from a module that this run does not mutate is left alone."""
    ids, mutated = {mutant.id for mutant in planned}, {name.rpartition(".")[2] for name in target.mutated}

    def is_gone(mutant: str) -> bool:
        module = mutant.partition(":")[0].partition(".")[0]
        if not target.subject.paths:  # a reference is one module of whatever the list was written for
            return module in mutated and mutant not in ids
        return mutant not in ids and module not in target.unmutated

    return is_gone

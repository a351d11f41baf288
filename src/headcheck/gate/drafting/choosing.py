"""Choose a few varied mutants from many."""

import itertools
import random
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from headcheck.gate.finding.plan import Planned


def definition_of(mutant: Planned) -> str:
    """The top-level function or class that a mutant is in, which is empty outside any."""
    return mutant.candidate.function.partition(".")[0]


def spread(mutants: Iterable[Planned], seed: int) -> list[Planned]:
    """The mutants, taken from each definition in turn, and in it from each operator."""
    mutants = list(mutants)
    random.Random(seed).shuffle(mutants)
    seen: Counter[tuple[str, str]] = Counter()
    queues: dict[str, list[tuple[int, Planned]]] = {}
    for mutant in mutants:
        kind = definition_of(mutant), mutant.candidate.operator
        seen[kind] += 1
        queues.setdefault(kind[0], []).append((seen[kind], mutant))
    ordered = ([mutant for _, mutant in sorted(queue, key=lambda pair: pair[0])] for queue in queues.values())
    return [mutant for turn in itertools.zip_longest(*ordered) for mutant in turn if mutant]


def choose(mutants: list[Planned], killers: Mapping[str, Collection[str]], most: int) -> list[Planned]:
    """At most `most` mutants, spread over the definitions, of which none is redundant with another.

    Two are redundant if the same tests kill both, or if they are in one definition and either's killers all
    kill the other. Within a definition, those that few tests kill go first; then those that a person might
    write, as nobody writes `None` for a value; then those of a new operator.
    """
    kills = {mutant.id: frozenset(killers[mutant.id]) for mutant in mutants}

    def is_redundant(one: Planned, other: Planned) -> bool:
        a, b = kills[one.id], kills[other.id]
        return a == b or (definition_of(one) == definition_of(other) and (a < b or b < a))

    chosen: list[Planned] = []
    left = [mutant for mutant in mutants if kills[mutant.id]]
    while left and len(chosen) < most:
        taken, operators = Counter(map(definition_of, chosen)), Counter(m.candidate.operator for m in chosen)
        # A definition with few ways of failing goes first, before its users have taken them.
        ways = Counter(name for name, _ in {(definition_of(m), kills[m.id]) for m in left})
        ranks = [
            (
                taken[name],
                ways[name],
                len(kills[m.id]),
                m.candidate.text == "None",
                operators[m.candidate.operator],
            )
            for m, name in zip(left, map(definition_of, left), strict=True)
        ]
        best = left[ranks.index(min(ranks))]
        chosen.append(best)
        left = [mutant for mutant in left if not is_redundant(mutant, best)]
    return sorted(chosen, key=lambda mutant: (mutant.file, mutant.candidate.start))

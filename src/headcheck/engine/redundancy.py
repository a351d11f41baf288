"""Find the tests that a suite could do without."""

from collections import Counter
from collections.abc import Collection, Mapping


def needed_tests(kills: Mapping[str, Collection[str]]) -> set[str]:
    """A small set of tests that kills all that the suite does. The others add no kill to it."""
    needed = set(kills)
    killers = Counter(mutant for mutants in kills.values() for mutant in mutants)
    for test in sorted(kills, key=lambda test: -len(kills[test]))[::-1]:
        if all(killers[mutant] > 1 for mutant in kills[test]):
            needed.remove(test)
            killers.subtract(kills[test])
    return needed

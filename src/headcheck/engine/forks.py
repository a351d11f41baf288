"""Work out from the validation how much of a run is the same on a mutant as on the reference."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence

from headcheck.engine.model import UNPROBED, Fork, Trait, is_test, is_within
from headcheck.engine.reach import Site
from headcheck.engine.validity import Validation

MAX_STOPS = 12  # the places in a suite at which a parent may wait
MIN_STOP_SECONDS = 0.1  # a shorter stretch of tests is run again, as a parent would cost more


class Forks:
    """The points of the suite, less what is `excluded`, from which a mutant's run may be forked."""

    def __init__(self, validation: Validation, excluded: frozenset[str]) -> None:
        self._collected = Fork(excluded, imports=validation.late_imports)
        self._import_reach = validation.import_reach
        ran = validation.tests | validation.skipped
        order = (test for test in validation.order if is_test(test) and not is_within(test, excluded))
        self._outcomes = [ran[test] for test in order if test in ran]
        self._reads_source = any(Trait.READS_SOURCE in outcome.traits for outcome in self._outcomes)
        self._elapsed = [0.0, *itertools.accumulate(outcome.seconds for outcome in self._outcomes)]
        stretch = max(MIN_STOP_SECONDS, self._elapsed[-1] / MAX_STOPS)
        self._stops = [0]
        for position, elapsed in enumerate(self._elapsed[:-1]):
            if elapsed - self._elapsed[self._stops[-1]] >= stretch:
                self._stops.append(position)

    def after_collection(self, site: Site, moves_lines: bool) -> Fork | None:
        """The fork at the end of collection, or None if the change may have been felt by then."""
        felt = not site.probes or not site.probes.isdisjoint(self._import_reach)
        # The other functions would keep their line numbers, and `inspect` would cut the wrong source.
        return None if felt or (moves_lines and self._reads_source) else self._collected

    def before_first_use(self, site: Site) -> Fork:
        """The last stop before any test that can feel the change."""
        prefix = tuple(outcome.id for outcome in self._outcomes[: self._stop(site)])
        return dataclasses.replace(self._collected, prefix=prefix)

    def seconds_from(self, site: Site | None) -> float:
        """How long the suite takes from `before_first_use`, or from its start."""
        return self._elapsed[-1] - self._elapsed[self._stop(site) if site else 0]

    def _stop(self, site: Site) -> int:
        users: Sequence[bool] = [
            not (site.probes.isdisjoint(outcome.reach) and UNPROBED.isdisjoint(outcome.traits))
            for outcome in self._outcomes
        ]
        first = users.index(True) if True in users else 0
        return self._stops[bisect.bisect_right(self._stops, first) - 1]

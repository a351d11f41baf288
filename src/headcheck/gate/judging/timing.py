"""Estimate how long the mutants will take, and stop a run whose time budget is spent."""

import contextlib
import statistics
import threading
import time
from collections.abc import Iterator, Sequence

from headcheck.engine.model import UNPROBED, Executor, Trait
from headcheck.engine.runner import Runner
from headcheck.engine.validation import Validation
from headcheck.gate.finding.plan import Planned
from headcheck.support.errors import HeadcheckError
from headcheck.support.notes import note
from headcheck.support.progress import Progress, duration

SAMPLE = 40  # mutants that an estimate is made from
START_SECONDS = 0.03  # to start a run and hear its result
SLOW_PATH_SECONDS = 10.0
_UNSEEN = {
    Trait.SPAWNS: "starts a process",
    Trait.READS_SOURCE: "reads the source",
    Trait.SHUNS_PROBES: "pickles or compiles the code",
}


def name_slow_path(mutants: Sequence[Planned], runner: Runner, validation: Validation, quick: bool) -> None:
    """Say so if a test that probes cannot follow makes the unreached mutants cost much."""
    if quick or not (unseen := validation.with_traits(UNPROBED)):
        return
    reach = validation.import_reach.union(*(outcome.reach for outcome in validation.tests.values()))
    sites = [runner.probes.site(mutant.mutant) for mutant in _sample(mutants)]
    unreached = sum(site.certain and reach.isdisjoint(site.probes) for site in sites) / max(1, len(sites))
    seconds = unreached * len(mutants) * sum(outcome.seconds for outcome in validation.tests.values())
    if seconds > SLOW_PATH_SECONDS:
        cause = next(text for trait, text in _UNSEEN.items() if trait in validation.tests[unseen[0]].traits)
        note(
            f"{validation.name(unseen[0])} {cause}, so the mutants that no test is seen to reach get the "
            f"whole suite, which adds about {duration(seconds)} of work. --quick gives them only such tests; "
            "or leave those out, with --deselect in pytest-args"
        )


def _sample(mutants: Sequence[Planned]) -> Sequence[Planned]:
    return mutants[:: len(mutants) // SAMPLE + 1]


def seconds_per_mutant(
    mutants: Sequence[Planned], runner: Runner, validation: Validation, quick: bool
) -> tuple[float, float]:
    """The mean time if the first test kills each mutant that is reached, and if all of those survive."""
    start = START_SECONDS + validation.import_seconds
    suite = sum(outcome.seconds for outcome in validation.tests.values())
    unseen = [validation.tests[test].seconds for test in validation.with_traits(UNPROBED)]
    unreached = suite if unseen and not quick else sum(unseen)
    least, most = [], []
    for mutant in _sample(mutants):
        site = runner.probes.site(mutant.mutant)
        times = [validation.tests[test].seconds for test in validation.reaching(site)]
        if site.certain and not times:  # it needs a run only if a test may reach it unseen
            least.append(unreached)
            most.append(unreached)
            continue
        least.append(START_SECONDS + sum(times[:1]))
        most.append(start + sum(times) + (0 if quick and site.certain else start + suite))
    slots = runner.executor.slots
    return statistics.fmean(least or [0]) / slots, statistics.fmean(most or [0]) / slots


class EstimatingProgress(Progress):
    """Passes progress on, and adds an estimate to the title of each stage while `per_step` is set."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.per_step: tuple[float, float] | None = None  # the least and the most seconds

    def stage(self, title: str, total: int = 0) -> None:
        if self.per_step and total:
            ends = dict.fromkeys(duration(seconds * total) for seconds in self.per_step)
            title += f" (estimated time: {' to '.join(ends)})"
        self._progress.stage(title, total)

    def step(self) -> None:
        self._progress.step()

    def clear(self) -> None:
        self._progress.clear()


@contextlib.contextmanager
def until(deadline: float | None, executor: Executor) -> Iterator[None]:
    """Leave the block quietly once `time.monotonic()` reaches the deadline. The executor is then closed."""
    if deadline is None:
        yield
        return
    spent = threading.Event()

    def stop() -> None:
        spent.set()
        executor.close()  # every run in progress raises, and gives no verdict

    timer = threading.Timer(deadline - time.monotonic(), stop)
    timer.start()
    try:
        yield
    except HeadcheckError:
        if not spent.is_set():
            raise
        note("the time budget is spent: the report has what was known by then")
    finally:
        timer.cancel()
        timer.join()

"""Grade a class, and write an autograder for a course platform.

Keywords that `headcheck.api.check` also has mean the same here.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from headcheck.api.course import Place
from headcheck.bundles.platforms import PLATFORMS as _PLATFORMS
from headcheck.support.decoding import named_encoding, using_encoding
from headcheck.support.progress import Progress

if TYPE_CHECKING:
    from headcheck.bundles.build import BundleReport
    from headcheck.grading.report import ClassReport, ReplayReport

PLATFORMS = tuple(_PLATFORMS)


def grade(
    source: Place,
    out: Place,
    *,
    assignment: Place | None = None,
    roster: Place | None = None,
    due: str | datetime | None = None,
    date_order: str | None = None,
    overrides: Place | None = None,
    column: str | None = None,
    hints: str | None = None,
    only: str | None = None,
    allow_uncontained: bool = False,
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
    log: Callable[[str], object] | None = None,
) -> ClassReport | ReplayReport:
    """Grade the class in a folder or zip, and write its gradebook files, feedback and reports into `out`.

    The report is true if everyone has a grade. Its `students` give each one's `points`, which are None where
    the instructor must decide or headcheck failed; `errors()` tells of the second. A second call on the same
    `out` runs only what has changed. `log` is called with a line on the class, and one as each student ends.

    `roster` and `overrides` are CSV files, `due` is the deadline, and `column` is the heading in canvas.csv.
    `date_order` is "dmy" or "mdy", for dates with two readings.
    `out` remembers those, the assignment, `hints`, `seed`, `timeout` and `encoding`, and refuses another
    assignment. In a new folder the assignment is "heads" unless one is named.
    With `only`, that student's grade is made again, with the recorded seed unless `seed` is given, and no
    grade changes. That report is true if no verdict differs from the record.
    """
    given = dict(locals(), due=due and str(due), encoding=encoding or named_encoding())
    from headcheck.course.assignment import load_assignment
    from headcheck.course.runs import options_for
    from headcheck.engine.executors import open_executor
    from headcheck.grading.classes import opened
    from headcheck.grading.memory import recall
    from headcheck.grading.store import MARK, Store

    memory = recall(Store(Path(out)))
    chosen = memory.fill_in(given)
    with using_encoding(chosen["encoding"]):
        loaded = load_assignment(os.fspath(chosen["assignment"] or "heads"))
        memory.require_same(loaded)
        # The reports in `out` are the only cache.
        options = options_for(loaded, chosen | {"no_cache": True, "progress": progress})
        try:
            with (
                opened(Path(source), Path(out), loaded, chosen, allow_uncontained, log or str) as found,
                open_executor(jobs, scheduler) as executor,
            ):
                if only is None or not Path(out, MARK).exists():
                    memory.keep(loaded, chosen)
                if only is None:
                    return found.grade(executor, options, chosen["column"])
                return found.replay(only, executor, options, seed)
        finally:
            options.progress.clear()


def bundle(
    platform: str,
    out: Place,
    *,
    assignment: Place = "heads",
    seed: int = 0,
    time_limit: int | None = None,
    packages: Iterable[str] = (),
    image: str = "YOUR-ACCOUNT/headcheck",
    publish_answers: bool = False,
    encoding: str | None = None,
) -> BundleReport:
    """Write an autograder for one of `PLATFORMS` to `out`, replacing nothing but an earlier bundle.

    `time_limit` is the platform's, in seconds for one submission; one that it does not allow is refused.
    `packages` are further requirements, such as "pandas==2.3.0". `image` is for PrairieLearn.
    Students can read a Classroom 50 bundle, so it has the reference and mutants only with `publish_answers`.
    """
    from headcheck.bundles.build import Bundle
    from headcheck.course.assignment import load_assignment
    from headcheck.course.runs import options_for

    with using_encoding(encoding):
        loaded = load_assignment(os.fspath(assignment))
        wanted = [packages] if isinstance(packages, str) else list(packages)
        seed = options_for(loaded, {"seed": seed}).seed
        return Bundle(platform, loaded, seed, time_limit, wanted, image, publish_answers).make(Path(out))

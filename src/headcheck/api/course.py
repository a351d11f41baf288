"""The questions asked of an assignment: verify, mutate, check, start, diff, assignment, draft and kit.

These keywords mean the same everywhere, and are named like the command line's flags:

- `assignment`: a built-in name, an assignment.toml or its folder.
- `seed`: of every random draw. `profile`: how far the properties search, one of `PROFILES`.
- `jobs`: runs at a time (default: every core). `scheduler`: the address of a Dask cluster.
- `timeout`: seconds that one test may take on correct code.
- `no_cache`: neither read nor write cached results.
- `encoding`: the code page of text files that are not Unicode.
- `progress`: hears of each stage; `StderrProgress()` shows them.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcheck.support.decoding import using_encoding
from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress

if TYPE_CHECKING:
    from headcheck.course.assignment import Assignment
    from headcheck.course.diff import DiffReport
    from headcheck.course.kit import KitReport
    from headcheck.course.options import Options
    from headcheck.course.report import CourseReport
    from headcheck.course.soundness import SoundnessReport
    from headcheck.course.start import StartReport
    from headcheck.engine.model import Executor
    from headcheck.gate.drafting.draft import DraftReport

Place = str | os.PathLike[str]


@contextlib.contextmanager
def _running(keywords: Mapping[str, Any]) -> Iterator[tuple[Assignment, Executor, Options]]:
    """The assignment, an executor and the options that these keywords ask for, while the block runs."""
    from headcheck.course.assignment import Assignment, load_assignment
    from headcheck.course.runs import options_for
    from headcheck.engine import executors

    named = keywords["assignment"]
    with using_encoding(keywords["encoding"]):
        loaded = named if isinstance(named, Assignment) else load_assignment(os.fspath(named))
        options = options_for(loaded, keywords)
        try:
            with executors.open_executor(keywords["jobs"], keywords["scheduler"]) as executor:
                yield loaded, executor, options
        finally:
            options.progress.clear()


def _report(document: dict[str, Any], work: Place | None, named: Place, brief: bool = False) -> CourseReport:
    from headcheck.course.report import CourseReport
    from headcheck.course.runs import suggest_assignment

    if work is not None and not document["passed"]:
        suggest_assignment(Path(work), os.fspath(named))
    return CourseReport(document, brief)


def verify(
    file: Place | None = None,
    *,
    assignment: Place = "heads",
    seed: int = 0,
    profile: str = "default",
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    no_cache: bool = False,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> CourseReport:
    """Check that an implementation holds every property of an assignment.

    `file` is a module, a package, or a folder that holds one; the default is the reference.
    """
    from headcheck.course.check import verify_work
    from headcheck.course.documents import verify_report
    from headcheck.course.runs import solution_at

    with _running(locals()) as run:
        path, solution = (None, None) if file is None else solution_at(Path(file), run[0])
        result, groups = verify_work(*run, solution, str(path or "the reference"), student=False)
    return _report(verify_report(result, groups), file, assignment)


def mutate(
    suite: Place | None = None,
    *,
    assignment: Place = "heads",
    hints: str | None = None,
    matrix: bool = False,
    all_mutants: bool = False,
    trusted: bool = False,
    seed: int = 0,
    profile: str = "default",
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    no_cache: bool = False,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> CourseReport:
    """Find which of an assignment's mutants a file or folder of tests kills; by default, its properties.

    `hints` is "none", "function", "symptom" or "witness". `matrix` runs every test on every mutant, and
    `all_mutants` runs the ungraded ones too. A `trusted` suite may import and inspect what it likes.
    If a mutant is itself broken the report has not passed, and its `errors()` say why.
    """
    from headcheck.course import mutate as mutating
    from headcheck.course.documents import mutate_report
    from headcheck.course.runs import suite_at

    with _running(locals()) as run:
        loaded = run[0]
        if not loaded.mutants:
            cause = "this kit leaves the mutants to the server" if loaded.server else "it has no mutants"
            raise UsageError(f"{loaded.path}: {cause}; use `check` or `verify`")
        path = None if suite is None else Path(suite)
        tests, own = suite_at(path, loaded)
        result = mutating.mutate(*run, tests, str(path or "the properties"), trusted or own)
    return _report(mutate_report(result), suite, assignment)


def check(
    folder: Place | None = None,
    *,
    assignment: Place = "heads",
    only: str | None = None,
    all_findings: bool = False,
    hints: str | None = None,
    matrix: bool = False,
    all_mutants: bool = False,
    seed: int = 0,
    profile: str = "default",
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    no_cache: bool = False,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> CourseReport:
    """Verify a folder's implementation and grade its tests; by default, the reference and the properties.

    `only` names one function, class or part to check. The text has the first three findings unless
    `all_findings` is set; the JSON has all. The other keywords are those of `mutate`.
    """
    from headcheck.course.check import check_assignment, check_folder
    from headcheck.course.documents import check_report

    with _running(locals()) as run:
        result = check_assignment(*run) if folder is None else check_folder(Path(folder), *run)
    return _report(check_report(result), folder, assignment, brief=not all_findings)


def start(folder: Place, *, assignment: Place = "heads", encoding: str | None = None) -> StartReport:
    """Write the stubs, the contract and an example test into a folder. No file is overwritten."""
    from headcheck.course import start as starting
    from headcheck.course.assignment import load_assignment

    with using_encoding(encoding):
        return starting.start(Path(folder), load_assignment(os.fspath(assignment)), os.fspath(assignment))


def diff(
    folder: Place,
    *,
    assignment: Place = "heads",
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare a folder's implementation with the reference. `diff` is None until the folder passes."""
    from headcheck.course import diff as comparing

    with _running(locals()) as run:
        return comparing.diff(Path(folder), *run)


def assignment(
    assignment: Place = "heads",
    *,
    seed: int = 0,
    profile: str = "default",
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    no_cache: bool = False,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> SoundnessReport:
    """Check that an assignment is fit to hand out."""
    from headcheck.course.soundness import soundness_report

    with _running(locals()) as run:
        return soundness_report(*run)


def draft(
    reference: Place,
    tests: Place,
    *,
    out: Place = ".",
    module: str | None = None,
    student_files: Iterable[str] = (),
    mutants: int = 12,
    source: Iterable[Place] = (),
    time_budget: float = 60,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    no_cache: bool = False,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> DraftReport:
    """Write an assignment.toml and up to `mutants` mutants into `out`, from a reference and its tests.

    `module` is the name that the tests import, where they leave that unclear. If `reference` is a repository,
    `student_files` are what students hand in of it, by default the code that the tests import. Mutants are
    tried for at most `time_budget` seconds, in the files and folders of `source` if any are given.
    No file is overwritten. The report's `holes` are the generated mutants that the tests do not notice.
    """
    from headcheck.gate.drafting import draft as drafting
    from headcheck.gate.drafting.forms import forms_of
    from headcheck.support.choices import Range, require_numbers

    ranges = {"mutants": Range(int, 0, 99), "time_budget": Range(float, 1, 86400)}
    require_numbers(ranges, {"mutants": mutants, "time_budget": time_budget})
    files, sources = (
        [each] if isinstance(each, str | os.PathLike) else list(each) for each in (student_files, source)
    )
    with using_encoding(encoding):
        forms = forms_of(Path(reference), Path(tests), Path(out), module, list(map(str, files)))
    with _running(locals() | {"assignment": forms[0]}) as run:
        return drafting.draft(forms, *run[1:], mutants, list(map(Path, sources)), time_budget)


def kit(folder: Place, *, assignment: Place = "heads", encoding: str | None = None) -> KitReport:
    """Write a students' kit into a new folder: the stubs and the public properties, and no answers."""
    from headcheck.course.assignment import load_assignment
    from headcheck.course.kit import write_kit

    with using_encoding(encoding):
        return write_kit(Path(folder), load_assignment(os.fspath(assignment)))

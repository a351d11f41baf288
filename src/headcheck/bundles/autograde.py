"""What a bundle runs on the platform: `python -m headcheck.bundles.autograde SETTINGS SUBMISSION RESULTS`."""

import json
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path

from headcheck import sandbox
from headcheck.bundles.platforms import PLATFORMS
from headcheck.bundles.results import Grade, Section, failure, result_file
from headcheck.course.assignment import Assignment, load_assignment
from headcheck.course.marks import Document, mark, maximum
from headcheck.course.options import Options
from headcheck.course.report import CourseReport
from headcheck.engine.local import LocalExecutor, available_cores
from headcheck.grading.feedback import check_text, notes_lines, points_lines
from headcheck.grading.grader import class_policy, grader_for
from headcheck.grading.people import Person, Submission
from headcheck.grading.rows import notes_on, withheld
from headcheck.grading.run import examine
from headcheck.grading.tree import disk_folder
from headcheck.support.errors import HarnessError
from headcheck.support.files import write_atomic
from headcheck.support.reporting.markup import printable, without_commands


def _graded(record: Document, assignment: Assignment) -> Grade:
    check, weights = record["check"], assignment.points
    marks, text = mark(check, weights), check_text(check)
    account = [*points_lines(check, marks, weights), *notes_lines(notes_on(record))]
    if causes := withheld(record):
        headline = "Not graded: part of your work could not be marked. Mend it and hand in again."
        return Grade("\n".join([headline, *causes, "So far:", *account, "", text]))
    verify = str(CourseReport(check["verify"])) if check["verify"] else ""
    parts = []
    if check["mutate"]["mutants"] and weights.tests:
        rest = text.replace(verify, "", 1).lstrip("\n")
        parts.append(Section("Your tests", marks.tests, weights.tests, check["mutate"]["passed"], rest))
    if verify or weights.implementation:
        name, passed = assignment.handed_in_as, bool(verify) and check["verify"]["passed"]
        said = verify or f"No {name} was handed in."
        parts.append(Section(f"Your {name}", marks.implementation, weights.implementation, passed, said))
    headline = (
        f"{marks.points:g} of {maximum(weights):g} points. {'Passed' if marks.passed else 'Not passed'}."
    )
    return Grade("\n".join([headline, *account]), tuple(parts), marks.passed)


def _for_a_log(text: str) -> str:
    return without_commands(printable(text))


def grade(settings: Document, bundle: Path, folder: Path, results: Path) -> Grade:
    """Grade the work in `folder` as `headcheck grade` would, with the protections that the platform has."""
    assignment = load_assignment(settings["built_in"] or bundle / "assignment")
    protections = sandbox.available()
    on = [each.name for each in protections if each.on]
    policy = class_policy(assignment, [bundle, folder, results], on)
    options = Options(seed=settings["seed"], policy=policy)
    submission = Submission("submission", Person(), disk_folder(folder, frozenset({folder / ".github"})))
    jobs = min(settings["jobs"], available_cores())
    with LocalExecutor(jobs) as executor, tempfile.TemporaryDirectory(prefix="headcheck-") as scratch:
        record = examine(submission, grader_for(assignment, executor, options), Path(scratch))
    if record["status"] == "error":
        raise HarnessError(record["error"])
    if record["status"] == "refused":
        result = Grade(f"Not graded: your submission could not be opened. {record['error']}")
    else:
        result = _graded(record, assignment)
    missing = [each for each in protections if not each.on]
    for each in missing:
        print(f"headcheck: the {each.name} protection is off: {each.detail}", file=sys.stderr)
    if missing:
        print(f"headcheck: {sandbox.cure(missing)}", file=sys.stderr)
    return replace(result, protections=tuple(on))


def main(settings_file: Path, folder: Path, results: Path) -> None:
    """Grade, and write the platform's result file. A failure of ours is written as no grade."""
    settings, started = json.loads(settings_file.read_bytes()), time.monotonic()
    try:
        result = grade(settings, settings_file.parent, folder, results)
    except Exception:  # it may quote the assignment's files, so it goes to the instructor's log alone
        print(_for_a_log(traceback.format_exc()), file=sys.stderr)
        result = failure("the grader failed")
    if not PLATFORMS[settings["platform"]].private:  # students read the log
        print(_for_a_log(result.text), flush=True)
    write_atomic(
        results, result_file(settings["platform"], replace(result, seconds=time.monotonic() - started))
    )


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))

"""What a bundle runs on the platform: `python -m headcheck.bundles.autograde SETTINGS SUBMISSION RESULTS`."""

import json
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path

from headcheck import sandbox
from headcheck.bundles.results import WRITERS, Grade, Part, failure
from headcheck.course.assignment import Assignment, load_assignment
from headcheck.course.options import Options
from headcheck.course.view import as_text
from headcheck.engine.local import LocalExecutor, available_cores
from headcheck.grading.feedback import check_text, notes_lines, points_lines
from headcheck.grading.grader import class_policy, grader_for
from headcheck.grading.intake import Person, Submission
from headcheck.grading.points import Report, mark, maximum
from headcheck.grading.run import examine
from headcheck.grading.tree import disk_folder
from headcheck.support.errors import HarnessError
from headcheck.support.files import write_atomic


def _graded(record: Report, assignment: Assignment) -> Grade:
    check, weights = record["check"], assignment.points
    marks = mark(check, weights)
    verify = as_text(check["verify"]) if check["verify"] else ""
    tests = check_text(check).removeprefix(verify).lstrip("\n")
    parts = [Part("Your tests", marks.tests, weights.tests, check["mutate"]["passed"], tests)]
    if verify or weights.implementation:
        name, passed = f"{assignment.module}.py", bool(verify) and check["verify"]["passed"]
        text = verify or f"No {name} was handed in."
        parts.append(Part(f"Your {name}", marks.implementation, weights.implementation, passed, text))
    lines = [
        f"{marks.points:g} of {maximum(weights):g} points. {'Passed' if marks.passed else 'Not passed'}.",
        *points_lines(marks, weights, assignment.module),
        *notes_lines(record["notes"]),
    ]
    return Grade("\n".join(lines), tuple(parts), marks.passed)


def grade(settings: Report, bundle: Path, folder: Path, results: Path) -> Grade:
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
    names = ", ".join(each.name for each in missing)
    said = f"\nThis platform forbids part of the sandbox. Graded without these protections: {names}."
    return replace(result, summary=result.summary + said * bool(missing), protections=tuple(on))


def main(settings_file: Path, folder: Path, results: Path) -> None:
    settings, started = json.loads(settings_file.read_bytes()), time.monotonic()
    try:
        result = grade(settings, settings_file.parent, folder, results)
    except Exception:  # it may quote the assignment's files, so it goes to the instructor's log alone
        traceback.print_exc()
        result = failure("the grader failed")
    write_atomic(results, WRITERS[settings["platform"]](replace(result, seconds=time.monotonic() - started)))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))

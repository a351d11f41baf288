"""headcheck grade"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcheck.cli import common
from headcheck.support.errors import HarnessError, UsageError

if TYPE_CHECKING:
    from headcheck.course.assignment import Assignment
    from headcheck.course.options import Options
    from headcheck.grading.overrides import Override
    from headcheck.grading.roster import Student
    from headcheck.grading.rows import Row
    from headcheck.grading.store import Store

EXAMPLE = """
headcheck grade submissions.zip --out grades --roster roster.csv
headcheck grade submissions.zip --out grades --only student-07
"""


def _due(text: str) -> datetime:
    from headcheck.grading.tables import parse_moment

    try:
        return parse_moment(text, day_ends=True)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(f"{text!r}: {problem}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        type=Path,
        metavar="CLASS",
        help="a folder or zip: plain, or from Canvas, Moodle or Gradescope",
    )
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="for the results; a second run resumes the first",
    )
    common.add_assignment(parser)
    add("--roster", type=Path, metavar="CSV", help="the class list, to show missing work and fill in ids")
    add("--due", type=_due, metavar="TIME", help="work submitted after this is shown as late")
    add("--overrides", type=Path, metavar="CSV", help="your own decisions (default: DIR/overrides.csv)")
    add("--column", metavar="TITLE", help="the assignment's column in Canvas (default: its name)")
    text = "how much the feedback says of survivors, up to what the assignment allows"
    add("--hints", choices=("none", "function", "symptom", "witness"), help=text)
    add("--only", metavar="NAME", help="replay one recorded grade and compare; changes no grade")
    add("--allow-uncontained", action="store_true", help="go on even where a protection is missing")
    common.add_executor(parser)
    # A replay's seed is the recorded one, and the reports in DIR are the only cache.
    parser.set_defaults(seed=None, profile="default", no_cache=True)


def run(arguments: argparse.Namespace) -> int:
    from headcheck.course.assignment import load_assignment
    from headcheck.grading.grader import class_policy
    from headcheck.grading.intake import open_class
    from headcheck.grading.overrides import read_overrides
    from headcheck.grading.roster import enrol, read_roster
    from headcheck.grading.store import Store, open_store

    assignment = load_assignment(arguments.assignment)
    store = Store(arguments.out)
    sheets = [path for path in (arguments.roster, arguments.overrides) if path]
    store.require_apart_from([arguments.source, *sheets])
    roster = read_roster(arguments.roster) if arguments.roster else None
    ours = frozenset(path.resolve() for path in (store.folder, *sheets))
    with open_class(arguments.source, assignment.module, skip=ours) as found:
        students, notes = enrol(found.submissions, roster, arguments.due)
        decisions = arguments.overrides or (store.overrides if store.overrides.exists() else None)
        overrides = read_overrides(decisions, students) if decisions else {}
        _say(f"{assignment.name}: {len(found.submissions)} found in {arguments.source} ({found.shape})")
        protections = _protections(arguments.allow_uncontained)
        policy = class_policy(assignment, [arguments.source, store.folder, *sheets], protections)
        options = dataclasses.replace(common.options_from(arguments, assignment), policy=policy)
        with open_store(store.folder):
            if arguments.only is not None:
                return _replay(arguments, assignment, options, store, students, overrides)
            return _grade(arguments, assignment, options, store, students, overrides, found.notes + notes)


def _say(text: str) -> None:
    from headcheck.support.reporting.markup import printable

    print(printable(text), flush=True)


def _protections(go_on: bool) -> list[str]:
    from headcheck import sandbox

    found = sandbox.available()
    on, missing = [p.name for p in found if p.on], [p for p in found if not p.on]
    _say(f"Protections on: {', '.join(on) or 'none'}")
    for protection in missing:
        _say(f"Protection MISSING: {protection.name}: {protection.detail}")
    if missing and not go_on:
        raise UsageError(
            f"student code would run without these protections: {', '.join(p.name for p in missing)}. "
            "Grade on Linux 5.13 or newer, or add --allow-uncontained if you trust the code."
        )
    return on


def _line(row: Row, width: int) -> str:
    points = "no grade" if row.points is None else f"{row.points:g} points"
    facts = [f"score {row.marks.score:.2f}" if row.marks and row.status == "graded" else row.status]
    facts += ["passed"] * bool(row.passed) + ["late"] * row.student.late + ["override"] * bool(row.override)
    return f"  {row.student.name:<{width}}  {points:>12}  {', '.join(facts)}"


def _grade(
    arguments: argparse.Namespace,
    assignment: Assignment,
    options: Options,
    store: Store,
    students: list[Student],
    overrides: dict[str, Override],
    notes: list[str],
) -> int:
    from headcheck.grading.grader import grader_for
    from headcheck.grading.run import grade_class, publish
    from headcheck.support.names import listed
    from headcheck.support.progress import Progress

    if arguments.overrides is None:
        store.offer_overrides()
    progress, width = options.progress, min(40, max(len(student.name) for student in students))
    finished = {}
    with common.executor_from(arguments) as executor:
        threads = -(-executor.slots // sum(student.submission is not None for student in students))
        options = dataclasses.replace(options, seed=arguments.seed or 0, threads=threads, progress=Progress())
        grader = grader_for(assignment, executor, options)
        progress.stage("Grading", len(students))
        with contextlib.closing(grade_class(students, overrides, grader, store, executor.slots)) as results:
            for done in results:
                finished[done.row.student.name] = done
                progress.clear()
                _say(_line(done.row, width))
                progress.step()
    progress.clear()

    rows = [finished[student.name].row for student in students]
    if gone := store.strangers([student.name for student in students if student.submission]):
        notes.append(
            f"Graded here before, but not in this class, and so in no gradebook file: {listed(gone)}."
        )
    most = assignment.points.tests + assignment.points.implementation
    if over := [row.student.name for row in rows if (row.points or 0) > most]:
        notes.append(f"An override gives more than the {most:g} points of the assignment to {listed(over)}.")
    publish(rows, grader, store, arguments.column or assignment.name, notes)

    counts = Counter(row.status for row in rows)
    counts_said = [f"{counts['graded']} graded", f"{sum(row.passed is True for row in rows)} passed"]
    counts_said += [f"{counts[status]} {status}" for status in ("missing", "refused") if counts[status]]
    _say(f"\n{', '.join(counts_said)}.")
    if reused := sum(done.reused for done in finished.values()):
        _say(f"{reused} kept from an earlier run.")
    for changed, count in Counter(done.changed for done in finished.values() if done.changed).items():
        _say(f"{count} graded again, for a change in: {', '.join(changed)}.")
    for note in [*(f"{row.student.name}: {row.problem}" for row in rows if row.problem), *notes]:
        _say(f"Look at: {note}")
    _say(f"In {store.folder}: index.html, grades.csv, canvas.csv, moodle.csv, feedback/ and reports/")
    ungraded = [row for row in rows if row.points is None]
    if failed := [row.student.name for row in ungraded if row.status == "error"]:
        raise HarnessError(
            f"headcheck failed on {listed(failed)}, left blank. The same command retries only those."
        )
    return 1 if ungraded else 0


def _replay(
    arguments: argparse.Namespace,
    assignment: Assignment,
    options: Options,
    store: Store,
    students: list[Student],
    overrides: dict[str, Override],
) -> int:
    from headcheck.grading.feedback import feedback
    from headcheck.grading.grader import grader_for
    from headcheck.grading.overrides import Directory
    from headcheck.grading.replay import changed_conditions, changed_verdicts
    from headcheck.grading.run import examine, settle
    from headcheck.support.files import write_json

    student = Directory(students).find(arguments.only, "--only")
    if student.submission is None:
        raise UsageError(f"--only: {student.name} has no submission in {arguments.source}")
    recorded = store.recorded(student.name)
    inputs = recorded["inputs"] if recorded else {"seed": 0}
    chosen = {key: getattr(arguments, key) for key in ("seed", "timeout", "hints")}
    settings: dict[str, Any] = {
        key: inputs.get(key) if value is None else value for key, value in chosen.items()
    }
    with common.executor_from(arguments) as executor:
        options = dataclasses.replace(options, **settings)
        grader = grader_for(assignment, executor, options)
        replayed = examine(student.submission, grader, store.scratch)
    options.progress.clear()
    if replayed["status"] == "error":
        raise HarnessError(replayed["error"])
    row, replayed = settle(student, replayed, grader, overrides.get(student.name))
    write_json(store.replay(student.name), replayed)
    details = grader.render(replayed["check"]) if replayed["check"] else ""
    _say("\n" + feedback(row, details, grader.weights, grader.title, grader.module))
    _say(f"Replayed with seed {options.seed}, into {store.replay(student.name)}. No grade was changed.")
    if not (recorded and recorded["check"] and replayed["check"]):
        _say(
            "There is no recorded grade to compare it with." if replayed["check"] else "Nothing could be run."
        )
        return 0 if replayed["check"] else 1
    for line in changed_conditions(recorded, replayed):
        _say(f"Not as recorded: {line}.")
    differences = changed_verdicts(recorded, replayed)
    comparison = "DIFFER from" if differences else "are the same as"
    _say(f"The verdicts {comparison} those of {recorded['graded_at']}.")
    for line in differences:
        _say(f"  {line}")
    if recorded["points"] != replayed["points"]:
        _say(f"The points were {recorded['points']:g}, and would now be {replayed['points']:g}.")
    return 1 if differences else 0

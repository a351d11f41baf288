"""Open a class with its roster and overrides, then grade all of it or replay one grade."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from headcheck.course.assignment import Assignment
from headcheck.course.marks import Document, maximum
from headcheck.course.options import Options
from headcheck.engine.model import Executor
from headcheck.grading.grader import class_policy, grader_for, protections_here
from headcheck.grading.intake import Shape, open_class
from headcheck.grading.notices import class_notes
from headcheck.grading.overrides import Directory, Override, read_overrides
from headcheck.grading.people import Student
from headcheck.grading.report import ClassReport, ReplayReport, student_cells, student_fields
from headcheck.grading.roster import enrol, read_roster
from headcheck.grading.run import changed_inputs, examine, feedback_for, grade_class, publish, settle
from headcheck.grading.store import Store, open_store
from headcheck.grading.tables import DATE_ORDERS, parse_moment
from headcheck.sandbox import Policy
from headcheck.support.choices import require_choice
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.files import write_json
from headcheck.support.progress import Progress
from headcheck.support.reporting import heading


def _verdicts(check: Document) -> dict[str, str]:
    mutate, verify = check["mutate"], check["verify"] or {"properties": []}
    return {
        "score": f"{mutate['score']:.4g}",
        "passed": "yes" if check["passed"] else "no",
        **{f"mutant {mutant['id']}": mutant["status"] for mutant in mutate["mutants"]},
        **{f"test {test['id']}": "counted" if test["valid"] else "dropped" for test in mutate["tests"]},
        **{f"property {found['name']}": found["status"] for found in verify["properties"]},
    }


def changed_verdicts(recorded: Document, replayed: Document) -> list[str]:
    """A line for each verdict that differs between two reports."""
    old, new = _verdicts(recorded["check"]), _verdicts(replayed["check"])
    return [
        f"{what}: was {old.get(what, 'absent')}, is now {new.get(what, 'absent')}"
        for what in old | new
        if old.get(what) != new.get(what)
    ]


def changed_conditions(recorded: Document, replayed: Document) -> list[str]:
    """A line for each way in which the replay is not the recorded run."""
    lines = []
    for key in changed_inputs(recorded, replayed):
        old, new = recorded["inputs"].get(key), replayed["inputs"][key]
        if key == "versions":
            lines += [
                f"{name} was {old.get(name, 'absent')}, and is {new.get(name, 'absent')} here"
                for name in old | new
                if old.get(name) != new.get(name)
            ]
        elif key == "files":
            lines.append("the submission's files have changed")
        elif key in ("assignment", "wording"):
            lines.append(f"the {key} has changed")
        else:
            old, new = (", ".join(v) or "none" if isinstance(v, list) else v for v in (old, new))
            lines.append(f"{key}: was {old}, is now {new}")
    return lines


@dataclass(frozen=True)
class OpenClass:
    """A class whose download is open, and whose output folder is locked."""

    assignment: Assignment
    store: Store
    shape: Shape
    students: list[Student]
    overrides: dict[str, Override]
    notes: list[str]
    policy: Policy | None
    tell: Callable[[str], object]

    def grade(self, executor: Executor, options: Options, column: str | None = None) -> ClassReport:
        """Grade everyone whose recorded grade no longer holds, and write the class's files."""
        assignment, students, progress = self.assignment, self.students, options.progress
        threads = -(-executor.slots // sum(student.submission is not None for student in students))
        options = dataclasses.replace(options, policy=self.policy, threads=threads, progress=Progress())
        grader, finished = grader_for(assignment, executor, options), {}
        width = min(40, max(len(student.name) for student in students))
        progress.stage("Grading", len(students))
        with contextlib.closing(
            grade_class(students, self.overrides, grader, self.store, executor.slots)
        ) as results:
            for done in results:
                finished[done.row.student.name] = done
                name, points, facts = student_cells(student_fields(done.row))
                progress.clear()
                self.tell(f"  {name:<{width}}  {points:>12}  {facts}")
                progress.step()

        rows = [finished[student.name].row for student in students]
        notes = self.notes + class_notes(
            rows, self.shape, assignment.points, assignment.handed_in_as, self.store
        )
        publish(rows, grader, self.store, column or assignment.name, notes)
        regraded = Counter(done.changed for done in finished.values() if done.changed)
        return ClassReport(
            heading("class", all(row.points is not None for row in rows), assignment=assignment.name)
            | {
                "seed": options.seed,
                "out": str(self.store.folder),
                "shape": self.shape,
                "protections": grader.inputs["protections"],
                "max_points": maximum(assignment.points),
                "students": list(map(student_fields, rows)),
                "reused": sum(done.reused for done in finished.values()),
                "regraded": [{"inputs": list(inputs), "count": count} for inputs, count in regraded.items()],
                "notes": notes,
            }
        )

    def replay(self, name: str, executor: Executor, options: Options, seed: int | None) -> ReplayReport:
        """Grade one student again, with the recorded seed, timeout and hints unless others are given."""
        directory = Directory(self.students)
        student = next(iter(directory.members(name)), None) or directory.find(name, "--only")
        if student.submission is None:
            raise UsageError(f"--only: {student.name} has no submission")
        recorded = self.store.recorded(student.name)
        inputs: dict[str, Any] = recorded["inputs"] if recorded else {"seed": 0}
        options = dataclasses.replace(
            options,
            policy=self.policy,
            seed=inputs["seed"] if seed is None else seed,
            timeout=options.timeout or inputs.get("timeout"),
            hints=options.hints or inputs.get("hints"),
        )
        grader = grader_for(self.assignment, executor, options)
        replayed = examine(student.submission, grader, self.store.scratch)
        if replayed["status"] == "error":
            raise HarnessError(replayed["error"])
        row, replayed = settle(student, replayed, grader, self.overrides.get(student.name))
        write_json(self.store.replay(student.name), replayed)
        earlier = recorded if recorded and recorded["check"] and replayed["check"] else None
        differences = changed_verdicts(earlier, replayed) if earlier else []
        return ReplayReport(
            heading("replay", bool(replayed["check"]) and not differences, assignment=self.assignment.name)
            | {
                "seed": options.seed,
                "submission": student.name,
                "file": str(self.store.replay(student.name)),
                "points": row.points,
                "feedback": feedback_for(row, replayed["check"], grader),
                "recorded_at": earlier and earlier["graded_at"],
                "recorded_points": earlier and earlier["points"],
                "changed_conditions": changed_conditions(earlier, replayed) if earlier else [],
                "changed_verdicts": differences,
            }
        )


def _deadline(due: str | None, order: str | None) -> datetime | None:
    require_choice("date_order", order, DATE_ORDERS)
    try:
        return None if due is None else parse_moment(due, day_ends=True, order=order)
    except ValueError as problem:
        raise UsageError(f"--due {due!r}: {problem}") from None


@contextlib.contextmanager
def opened(
    source: Path,
    out: Path,
    assignment: Assignment,
    chosen: dict[str, Any],
    allow_uncontained: bool,
    tell: Callable[[str], object],
) -> Iterator[OpenClass]:
    """The class at `source`. All its inputs are read, and refused if bad, before anything is written.

    `chosen` has the keywords `roster`, `overrides`, `due` and `date_order` of `headcheck.api.grade`.
    """
    roster, overrides = (chosen[key] and Path(chosen[key]) for key in ("roster", "overrides"))
    due = _deadline(chosen["due"], chosen["date_order"])
    store, sheets = Store(out), [path for path in (roster, overrides) if path]
    store.require_apart_from([source, *sheets])
    entries = read_roster(roster, chosen["date_order"]) if roster else None
    ids = {entry.person.canvas_id or entry.person.student_id for entry in entries or ()}
    ours = frozenset(path.resolve() for path in (out, *sheets))
    names = [assignment.module]
    if assignment.repository:
        names = [Path(entry).stem for entry in assignment.repository.layout.student_files]
    with open_class(source, names, ours, ids) as found:
        students, notes = enrol(found.submissions, entries, due)
        sheet = overrides or (store.overrides if store.overrides.exists() else None)
        decisions, unread = read_overrides(sheet, students) if sheet else ({}, [])
        tell(f"{assignment.name}: {len(found.submissions)} found in {source} ({found.shape})")
        policy = class_policy(assignment, [source, out, *sheets], protections_here(tell, allow_uncontained))
        with open_store(out) as store:
            if overrides is None:
                store.offer_overrides()
            notes = found.notes + notes + unread
            yield OpenClass(assignment, store, found.shape, students, decisions, notes, policy, tell)

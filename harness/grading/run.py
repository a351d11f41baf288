"""Grading a class: each submission on its own, recorded as soon as it ends, and never graded twice."""

import json
import tempfile
import threading
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from headcheck.course.assignment import Points
from headcheck.grading.feedback import feedback
from headcheck.grading.gradebook import canvas_csv, grades_csv, moodle_csv
from headcheck.grading.intake import Submission
from headcheck.grading.overrides import Override
from headcheck.grading.page import Pitfall, class_page
from headcheck.grading.points import Marks, Report, mark, maximum
from headcheck.grading.roster import Student
from headcheck.grading.rows import Row, row_of
from headcheck.grading.store import CLASS_FILES, REPORT_VERSION, Store, update
from headcheck.grading.unpack import Refused, unpack
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.names import printable

MAIN_VERSIONS = ("headcheck", "python", "pytest", "hypothesis", "numpy", "torch")


@dataclass(frozen=True)
class Grader:
    """An assignment, and the engine set up to check folders against it."""

    title: str
    module: str
    weights: Points
    pitfalls: list[Pitfall]
    inputs: (
        Report  # all but the files that a check report depends on: a recorded one is reused if they are equal
    )
    check: Callable[[Path], Report]
    render: Callable[[Report], str]


@dataclass(frozen=True)
class Finished:
    row: Row
    reused: bool = False
    changed: tuple[str, ...] = ()  # the inputs that made an earlier grade stale


def examine(submission: Submission, grader: Grader, scratch: Path, earlier: Report | None = None) -> Report:
    """The submission's report, less its points. The tests run unless `earlier` records the same run."""
    record: Report = {
        "format": "headcheck.grade",
        "version": REPORT_VERSION,
        "submission": submission.name,
        "status": "graded",
        "error": None,
        "notes": [],
        "incomplete": False,
        "graded_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "inputs": {**grader.inputs, "files": None},
        "files": [],
        "check": None,
    }
    try:
        work = unpack(submission.folder, grader.module)
        record.update(notes=work.notes, incomplete=work.incomplete, files=sorted(map(str, work.files)))
        record["inputs"]["files"] = work.digest
        if earlier and earlier["check"] and earlier["inputs"] == record["inputs"]:
            return {**record, "check": earlier["check"], "graded_at": earlier["graded_at"]}
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            work.write(Path(folder))
            del work
            check = grader.check(Path(folder))
        if failed := [m["id"] for m in check["mutate"]["mutants"] if m["graded"] and m["status"] == "error"]:
            raise HarnessError(f"no verdict on {', '.join(failed)}")
        return {**record, "check": check}
    except (Refused, UsageError) as error:
        return {**record, "status": "refused", "error": printable(str(error))}
    except Exception as error:  # whatever went wrong here, the rest of the class is still graded
        cause = str(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
        return {**record, "status": "error", "error": printable(" ".join(cause.split()))}


def settle(student: Student, record: Report, grader: Grader, override: Override | None) -> tuple[Row, Report]:
    """The student's row, and their report with its points. This part is cheap, and is redone on every run."""
    marks = mark(record["check"], grader.weights) if record["check"] else None
    row = row_of(student, record, override, marks)
    grade = {
        "score": marks and marks.score,
        "passed": row.passed,
        "points": row.points,
        "max_points": maximum(grader.weights),
        "late": student.late,
        "marks": marks and asdict(marks),
        "override": override and asdict(override),
    }
    return row, {**{k: v for k, v in record.items() if k != "check"}, **grade, "check": record["check"]}


def changed_inputs(old: Report, new: Report) -> tuple[str, ...]:
    return tuple(key for key in new["inputs"] if old["inputs"].get(key) != new["inputs"][key])


def grade_class(
    students: list[Student], overrides: dict[str, Override], grader: Grader, store: Store, jobs: int
) -> Generator[Finished, None, None]:
    """Each student's result as it is ready, with their report and feedback already on disk.

    Only `jobs` submissions are open at a time. Once the iterator is closed nothing more is written, so a run
    that the engine's shutdown cuts short is never recorded.
    """
    closed, writing = threading.Event(), threading.Lock()
    all_matched = all(student.enrolled is not False for student in students)

    def grade(student: Student) -> Finished:
        override, texts, details = overrides.get(student.name), {}, ""
        if student.submission is None:
            done = Finished(Row(student, "missing", Marks() if all_matched else None, override))
        else:
            earlier = store.recorded(student.name)
            record = examine(student.submission, grader, store.scratch, earlier)
            row, record = settle(student, record, grader, override)
            done = Finished(row)
            if record["check"]:
                details = grader.render(record["check"])
                if earlier and earlier["check"]:
                    done = Finished(row, record["check"] is earlier["check"], changed_inputs(earlier, record))
            texts[store.report(student.name)] = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
        texts[store.feedback(student.name)] = feedback(
            done.row, details, grader.weights, grader.title, grader.module
        )
        with writing:
            if not closed.is_set():
                for path, text in texts.items():
                    update(path, text)
        return done

    waiting = iter(students)
    running: set[Future[Finished]] = set()
    pool = ThreadPoolExecutor(jobs, thread_name_prefix="grade")
    try:
        while running := running | {pool.submit(grade, s) for s in islice(waiting, jobs - len(running))}:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                yield future.result()
    finally:
        with writing:
            closed.set()
        pool.shutdown(wait=False, cancel_futures=True)


def publish(rows: list[Row], grader: Grader, store: Store, column: str, notes: list[str]) -> None:
    """Write the files about the whole class."""
    inputs, most = grader.inputs, maximum(grader.weights)
    versions = ", ".join(
        f"{name} {version}" for name, version in inputs["versions"].items() if name in MAIN_VERSIONS
    )
    footer = f"Seed {inputs['seed']}. {versions}. Protections: {', '.join(inputs['protections']) or 'none'}."
    page = class_page(grader.title, rows, grader.pitfalls, most, notes, footer)
    texts = grades_csv(rows, most), canvas_csv(rows, column), moodle_csv(rows), page
    for name, text in zip(CLASS_FILES, texts, strict=True):
        update(store.folder / name, text)

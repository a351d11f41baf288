"""Grade each submission on its own, record it as soon as it ends, and never grade it twice."""

import contextvars
import json
import tempfile
import threading
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from headcheck.course.handin.draft import write_files
from headcheck.course.marks import Document, Marks, mark, maximum
from headcheck.course.patches import Curated
from headcheck.course.points import Points
from headcheck.course.repository import RepositoryLayout
from headcheck.grading.feedback import feedback
from headcheck.grading.gradebook import canvas_csv, grades_csv, moodle_csv
from headcheck.grading.overrides import Override
from headcheck.grading.page import class_page
from headcheck.grading.people import Student, Submission
from headcheck.grading.rows import GradeRow, row_of, withheld
from headcheck.grading.store import CLASS_FILES, REPORT_VERSION, Store
from headcheck.grading.unpack import Unopenable, unpack
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.names import printable

MAIN_VERSIONS = ("headcheck", "python", "pytest", "hypothesis", "numpy", "torch")


@dataclass(frozen=True)
class Grader:
    """An assignment, and the engine set up to check folders against it."""

    title: str
    module: str
    weights: Points
    pitfalls: list[Curated]
    inputs: Document  # all but the files that a check depends on; a recorded one is reused if they are equal
    check: Callable[[Path], Document]
    render: Callable[[Document], str]
    layout: RepositoryLayout | None = None  # of a repository


@dataclass(frozen=True)
class GradedStudent:
    """One student's row, and whether their tests had to run."""

    row: GradeRow
    reused: bool = False
    changed: tuple[str, ...] = ()  # the inputs that made an earlier grade stale


def _with_check(record: Document, check: Document) -> Document:
    record = record | {"check": check}
    return record | {"status": "review"} if withheld(record) else record


def examine(
    submission: Submission, grader: Grader, scratch: Path, earlier: Document | None = None
) -> Document:
    """The submission's report, less its points. The tests run unless `earlier` records the same run."""
    record: Document = {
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
        work = unpack(submission.folder, grader.module, grader.layout)
        record.update(notes=work.notes, incomplete=work.incomplete, files=sorted(map(str, work.files)))
        record["inputs"]["files"] = work.digest
        if earlier and earlier["check"] and earlier["inputs"] == record["inputs"]:
            return _with_check(record | {"graded_at": earlier["graded_at"]}, earlier["check"])
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_files(work.files, Path(folder))
            del work
            check = grader.check(Path(folder))
        if failed := [m["id"] for m in check["mutate"]["mutants"] if m["graded"] and m["status"] == "error"]:
            raise HarnessError(f"no verdict on {', '.join(failed)}")
        return _with_check(record, check)
    except (Unopenable, UsageError) as error:
        return {**record, "status": "refused", "error": printable(str(error))}
    except Exception as error:  # whatever went wrong here, the rest of the class is still graded
        cause = str(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
        return {**record, "status": "error", "error": printable(" ".join(cause.split()))}


def settle(
    student: Student, record: Document, grader: Grader, override: Override | None
) -> tuple[GradeRow, Document]:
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


def changed_inputs(old: Document, new: Document) -> tuple[str, ...]:
    """The names of the inputs that differ between two records."""
    return tuple(key for key in new["inputs"] if old["inputs"].get(key) != new["inputs"][key])


def feedback_for(row: GradeRow, check: Document | None, grader: Grader) -> str:
    """The student's text file."""
    details = grader.render(check) if check else ""
    return feedback(row, check, details, grader.weights, grader.title)


def _grade_one(
    student: Student, override: Override | None, grader: Grader, store: Store, reuse: bool = True
) -> tuple[GradedStudent, dict[Path, str]]:
    """A student's result, and the files that record it."""
    if student.submission is None:
        row = GradeRow(student, "missing", None if student.unaccounted else Marks(), override)
        return GradedStudent(row), {store.feedback(student.name): feedback_for(row, None, grader)}
    earlier = store.recorded(student.name) if reuse else None
    record = examine(student.submission, grader, store.scratch, earlier)
    reused = bool(earlier and record["check"] and record["check"] is earlier["check"])
    try:
        row, record = settle(student, record, grader, override)
        text = feedback_for(row, record["check"], grader)
    except (LookupError, TypeError, AttributeError):
        if not reused:
            raise
        return _grade_one(student, override, grader, store, reuse=False)  # the stored report is damaged
    changed = changed_inputs(earlier, record) if earlier and earlier["check"] and record["check"] else ()
    stored = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
    return GradedStudent(row, reused, changed), {
        store.report(student.name): stored,
        store.feedback(student.name): text,
    }


def grade_class(
    students: list[Student], overrides: dict[str, Override], grader: Grader, store: Store, jobs: int
) -> Generator[GradedStudent, None, None]:
    """Each student's result as it is ready, with their report and feedback already on disk.

    Only `jobs` submissions are open at a time. Once the iterator is closed nothing more is written, so a run
    that the engine's shutdown cuts short is never recorded.
    """
    closed, writing = threading.Event(), threading.Lock()

    def grade(student: Student) -> GradedStudent:
        done, texts = _grade_one(student, overrides.get(student.name), grader, store)
        with writing:
            if not closed.is_set():
                for path, text in texts.items():
                    store.write(path, text)
        return done

    waiting = iter(students)
    running: set[Future[GradedStudent]] = set()
    pool = ThreadPoolExecutor(jobs, thread_name_prefix="grade")

    def submit(student: Student) -> Future[GradedStudent]:
        return pool.submit(contextvars.copy_context().run, grade, student)  # with the user's --encoding

    try:
        while running := running | {submit(s) for s in islice(waiting, jobs - len(running))}:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                yield future.result()
    finally:
        with writing:
            closed.set()
        pool.shutdown(wait=False, cancel_futures=True)


def publish(rows: list[GradeRow], grader: Grader, store: Store, column: str, notes: list[str]) -> None:
    """Write the files about the whole class."""
    inputs, most = grader.inputs, maximum(grader.weights)
    versions = ", ".join(
        f"{name} {version}" for name, version in inputs["versions"].items() if name in MAIN_VERSIONS
    )
    footer = f"Seed {inputs['seed']}. {versions}. Protections: {', '.join(inputs['protections']) or 'none'}."
    page = class_page(grader.title, rows, grader.pitfalls, grader.weights, notes, footer)
    texts = grades_csv(rows, most), canvas_csv(rows, column), moodle_csv(rows), page
    for name, text in zip(CLASS_FILES, texts, strict=True):
        store.write(store.folder / name, text)

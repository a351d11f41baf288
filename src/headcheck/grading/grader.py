"""Set the engine up for a class: containment, what a grade depends on, and the check of one folder."""

import dataclasses
import platform
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from headcheck import __version__, sandbox
from headcheck.course.assignment import Assignment
from headcheck.course.check import check_folder
from headcheck.course.documents import check_report
from headcheck.course.marks import Document
from headcheck.course.options import Options
from headcheck.engine.cache import digest, installed, own_digest, package_folder
from headcheck.engine.model import Executor
from headcheck.grading.feedback import check_text
from headcheck.grading.run import Grader
from headcheck.support.decoding import named_encoding
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.progress import Progress


def protections_here(tell: Callable[[str], object], allow_missing: bool) -> list[str]:
    """The names of the protections that this machine has. Unless allowed, one that is missing is refused."""
    found = sandbox.available()
    on, missing = [each.name for each in found if each.on], [each for each in found if not each.on]
    tell(f"Protections on: {', '.join(on) or 'none'}")
    for protection in missing:
        tell(f"Protection MISSING: {protection.name}: {protection.detail}")
    if missing and not allow_missing:
        raise UsageError(
            f"student code would run without these protections: {', '.join(p.name for p in missing)}. "
            f"{sandbox.cure(missing)} Or add --allow-uncontained if you trust the code."
        )
    return on


def class_policy(
    assignment: Assignment, secrets: list[Path], protections: list[str]
) -> sandbox.Policy | None:
    """One policy for the whole class, under which student code cannot read `secrets`."""
    hidden = [path.resolve() for path in secrets]
    needed = {
        "Python": Path(sys.prefix),
        "Python's library": Path(sys.base_prefix),
        "headcheck": package_folder("headcheck"),
    }
    for path in hidden:
        for what, place in needed.items():
            if place.resolve().is_relative_to(path):
                raise UsageError(
                    f"{path} must be hidden from student code, but holds {what}; use another folder"
                )
    if not protections:
        return None
    return sandbox.Policy(
        hidden=tuple(map(str, hidden)),
        memory_mib=assignment.limits.memory_mib,
        protections=frozenset(protections),
    )


def versions() -> dict[str, str]:
    """The version of every installed package, since a student's tests may import any of it."""
    folders = [name for name, _ in installed() if name.endswith(".dist-info")]
    found = (name.removesuffix(".dist-info").rpartition("-") for name in folders)
    packages = {name.lower(): version for name, _, version in found}
    ours = {"headcheck": f"{__version__}+{own_digest()[:12]}", "python": platform.python_version()}
    return ours | packages | ours


class Checker:
    """Checks one folder after another, and makes sure that a failure is the student's.

    A machine on which nothing imports looks like a class whose work is all broken. So before a whole suite
    or implementation earns nothing, a trivial one must be seen to run. Otherwise the failure is ours.
    """

    def __init__(self, assignment: Assignment, executor: Executor, options: Options) -> None:
        self._assignment, self._executor, self._options = assignment, executor, options
        module = assignment.module
        self._untried = {
            "mutate": ("test_control.py", f"import {module}\n\ndef test_control():\n    assert {module}\n"),
            "verify": (f"{module}.py", ""),
        }
        if assignment.repository:  # no import is tried ahead of its tests: a failed one is left for review
            self._untried = {}
        self._lock = threading.Lock()

    def __call__(self, folder: Path) -> Document:
        result = check_folder(folder, self._assignment, self._executor, self._options)
        report = check_report(result)
        for part in ("mutate", "verify"):
            if report[part] and report[part]["problem"]:
                self._control(part)
        faults = [group.mutant.id for group in result.findings if group.mutant]
        return report | {"for_the_instructor": {"faults": faults, "copies": list(result.unexplained)}}

    def _control(self, part: str) -> None:
        with self._lock:
            if part not in self._untried:
                return
            name, source = self._untried[part]
            options = dataclasses.replace(self._options, hints="none", progress=Progress())
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, name).write_text(source, "utf-8")
                result = check_folder(Path(folder), self._assignment, self._executor, options)
            if (found := check_report(result)[part])["problem"]:
                why = [found["problem"], *(test["reason"] for test in found.get("tests", [])[:1])]
                raise HarnessError(f"even a trivial {name} fails here: {'; '.join(dict.fromkeys(why))}")
            del self._untried[part]


def grader_for(assignment: Assignment, executor: Executor, options: Options) -> Grader:
    """The grader of this assignment, which runs on `executor`."""
    wording = [(m.id, m.held_out, m.title, m.function, m.symptom, m.hints) for m in assignment.mutants]
    return Grader(
        title=assignment.name,
        module=assignment.module,
        weights=assignment.points,
        pitfalls=list(assignment.mutants),
        inputs={
            "assignment": assignment.fingerprint,
            "seed": options.seed,
            "timeout": options.timeout,
            "hints": options.hints or assignment.hint_level,
            "wording": digest(wording, sorted(assignment.held_out_decoys)),
            "protections": sorted(options.policy.protections) if options.policy else [],
            "versions": versions(),
            **({"encoding": encoding} if (encoding := named_encoding()) else {}),
        },
        check=Checker(assignment, executor, options),
        render=check_text,
        layout=assignment.repository.layout if assignment.repository else None,
    )

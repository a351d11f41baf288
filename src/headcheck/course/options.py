"""What a caller may choose about a run, and how an assignment and those choices set up the engine."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from headcheck.course.assignment import Assignment
from headcheck.course.assignment_file import built_in
from headcheck.course.placing import in_repository, with_solution, without_own_code
from headcheck.course.repository import carried
from headcheck.course.snapshot import top_level_names
from headcheck.engine.cache import Cache, package_folder
from headcheck.engine.model import (
    TEXT_TABLES,
    Environment,
    Executor,
    Guard,
    Role,
    Settings,
    Suite,
)
from headcheck.engine.preloading import HEAVY, heavy_imports
from headcheck.engine.runner import Runner
from headcheck.properties.profiles import PROFILES
from headcheck.support.progress import Progress
from headcheck.support.pytest_settings import GRADED

if TYPE_CHECKING:
    from headcheck.sandbox import Policy


@dataclass(frozen=True)
class Options:
    """What a caller may choose about a run. `course.runs.options_for` builds it from plain values."""

    seed: int = 0
    profile: str = "default"
    hints: str | None = None  # None is the assignment's level
    matrix: bool = False
    all_mutants: bool = False  # run the ungraded ones too
    only: str | None = None  # one function, class or part to check
    timeout: float | None = None  # seconds for one test, in place of the assignment's
    policy: Policy | None = None  # contains student code; the assignment's answers are hidden as well
    threads: int | None = None  # runs at a time for one piece of work; None is all the executor's slots
    cache: Cache = field(default_factory=lambda: Cache(enabled=False))
    progress: Progress = field(default_factory=Progress)


def _hidden(assignment: Assignment, from_tests: bool) -> tuple[str, ...]:
    """The real paths that student code may not open.

    An implementation shares its process with the properties, which must be able to load their oracles.
    """
    impl, properties = package_folder("headcheck.impl"), package_folder("headcheck.properties")
    paths = [*assignment.answers, package_folder("headcheck.mutants"), Cache().folder]
    paths += [impl / "fast", *(impl / f"{name}.py" for name in built_in())]  # `fast` is a whole `pool`
    if from_tests:
        paths += [package_folder("headcheck.oracles"), *(properties / name for name in built_in())]
    if repository := assignment.repository:  # its tests are handed out, and its large files are read in place
        paths += [repository.root / name for name in repository.solution]
        paths += [repository.root / Path(name).parent / "__pycache__" for name in repository.solution]
    elif from_tests or not assignment.properties.resolve().is_relative_to(properties.resolve()):
        place = assignment.properties
        paths += [(place if place.is_dir() else place.parent) / name for name in assignment.suite.files]
    paths += filter(None, [assignment.held_out_properties])
    return tuple(dict.fromkeys(str(path.resolve()) for path in paths))


def runner_for(
    assignment: Assignment,
    executor: Executor,
    options: Options,
    suite: Suite,
    solution: dict[str, bytes] | None = None,
    student: Role | None = None,
) -> Runner:
    """Set the engine up to run a suite on the reference, or on `solution`."""
    subject = assignment.subject
    course = assignment.suites[-1].files
    ours = student != Role.TESTS and all(course.get(name) == suite.files.get(name) for name in suite.targets)
    if assignment.repository:
        suite = carried(suite) if getattr(executor, "remote", False) else suite
        suite, subject = in_repository(assignment, suite, solution, concealed=student == Role.TESTS)
    else:
        ours = ours and suite.files.keys() >= {*suite.targets}
        suite = suite if ours else without_own_code(assignment, suite)
        if solution is not None:
            suite, subject = with_solution(assignment, suite, solution)
    if solution is not None and ours:
        subject = dataclasses.replace(subject, banned=assignment.banned)

    hidden = {role: _hidden(assignment, from_tests=role == Role.TESTS) for role in Role}
    base = options.policy
    policies = {
        role: dataclasses.replace(base, hidden=base.hidden + paths, readable=assignment.suite.read_in_place)
        for role, paths in hidden.items()
        if base
    }
    others = tuple(item for item in assignment.public_modules.items() if item[0] != assignment.module)
    guard = student and Guard(
        student, assignment.importable, hidden[Role.TESTS], assignment.allowed, assignment.public, others
    )
    examples = PROFILES[options.profile] if ours else None
    settings = Settings(options.seed, examples, guard or None, policies.get(student) if student else None)
    limits = assignment.limits
    seconds = options.timeout or limits.test_seconds * max(1, (examples or 0) / PROFILES["default"])
    limits = dataclasses.replace(
        limits,
        test_seconds=seconds,
        suite_seconds=limits.suite_seconds * max(1, seconds / limits.test_seconds),
    )
    # A class shares one parent, which cannot wait to see what each suite calls for.
    preload = (*assignment.slow_imports, *TEXT_TABLES)
    if base is None:
        tests = (data.decode(errors="replace") for name, data in suite.files.items() if name.endswith(".py"))
        libraries = HEAVY.intersection(
            heavy_imports(tests, {assignment.module, *top_level_names(suite.files)})
        )
        preload = (*dict.fromkeys([*assignment.slow_imports, *sorted(libraries)]), *suite.text_tables)
    variables = (*assignment.variables, (GRADED, "1"))
    environment = Environment(preload, policies=tuple(policies.values()), variables=variables)
    return Runner(executor, environment, suite, subject, settings, limits)

"""An assignment's reference as the gate's target."""

from headcheck.course.assignment import Assignment, load_assignment
from headcheck.course.options import Options, runner_for
from headcheck.course.runs import names_properties
from headcheck.course.snapshot import take_suite
from headcheck.engine.cache import package_folder
from headcheck.engine.model import Executor, Role
from headcheck.engine.runner import Runner
from headcheck.gate.project.target import Target
from headcheck.gate.request import Request
from headcheck.gate.settings import Config
from headcheck.properties.profiles import PROFILES
from headcheck.support.choices import require_choice
from headcheck.support.errors import UsageError


def reference_target(request: Request, executor: Executor) -> Target:
    """The reference of the request's assignment, against its properties or the one suite given."""
    given = {"--since": request.since, "--config": request.config, "more than one SUITE": request.suite[1:]}
    for what, value in given.items():
        if value:
            raise UsageError(f"{what} is for a project: give --source")
    require_choice("profile", request.profile, PROFILES)
    assignment = load_assignment(request.assignment)
    path = request.suite[0] if request.suite else None
    own = path is None or (path.exists() and names_properties(path, assignment.properties))
    trusted = own or request.trusted
    if not (trusted or assignment.diff):
        raise UsageError("generated mutants show the reference's code, which this assignment keeps back")
    suite = assignment.suite if own or path is None else take_suite(path, assignment.module)
    options = Options(seed=request.seed, profile=request.profile, timeout=request.timeout)
    runner = runner_for(assignment, executor, options, suite, student=None if trusted else Role.TESTS)
    return reference(assignment, runner, own)


def reference(assignment: Assignment, runner: Runner, own: bool) -> Target:
    """An assignment's reference, with the suite of `runner`: its `own` properties, or other tests."""
    module, path = assignment.module, assignment.reference_path.resolve()
    built_in = path.parent == package_folder("headcheck.impl").resolve()
    files = {file: assignment.on_disk(file) for file, source in assignment.files.items() if source}
    root = path.parent.parent if built_in else path.parent
    if assignment.repository:
        root = path
    return Target(
        root,
        Config(repeats=1 if own else 3),
        runner.suite,
        runner.subject,
        runner.environment,
        {module: f"impl/{path.name}"} if built_in else assignment.bound(files),
        runner.settings,
        runner.limits,
        {} if own else assignment.decoy_variants,
        {module: f"headcheck.impl.{path.stem}"} if built_in else {},
    )

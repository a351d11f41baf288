"""The gate from request to verdict: find the target, plan the mutants, run them, apply the lists, judge."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from headcheck.engine import executors
from headcheck.engine.cache import Cache
from headcheck.engine.local import LocalExecutor
from headcheck.engine.model import Executor
from headcheck.engine.validity import Cause
from headcheck.gate.finding.depth import recursion_room
from headcheck.gate.finding.plan import generate, plan
from headcheck.gate.finding.selection import Selection, gone, select
from headcheck.gate.judging import gate
from headcheck.gate.judging.lists import Lists
from headcheck.gate.judging.matrix import credit_tests
from headcheck.gate.judging.timing import until
from headcheck.gate.project.layout import find_root
from headcheck.gate.project.target import Target, limits_for, project
from headcheck.gate.reporting.report import Entry, Gate, GateDocument, read_report, unloadable
from headcheck.gate.reporting.summary import interruption
from headcheck.gate.request import Request
from headcheck.gate.run import GateRun
from headcheck.gate.settings import Config, read_config
from headcheck.gate.writing.run import Writer
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.notes import note
from headcheck.support.progress import Progress


def _project(request: Request) -> Target:
    lists = [file for file in (request.baseline, request.equivalents) if file]
    outputs = [*request.outputs, *lists]
    found = project(request.source, request.suite, outputs, request.config, remote=bool(request.scheduler))
    return dataclasses.replace(
        found,
        settings=dataclasses.replace(found.settings, seed=request.seed),
        limits=limits_for(found.config, request.timeout),
    )


def find_target(request: Request, executor: Executor) -> Target:
    """The project that the request or the settings name; failing that, an assignment's reference."""
    if request.source or (
        request.assignment == "heads" and read_config(find_root([Path.cwd()]), request.config).source
    ):
        found = _project(request)
    else:
        from headcheck.gate.project.reference import reference_target

        found = reference_target(request, executor)
        if request.assignment == "heads":  # the default, so perhaps not what was meant
            note("mutating the reference of the `heads` assignment. For a project of your own, give --source")
    ignored = (*found.config.ignore_operators, *request.ignore_operators)
    return dataclasses.replace(found, config=dataclasses.replace(found.config, ignore_operators=ignored))


def _read_lists(request: Request, target: Target) -> Lists:
    config, root = target.config, target.root
    return Lists.read(
        request.equivalents or (root / config.equivalents if config.equivalents else None),
        request.baseline or (root / config.baseline if config.baseline else None),
        request.update_baseline,
    )


def _rule(request: Request, config: Config, lists: Lists) -> Gate:
    """What decides between passing and failing."""
    by_settings = request.fail_under is None and not request.only
    return {
        "fail_under": config.fail_under if by_settings else request.fail_under,
        "baseline": lists.baseline is not None,
        "allow_import_errors": request.allow_import_errors or config.allow_import_errors,
    }


@recursion_room()
def list_mutants(request: Request) -> list[Entry]:
    """The mutants that the request chooses. No test is run."""
    with executors.open_executor(1) as executor:
        target = find_target(request, executor)
    planned = plan(target, Cache(enabled=not request.no_cache))
    return [mutant.entry() for mutant in select(planned, Selection.of(request, target.config))]


def _carry_out(run: GateRun, request: Request, rule: Gate, writer: Writer | None) -> None:
    """Go through the stages that the request asks for."""
    tests = run.validate(request.update_baseline)
    if request.update_baseline and (broken := unloadable({"gate": rule, "tests": tests})):
        raise UsageError(
            "the baseline is not updated while a test file cannot be imported: it would accept all that "
            f"those tests kill. {broken[0]['id']} {broken[0]['reason']}. "
            "Mend that, or give --allow-import-errors"
        )
    if request.update_baseline and (ours := [test for test in tests if test.get("cause") == Cause.OURS]):
        raise HarnessError(
            "the baseline is not updated: it would accept all that a test kills which headcheck cannot run. "
            f"{ours[0]['id']} {ours[0]['reason']}. To go on without it, add --deselect to pytest-args"
        )
    run.hunt()
    if request.matrix:
        run.fill_matrix()
    if not request.no_explain:
        run.explain()
    if writer:
        run.write_tests(writer)


@recursion_room()
def run_gate(request: Request, progress: Progress) -> GateDocument:
    """Run the chosen mutants, and judge the result."""
    deadline = time.monotonic() + request.time_budget if request.time_budget else None
    cache = Cache(enabled=not request.no_cache)
    with (
        executors.open_executor(request.jobs, request.scheduler) as executor,
        contextlib.ExitStack() as stack,
    ):
        target = find_target(request, executor)
        lists = _read_lists(request, target)
        spared = frozenset(() if request.recheck_equivalents else lists.equivalents)
        selection = dataclasses.replace(Selection.of(request, target.config), spared=spared)
        rule = _rule(request, target.config, lists)
        writer = None
        if request.write_tests:
            writer = Writer(target, request.write_tests, request.allow_uncontained, progress)
        stack.callback(progress.clear)

        def warm_up() -> None:
            if isinstance(executor, LocalExecutor):
                executor.prepare(target.environment)

        progress.stage("Generating the mutants")
        generated = generate(target, cache, slow=warm_up)
        planned = [mutant for mutant in generated if not mutant.muted]
        if not planned and not request.since:
            raise UsageError(f"{', '.join(list(target.mutated.values())[:5])}: there is no code to mutate")
        lists = lists.following_renames(generated)
        run = GateRun(target, planned, selection, lists, executor, cache, progress)
        try:
            with until(deadline, executor):
                _carry_out(run, request, rule, writer)
        except KeyboardInterrupt:
            progress.clear()
            note(interruption(run.report(), resumes=cache.enabled))
            raise

    report, is_gone = run.report() | {"gate": rule}, gone(target, generated)
    if request.update_baseline:
        lists = lists.updated(report, generated, is_gone)
    gate.apply_lists(report, lists.equivalents, lists.accepted, is_gone)
    credit_tests(report)
    return gate.judge(report)


def merge_shards(files: Sequence[Path], fail_under: float | None) -> GateDocument:
    """Judge the shards' JSON reports as one run."""
    if not files:
        raise UsageError("--merge needs the report of each shard")
    report = gate.merge([(path, read_report(path)) for path in files])
    if fail_under is not None:
        report["gate"]["fail_under"] = fail_under
    credit_tests(report)
    return gate.judge(report)

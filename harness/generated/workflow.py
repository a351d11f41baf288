"""The gate from request to verdict: find the target, plan the mutants, run them, apply the lists, judge."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from headcheck.engine import executors
from headcheck.engine.cache import Cache
from headcheck.engine.local import LocalExecutor
from headcheck.engine.model import Executor
from headcheck.generated import gate, run
from headcheck.generated.layout import find_root
from headcheck.generated.lists import Lists
from headcheck.generated.plan import plan
from headcheck.generated.report import Entry, Report
from headcheck.generated.request import Request
from headcheck.generated.selection import Selection, gone, select
from headcheck.generated.settings import read_config
from headcheck.generated.target import Target, project
from headcheck.generated.writing.run import Writer
from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress


def find_target(request: Request, executor: Executor) -> Target:
    """The project that the request or the settings name; failing that, an assignment's reference."""
    if not request.source and not (
        request.assignment == "heads" and read_config(find_root([Path.cwd()]), request.config).source
    ):
        from headcheck.generated.reference import reference_target

        return reference_target(request, executor)
    lists = [file for file in (request.baseline, request.equivalents) if file]
    found = project(request.source, request.suite, [*request.outputs, *lists], request.config)
    return dataclasses.replace(
        found,
        settings=dataclasses.replace(found.settings, seed=request.seed),
        limits=dataclasses.replace(found.limits, test_seconds=request.timeout or found.limits.test_seconds),
    )


def _read_lists(request: Request, target: Target) -> Lists:
    config, root = target.config, target.root
    return Lists.read(
        request.equivalents or (root / config.equivalents if config.equivalents else None),
        request.baseline or (root / config.baseline if config.baseline else None),
        request.update_baseline,
    )


def list_mutants(request: Request) -> list[Entry]:
    """The mutants that the request chooses. No test is run."""
    with executors.open_executor(1) as executor:
        target = find_target(request, executor)
    planned = plan(target, Cache(enabled=not request.no_cache))
    return [mutant.entry() for mutant in select(planned, Selection.of(request, target.config))]


def run_gate(request: Request, progress: Progress) -> Report:
    """Run the chosen mutants, and judge the result."""
    cache = Cache(enabled=not request.no_cache)
    with executors.open_executor(request.jobs, request.scheduler) as executor:
        target = find_target(request, executor)
        lists = _read_lists(request, target)
        spared = frozenset(() if request.recheck_equivalents else lists.equivalents)
        selection = dataclasses.replace(Selection.of(request, target.config), spared=spared)

        writer = None
        if request.write_tests:
            writer = Writer(target, request.write_tests, request.allow_uncontained, progress)

        def warm_up() -> None:
            if isinstance(executor, LocalExecutor):
                executor.prepare(target.environment)

        planned = plan(target, cache, slow=warm_up)
        if not planned:
            raise UsageError(f"{', '.join(list(target.mutated.values())[:5])}: there is no code to mutate")
        try:
            report = run.run(target, planned, selection, executor, cache, progress, lists.has, writer)
        finally:
            progress.clear()

    is_gone = gone(target, planned)
    if request.update_baseline:
        lists = lists.updated(report, is_gone)
    gate.apply_lists(report, lists.equivalents, lists.accepted, is_gone)
    by_settings = request.fail_under is None and not request.only
    report["gate"] = {
        "fail_under": target.config.fail_under if by_settings else request.fail_under,
        "baseline": lists.baseline is not None,
    }
    return gate.judge(report)


def merge_shards(files: Sequence[Path], fail_under: float | None) -> Report:
    """Judge the shards' JSON reports as one run."""
    if not files:
        raise UsageError("--merge needs the report of each shard")
    report = gate.merge([(path, gate.read_report(path)) for path in files])
    if fail_under is not None:
        report["gate"]["fail_under"] = fail_under
    return gate.judge(report)

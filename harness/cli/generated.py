"""headcheck mutate --generated"""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from headcheck.cli import common
from headcheck.support.errors import UsageError

if TYPE_CHECKING:
    from headcheck.engine.model import Executor
    from headcheck.generated.report import Report
    from headcheck.generated.target import Target

EXAMPLE = "headcheck mutate --generated --source src --since origin/main --html mutants.html"
MAX_SHARDS = 1000
_OUTPUTS = ("json", "junit", "stryker", "html")


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not K/N, with K from 1 to N and N at most {MAX_SHARDS}"
        )
    return int(found[1]), int(found[2])


def _score(text: str) -> float:
    from headcheck.generated.settings import fraction

    try:
        return fraction(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "generated mutants", "Settings are also read from [tool.headcheck] in pyproject.toml."
    )
    add = group.add_argument
    add(
        "--generated",
        action="store_true",
        help="make the mutants from the source: mutmut's, and tensor faults",
    )
    options = [
        add(
            "--source",
            action="append",
            type=Path,
            metavar="PATH",
            help="mutate this file or folder of a project",
        ),
        add("--config", type=Path, metavar="FILE", help="read [tool.headcheck] from this TOML file instead"),
        add("--operators", choices=("mutmut", "tensor"), help="only these (default: both)"),
        add("--list", action="store_true", help="print the mutants and run nothing"),
        add("--show", action="append", metavar="ID", help="print this mutant's diff and run nothing"),
        add(
            "--only",
            action="append",
            metavar="ID",
            help="run this mutant afresh, or all of a module or function",
        ),
        add(
            "--since", metavar="REF", help="only changed lines, and what changed or deleted tests had killed"
        ),
        add("--shard", type=_shard, metavar="K/N", help="run part K of N"),
        add(
            "--merge",
            nargs="+",
            type=Path,
            metavar="JSON",
            help="judge the shards' --json reports as one run",
        ),
        add("--fail-under", type=_score, metavar="SCORE", help="such as 0.8 or 80%% (default: no survivor)"),
        add("--equivalents", type=Path, metavar="FILE", help="ids that no test can kill, each with a reason"),
        add(
            "--recheck-equivalents",
            action="store_true",
            help="run the whole suite on them, not only the tests that reach them",
        ),
        add("--baseline", type=Path, metavar="FILE", help="known survivors: fail only on others"),
        add("--update-baseline", action="store_true", help="write this run's survivors to the baseline"),
        add(
            "--no-explain",
            action="store_true",
            help="do not compare the survivors' calls with the original's",
        ),
        add("--junit", type=Path, metavar="FILE", help="also write JUnit XML"),
        add("--stryker", type=Path, metavar="FILE", help="also write JSON in Stryker's report schema"),
        add(
            "--html",
            type=Path,
            metavar="FILE",
            help="also write a page that shows the source with its mutants",
        ),
        add("--github", action="store_true", help="also print annotations and write the step summary"),
    ]
    parser.set_defaults(generated_options={option.dest: option.option_strings[0] for option in options})


def _given(arguments: argparse.Namespace, names: tuple[str, ...]) -> list[str]:
    values = ((name, getattr(arguments, name)) for name in names)
    return [
        f"--{name.replace('_', '-')}" for name, value in values if value is not None and value is not False
    ]


def is_wanted(arguments: argparse.Namespace) -> bool:
    if not arguments.generated and (given := _given(arguments, tuple(arguments.generated_options))):
        raise UsageError(f"{given[0]} needs --generated")
    return bool(arguments.generated)


def _check(arguments: argparse.Namespace) -> list[Path]:
    """Refuse what cannot work before any time is spent. Returns the files to be written."""
    if given := _given(arguments, ("hints", "matrix", "all_mutants")):
        raise UsageError(f"{given[0]} is for curated mutants: leave it out, or leave out --generated")
    clashes = {
        "merge": (
            "source",
            "operators",
            "list",
            "show",
            "only",
            "since",
            "shard",
            "equivalents",
            "recheck_equivalents",
            "baseline",
            "update_baseline",
        ),
        "list": ("since", "update_baseline", *_OUTPUTS),
        "show": ("since", "update_baseline", *_OUTPUTS),
        "update_baseline": ("shard",),
    }
    for name, others in clashes.items():
        if (one := _given(arguments, (name,))) and (other := _given(arguments, others)):
            raise UsageError(f"{one[0]} cannot be used with {other[0]}")
    outputs = {name: path for name in _OUTPUTS if (path := getattr(arguments, name))}
    read = [path for path in (arguments.baseline, arguments.equivalents, *(arguments.merge or ())) if path]
    common.check_outputs(read, **outputs)
    return list(outputs.values())


def _target(arguments: argparse.Namespace, executor: Executor, outputs: list[Path]) -> Target:
    from headcheck.cli.mutate import names_properties
    from headcheck.course.assignment import load_assignment
    from headcheck.course.options import runner_for
    from headcheck.course.snapshot import take_suite
    from headcheck.generated import target
    from headcheck.generated.layout import find_root
    from headcheck.generated.settings import read_config

    path: Path | None = arguments.suite
    if arguments.source or (
        arguments.assignment == "heads" and read_config(find_root([Path.cwd()]), arguments.config).source
    ):
        lists = [file for file in (arguments.baseline, arguments.equivalents) if file]
        found = target.project(
            arguments.source or [], [path] if path else [], [*outputs, *lists], arguments.config
        )
        limits = dataclasses.replace(
            found.limits, test_seconds=arguments.timeout or found.limits.test_seconds
        )
        return dataclasses.replace(
            found, settings=dataclasses.replace(found.settings, seed=arguments.seed), limits=limits
        )
    if given := _given(arguments, ("since", "config")):
        raise UsageError(f"{given[0]} is for a project: give --source")
    assignment = load_assignment(arguments.assignment)
    own = path is None or (path.exists() and names_properties(path, assignment.properties))
    trusted = own or arguments.trusted
    if not (trusted or assignment.diff):
        raise UsageError("generated mutants show the reference's code, which this assignment keeps back")
    suite = assignment.suite if own or path is None else take_suite(path, assignment.module)
    options = common.options_from(arguments, assignment)
    runner = runner_for(assignment, executor, options, suite, student=None if trusted else ".")
    return target.reference(assignment, runner, own)


def _publish(report: Report, arguments: argparse.Namespace, root: Path) -> int:
    from headcheck.generated.reports import github, junit, page, stryker, text
    from headcheck.generated.snapshot import git
    from headcheck.support.files import write_atomic, write_json

    try:
        sys.stdout.write(text.render(report))
        if arguments.github:
            folder = os.fsdecode(git(root, "rev-parse", "--show-prefix") or b"").strip()
            sys.stdout.write(github.annotations(report, folder))
    finally:
        if arguments.json:
            write_json(arguments.json, report)
        for path, render in (
            (arguments.junit, junit.render),
            (arguments.stryker, stryker.render),
            (arguments.html, page.render),
        ):
            if path:
                write_atomic(path, render(report))
    if arguments.github and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(github.summary(report))
        except OSError as error:
            raise UsageError(f"{summary}: the step summary cannot be written: {error.strerror}") from None
    return 0 if report["passed"] else 1


def _merge(arguments: argparse.Namespace) -> int:
    from headcheck.generated import gate

    report = gate.merge([(path, gate.read_report(path)) for path in arguments.merge])
    if arguments.fail_under is not None:
        report["gate"]["fail_under"] = arguments.fail_under
    return _publish(gate.judge(report), arguments, Path.cwd())


def run(arguments: argparse.Namespace) -> int:
    outputs = _check(arguments)
    if arguments.merge:
        return _merge(arguments)

    from headcheck.engine.cache import Cache
    from headcheck.engine.local import LocalExecutor
    from headcheck.generated import gate, lists, run
    from headcheck.generated.plan import plan
    from headcheck.generated.report import place
    from headcheck.generated.reports import text
    from headcheck.support.progress import StderrProgress
    from headcheck.support.reporting.markup import printable

    cache, progress = Cache(enabled=not arguments.no_cache), StderrProgress()
    with common.executor_from(arguments) as executor:
        target = _target(arguments, executor, outputs)
        config = target.config
        listed = lists.Lists.read(
            arguments.equivalents or (target.root / config.equivalents if config.equivalents else None),
            arguments.baseline or (target.root / config.baseline if config.baseline else None),
            arguments.update_baseline,
        )
        origins = (arguments.operators,) if arguments.operators else config.operators
        only = (*(arguments.only or ()), *(arguments.show or ()))
        spared = frozenset(() if arguments.recheck_equivalents else listed.equivalents)
        selection = run.Selection(
            origins, only, arguments.since, arguments.shard, not arguments.no_explain, spared
        )

        def warm_up() -> None:
            if isinstance(executor, LocalExecutor) and not (arguments.list or arguments.show):
                executor.prepare(target.environment)

        planned = plan(target, cache, slow=warm_up)
        if arguments.list or arguments.show:
            for entry in (mutant.entry() for mutant in run.select(planned, selection)):
                line = f"{place(entry)}  {entry['operator']}  {lists.baseline_line(entry)}"
                print(text.change(entry) if arguments.show else printable(line))
            return 0
        if not planned:
            raise UsageError(f"{', '.join(list(target.mutated.values())[:5])}: there is no code to mutate")
        try:
            report = run.run(target, planned, selection, executor, cache, progress, listed.has)
        finally:
            progress.clear()

    is_gone = run.gone(target, planned)
    if arguments.update_baseline:
        listed = listed.updated(report, is_gone)
    gate.apply_lists(report, listed.equivalents, listed.accepted, is_gone)
    threshold = config.fail_under if arguments.fail_under is None and not only else arguments.fail_under
    report["gate"] = {"fail_under": threshold, "baseline": listed.baseline is not None}
    return _publish(gate.judge(report), arguments, target.root)

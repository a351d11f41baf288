"""Gate a project's tests on mutants that are generated from its source."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from headcheck.support.decoding import using_encoding
from headcheck.support.progress import Progress

if TYPE_CHECKING:
    from headcheck.gate.reporting.rendering import GateReport, MutantList

File: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = File | Sequence[File]


def gate(
    suite: Files | None = None,
    *,
    source: Files | None = None,
    config: File | None = None,
    assignment: File = "heads",
    trusted: bool = False,
    profile: str = "default",
    operators: str | Sequence[str] | None = None,
    ignore_operators: str | Sequence[str] | None = None,
    only: str | Sequence[str] | None = None,
    since: str | None = None,
    shard: str | tuple[int, int] | None = None,
    fail_under: float | str | None = None,
    equivalents: File | None = None,
    recheck_equivalents: bool = False,
    baseline: File | None = None,
    update_baseline: bool = False,
    allow_import_errors: bool = False,
    quick: bool = False,
    matrix: bool = False,
    time_budget: float | str | None = None,
    no_explain: bool = False,
    write_tests: File | None = None,
    allow_uncontained: bool = False,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    no_cache: bool = False,
    outputs: Files | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> GateReport:
    """Which generated mutants survive these tests? As `headcheck mutate --generated`.

        report = gate(source="src", since="origin/main")
        assert report, str(report)

    `source` names the files and folders to mutate, and `suite` the tests. Both default to `[tool.headcheck]`
    of the project at the working directory; with no source at all, `assignment`'s reference is mutated.
    The other keywords are the command's flags. `outputs` names files within the project that the caller
    will write, which are then not copied for the tests.

    `write_tests` names a folder for proven tests that kill the survivors, and each survivor's `written` field
    then names its test. That runs the project's code on new inputs, in a sandbox; where the machine lacks
    one, it needs `allow_uncontained`.

    Beside the usual formats, the report renders as "stryker" and as "github" (annotations).
    """
    given = dict(locals())
    from headcheck.gate.reporting.rendering import GateReport
    from headcheck.gate.request import Request
    from headcheck.gate.workflow import run_gate

    with using_encoding(encoding):
        return GateReport(run_gate(Request.of(given), progress or Progress()))


def list_mutants(
    suite: Files | None = None,
    *,
    source: Files | None = None,
    config: File | None = None,
    assignment: File = "heads",
    trusted: bool = False,
    operators: str | Sequence[str] | None = None,
    ignore_operators: str | Sequence[str] | None = None,
    only: str | Sequence[str] | None = None,
    shard: str | tuple[int, int] | None = None,
    no_cache: bool = False,
    encoding: str | None = None,
) -> MutantList:
    """Which mutants would `gate` run? As `--list` and `--show`; no test is run.

    The report's `mutants` have the fields of the gate's. It renders as "text", a line each, and as "diff".
    """
    given = dict(locals())
    from headcheck.gate import workflow
    from headcheck.gate.reporting.rendering import MutantList
    from headcheck.gate.request import Request

    with using_encoding(encoding):
        return MutantList.of(workflow.list_mutants(Request.of(given)))


def merge_shards(reports: Files, *, fail_under: float | str | None = None) -> GateReport:
    """Judge the JSON reports of all the shards of one run, as `--merge`. It needs no source."""
    from headcheck.gate import workflow
    from headcheck.gate.reporting.rendering import GateReport
    from headcheck.gate.request import Request, paths

    threshold = Request.of({"fail_under": fail_under}).fail_under
    return GateReport(workflow.merge_shards(paths(reports), threshold))

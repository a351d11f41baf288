"""One run of the gate: validate the tests, choose the mutants, get their verdicts, and report."""

import hashlib
from collections.abc import Callable, Sequence

from headcheck.engine.baseline import Baseline
from headcheck.engine.cache import Cache, digest
from headcheck.engine.model import SESSION, Executor, is_within
from headcheck.generated import since
from headcheck.generated.git import folder_in_repository
from headcheck.generated.plan import Planned
from headcheck.generated.report import VERSION, Entry, Report, TestEntry
from headcheck.generated.selection import Selection, select
from headcheck.generated.target import Target
from headcheck.generated.verdicts import Verdicts
from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress


def _tests(baseline: Baseline) -> list[TestEntry]:
    valid = set(baseline.valid)

    def reason(test: str) -> str:
        holders = (
            why for place, why in baseline.dropped.items() if place == SESSION or is_within(test, {place})
        )
        return baseline.dropped.get(test) or baseline.violation or next(holders, "it did not run")

    ids = dict.fromkeys([*baseline.order, *baseline.dropped]) or ([SESSION] if baseline.violation else [])
    return [
        {"id": test, "valid": test in valid, "reason": None if test in valid else reason(test)}
        for test in ids
    ]


def run(
    target: Target,
    planned: Sequence[Planned],
    selection: Selection,
    executor: Executor,
    cache: Cache,
    progress: Progress,
    known: Callable[[str], bool] = lambda _: False,
) -> Report:
    """The report, not yet judged. Survivors that are `known` to the project need no explaining."""
    mutants = select(planned, selection)
    changes = since.Changes(target.root, selection.since) if selection.since else None
    verdicts = Verdicts(target, executor, cache, progress)
    progress.stage("Running the tests on the unchanged code")
    runner, baseline = verdicts.runner, verdicts.validation
    if not baseline.order and not baseline.dropped and not baseline.violation:
        where = ", ".join(str(target.root) if path == "." else path for path in target.suite.targets)
        advice = "If its files are not named test_*.py, give them as SUITE"
        raise UsageError(f"{where or 'the suite'}: pytest found no test to run. {advice}")

    if changes and baseline.valid:
        progress.stage(f"Finding what changed since {selection.since}")
        lines = {
            file: changes.lines(file, target.subject.modules[name]) for name, file in target.mutated.items()
        }
        untouched = [mutant for mutant in mutants if lines[mutant.file].isdisjoint(mutant.lines)]
        spared = {mutant.id for mutant in untouched} - since.lost_killers(
            target, changes, runner, baseline, untouched
        )
        mutants = [mutant for mutant in mutants if mutant.id not in spared]

    verdicts.hunt(mutants, selection)
    if selection.explain:
        verdicts.explain([mutant for mutant in mutants if selection.only or not known(mutant.id)])

    entries: list[Entry] = [mutant.entry() | verdicts.found[mutant.id] for mutant in mutants]  # type: ignore[misc]
    code = {
        path: hashlib.sha256(data).hexdigest()
        for path, data in target.suite.files.items()
        if path.endswith(".py")
    }
    chosen = (
        selection.origins,
        selection.only,
        changes and changes.base,
        target.suite.targets,
        target.suite.options,
    )
    return {
        "format": "headcheck.generated",
        "version": VERSION,
        "passed": False,
        "score": 0.0,
        "problems": [],
        "gate": {"fail_under": None, "baseline": False},
        "scope": {
            "generated": len(select(planned, Selection(selection.origins))),
            "since": selection.since,
            "shard": list(selection.shard) if selection.shard else None,
            "only": bool(selection.only),
            "digest": digest(code, target.subject.modules, [mutant.id for mutant in planned], chosen)[:16],
            "folder": folder_in_repository(target.root),
        },
        "reused": len(verdicts.reused),
        "stale": [],
        "mutants": entries,
        "tests": _tests(baseline),
        "sources": {mutant.file: mutant.source for mutant in mutants},
    }

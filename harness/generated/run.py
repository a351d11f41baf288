"""One run of the gate: validate the tests, choose the mutants, get their verdicts, and report."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from headcheck.engine.cache import Cache, digest
from headcheck.engine.model import SESSION, Executor
from headcheck.engine.validation import Validation
from headcheck.generated import since
from headcheck.generated.git import folder_in_repository
from headcheck.generated.plan import Planned
from headcheck.generated.report import VERSION, Entry, Report, TestEntry
from headcheck.generated.selection import Selection, select
from headcheck.generated.target import Target
from headcheck.generated.verdicts import Verdicts
from headcheck.generated.writing.run import Writer
from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress


def _tests(validation: Validation) -> list[TestEntry]:
    valid = set(validation.valid)

    def reason(test: str) -> str:
        return (
            validation.reason(test) or validation.violation or validation.reason(SESSION) or "it did not run"
        )

    ids = dict.fromkeys([*validation.order, *validation.dropped]) or (
        [SESSION] if validation.violation else []
    )
    return [
        {
            "id": validation.name(test),
            "valid": test in valid,
            "reason": None if test in valid else reason(test),
        }
        for test in ids
    ]


def _named(fields: dict[str, Any], validation: Validation) -> dict[str, Any]:
    """A verdict's fields, with its tests as reports name them."""
    return fields | {
        "killed_by": fields["killed_by"] and validation.name(fields["killed_by"]),
        "reached_by": [validation.name(test) for test in fields["reached_by"]],
    }


def run(
    target: Target,
    planned: Sequence[Planned],
    selection: Selection,
    executor: Executor,
    cache: Cache,
    progress: Progress,
    known: Callable[[str], bool] = lambda _: False,
    writer: Writer | None = None,
) -> Report:
    """The report, not yet judged. Survivors that are `known` to the project need no explaining."""
    mutants = select(planned, selection)
    changes = since.Changes(target.root, selection.since) if selection.since else None
    verdicts = Verdicts(target, executor, cache, progress)
    progress.stage("Running the tests on the unchanged code")
    runner, validation = verdicts.runner, verdicts.validation
    if not validation.order and not validation.dropped and not validation.violation:
        where = ", ".join(str(target.root) if path == "." else path for path in target.suite.targets)
        advice = "If its files are not named test_*.py, give them as SUITE"
        raise UsageError(f"{where or 'the suite'}: pytest found no test to run. {advice}")

    if changes and validation.valid:
        progress.stage(f"Finding what changed since {selection.since}")
        lines = {
            file: changes.lines(file, target.subject.modules[name]) for name, file in target.mutated.items()
        }
        untouched = [mutant for mutant in mutants if lines[mutant.file].isdisjoint(mutant.lines)]
        spared = {mutant.id for mutant in untouched} - since.lost_killers(
            target, changes, runner, validation, untouched
        )
        mutants = [mutant for mutant in mutants if mutant.id not in spared]

    verdicts.hunt(mutants, selection)
    if selection.explain:
        verdicts.explain([mutant for mutant in mutants if selection.only or not known(mutant.id)])

    entries: list[Entry] = [
        mutant.entry() | _named(verdicts.found[mutant.id], validation) for mutant in mutants
    ]  # type: ignore[misc]
    if writer:
        alive = {entry["id"]: entry for entry in entries if entry["status"] in ("survived", "uncovered")}
        survivors = [mutant for mutant in mutants if mutant.id in alive.keys() - selection.spared]
        for id, written in writer.write(runner, validation, survivors).items():
            alive[id]["written"] = written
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
        "tests": _tests(validation),
        "sources": {mutant.file: mutant.source for mutant in mutants},
    }

"""One run of the gate: validate the tests, choose the mutants, get their verdicts, and report."""

import hashlib
from collections.abc import Sequence
from typing import Any, cast

from headcheck.engine.cache import Cache, digest
from headcheck.engine.model import SESSION, Executor, enclosing, is_within
from headcheck.engine.validation import Cause, Validation
from headcheck.gate.finding import since
from headcheck.gate.finding.plan import Planned
from headcheck.gate.finding.selection import Selection, select
from headcheck.gate.judging.checkout import blame_the_workspace
from headcheck.gate.judging.lists import Lists
from headcheck.gate.judging.matrix import find_killers
from headcheck.gate.judging.skipped import SkippedTests
from headcheck.gate.judging.timing import EstimatingProgress, name_slow_path, seconds_per_mutant
from headcheck.gate.judging.untested import untested_lines
from headcheck.gate.judging.verdicts import Verdicts
from headcheck.gate.project.target import Target
from headcheck.gate.reporting.report import (
    VERSION,
    Entry,
    GateDocument,
    TestEntry,
    Untested,
    Written,
    is_alive,
)
from headcheck.gate.writing.run import Writer
from headcheck.support.errors import UsageError
from headcheck.support.git import folder_in_repository
from headcheck.support.progress import Progress


def _test_entries(validation: Validation) -> list[TestEntry]:
    valid, dropped = set(validation.valid), validation.dropped

    def entry(test: str) -> TestEntry:
        if test in valid:
            return {"id": validation.name(test), "valid": True, "reason": None}
        drop = next((dropped[place] for place in (*enclosing(test), SESSION) if place in dropped), None)
        reason = drop.reason if drop else validation.violation or "it did not run"
        found: TestEntry = {"id": validation.name(test), "valid": False, "reason": reason}
        return found | {"cause": drop.cause.value} if drop else found

    ids = dict.fromkeys([*validation.order, *dropped]) or ([SESSION] if validation.violation else [])
    return list(map(entry, ids))


class GateRun:
    """The stages of one run. `report` gives what is known so far, also after a stage was cut short."""

    def __init__(
        self,
        target: Target,
        planned: Sequence[Planned],
        selection: Selection,
        lists: Lists,
        executor: Executor,
        cache: Cache,
        progress: Progress,
    ) -> None:
        self._target, self._planned, self._selection, self._lists = target, planned, selection, lists
        self._progress = EstimatingProgress(progress)
        self.mutants = select(planned, selection)
        self._changes = since.Changes(target.root, selection.since) if selection.since else None
        self._lines = {
            file: self._changes.lines(file, target.subject.modules[name]) if self._changes else since.Lines()
            for name, file in target.mutated.items()
        }
        self.verdicts = Verdicts(target, executor, cache, self._progress)
        self._validation = Validation()  # empty until the tests have run
        self._untested: list[Untested] = []
        self._killers: dict[str, set[str]] = {}
        self._written: dict[str, Written] = {}
        self._finished = False

    def validate(self, for_baseline: bool) -> list[TestEntry]:
        """Run the tests on the unchanged code, and say which of them count."""
        self._progress.stage("Running the tests on the unchanged code")
        self._validation = validation = self.verdicts.validation
        if not validation.order and not validation.dropped and not validation.violation:
            target = self._target
            where = ", ".join(str(target.root) if path == "." else path for path in target.suite.targets)
            advice = "If its files are not named test_*.py, give them as SUITE"
            raise UsageError(f"{where or 'the suite'}: pytest found no test to run. {advice}")
        if self._target.environment.native:
            blame_the_workspace(self.verdicts.runner, validation, skips_too=for_baseline)
        return _test_entries(validation)

    def hunt(self) -> None:
        """Get a verdict on each chosen mutant."""
        selection, runner, validation = self._selection, self.verdicts.runner, self._validation
        if self._changes and validation.valid:
            self._narrow_to(self._changes)
        name_slow_path(self.mutants, runner, validation, selection.quick)
        self._progress.per_step = seconds_per_mutant(self.mutants, runner, validation, selection.quick)
        self.verdicts.hunt(self.mutants, selection)
        self._progress.per_step = None
        self._finished = True

    def _narrow_to(self, changes: since.Changes) -> None:
        """Keep the mutants that the changes put in doubt, and find the changed lines that no test runs."""
        selection, runner, validation = self._selection, self.verdicts.runner, self._validation
        self._progress.stage(f"Finding what changed since {selection.since}")
        untouched = [mutant for mutant in self.mutants if not self._lines[mutant.file].touch(mutant.lines)]
        doubted = since.lost_killers(self._target, changes, runner, validation, untouched)
        spared = {mutant.id for mutant in untouched} - doubted
        self.mutants = [mutant for mutant in self.mutants if mutant.id not in spared]
        if selection.only or (selection.shard and selection.shard[0] > 1):  # the first shard speaks for all
            return
        # A line is excused if it has mutants and the lists name them all.
        listed: dict[tuple[str, int], bool] = {}
        for mutant in select(self._planned, Selection(selection.origins)):
            for place in ((mutant.file, line) for line in mutant.lines):
                listed[place] = listed.get(place, True) and self._lists.has(mutant.id)
        written = {
            file: {line for line in lines.written if not listed.get((file, line))}
            for file, lines in self._lines.items()
        }
        self._untested = untested_lines(self._target, written, runner, validation)

    def explain(self) -> None:
        """Compare the calls of the survivors that the project does not know of."""
        only = self._selection.only
        self.verdicts.explain(
            [mutant for mutant in self.mutants if only or not self._lists.has(mutant.id)], in_full=bool(only)
        )

    def fill_matrix(self) -> None:
        """Run every test on every killed mutant."""
        first = {mutant.id: self.verdicts.found[mutant.id]["killed_by"] for mutant in self.mutants}
        killed = [mutant for mutant in self.mutants if first[mutant.id]]
        self._killers = {mutant: set() for mutant, killer in first.items() if not killer}

        def done(mutant: Planned, killers: set[str]) -> None:
            self._killers[mutant.id] = killers | {first[mutant.id]}
            self._progress.step()

        self._progress.stage("Running every test on the killed mutants", len(killed))
        find_killers(killed, self.verdicts.runner, self._validation, done)

    def write_tests(self, writer: Writer) -> None:
        """Write a test for each survivor that is not listed as equivalent."""
        found, equivalents = self.verdicts.found, self._lists.equivalents
        alive = [mutant for mutant in self.mutants if found[mutant.id]["status"] in ("survived", "uncovered")]
        survivors = [mutant for mutant in alive if mutant.id not in equivalents]
        self._written = writer.write(self.verdicts.runner, self._validation, survivors)

    def _entry(self, mutant: Planned, fields: dict[str, Any], skipped: SkippedTests) -> Entry:
        name = self._validation.name
        entry = cast(Entry, mutant.entry() | fields)
        entry["killed_by"] = entry["killed_by"] and name(entry["killed_by"])
        entry["reached_by"] = [name(test) for test in entry["reached_by"]]
        if mutant.id in self._killers:
            entry["killers"] = sorted(map(name, self._killers[mutant.id]))
        if mutant.id in self._written:
            entry["written"] = self._written[mutant.id]
        if is_alive(entry) and (tests := skipped.covering(mutant)):
            entry["skipped_tests"] = [name(test) for test in tests]
        return entry

    def _digest(self) -> str:
        target, selection, suite = self._target, self._selection, self._target.suite
        code = {
            path: hashlib.sha256(data).hexdigest()
            for path, data in suite.files.items()
            if path.endswith(".py")
        }
        base = self._changes and self._changes.base
        chosen = (
            sorted(selection.origins),
            selection.only,
            selection.quick,
            base,
            suite.targets,
            suite.options,
        )
        return digest(code, target.subject.modules, [mutant.id for mutant in self._planned], chosen)[:16]

    def report(self) -> GateDocument:
        """The report, not yet judged."""
        selection, validation, found = self._selection, self._validation, dict(self.verdicts.found)
        if not self._finished:  # a kill whose killer was since found flaky would have been redone
            excluded = validation.excluded
            found = {id: f for id, f in found.items() if not is_within(f["killed_by"] or "", excluded)}
        mutants = [mutant for mutant in self.mutants if mutant.id in found]
        tests = [test for test, drop in validation.dropped.items() if drop.cause is Cause.SKIPPED]
        skipped = SkippedTests(self._target, tests)
        return {
            "format": "headcheck.generated",
            "version": VERSION,
            "passed": False,
            "score": 0.0,
            "problems": [],
            "gate": {"fail_under": None, "baseline": False},
            "scope": {
                "generated": len(select(self._planned, Selection(selection.origins))),
                "since": selection.since,
                "shard": list(selection.shard) if selection.shard else None,
                "only": bool(selection.only),
                "digest": self._digest(),
                "folder": folder_in_repository(self._target.root),
                "partial": not self._finished,
                "not_run": len(self.mutants) - len(mutants),
            },
            "reused": len(self.verdicts.reused),
            "stale": [],
            "mutants": [self._entry(mutant, found[mutant.id], skipped) for mutant in mutants],
            "untested": self._untested,
            "tests": _test_entries(validation),
            "sources": {mutant.file: mutant.source for mutant in mutants},
        }

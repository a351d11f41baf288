"""One run: choose the mutants, survey the tests, reuse what stands, hunt the rest, explain survivors."""

import dataclasses
import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from headcheck.engine.baseline import FLAKY, Baseline, validate
from headcheck.engine.cache import Cache, digest
from headcheck.engine.hunt import Hunter, Verdict
from headcheck.engine.model import SESSION, Executor, Outcome, file_of, is_within
from headcheck.generated import since
from headcheck.generated.explain import Finding, explain
from headcheck.generated.inputs import Inputs
from headcheck.generated.journal import EVERYTHING, Journal
from headcheck.generated.plan import Planned, shard_of
from headcheck.generated.report import VERSION, Entry, Report, TestEntry
from headcheck.generated.settings import ORIGINS
from headcheck.generated.target import Target
from headcheck.generated.traces import TracingRunner
from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress


@dataclass(frozen=True)
class Selection:
    origins: tuple[str, ...] = ORIGINS
    only: tuple[str, ...] = ()  # ids, or what stands before an id's colon
    since: str | None = None
    shard: tuple[int, int] | None = None
    explain: bool = True
    spared: frozenset[str] = frozenset()  # ids that get only the tests that reach them


def _is_named(mutant: Planned, name: str) -> bool:
    return name in (mutant.id, mutant.id.partition(":")[2]) or mutant.id.startswith((f"{name}:", f"{name}."))


def select(planned: Sequence[Planned], selection: Selection) -> list[Planned]:
    """All that can be chosen without running a test."""
    for name in selection.only:
        if not any(_is_named(mutant, name) for mutant in planned):
            close = difflib.get_close_matches(name, [mutant.id for mutant in planned], n=1)
            nearest = f" (the nearest is {close[0]})" if close else ""
            raise UsageError(f"no mutant is named {name}{nearest}: --list shows them all")
    shard = selection.shard
    return [
        mutant
        for mutant in planned
        if not set(mutant.candidate.origins).isdisjoint(selection.origins)
        and (not selection.only or any(_is_named(mutant, name) for name in selection.only))
        and (not shard or shard_of(mutant.id, shard[1]) == shard[0])
    ]


def gone(target: Target, planned: Sequence[Planned]) -> Callable[[str], bool]:
    """Whether a listed id is no more. One from a module that this run does not mutate is left alone."""
    ids, mutated = {mutant.id for mutant in planned}, {name.rpartition(".")[2] for name in target.mutated}

    def is_gone(mutant: str) -> bool:
        module = mutant.partition(":")[0].partition(".")[0]
        if not target.subject.paths:  # a reference is one module of whatever the list was written for
            return module in mutated and mutant not in ids
        return mutant not in ids and module not in target.unmutated

    return is_gone


def _survey(target: Target, runner: TracingRunner, key: str, cache: Cache) -> Baseline:
    if not (stored := cache.get(("survey", key))):
        baseline = validate(runner, target.decoys, target.config.repeats)
        _remember(baseline, key, cache)
        return baseline
    tests = [test | {name: frozenset(test[name]) for name in ("reach", "traits")} for test in stored["tests"]]
    sets = {"chancy": set(stored["chancy"]), "import_reach": frozenset(stored["import_reach"])}
    return Baseline(**stored | sets | {"tests": {test["id"]: Outcome(**test) for test in tests}})


def _remember(baseline: Baseline, key: str, cache: Cache) -> None:
    """A test seen to be flaky stays left out, but a plain failure is worth another look next time."""
    if baseline.valid and all(why == FLAKY or why.startswith("skipped") for why in baseline.dropped.values()):
        tests = [
            vars(o) | {"reach": sorted(o.reach), "traits": sorted(o.traits)} for o in baseline.tests.values()
        ]
        sets = {"chancy": sorted(baseline.chancy), "import_reach": sorted(baseline.import_reach)}
        cache.put(("survey", key), vars(baseline) | sets | {"tests": tests}, baseline.outside)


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


class _Hunt:
    """The verdicts of one run, kept in step with the journal."""

    def __init__(
        self,
        runner: TracingRunner,
        baseline: Baseline,
        journal: Journal,
        progress: Progress,
        spared: frozenset[str],
    ) -> None:
        self._runner, self._baseline, self._journal, self._progress = runner, baseline, journal, progress
        self.found: dict[str, dict[str, Any]] = {}  # the fields of each mutant's entry
        self.reused: set[str] = set()
        self._valid, self._spared = digest(baseline.valid), spared

    def _keep(self, mutant: Planned, fields: dict[str, Any]) -> None:
        self.found[mutant.id] = fields
        killer = fields["killed_by"]
        ran = self._runner.ran(self._runner.variant(mutant.mutant), killer) if killer else None
        parts = EVERYTHING if ran is None else ("", file_of(killer), *ran)
        self._journal.put(mutant.id, self._change(mutant, bool(killer)), fields, parts)
        self._progress.step()

    def _change(self, mutant: Planned, killed: bool) -> object:
        """A survivor stands only while the same tests count; a kill, while its killer does."""
        return mutant.diff(), None if killed else (self._valid, mutant.id in self._spared)

    def verdicts(self, mutants: Sequence[Planned], afresh: bool) -> None:
        hints, valid = self._journal.killers(), set(self._baseline.valid)
        for mutant in [] if afresh else mutants:
            killer = hints.get(mutant.id)
            stored = self._journal.get(mutant.id, self._change(mutant, bool(killer)))
            if stored and (killer is None or killer in valid or "::" not in killer):
                self.found[mutant.id] = stored
                self.reused.add(mutant.id)
        hunter = Hunter(
            self._runner,
            self._baseline,
            import_error_kills=True,
            hints=hints,
            learn=True,
            spared=self._spared.__contains__,
        )
        by_id = {mutant.id: mutant for mutant in mutants}

        def done(verdict: Verdict) -> None:
            fields = dataclasses.asdict(verdict) | {
                "reached_by": [] if verdict.killed else list(verdict.reached_by)
            }
            self._keep(by_id[verdict.id], fields)

        # A test found flaky on the way takes back its kills, the reused ones too.
        while pending := [
            m for m in mutants if m.id not in self.found or self._is_flaky(self.found[m.id]["killed_by"])
        ]:
            self.reused -= {mutant.id for mutant in pending}
            self._progress.stage("Running the tests on mutants", len(pending))
            hunter.hunt_all([mutant.mutant for mutant in pending], done)

    def _is_flaky(self, test: str | None) -> bool:
        return self._baseline.dropped.get(test or "") == FLAKY

    def kinds(self, mutants: Sequence[Planned]) -> None:
        def done(mutant: Planned, finding: Finding) -> None:
            self._keep(mutant, self.found[mutant.id] | {"kind": finding[0], "evidence": finding[1]})

        if survivors := [
            m for m in mutants if self.found[m.id]["status"] == "survived" and "kind" not in self.found[m.id]
        ]:
            self._progress.stage("Comparing the survivors' calls", len(survivors))
            explain(self._runner, self._baseline, survivors, done)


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
    runner = TracingRunner(
        executor,
        target.environment,
        target.suite,
        target.subject,
        target.settings,
        target.limits,
        cache.enabled,
    )
    inputs = Inputs(target)
    progress.stage("Running the tests on the unchanged code")
    baseline = _survey(target, runner, inputs.everything, cache)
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

    path = cache.folder / "journals" / f"{digest(str(target.root), target.suite.targets)}.jsonl"
    parts = inputs.parts(runner.units, baseline.order, baseline.outside) if cache.enabled else {}
    hunt = _Hunt(
        runner, baseline, Journal(path if cache.enabled else None, parts), progress, selection.spared
    )
    dropped = len(baseline.dropped)
    try:
        hunt.verdicts(mutants, afresh=bool(selection.only))
    finally:
        if len(baseline.dropped) > dropped:
            _remember(baseline, inputs.everything, cache)
    if selection.explain:
        hunt.kinds([mutant for mutant in mutants if selection.only or not known(mutant.id)])

    entries: list[Entry] = [mutant.entry() | hunt.found[mutant.id] for mutant in mutants]  # type: ignore[misc]
    code = {path: found for path, found in inputs.files.items() if path.endswith(".py")}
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
        },
        "reused": len(hunt.reused),
        "stale": [],
        "mutants": entries,
        "tests": _tests(baseline),
        "sources": {mutant.file: mutant.source for mutant in mutants},
    }

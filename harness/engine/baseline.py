"""Which tests count: those that pass on the reference and on every decoy, whatever the dice show."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from headcheck.engine.model import SESSION, Limits, Outcome, Plan, Record, is_within
from headcheck.engine.parallel import thread_map
from headcheck.engine.reach import Site
from headcheck.engine.runner import REFERENCE, Runner, Variant
from headcheck.support.errors import HarnessError

FLAKY = "flaky: it passes and fails on the same code"
# Tests seen to draw on unseeded chance get this many further runs, each with other draws.
CHANCE_RUNS = 8
# On a mutant, a test gets a fixed grace plus this many times what it took on the reference.
GRACE_SECONDS, SLOWDOWN = 1.5, 10


@dataclass
class Baseline:
    tests: dict[str, Outcome] = field(default_factory=dict)  # what passed the survey, in the suite's order
    dropped: dict[str, str] = field(default_factory=dict)  # id of a test, file or folder, and the reason
    order: list[str] = field(default_factory=list)  # every id seen
    chancy: set[str] = field(default_factory=set)  # tests that drew random numbers that they had not seeded
    import_reach: frozenset[int] = frozenset()
    import_seconds: float = 0.0
    violation: str | None = None
    outside: list[str] = field(default_factory=list)

    @property
    def valid(self) -> list[str]:
        dropped = set(self.dropped)
        if self.violation or SESSION in dropped:
            return []
        return [test for test in self.tests if not is_within(test, dropped)]

    def reaching(self, site: Site) -> list[str]:
        """The valid tests that were seen to reach a site, the likeliest killer first."""
        words = [name.replace("_", "").lower() for name in site.names]

        def unlikeliness(test: str) -> tuple[bool, int]:
            name = test.partition("::")[2].replace("_", "").lower()
            return not any(word in name for word in words), len(self.tests[test].reach)

        return sorted((test for test in self.valid if self.tests[test].reach & site.probes), key=unlikeliness)

    def limits(self, limits: Limits) -> Limits:
        per_test = {test: GRACE_SECONDS + SLOWDOWN * outcome.seconds for test, outcome in self.tests.items()}
        others = 2 * GRACE_SECONDS + SLOWDOWN * self.import_seconds
        return Limits(others, SLOWDOWN * limits.suite_seconds, limits.memory_mib, per_test)


def _why(outcome: Outcome, where: str) -> str:
    if outcome.status == "skipped":
        return f"skipped on {where}: {outcome.reason}"
    if outcome.status != "failed":
        return f"{outcome.reason}, on {where}"
    return (
        f"fails on {where}: {outcome.reason}" if "::" in outcome.id else f"cannot be loaded: {outcome.reason}"
    )


def _sweep(runner: Runner, variant: Variant, plan: Plan, threads: int) -> list[Record]:
    records = thread_map(lambda shard: shard.sweep(variant, plan), runner.shards(), threads)
    for record in records:
        if record.unimportable:
            raise HarnessError(f"a correct implementation cannot be imported: {record.unimportable}")
    return records


def _survey(runner: Runner, baseline: Baseline, threads: int) -> None:
    """Run the instrumented reference, again without what failed, until a run is clean."""
    while True:
        plan = Plan(exclude=frozenset(baseline.dropped), probes=runner.probes.count, trace=True)
        records = _sweep(runner, REFERENCE, plan, threads)
        outcomes = [outcome for record in records for outcome in record.outcomes]
        failed = [outcome for outcome in outcomes if outcome.bad and outcome.id not in baseline.dropped]
        if any(outcome.bad and outcome.id in baseline.dropped for outcome in outcomes):
            baseline.dropped[SESSION] = "what fails cannot be left out of the run"
        baseline.order = list(dict.fromkeys([*baseline.order, *(outcome.id for outcome in outcomes)]))
        baseline.dropped |= {o.id: _why(o, "the reference") for o in outcomes if o.status != "passed"}
        baseline.tests = {outcome.id: outcome for outcome in outcomes if outcome.status == "passed"}
        baseline.chancy |= {outcome.id for outcome in outcomes if "chance" in outcome.traits}
        for record in records:
            baseline.import_reach |= record.import_reach
            baseline.import_seconds = max(baseline.import_seconds, record.import_seconds)
            baseline.violation = baseline.violation or record.violation
            baseline.outside += record.outside
        if not failed or not baseline.valid:
            return


def _failures(runner: Runner, variant: Variant, plan: Plan) -> list[Outcome]:
    return [
        outcome for record in _sweep(runner, variant, plan, 1) for outcome in record.outcomes if outcome.bad
    ]


def _failed(baseline: Baseline) -> tuple[str, ...]:
    """The tests that ran and failed: not files, and none that hung or died."""
    return tuple(test for test, why in baseline.dropped.items() if why.startswith("fails on"))


def _explain(runner: Runner, baseline: Baseline) -> None:
    """Run what failed once more, with the values in its assertions shown."""
    failed = _failed(baseline)
    for outcome in runner.sweep(REFERENCE, Plan(select=failed, explain=True)).outcomes if failed else ():
        if outcome.status == "failed" and outcome.id in failed:
            baseline.dropped[outcome.id] = _why(outcome, "the reference")


def _name_flaky(runner: Runner, baseline: Baseline) -> None:
    """A test that failed the survey by chance is dropped either way, but should be told the true reason."""
    failed = set(_failed(baseline))
    for salt in range(1, 1 + (CHANCE_RUNS if baseline.chancy & failed else 0)):
        plan = Plan(select=tuple(sorted(baseline.chancy & failed)), salt=salt)
        for outcome in runner.sweep(REFERENCE, plan).outcomes:
            if outcome.status == "passed":
                baseline.dropped[outcome.id] = FLAKY
                failed.discard(outcome.id)
        if not baseline.chancy & failed:
            return


def validate(
    runner: Runner,
    decoys: Mapping[str, Variant] | None = None,
    repeats: int = 1,
    threads: int | None = None,
    held_out: Collection[str] = (),
) -> Baseline:
    """Survey the reference, then run each decoy, or the reference again, at least `repeats` times in all."""
    threads = threads or runner.executor.slots
    baseline = Baseline()
    _survey(runner, baseline, threads)
    if not baseline.violation:
        _explain(runner, baseline)
        _name_flaky(runner, baseline)
    if not baseline.valid:
        return baseline

    exclude = frozenset(baseline.dropped)
    variants = list((decoys or {}).values())
    secrets = [variant for name, variant in (decoys or {}).items() if name in held_out]
    variants += [REFERENCE] * (repeats - len(variants))
    trials = [(variant, Plan(exclude=exclude, salt=salt)) for salt, variant in enumerate(variants, 1)]
    if chancy := tuple(test for test in baseline.valid if test in baseline.chancy):
        trials += [(REFERENCE, Plan(select=chancy, salt=100 + salt)) for salt in range(CHANCE_RUNS)]

    def trial(arguments: tuple[Variant, Plan]) -> dict[str, str]:
        variant, plan = arguments
        failures = _failures(runner, variant, plan)
        if not failures:
            return {}
        # The control tells leaning on the reference, or on other tests, from leaning on luck.
        control = dataclasses.replace(plan, salt=0) if plan.select else plan
        also = {o.id for o in _failures(runner, REFERENCE, control)} if variant or plan.select else set()
        if not variant:
            return {outcome.id: FLAKY for outcome in failures if outcome.id not in also}
        again = {o.id: o for o in _failures(runner, variant, dataclasses.replace(plan, explain=True))}
        where = "another correct implementation, so it checks what the contract leaves free"
        # The failure's own words would describe a decoy that students must not learn.
        secret = variant in secrets
        said = {
            test: f"fails on {where}" if secret else _why(outcome, where) for test, outcome in again.items()
        }
        return {o.id: FLAKY if o.id in also else said.get(o.id, FLAKY) for o in failures}

    for dropped in thread_map(trial, trials, threads):
        for test, why in dropped.items():
            if why == FLAKY or test not in baseline.dropped:
                baseline.dropped[test] = why
    return baseline

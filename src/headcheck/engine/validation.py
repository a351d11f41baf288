"""Validation: run a suite on correct code, to learn which tests count and what each of them reaches."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from headcheck.engine.model import SESSION, SESSION_END, Outcome, Plan, Probing, Record, Trait, is_test
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import REFERENCE, Runner, Variant
from headcheck.engine.validity import FLAKY, Cause, Drop, Validation
from headcheck.support.errors import HarnessError

__all__ = ["FLAKY", "Cause", "Drop", "Validation", "validate"]

# A test that draws unseeded random numbers gets a further run with each of these salts.
RANDOM_SALTS = tuple(range(100, 108))
MAX_SURVEYS = 20  # what still fails after these is dropped too, and the controls of each kill do the rest
DEFER_SECONDS = 1.0  # a quicker suite is repeated at once, so that all of its flaky tests are named
_PROBE_TRIALS: tuple[Probing | None, ...] = (None, None, "statements", "statements")
_ON_A_DECOY = "another correct implementation, so it checks what the contract leaves free"


def validate(
    runner: Runner,
    decoys: Mapping[str, Variant] | None = None,
    repeats: int = 1,
    threads: int | None = None,
    held_out: Collection[str] = (),
    defer: bool = False,
) -> Validation:
    """Survey the reference, then run each decoy, or the reference again, at least `repeats` times in all.

    With `defer`, a slow suite's repeats on the reference are left to the hunt, which runs them for each
    test before it credits that test with a kill.
    """
    threads = threads or runner.executor.slots
    validation = Validation()
    _survey(runner, validation, threads)
    if runner.environment.native:
        _readmit_what_shuns_probes(runner, validation, threads)
    if not validation.violation:
        _explain_failures(runner, validation)
        _name_unlucky_tests(runner, validation)
    if not validation.valid:
        return validation

    whole = Plan(exclude=validation.excluded, unprobed=validation.unprobed)
    trials = [
        _Trial(variant, dataclasses.replace(whole, salt=salt), secret=name in held_out)
        for salt, (name, variant) in enumerate((decoys or {}).items(), 1)
    ]
    salts = range(len(trials) + 1, repeats + 1)
    if defer and sum(outcome.seconds for outcome in validation.tests.values()) > DEFER_SECONDS:
        validation.deferred_salts, validation.deferred_random_salts = tuple(salts), RANDOM_SALTS
        trials.append(_Trial(REFERENCE, dataclasses.replace(whole, collect_only=True, fork=validation.fork)))
    else:
        trials += [_Trial(REFERENCE, dataclasses.replace(whole, salt=salt)) for salt in salts]
        if drawing := tuple(test for test in validation.valid if test in validation.random_tests):
            trials += [
                _Trial(REFERENCE, Plan(drawing, salt=salt, unprobed=whole.unprobed)) for salt in RANDOM_SALTS
            ]

    for dropped in thread_map(lambda trial: trial.drops(runner, validation), trials, threads):
        for test, drop in dropped.items():
            if drop == FLAKY or test not in validation.excluded:
                validation.drop(test, drop)
    return validation


def _drop_for(outcome: Outcome, where: str = "the reference") -> Drop:
    if outcome.status == "skipped":
        return Drop(Cause.SKIPPED, f"skipped on {where}: {outcome.reason}")
    if outcome.status != "failed":
        return Drop(Cause.UNFINISHED, f"{outcome.reason}, on {where}", by_limit=bool(outcome.limit))
    if not is_test(outcome.id) and outcome.id != SESSION_END:
        return Drop(Cause.UNLOADABLE, f"cannot be loaded: {outcome.reason}")
    return Drop(Cause.FAILS, f"fails on {where}: {outcome.reason}")


def _sweep(runner: Runner, variant: Variant, plan: Plan, threads: int) -> list[Record]:
    records = thread_map(lambda shard: shard.sweep(variant, plan), runner.shards(), threads)
    for record in records:
        if record.unimportable:
            raise HarnessError(f"a correct implementation cannot be imported: {record.unimportable}")
    return records


def _survey(runner: Runner, validation: Validation, threads: int) -> None:
    """Run the reference with its probes, and again without what failed, until a run is clean."""
    probes: Probing | None = None if validation.unprobed else "statements"
    for _ in range(MAX_SURVEYS):
        plan = Plan(exclude=validation.excluded, probes=probes, unprobed=validation.unprobed, trace=True)
        records = _sweep(runner, REFERENCE, plan, threads)
        outcomes = [outcome for record in records for outcome in record.outcomes]
        validation.order = validation.order or [outcome.id for outcome in outcomes]
        blamed = {outcome.id: validation.place(outcome.id) for outcome in outcomes if outcome.bad}
        seen = (blamed.get(outcome.id, outcome.id) for outcome in outcomes)
        validation.order, failed = list(dict.fromkeys([*validation.order, *seen])), set(blamed.values())
        if failed & plan.exclude:
            validation.drop(SESSION, Drop(Cause.INSEPARABLE, "what fails cannot be left out of the run"))
        for outcome in outcomes:
            if outcome.bad:
                validation.drop(blamed[outcome.id], _drop_for(outcome))
            elif outcome.status == "skipped":
                validation.drop(outcome.id, _drop_for(outcome))
                # Plain pytest would run it on a mutant that lifts the skip. A student's earns nothing.
                if runner.settings.guard is None:
                    validation.skipped[outcome.id] = outcome
        validation.tests = {outcome.id: outcome for outcome in outcomes if outcome.status == "passed"}
        validation.random_tests |= {outcome.id for outcome in outcomes if Trait.RANDOM in outcome.traits}
        for record in records:
            validation.learn_names(record)
            validation.import_reach |= record.import_reach
            validation.import_seconds = max(validation.import_seconds, record.import_seconds)
            validation.late_imports = tuple(dict.fromkeys([*validation.late_imports, *record.late_imports]))
            validation.violation = validation.violation or record.violation
        if not failed or not validation.valid:
            return


def _shunning_probes(runner: Runner, validation: Validation) -> set[str]:
    """The tests and files that fail with probes and pass without, every time."""
    causes = (Cause.FAILS, Cause.UNLOADABLE, Cause.UNFINISHED)
    suspects = {test for test, drop in validation.dropped.items() if drop.cause in causes} - {SESSION_END}
    for probes in _PROBE_TRIALS:
        if not suspects:
            return suspects
        plan = Plan(probes=probes, unprobed=True)
        if all(map(is_test, suspects)):
            plan = dataclasses.replace(
                plan, select=tuple(test for test in validation.order if test in suspects)
            )
        outcomes = runner.sweep(REFERENCE, plan).outcomes
        failed = {validation.place(outcome.id) for outcome in outcomes if outcome.bad}
        suspects = suspects & failed if probes else suspects - failed
    return suspects


def _readmit_what_shuns_probes(runner: Runner, validation: Validation, threads: int) -> None:
    """Survey again without probes, if they make something fail. Of that, what it reaches is not known."""
    if not (shunning := _shunning_probes(runner, validation)):
        return
    probed, validation.unprobed = validation.tests, True
    validation.dropped, validation.order = {}, []
    _survey(runner, validation, threads)
    for test, outcome in validation.tests.items():
        blind = dataclasses.replace(outcome, traits=outcome.traits | {Trait.SHUNS_PROBES})
        validation.tests[test] = probed.get(test, blind)
    if not all(map(is_test, shunning)):  # an import may then have run anything
        modules = runner.probes.modules.values()
        validation.import_reach = frozenset(number for module in modules for number in module.places.values())


def _failing_tests(validation: Validation) -> list[str]:
    """The tests that ran and failed: not files, and none that hung or died."""
    return [test for test, drop in validation.dropped.items() if drop.cause is Cause.FAILS and is_test(test)]


def _explain_failures(runner: Runner, validation: Validation) -> None:
    """Run what failed once more, with the values in its assertions shown."""
    if not (failed := tuple(_failing_tests(validation))):
        return
    for outcome in runner.sweep(REFERENCE, Plan(failed, explain=True, unprobed=validation.unprobed)).outcomes:
        if outcome.status == "failed" and outcome.id in failed:
            validation.drop(outcome.id, _drop_for(outcome))


def _name_unlucky_tests(runner: Runner, validation: Validation) -> None:
    """A test that failed the survey by chance is dropped either way, but should be told the true reason."""
    for salt in range(1, 1 + len(RANDOM_SALTS)):
        if not (suspects := validation.random_tests.intersection(_failing_tests(validation))):
            return
        for outcome in runner.sweep(REFERENCE, Plan(select=tuple(sorted(suspects)), salt=salt)).outcomes:
            if outcome.status == "passed":
                validation.drop(outcome.id, FLAKY)


@dataclass(frozen=True)
class _Trial:
    """One further run on correct code."""

    variant: Variant
    plan: Plan
    secret: bool = False  # a held-out decoy, which a failure's own words would describe

    def drops(self, runner: Runner, validation: Validation) -> dict[str, Drop]:
        def failures(variant: Variant, plan: Plan) -> dict[str, Outcome]:
            records = _sweep(runner, variant, plan, 1)
            for record in records:
                validation.compare_names(record)
            return {validation.place(o.id): o for record in records for o in record.outcomes if o.bad}

        variant, plan = self.variant, self.plan
        if not (failed := failures(variant, plan)):
            return {}
        # The control tells leaning on the reference, or on other tests, from leaning on luck.
        control = dataclasses.replace(plan, salt=0) if plan.select else plan
        also = failures(REFERENCE, control) if variant or plan.select else {}
        if not variant:
            return {test: FLAKY for test in failed if test not in also}
        again = failures(variant, dataclasses.replace(plan, explain=True))
        return {
            test: FLAKY if test in also or test not in again else self._why(again[test]) for test in failed
        }

    def _why(self, outcome: Outcome) -> Drop:
        reason = f"fails on {_ON_A_DECOY}" if self.secret else _drop_for(outcome, _ON_A_DECOY).reason
        return Drop(Cause.FAILS_ON_DECOY, reason)

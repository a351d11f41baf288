"""Prove that a failure on a mutant is the mutant's doing: it repeats, and its control passes.

A control is the same plan, started the same way, on the reference.
"""

import dataclasses
import random
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from headcheck.engine.model import SESSION, Outcome, Plan, Record, Trait
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import REFERENCE, Runner, Variant
from headcheck.engine.validity import FLAKY, GRACE_SECONDS, SLOWDOWN, Validation

# Once any result has failed to repeat, every kill must repeat this often, among as many controls.
STRICT_ROUNDS = 6
IMPORT_SALTS = (1, 2, 3, 4)  # with which a kill is tried again, if its test uses what an import has drawn


class UnimportableError(Exception):
    """The mutant does not compile, or fails when it is imported."""


class ForkError(Exception):
    """A run that was forked after the import behaved unlike a fresh one, so nothing rests on such runs."""


@dataclass(frozen=True)
class Failure:
    """A run's first failure, under the id by which the validation knows its place."""

    outcome: Outcome
    forked: bool
    refused: bool  # the run was refused something, so its failure proves nothing
    leans: bool = False  # the test ran alone, and in the suite's order it would have begun otherwise
    batched: bool = False  # other mutants had run in its process

    @property
    def id(self) -> str:
        return self.outcome.id


class Prover:
    """Runs plans on mutants, and their controls. Thread-safe. It drops the tests that it finds flaky."""

    def __init__(self, runner: Runner, validation: Validation, strict: bool) -> None:
        self._runner, self._validation = runner, validation
        # Tests that may be out to cheat get a fresh control for every kill, in an order they cannot predict.
        self.untrusted = runner.settings.guard is not None
        self.shuffler = random.SystemRandom()
        self.rounds = STRICT_ROUNDS if strict else 1
        self.limits = validation.limits(runner.limits)
        self.trusts_forks = True
        self.unrepeatable: set[str] = set()  # tests that have failed a batch's control
        self._controls: dict[Plan, Record] = {}  # the first control of each plan
        self._aged: set[Plan] = set()  # forked plans whose control is older than a kill that rests on it
        self._refused: dict[frozenset[tuple[str, str]], tuple[str, ...]] = {}  # by variant
        self._hangs: dict[object, Outcome] = {}  # by variant and test
        self._lock = threading.Lock()

    def refused(self, variant: Variant) -> tuple[str, ...]:
        """What a variant's runs have been refused."""
        return self._refused.get(frozenset(variant.items()), ())

    def failure(self, variant: Variant, plan: Plan) -> Failure | None:
        """Run a plan on a mutant. A test that has used up the patience on it need only be overdue alone."""
        key, limits = frozenset(variant.items()), self.limits
        if hang := self._hangs.get((key, plan.select)):
            limits = dataclasses.replace(limits, patience=0.0)
        try:
            redraw = self._runner.environment.native and plan.select is not None and not plan.salt
            record = self._runner.run(variant, dataclasses.replace(plan, redraw=redraw), limits)
        except SyntaxError as error:
            raise UnimportableError(f"SyntaxError: {error.msg}") from None
        if record.refused:
            self._refused[key] = (*self.refused(variant), *record.refused)
        elif record.unimportable:
            raise UnimportableError(record.unimportable)
        failure = self._failure_of(record)
        if failure and failure.outcome.status == "timeout" and self.limits.patience:
            self._hangs[key, (failure.id,)] = hang = hang or failure.outcome
            return dataclasses.replace(failure, outcome=hang)
        return failure

    def failures_in_one_run(self, batch: Mapping[str, tuple[Variant, tuple[str, ...]]]) -> dict[str, Failure]:
        """Run tests on each of some named mutants, in one process, and give the plain failures.

        Each test that failed then runs there on the reference. Unless all of those pass, nothing counts.
        """
        plan = Plan(fork=self._validation.fork, redraw=True)
        limits = dataclasses.replace(self.limits, patience=0.0)
        if not (records := self._runner.run_batch(list(batch.values()), plan, limits)):
            return {}
        if spoiled := {outcome.id for outcome in records[-1].outcomes if outcome.status != "passed"}:
            self.unrepeatable |= spoiled
            return {}
        return {
            name: Failure(outcome, forked=True, refused=False, batched=True)
            for at, name in enumerate(batch)
            if (outcome := records[at].failure) and not (outcome.timed or outcome.by_chance)
        }

    def prove(self, variant: Variant, plan: Plan, failure: Failure, repeat: bool) -> Failure | None:
        """The failure, if this plan fails so on the variant and passes on the reference, every time.

        `repeat` says that the failure was seen under another plan.
        """
        if failure.refused and not repeat:
            return None
        plan = plan if failure.forked else dataclasses.replace(plan, fork=None)
        rounds, timed_out = self.rounds, failure.outcome.status == "timeout"
        # After a missed deadline the control is new too, so that it meets the same load.
        is_strict = failure.outcome.timed or self.untrusted or rounds > 1
        repeats = rounds if repeat or is_strict else 0
        steps = [REFERENCE] * rounds + [variant] * repeats
        if self.untrusted and not timed_out:  # a timeout needs its control's time first
            steps = self.shuffler.sample(steps, len(steps))
        certain = not repeat  # this very plan has been seen to fail
        for step in steps:
            if step is REFERENCE:
                control = self._control(plan, fresh=is_strict, is_batched=failure.batched)
                if control is None:
                    return None
                if timed_out and self._extend(control, failure.id):
                    slow = self.failure(variant, plan)
                    return slow and self.prove(variant, plan, slow, repeat=False)
                continue
            again = self.failure(variant, plan)
            if again and again.forked != failure.forked:
                raise self._distrust_forks()
            if again and again.refused:
                return None
            if again is None or again.id != failure.id:
                odd = again.id if again and plan.select is None else failure.id
                self._doubt(odd if certain and self.untrusted else None)
                # A generated mutant may itself be the source of chance, so the reference is asked.
                for _ in range(0 if odd in self._validation.excluded else STRICT_ROUNDS):
                    if self._control(plan, fresh=True) is None:
                        break
                return None
            certain, failure = True, again
        return self._weighed(variant, plan, failure)

    def _weighed(self, variant: Variant, plan: Plan, failure: Failure) -> Failure:
        """A proven failure, with what it owes to order and to chance."""
        if (surveyed := self._validation.tests.get(failure.id)) is None:
            return failure
        draws = frozenset().union(*(outcome.draws for outcome in self._controls[plan].outcomes))
        by_chance, leans = failure.outcome.by_chance, Trait.LEANS in surveyed.traits
        if plan.select is None:  # the test did not fail alone, where it would have been redrawn
            by_chance = not surveyed.traits.isdisjoint((Trait.RANDOM, Trait.DRAWN_EARLY))
        elif not surveyed.draws <= draws:  # in its place, the suite's own seed decides its numbers
            by_chance, leans = False, True
        elif Trait.DRAWN_EARLY in surveyed.traits and failure.outcome.assertion and not by_chance:
            forks = {salt: plan.fork and dataclasses.replace(plan.fork, salt=salt) for salt in IMPORT_SALTS}
            plans = (dataclasses.replace(plan, salt=salt, fork=fork) for salt, fork in forks.items())
            by_chance = any(self.failure(variant, salted) is None for salted in plans)
        outcome = dataclasses.replace(failure.outcome, by_chance=by_chance)
        return dataclasses.replace(failure, outcome=outcome, leans=leans)

    def recheck_forks(self, threads: int) -> None:
        """Run again each forked control that later kills relied on.

        A parent ages: a test may compare the clock with what it read when it was imported.
        """
        with self._lock:
            aged, self._aged = self._aged, set()
        if any(thread_map(lambda plan: self._runner.run(REFERENCE, plan).failure, aged, threads)):
            self._distrust_forks()

    def _distrust_forks(self) -> ForkError:
        self.trusts_forks = False
        return ForkError()

    def _doubt(self, flaky: str | None = None) -> None:
        """A result has failed to repeat: ask more of every kill, and drop the test that is to blame."""
        with self._lock:
            self.rounds = STRICT_ROUNDS if self.untrusted or flaky else self.rounds
            if flaky and flaky not in self._validation.excluded:
                self._validation.drop(flaky, FLAKY)

    def _failure_of(self, record: Record) -> Failure | None:
        if (outcome := record.failure) is None:
            return None
        placed = dataclasses.replace(outcome, id=self._validation.place(outcome.id))
        return Failure(placed, record.forked, bool(record.refused))

    def _on_reference(self, plan: Plan) -> Record:
        """Raises ForkError if the plan fails only when it is forked, or can no longer be forked."""
        record = self._runner.run(REFERENCE, plan)
        fresh = dataclasses.replace(plan, fork=None)
        if plan.fork and (
            not record.forked or (record.failure and not self._runner.run(REFERENCE, fresh).failure)
        ):
            raise self._distrust_forks()
        return record

    def _control(self, plan: Plan, fresh: bool, is_batched: bool = False) -> Record | None:
        """The plan's record on the reference, or None if it fails there."""
        record = self._controls.get(plan)
        if record is None or (fresh and record.failure is None):
            known, record = record, self._on_reference(plan)
            if known is None and record.failure is None and (flaky := self._deferred_failure(plan)):
                self._doubt(flaky.id)
                return None
        elif plan.fork and record.failure is None and not is_batched:  # a batch has had a control of its own
            with self._lock:
                self._aged.add(plan)
        first = self._controls.setdefault(plan, record)  # another thread may have been quicker
        failure = self._failure_of(record) or self._failure_of(first)
        if failure is None:
            return record
        # Failing alone, always, is leaning on other tests. Anything else is chance.
        leans = plan.select is not None and first.failure and record.failure
        self._doubt(None if leans or (failure.id == SESSION and plan.select) else failure.id)
        return None

    def _deferred_failure(self, plan: Plan) -> Failure | None:
        """Run the repeats that validation left for later, and return the first failure among them."""
        validation = self._validation
        salts = validation.deferred_salts
        # Alone, a test may miss the seed that the suite gives it, and ours is not to stand in for that.
        is_seeded = any(validation.tests[t].draws for t in plan.select or () if t in validation.tests)
        plans = [plan if is_seeded else dataclasses.replace(plan, salt=salt) for salt in salts]
        if drawing := tuple(
            test for test in plan.select or validation.valid if test in validation.random_tests
        ):
            alone = dataclasses.replace(plan, select=drawing)
            if validation.deferred_random_salts and (alone == plan or not self._on_reference(alone).failure):
                plans += [dataclasses.replace(alone, salt=salt) for salt in validation.deferred_random_salts]
        return next(filter(None, (self._failure_of(self._on_reference(salted)) for salted in plans)), None)

    def _extend(self, control: Record, test: str) -> bool:
        """Lengthen a test's limit if the control shows it too tight, as when alone it pays for a fixture."""
        limits = self.limits
        took = next((o.seconds for o in control.outcomes if o.id == test), control.import_seconds)
        if 3 * took <= limits.per_test.get(test, limits.test_seconds):
            return False
        with self._lock:
            per_test = {**self.limits.per_test, test: GRACE_SECONDS + SLOWDOWN * took}
            self.limits = dataclasses.replace(limits, per_test=per_test)
        return True

"""Find a test that kills a mutant, and prove it.

A search runs the likeliest tests first, but only proposes. A kill is a failure of one test alone, or of
the whole suite in its own order, where the same plan passes on the reference. A mutant survives only
after the whole suite has passed on it, so that selection changes no verdict.
"""

import dataclasses
import random
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from headcheck.engine.model import SESSION, Mutant, Outcome, Plan, Record, Trait, file_of, is_within
from headcheck.engine.parallel import thread_map
from headcheck.engine.reach import Site
from headcheck.engine.runner import REFERENCE, Runner, Variant
from headcheck.engine.validity import FLAKY, GRACE_SECONDS, SLOWDOWN, Validation
from headcheck.support.errors import HarnessError

VerdictStatus = Literal["killed", "timeout", "survived", "uncovered", "error"]
# Once any result has failed to repeat, every kill must repeat this often, among as many controls.
STRICT_ROUNDS = 6
# The traits of a test that can use the code where no probe sees it: in another process, or as text.
UNPROBED = {Trait.SPAWNS, Trait.READS_SOURCE}
NEARBY_TESTS = 8  # how many killers of its neighbours are tried on a mutant that they were not seen to reach
_BYPASSED = "starts a Python that ignores PYTHONPATH, and so imports the installed code and not the mutant"
_UNSETTLED = "the suite gives another result in every run, so no verdict can be had"


@dataclass(frozen=True)
class Verdict:
    """What became of one mutant. With the status "error" there is no verdict, and `reason` says why."""

    id: str
    status: VerdictStatus
    killed_by: str | None = None
    crash: bool = False  # the killer raised or died, rather than failing a check
    reason: str = ""
    reached_by: tuple[str, ...] = ()
    quick: bool = False  # a survivor that got only the tests that reach it

    @property
    def killed(self) -> bool:
        return self.status in ("killed", "timeout")


class Hunter:
    """Gives mutants their verdicts. Thread-safe. A test found flaky is dropped from the validation.

    `hints` maps a mutant's id to the test to try first. With `learn`, the killers of its neighbours come
    next, which is quicker but lets timing choose among killers. A survivor gets only the tests that reach it
    if `quick` is set, or if `spared` accepts its id and its reach is certain. `strict` repeats every kill.
    """

    def __init__(
        self,
        runner: Runner,
        validation: Validation,
        import_error_kills: bool = False,
        hints: Mapping[str, str] | None = None,
        learn: bool = False,
        spared: Callable[[str], bool] = lambda _: False,
        strict: bool = False,
        quick: bool = False,
    ) -> None:
        self.runner, self.validation = runner, validation
        self._hints, self._learn, self._spared, self._quick = hints or {}, learn, spared, quick
        self._kills: defaultdict[object, Counter[str]] = defaultdict(Counter)
        self._import_error_kills = import_error_kills
        # Tests that may be out to cheat get a fresh control for every kill, in an order they cannot predict.
        self._untrusted = runner.settings.guard is not None
        self._limits = validation.limits(runner.limits)
        self._controls: dict[Plan, Record] = {}  # the first control of each plan
        self._rounds = STRICT_ROUNDS if strict else 1
        self._shuffler = random.SystemRandom()
        self._lock = threading.Lock()
        # Each retry follows the drop of a test or file, and there are no more of those than this.
        self._max_retries = len(validation.order) + len(runner.suite.files) + 1

    def hunt_all(
        self,
        mutants: Sequence[Mutant],
        done: Callable[[Verdict], None] = lambda _: None,
        threads: int | None = None,
    ) -> list[Verdict]:
        """A verdict for each. `done` hears a mutant again if its kill had to be reconsidered."""
        verdicts: dict[str, tuple[Verdict, int]] = {}

        def judge(mutant: Mutant) -> None:
            rounds = self._rounds
            verdicts[mutant.id] = self.hunt(mutant), rounds
            done(verdicts[mutant.id][0])

        def in_doubt(mutant: Mutant) -> bool:
            verdict, rounds = verdicts[mutant.id]
            lax = self._untrusted and rounds < self._rounds
            return verdict.killed_by is not None and (lax or is_within(verdict.killed_by, excluded))

        pending = self._shuffler.sample(mutants, len(mutants)) if self._untrusted else list(mutants)
        for _ in range(self._max_retries + 1):
            thread_map(judge, pending, threads or self.runner.executor.slots)
            excluded = self.validation.excluded
            if not (pending := [mutant for mutant in mutants if in_doubt(mutant)]):
                return [verdicts[mutant.id][0] for mutant in mutants]
        raise HarnessError(_UNSETTLED)

    def hunt(self, mutant: Mutant, whole: bool = True) -> Verdict:
        """The verdict on one mutant. Without `whole`, only the tests seen to reach it are tried."""
        validation, site = self.validation, self.runner.probes.site(mutant)
        reached = self._likeliest_first(mutant, site)
        ran = [*validation.tests.values(), *validation.skipped.values()]
        traits = {trait for outcome in ran for trait in outcome.traits}
        wanted = site.probes if site.certain else {site.imported}
        at_import = not validation.import_reach.isdisjoint(wanted)
        at_all = at_import or any(not outcome.reach.isdisjoint(wanted) for outcome in ran)
        alive = Verdict(mutant.id, "uncovered", reached_by=tuple(reached))
        if not (reached or validation.valid) or not (at_all or traits & UNPROBED):
            return alive
        if reached or at_import or (at_all and not site.certain) or Trait.SPAWNS in traits:
            alive = dataclasses.replace(alive, status="survived")
        # Any test may depend on what an import has computed, so there all of them reach the mutant.
        quick = self._quick and site.certain and not at_import and bool(reached or traits & UNPROBED)
        whole = whole and not quick and not (site.certain and self._spared(mutant.id))

        variant = self.runner.variant(mutant)
        home = [test for test in reached if file_of(test) == file_of(reached[0])]
        away = [test for test in reached if file_of(test) != file_of(reached[0])]
        try:
            killer = self._search(variant, home) or self._search(variant, away)
            if killer is None and at_import:
                killer = self._search(variant, self._killers_nearby(site, tried=reached))
            if killer is None and quick:
                killer = self._search(variant, [test for test in self._with(UNPROBED) if test not in reached])
            if killer is None and whole:
                killer = self._whole_suite(variant)
        except _UnimportableError as error:
            status: VerdictStatus = "killed" if self._import_error_kills else "error"
            reason = f"cannot be imported: {error}"
            return dataclasses.replace(alive, status=status, crash=True, reason=reason)
        if killer is not None:
            return self._killed(alive, site, killer)
        if Trait.BYPASSES in traits and (blind := self._with({Trait.BYPASSES})):
            reason = f"cannot be judged: {validation.name(blind[0])} {_BYPASSED}"
            return dataclasses.replace(alive, status="error", reason=reason)
        return dataclasses.replace(alive, quick=quick)

    def killers(self, mutant: Mutant) -> set[str]:
        """Every valid test that fails on the mutant, twice, when the whole suite runs."""
        variant, plan = self.runner.variant(mutant), Plan(exclude=self.validation.excluded)
        failed = set(self.validation.valid)
        for _ in range(2):
            if failed:
                failed &= {o.id for o in self.runner.sweep(variant, plan, self._limits).outcomes if o.bad}
        return failed

    def _killed(self, alive: Verdict, site: Site, killer: Outcome) -> Verdict:
        if self._learn:
            with self._lock:
                for place in (site.probes, site.names):
                    self._kills[place][killer.id] += 1
        status: VerdictStatus = "timeout" if killer.status == "timeout" else "killed"
        crash = status == "killed" and not killer.assertion
        return Verdict(alive.id, status, killer.id, crash, killer.reason or killer.error, alive.reached_by)

    def _with(self, traits: set[Trait]) -> list[str]:
        return [test for test in self.validation.valid if traits & self.validation.tests[test].traits]

    def _likeliest_first(self, mutant: Mutant, site: Site) -> list[str]:
        hint, tests = self._hints.get(mutant.id), self._by_kills(site, self.validation.reaching(site))
        return sorted(tests, key=lambda test: test != hint)

    def _by_kills(self, site: Site, tests: list[str]) -> list[str]:
        with self._lock:
            here, nearby = self._kills[site.probes], self._kills[site.names]
            return sorted(tests, key=lambda test: (-here.get(test, 0), -nearby.get(test, 0)))

    def _killers_nearby(self, site: Site, tried: list[str]) -> list[str]:
        with self._lock:
            tests = [t for t in self._kills[site.names] if t in self.validation.tests and t not in tried]
        return self._by_kills(site, tests)[:NEARBY_TESTS]

    def _doubt(self, flaky: str | None = None) -> None:
        """A result has failed to repeat: ask more of every kill, and drop the test that is to blame."""
        with self._lock:
            self._rounds = STRICT_ROUNDS if self._untrusted or flaky else self._rounds
            if flaky and flaky not in self.validation.excluded:
                self.validation.drop(flaky, FLAKY)

    def _failure_of(self, record: Record) -> Outcome | None:
        failure = record.failure
        return failure and dataclasses.replace(failure, id=self.validation.place(failure.id))

    def _fail(self, variant: Variant, plan: Plan) -> Outcome | None:
        """The first failure of a plan on a mutant, if there is one."""
        try:
            record = self.runner.run(variant, plan, self._limits)
        except SyntaxError as error:
            raise _UnimportableError(f"SyntaxError: {error.msg}") from None
        if record.unimportable:
            raise _UnimportableError(record.unimportable)
        return self._failure_of(record)

    def _search(self, variant: Variant, tests: list[str]) -> Outcome | None:
        """Run the tests in this order, and prove the first failure that also happens alone."""
        while tests := [test for test in tests if not is_within(test, self.validation.dropped)]:
            failure = self._fail(variant, Plan(select=tuple(tests)))
            if failure is None:
                break
            if failure.id not in tests:  # a file failed to load
                return self._prove(variant, Plan(select=(tests[0],)), failure, repeat=True)
            alone = Plan(select=(failure.id,))
            if killer := self._prove(variant, alone, failure, repeat=failure.id != tests[0]):
                return killer
            tests = tests[tests.index(failure.id) + 1 :]
        return None

    def _whole_suite(self, variant: Variant) -> Outcome | None:
        """Run the suite in its own order, and again whenever that shows a test to be flaky."""
        for _ in range(self._max_retries):
            plan = Plan(exclude=self.validation.excluded)
            failure = self._fail(variant, plan) if self.validation.valid else None
            if failure is None:
                return None
            killer = self._prove(variant, plan, failure, repeat=False)
            if killer or plan.exclude == self.validation.excluded:  # otherwise it was merely slow
                return killer
        raise HarnessError(_UNSETTLED)

    def _prove(self, variant: Variant, plan: Plan, failure: Outcome, repeat: bool) -> Outcome | None:
        """The failure, if this plan fails so on the variant and passes on the reference, every time."""
        rounds = self._rounds
        repeats = rounds if repeat or self._untrusted or rounds > 1 else 0
        steps = [REFERENCE] * rounds + [variant] * repeats
        if self._untrusted and failure.status != "timeout":  # a timeout needs its control's time first
            steps = self._shuffler.sample(steps, len(steps))
        certain = not repeat  # this very plan has been seen to fail
        for step in steps:
            if step is REFERENCE:
                control = self._control(plan, fresh=self._untrusted or rounds > 1)
                if control is None:
                    return None
                if failure.status == "timeout" and self._extend(control, failure.id):
                    slow = self._fail(variant, plan)
                    return slow and self._prove(variant, plan, slow, repeat=False)
                continue
            again = self._fail(variant, plan)
            if again is None or again.id != failure.id:
                odd = again.id if again and plan.select is None else failure.id
                self._doubt(odd if certain and self._untrusted else None)
                # A generated mutant may itself be the source of chance, so the reference is asked.
                for _ in range(0 if odd in self.validation.excluded else STRICT_ROUNDS):
                    if self._control(plan, fresh=True) is None:
                        break
                return None
            certain = True
        return failure

    def _control(self, plan: Plan, fresh: bool) -> Record | None:
        """The plan's record on the reference, or None if it fails there."""
        record = self._controls.get(plan)
        if record is None or (fresh and record.failure is None):
            known, record = record, self.runner.run(REFERENCE, plan)
            if known is None and record.failure is None and (flaky := self._deferred_failure(plan)):
                self._doubt(flaky.id)
                return None
        first = self._controls.setdefault(plan, record)  # another thread may have been quicker
        failure = self._failure_of(record) or self._failure_of(first)
        if failure is None:
            return record
        # Failing alone, always, is leaning on other tests. Anything else is chance.
        leans = plan.select is not None and first.failure and record.failure
        self._doubt(None if leans or (failure.id == SESSION and plan.select) else failure.id)
        return None

    def _deferred_failure(self, plan: Plan) -> Outcome | None:
        """Run the repeats that validation left for later, and return the first failure among them."""
        validation = self.validation
        plans = [dataclasses.replace(plan, salt=salt) for salt in validation.deferred_salts]
        if not validation.random_tests.isdisjoint(plan.select or validation.valid):
            plans += [dataclasses.replace(plan, salt=salt) for salt in validation.deferred_random_salts]
        failures = (self._failure_of(self.runner.run(REFERENCE, salted)) for salted in plans)
        return next(filter(None, failures), None)

    def _extend(self, control: Record, test: str) -> bool:
        """Lengthen a test's limit if the control shows it too tight, as when alone it pays for a fixture."""
        limits = self._limits
        took = next((o.seconds for o in control.outcomes if o.id == test), control.import_seconds)
        if 3 * took <= limits.per_test.get(test, limits.test_seconds):
            return False
        with self._lock:
            per_test = {**self._limits.per_test, test: GRACE_SECONDS + SLOWDOWN * took}
            self._limits = dataclasses.replace(limits, per_test=per_test)
        return True


class _UnimportableError(Exception):
    """The mutant does not compile, or fails when it is imported."""

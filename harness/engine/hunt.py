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

from headcheck.engine.baseline import FLAKY, GRACE_SECONDS, SLOWDOWN, Baseline
from headcheck.engine.model import SESSION, Mutant, Outcome, Plan, Record, file_of
from headcheck.engine.parallel import thread_map
from headcheck.engine.reach import Site
from headcheck.engine.runner import REFERENCE, Runner, Variant

VerdictStatus = Literal["killed", "timeout", "survived", "uncovered", "error"]
# Once any result has failed to repeat, every kill must repeat this often, among as many controls.
STRICT_ROUNDS = 6
# The traits of a test that can use the code where no probe sees it: in another process, or as text.
UNPROBED = {"spawns", "reads-source"}
NEARBY_TESTS = 8  # how many killers of its neighbours are tried on a mutant that they were not seen to reach


@dataclass(frozen=True)
class Verdict:
    id: str
    status: VerdictStatus
    killed_by: str | None = None
    crash: bool = False  # the killer raised or died, rather than failing a check
    reason: str = ""
    reached_by: tuple[str, ...] = ()

    @property
    def killed(self) -> bool:
        return self.status in ("killed", "timeout")


class Hunter:
    """Thread-safe. Tests found flaky on the way are added to the baseline's dropped tests."""

    def __init__(
        self,
        runner: Runner,
        baseline: Baseline,
        import_error_kills: bool = False,
        hints: Mapping[str, str] | None = None,
        learn: bool = False,
        spared: Callable[[str], bool] = lambda _: False,
        strict: bool = False,
    ) -> None:
        self.runner, self.baseline = runner, baseline
        self._hints = hints or {}  # a mutant's id, and the test to try on it first
        # Trying the killers of a mutant's neighbours first is quicker, but the killer then depends on timing.
        self._learn = learn
        self._kills: defaultdict[object, Counter[str]] = defaultdict(Counter)
        self._spared = spared  # ids that are spared the whole suite, where their reach is certain
        self._import_error_kills = import_error_kills
        # Tests that may be out to cheat get a fresh control for every kill, in an order they cannot predict.
        self._wary = runner.settings.guard is not None
        self._limits = baseline.limits(runner.limits)
        self._controls: dict[Plan, Record] = {}  # the first control of each plan
        self._rounds = STRICT_ROUNDS if strict else 1
        self._chance = random.SystemRandom()
        self._lock = threading.Lock()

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
            lax = self._wary and rounds < self._rounds
            return verdict.killed_by is not None and (lax or verdict.killed_by in self.baseline.dropped)

        pending = self._chance.sample(mutants, len(mutants)) if self._wary else list(mutants)
        while pending:
            thread_map(judge, pending, threads or self.runner.executor.slots)
            pending = [mutant for mutant in mutants if in_doubt(mutant)]
        return [verdicts[mutant.id][0] for mutant in mutants]

    def hunt(self, mutant: Mutant, whole: bool = True) -> Verdict:
        """Without `whole`, only the tests seen to reach the mutant are tried."""
        baseline, site = self.baseline, self.runner.probes.site(mutant)
        reached = self._likeliest_first(mutant, site)
        traits = {trait for outcome in baseline.tests.values() for trait in outcome.traits}
        wanted = site.probes if site.certain else {site.imported}
        at_import = bool(baseline.import_reach & wanted)
        at_all = at_import or any(outcome.reach & wanted for outcome in baseline.tests.values())
        spared = Verdict(mutant.id, "uncovered", reached_by=tuple(reached))
        if not baseline.valid or not (at_all or traits & UNPROBED):
            return spared
        if reached or at_import or (at_all and not site.certain) or "spawns" in traits:
            spared = dataclasses.replace(spared, status="survived")

        variant = self.runner.variant(mutant)
        home = [test for test in reached if file_of(test) == file_of(reached[0])]
        away = [test for test in reached if file_of(test) != file_of(reached[0])]
        try:
            killer = self._search(variant, home) or self._search(variant, away)
            if killer is None and at_import:  # any test may depend on what an import has computed
                killer = self._search(variant, self._killers_nearby(site, tried=reached))
            if killer is None and whole and not (site.certain and self._spared(mutant.id)):
                killer = self._whole_suite(variant)
        except _UnimportableError as error:
            status: VerdictStatus = "killed" if self._import_error_kills else "error"
            return dataclasses.replace(
                spared, status=status, crash=True, reason=f"cannot be imported: {error}"
            )
        if killer is None:
            return spared
        if self._learn:
            with self._lock:
                for place in (site.probes, site.names):
                    self._kills[place][killer.id] += 1
        status = "timeout" if killer.status == "timeout" else "killed"
        crash = status == "killed" and not killer.assertion
        return Verdict(mutant.id, status, killer.id, crash, killer.reason or killer.error, tuple(reached))

    def _likeliest_first(self, mutant: Mutant, site: Site) -> list[str]:
        hint, tests = self._hints.get(mutant.id), self._by_kills(site, self.baseline.reaching(site))
        return sorted(tests, key=lambda test: test != hint)

    def _by_kills(self, site: Site, tests: list[str]) -> list[str]:
        with self._lock:
            here, nearby = self._kills[site.probes], self._kills[site.names]
            return sorted(tests, key=lambda test: (-here[test], -nearby[test]))

    def _killers_nearby(self, site: Site, tried: list[str]) -> list[str]:
        with self._lock:
            tests = [test for test in self._kills[site.names] if "::" in test and test not in tried]
        return self._by_kills(site, tests)[:NEARBY_TESTS]

    def killers(self, mutant: Mutant) -> set[str]:
        """Every valid test that fails on the mutant, twice, when the whole suite runs."""
        variant, plan = self.runner.variant(mutant), Plan(exclude=self._dropped())
        failed = set(self.baseline.valid)
        for _ in range(2):
            if failed:
                failed &= {o.id for o in self.runner.sweep(variant, plan, self._limits).outcomes if o.bad}
        return failed

    def _dropped(self) -> frozenset[str]:
        with self._lock:
            return frozenset(self.baseline.dropped)

    def _doubt(self, flaky: str | None = None) -> None:
        with self._lock:
            self._rounds = STRICT_ROUNDS if self._wary or flaky else self._rounds
            if flaky:
                self.baseline.dropped = {flaky: FLAKY} | self.baseline.dropped

    def _fail(self, variant: Variant, plan: Plan) -> Outcome | None:
        try:
            record = self.runner.run(variant, plan, self._limits)
        except SyntaxError as error:
            raise _UnimportableError(f"SyntaxError: {error.msg}") from None
        if record.unimportable:
            raise _UnimportableError(record.unimportable)
        return record.failure

    def _search(self, variant: Variant, tests: list[str]) -> Outcome | None:
        while tests := [test for test in tests if test not in self.baseline.dropped]:
            plan = Plan(select=tuple(tests))
            failure = self._fail(variant, plan)
            if failure is None:
                break
            if failure.id not in tests:  # a file failed to load
                return self._prove(
                    variant, Plan(select=plan.select and plan.select[:1]), failure, repeat=True
                )
            if killer := self._prove(
                variant, Plan(select=(failure.id,)), failure, repeat=failure.id != tests[0]
            ):
                return killer
            tests = tests[tests.index(failure.id) + 1 :]
        return None

    def _whole_suite(self, variant: Variant) -> Outcome | None:
        while self.baseline.valid:
            plan = Plan(exclude=self._dropped())
            failure = self._fail(variant, plan)
            if failure is None:
                break
            if killer := self._prove(variant, plan, failure, repeat=False):
                return killer
            if plan.exclude == self._dropped():
                break  # it was merely slow
        return None

    def _prove(self, variant: Variant, plan: Plan, failure: Outcome, repeat: bool) -> Outcome | None:
        """The failure, if this plan fails so on the variant and passes on the reference, every time."""
        rounds = self._rounds
        repeats = rounds if repeat or self._wary or rounds > 1 else 0
        steps = [REFERENCE] * rounds + [variant] * repeats
        # A timeout needs its control first, which says how long the plan should take.
        steps = (
            self._chance.sample(steps, len(steps)) if self._wary and failure.status != "timeout" else steps
        )
        certain = not repeat  # this very plan has been seen to fail
        for step in steps:
            if step is REFERENCE:
                control = self._control(plan, fresh=self._wary or rounds > 1)
                if control is None:
                    return None
                if failure.status == "timeout" and self._extend(control, failure.id):
                    slow = self._fail(variant, plan)
                    return slow and self._prove(variant, plan, slow, repeat=False)
                continue
            again = self._fail(variant, plan)
            if again is None or again.id != failure.id:
                odd = again.id if again and plan.select is None else failure.id
                self._doubt(odd if certain and self._wary else None)
                # A generated mutant may itself be the source of chance, so the reference is asked.
                for _ in range(0 if odd in self.baseline.dropped else STRICT_ROUNDS):
                    if self._control(plan, fresh=True) is None:
                        break
                return None
            certain = True
        return failure

    def _control(self, plan: Plan, fresh: bool) -> Record | None:
        """The plan's record on the reference, or None if it fails there."""
        record = self._controls.get(plan)
        if record is None or (fresh and record.failure is None):
            record = self.runner.run(REFERENCE, plan)
        first = self._controls.setdefault(plan, record)  # another thread may have been quicker
        failure = record.failure or first.failure
        if failure is None:
            return record
        # Failing alone, always, is leaning on other tests. Anything else is chance.
        leans = plan.select is not None and first.failure and record.failure
        self._doubt(None if leans or (failure.id == SESSION and plan.select) else failure.id)
        return None

    def _extend(self, control: Record, test: str) -> bool:
        """A test run alone pays for fixtures and caches that others had paid for. Was its limit too tight?"""
        limits = self._limits
        took = next((o.seconds for o in control.outcomes if o.id == test), control.import_seconds)
        if 3 * took <= limits.per_test.get(test, limits.test_seconds):
            return False
        with self._lock:
            per_test = {**self._limits.per_test, test: GRACE_SECONDS + SLOWDOWN * took}
            self._limits = dataclasses.replace(limits, per_test=per_test)
        return True


class _UnimportableError(Exception):
    pass

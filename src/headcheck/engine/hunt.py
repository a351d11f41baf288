"""Give each mutant its verdict, by searching for a test that kills it.

A search runs the likeliest tests first, but only proposes. A kill is a failure of one test alone, or of
the whole suite in its own order, where the same plan passes on the reference. A mutant survives only
after the whole suite has passed on it, so that selection changes no verdict.
"""

import dataclasses
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from headcheck.engine.forks import Forks
from headcheck.engine.model import UNPROBED, Fork, Limit, Mutant, Plan, Trait, file_of, is_within
from headcheck.engine.parallel import thread_map
from headcheck.engine.proof import Failure, ForkError, Prover, UnimportableError
from headcheck.engine.reach import Site
from headcheck.engine.runner import Runner, Variant
from headcheck.engine.validity import Validation
from headcheck.sandbox.monitor import MAX_REFUSALS
from headcheck.support.errors import HarnessError

VerdictStatus = Literal["killed", "timeout", "survived", "uncovered", "error"]
# A survivor runs the tests of a search twice. So these are shares of the run that it needs anyway: the search
# has all of the tests if they fit the first, and otherwise those that fit the second, and the likeliest.
ALL_SHARE, SOME_SHARE, LIKELIEST_SHARE = 0.25, 0.08, 0.2
RUN_SECONDS = 0.03  # about what a further run costs, which any search may spend to save one
BATCH_SIZE = 25
NEARBY_TESTS = 8  # how many killers of its neighbours are tried on a mutant that they were not seen to reach
MAX_LUCKY_KILLS = 3
MAX_REFUSED_TESTS = 8  # after so many have failed by a refusal, the rest of the suite is not tried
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
    quick: bool = False  # a survivor that got only the tests that reach it, or a kill in a batch
    limit: Limit | None = None  # the one that stopped its killer
    by_chance: bool = False  # its killer draws unseeded random numbers, and passes on some
    refused: tuple[str, ...] = ()  # what a survivor tried outside the workspace

    @property
    def killed(self) -> bool:
        return self.status in ("killed", "timeout")


class Hunter:
    """Gives mutants their verdicts. Thread-safe. A test found flaky is dropped from the validation.

    `hints` maps a mutant's id to the test to try first. With `learn`, the killers of its neighbours come
    next, which is quicker but lets timing choose among killers. A survivor gets only the tests that reach it
    if `quick` is set, or if `spared` accepts its id and its reach is certain. With `quick`, mutants are first
    tried in batches that share a process. `strict` repeats every kill.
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
        self._hints, self._learn, self._spared, self.quick = hints or {}, learn, spared, quick
        self._kills: defaultdict[object, Counter[str]] = defaultdict(Counter)
        self._batched: dict[str, Failure] = {}  # by mutant, until it is hunted
        self._import_error_kills = import_error_kills
        self._prover = Prover(runner, validation, strict)
        self._forks = functools.cache(functools.partial(Forks, validation))  # by what is excluded
        ran = [*validation.tests.values(), *validation.skipped.values()]
        self._traits = {trait for outcome in ran for trait in outcome.traits}
        self._reach = validation.import_reach.union(*(outcome.reach for outcome in ran))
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
        prover, threads = self._prover, threads or self.runner.executor.slots
        verdicts: dict[str, Verdict] = {}
        terms: dict[str, tuple[int, bool]] = {}  # how often each kill was repeated, and if forks were trusted

        def judge(batch: list[Mutant]) -> None:
            if len(batch) > 1:
                self._try_together(batch)
            for mutant in batch:
                terms[mutant.id] = prover.rounds, prover.trusts_forks
                verdicts[mutant.id] = self.hunt(mutant)
                done(verdicts[mutant.id])

        def in_doubt(mutant: Mutant) -> bool:
            killer, (rounds, forks) = verdicts[mutant.id].killed_by, terms[mutant.id]
            lax = prover.untrusted and rounds < prover.rounds
            return forks != prover.trusts_forks or (
                killer is not None and (lax or is_within(killer, excluded))
            )

        pending = prover.shuffler.sample(mutants, len(mutants)) if prover.untrusted else list(mutants)
        for _ in range(self._max_retries + 2):
            size = min(BATCH_SIZE, len(pending) // threads + 1) if self.quick else 1
            thread_map(judge, [pending[at : at + size] for at in range(0, len(pending), size)], threads)
            prover.recheck_forks(threads)
            excluded = self.validation.excluded
            if not (pending := [mutant for mutant in mutants if in_doubt(mutant)]):
                return [verdicts[mutant.id] for mutant in mutants]
        raise HarnessError(_UNSETTLED)

    def hunt(self, mutant: Mutant, whole: bool = True) -> Verdict:
        """The verdict on one mutant. Without `whole`, only the tests seen to reach it are tried."""
        validation, site, traits = self.validation, self.runner.probes.site(mutant), self._traits
        reached = self._likeliest_first(mutant, site)
        wanted = site.probes if site.certain else {site.imported}
        at_import, at_all = not validation.import_reach.isdisjoint(wanted), not self._reach.isdisjoint(wanted)
        alive = Verdict(mutant.id, "uncovered", reached_by=tuple(reached))
        if not (at_all or traits & UNPROBED) or not (reached or validation.valid):
            return alive
        if (
            reached
            or at_import
            or (at_all and not site.certain)
            or traits & {Trait.SPAWNS, Trait.SHUNS_PROBES}
        ):
            alive = dataclasses.replace(alive, status="survived")
        # Any test may depend on what an import has computed, so there all of them reach the mutant.
        in_calls = site.in_functions and site.probes.isdisjoint(validation.import_reach)
        # A change to a signature or a decorator can break the import of a function that no test calls.
        seen = site.certain or bool(reached)
        quick = self.quick and in_calls and seen and not self._reached_by_skipped(site)
        whole = whole and not quick and not (site.certain and self._spared(mutant.id))

        variant = self.runner.variant(mutant)
        unseen = validation.with_traits(UNPROBED) if quick else []
        tests = reached + [test for test in unseen if test not in reached]
        find_killer = functools.partial(self._find_killer, variant, site, tests, at_import, whole)
        try:
            try:
                killer = self._prove_batched(mutant, site) or find_killer()
            except ForkError:  # forks are no longer trusted, so this cannot happen twice
                killer = find_killer()
        except UnimportableError as error:
            status: VerdictStatus = "killed" if self._import_error_kills else "error"
            reason = f"cannot be imported: {error}"
            return dataclasses.replace(alive, status=status, crash=True, reason=reason)
        if killer is not None:
            return self._killed(alive, site, killer)
        if blind := validation.with_traits({Trait.BYPASSES}):
            reason = f"cannot be judged: {validation.name(blind[0])} {_BYPASSED}"
            return dataclasses.replace(alive, status="error", reason=reason)
        if refused := tuple(dict.fromkeys(self._prover.refused(variant)))[:MAX_REFUSALS]:
            alive = dataclasses.replace(alive, status="survived", refused=refused)
        return dataclasses.replace(alive, quick=quick and alive.status == "survived")

    def killers(self, mutant: Mutant) -> set[str]:
        """Every valid test that fails on the mutant, twice, when the whole suite runs."""
        variant, plan = self.runner.variant(mutant), Plan(exclude=self.validation.excluded)
        failed = set(self.validation.valid)
        for _ in range(2):
            if failed:
                record = self.runner.sweep(variant, plan, self._prover.limits)
                failed &= {outcome.id for outcome in record.outcomes if outcome.bad and not record.refused}
        return failed

    def _try_together(self, mutants: list[Mutant]) -> None:
        """Run the likeliest tests of each mutant, all in one process, and keep the failures for `hunt`."""
        tests, members = self.validation.tests, {}
        for mutant in mutants:
            site, variant = self.runner.probes.site(mutant), self.runner.variant(mutant)
            if self._fork(variant, site):
                reached = self._likeliest_first(mutant, site)
                plain = [t for t in reached if not (tests[t].traits or t in self._prover.unrepeatable)]
                if chosen := self._worth_searching(plain, sum(tests[test].seconds for test in reached)):
                    members[mutant.id] = variant, tuple(chosen)
        self._batched.update(self._prover.failures_in_one_run(members))

    def _prove_batched(self, mutant: Mutant, site: Site) -> Failure | None:
        """The kill that a batch has found, if its test passes alone on the reference and leans on none."""
        failure, variant = self._batched.pop(mutant.id, None), self.runner.variant(mutant)
        if failure is None or not (fork := self._fork(variant, site)):
            return None
        killer = self._prover.prove(variant, Plan(select=(failure.id,), fork=fork), failure, repeat=False)
        return None if killer is None or killer.leans else killer

    def _killed(self, alive: Verdict, site: Site, failure: Failure) -> Verdict:
        killer = failure.outcome
        if self._learn:
            with self._lock:
                for place in (site.probes, site.names, None):
                    self._kills[place][killer.id] += 1
        status: VerdictStatus = "timeout" if killer.status == "timeout" else "killed"
        crash = status == "killed" and not killer.assertion
        reason = killer.reason or killer.error
        return Verdict(
            alive.id,
            status,
            killer.id,
            crash,
            reason,
            alive.reached_by,
            quick=failure.batched,
            limit=killer.limit,
            by_chance=killer.by_chance,
        )

    def _likeliest_first(self, mutant: Mutant, site: Site) -> list[str]:
        hint, tests = self._hints.get(mutant.id), self._by_kills(site, self.validation.reaching(site))
        return sorted(tests, key=lambda test: test != hint)

    def _by_kills(self, site: Site, tests: list[str]) -> list[str]:
        """A test that has killed anywhere comes before one that has not, since it has its control."""
        with self._lock:
            here, nearby, anywhere = self._kills[site.probes], self._kills[site.names], self._kills[None]
            return sorted(tests, key=lambda test: (-here[test], -nearby[test], test not in anywhere))

    def _killers_nearby(self, site: Site, tried: list[str]) -> list[str]:
        with self._lock:
            tests = [t for t in self._kills[site.names] if t in self.validation.tests and t not in tried]
        return self._by_kills(site, tests)[:NEARBY_TESTS]

    def _reached_by_skipped(self, site: Site) -> bool:
        return any(not site.probes.isdisjoint(outcome.reach) for outcome in self.validation.skipped.values())

    def _fork(self, variant: Variant, site: Site) -> Fork | None:
        """Where the runs of this mutant may begin, if not with a fresh import."""
        if not (self.runner.can_fork and self._prover.trusts_forks and site.in_functions):
            return None
        reference = self.runner.subject.modules
        moves_lines = any(
            source.count("\n") != reference[name].count("\n") for name, source in variant.items()
        )
        return self._forks(self.validation.excluded).after_collection(site, moves_lines)

    def _find_killer(
        self, variant: Variant, site: Site, tests: list[str], at_import: bool, whole: bool
    ) -> Failure | None:
        fork = self._fork(variant, site)
        if whole and self._learn:
            suite = self._forks(self.validation.excluded).seconds_from(site if fork else None)
            tests = self._worth_searching(tests, suite)
        # A fresh run collects only the files that it needs, so the likeliest file goes alone.
        home = [test for test in tests if fork or file_of(test) == file_of(tests[0])]
        away = [test for test in tests if not fork and file_of(test) != file_of(tests[0])]
        killer = self._search(variant, home, fork) or self._search(variant, away, None)
        if killer is None and at_import:
            killer = self._search(variant, self._killers_nearby(site, tried=tests), None)
        if killer is None:
            return self._whole_suite(variant, site) if whole else None
        return self._whole_suite(variant, site, proposed=killer) if killer.leans else killer

    def _worth_searching(self, tests: list[str], following: float) -> list[str]:
        """The tests to try before a run of `following` seconds, which has them all again."""
        times = {test: self.validation.tests[test].seconds for test in tests}
        if sum(times.values()) <= ALL_SHARE * following:
            return tests
        chosen, left = [], RUN_SECONDS + SOME_SHARE * following
        for test, seconds in times.items():
            if seconds <= left or (test == tests[0] and seconds <= LIKELIEST_SHARE * following):
                chosen.append(test)
                left -= seconds
        return chosen

    def _search(self, variant: Variant, tests: list[str], fork: Fork | None) -> Failure | None:
        """Run the tests in this order, and prove the first failure that also happens alone.

        One that is by chance counts only if the next few tests do no better.
        """
        prover, lucky = self._prover, list[Failure]()
        while tests := [test for test in tests if not is_within(test, self.validation.dropped)]:
            failure = prover.failure(variant, Plan(select=tuple(tests), fork=fork))
            if failure is None:
                break
            if failure.id not in tests:  # a file failed to load
                return prover.prove(variant, Plan(select=(tests[0],), fork=fork), failure, repeat=True)
            alone = Plan(select=(failure.id,), fork=fork)
            if killer := prover.prove(variant, alone, failure, repeat=failure.id != tests[0]):
                if not killer.outcome.by_chance:
                    return killer
                lucky.append(killer)
            tests = tests[tests.index(failure.id) + 1 :] if len(lucky) < MAX_LUCKY_KILLS else []
        return next(iter(lucky), None)

    def _whole_suite(self, variant: Variant, site: Site, proposed: Failure | None = None) -> Failure | None:
        """Run the suite in its own order, and again whenever that shows a test to be flaky.

        A test that fails after a refusal is left out, so that the others have their say. The `proposed`
        killer has been proven alone.
        """
        prover, refused = self._prover, frozenset[str]()
        for _ in range(self._max_retries):
            excluded, fork = self.validation.excluded, self._fork(variant, site)
            plan = Plan(exclude=excluded | refused, fork=fork)
            shortened = dataclasses.replace(plan, fork=fork and self._forks(excluded).before_first_use(site))
            if not self.validation.valid or (failure := prover.failure(variant, shortened)) is None:
                return None
            if proposed and failure.id == proposed.id and not failure.refused:
                return proposed
            # One test is a cheaper proof than the whole suite, and a cache can keep it for longer.
            is_test = failure.id in self.validation.tests
            alone = [failure.id] if is_test and (self._learn or failure.refused or refused) else []
            killer = self._search(variant, alone, fork)
            if killer and not (killer.leans and failure.refused):
                return killer
            if failure.refused:
                if not alone or len(refused) == MAX_REFUSED_TESTS:
                    return None
                refused |= {failure.id}
                continue
            if refused:  # it may only miss the tests that were left out
                return None
            if shortened != plan and (failure := prover.failure(variant, plan)) is None:
                return None
            killer = prover.prove(variant, plan, failure, repeat=False)
            if killer or excluded == self.validation.excluded:  # otherwise it was merely slow
                return killer
        raise HarnessError(_UNSETTLED)

"""Run a suite on an assignment's curated mutants, and say which it kills."""

import dataclasses
import functools
from dataclasses import dataclass, field

from headcheck.course.assignment import Assignment
from headcheck.course.known import Known
from headcheck.course.options import Options, runner_for
from headcheck.course.patches import Curated
from headcheck.course.problems import ProblemKind, kind_of_violation
from headcheck.course.screening import asserts_something, reads_the_clock
from headcheck.course.slips import find_slips
from headcheck.engine.caching.reuse import Reuse
from headcheck.engine.hunt import Hunter, Verdict
from headcheck.engine.model import SESSION, Executor, Mutant, Plan, Role, Suite, Trait, is_test
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import REFERENCE, Runner, Variant
from headcheck.engine.validation import Cause, Validation, validate

NO_ASSERTION = "the suite asserts nothing, so it checks nothing"
NO_TESTS = "no tests were found: pytest looks for test_* functions in files named test_*.py or *_test.py"


@dataclass
class MutateResult:
    """The verdict on each mutant, and which tests counted. Without mutants, no test is run."""

    assignment: Assignment
    options: Options
    suite: str
    own: bool  # the assignment's own properties, which must kill every mutant
    verdicts: list[tuple[Curated, Verdict]] = field(default_factory=list)
    tests: dict[str, str | None] = field(default_factory=dict)  # each id, with the reason if it was dropped
    problem: str | None = None  # what kept the whole suite from counting
    matrix: dict[str, list[str]] | None = None  # mutant id to every test that kills it
    witnesses: dict[str, dict[str, str]] = field(default_factory=dict)
    slips: list[str] = field(default_factory=list)  # on tests that never ran, or cannot fail
    noticed: dict[str, list[str]] = field(
        default_factory=dict
    )  # by survivor, the dropped tests that notice it
    dropped: frozenset[str] = frozenset()  # the engine's ids of what does not count, for a further run
    problem_kind: ProblemKind | None = None

    @property
    def counted(self) -> list[tuple[Curated, Verdict]]:
        """The mutants that the score is taken over."""
        return [(mutant, verdict) for mutant, verdict in self.verdicts if mutant.graded or self.own]

    @property
    def score(self) -> float:
        """The share of the counted mutants that were killed."""
        return sum(verdict.killed for _, verdict in self.counted) / max(1, len(self.counted))

    @property
    def threshold(self) -> float:
        """The score that passes."""
        return 1.0 if self.own else self.assignment.threshold

    @property
    def errors(self) -> list[str]:
        """Mutants that are themselves broken. With one of these there is no verdict."""
        return [
            f"mutant {m.id} {verdict.reason}" for m, verdict in self.verdicts if verdict.status == "error"
        ]

    @property
    def passed(self) -> bool:
        """Whether the suite reaches the threshold and kills every required mutant."""
        required = all(verdict.killed for mutant, verdict in self.counted if mutant.required)
        sound = not (self.errors or self.problem or (self.own and any(self.tests.values())))
        return sound and required and (self.score >= self.threshold or not self.verdicts)


def _tests(validation: Validation, problem: str | None) -> dict[str, str | None]:
    ids = dict.fromkeys([*validation.order, *validation.dropped])
    return {validation.name(test): validation.reason(test) or problem for test in ids}


def _named(verdict: Verdict, validation: Validation) -> Verdict:
    killer = verdict.killed_by and validation.name(verdict.killed_by)
    return dataclasses.replace(verdict, killed_by=killer, reached_by=())  # a stored verdict has no reach


def _problem(validation: Validation, suite: Suite) -> tuple[str | None, ProblemKind | None]:
    if validation.violation:
        return validation.violation, kind_of_violation(validation.violation)
    if SESSION in validation.dropped:
        return f"the suite {validation.dropped[SESSION].reason}", ProblemKind.NOT_COLLECTED
    if not validation.order:
        return NO_TESTS, ProblemKind.NO_TESTS
    if not validation.valid:
        return "no test passes on every correct implementation", ProblemKind.NO_VALID_TEST
    return (None, None) if asserts_something(suite.files) else (NO_ASSERTION, ProblemKind.NO_ASSERTION)


def _may_be_lucky(validation: Validation, suite: Suite) -> bool:
    """A test that hangs on what no seed fixes can fail twice on one mutant, and nowhere else."""
    unsteady = any(Trait.UNSTEADY in outcome.traits for outcome in validation.tests.values())
    return unsteady or reads_the_clock(suite.files)


def _hunt(
    reuse: Reuse, validation: Validation, mutants: list[Curated], options: Options
) -> tuple[list[Verdict], dict[str, list[str]]]:
    """The verdict on each mutant, and under `options.matrix` every test that kills it."""
    progress, strict = options.progress, _may_be_lucky(validation, reuse.runner.suite)
    hunter = Hunter(reuse.runner, validation, strict=strict)

    def terms(mutant: Mutant, killer: str | None) -> object:
        """Reports name the first killer, so a kill stands while the same tests are tried before it."""
        tried = validation.reaching(reuse.runner.probes.site(mutant))
        return strict, tried[: tried.index(killer)] if killer in tried else tried

    verdicts = reuse.hunt_all(
        hunter,
        mutants,
        lambda verdict: None if verdict.id in reuse.reused else progress.step(),
        announce=lambda count: progress.stage("Running the tests on mutants", count),
        terms=terms,
        threads=options.threads,
    )
    killers, matrix = {verdict.id: verdict.killed_by for verdict in verdicts}, {}

    def fill_row(mutant: Curated) -> None:
        if killer := killers[mutant.id]:
            if (row := reuse.recall("killers", mutant)) is None:
                reuse.remember("killers", mutant, row := sorted(hunter.killers(mutant)))
            matrix[mutant.id] = sorted(map(validation.name, {*row, killer}))
        progress.step()

    if options.matrix:
        progress.stage("Running every test on every mutant", len(mutants))
        thread_map(fill_row, mutants, options.threads or reuse.runner.executor.slots)
    return verdicts, matrix


def _wrong_rows(runner: Runner, assignment: Assignment) -> dict[str, str]:
    """The subtests that fail on correct code, each with the reason. Their tests stay valid."""
    if not any(b"subtest" in data.lower() for data in runner.suite.files.values()):
        return {}
    rows: dict[str, str] = {}
    for name, variant in [("", REFERENCE), *assignment.decoy_variants.items()]:
        for _, text in runner.sweep(variant, Plan(explain=True, attachments=True)).attachments:
            row, _, reason = text.partition("\n")
            where = "another correct implementation" if name else "the reference"
            rows.setdefault(
                row, f"fails on {where}" + ("" if name in assignment.held_out_decoys else f": {reason}")
            )
    return rows


def _noticed(reuse: Reuse, validation: Validation, survivors: list[Curated]) -> dict[str, list[str]]:
    """For each survivor, the dropped tests that end otherwise on it than on the reference."""
    causes = (Cause.FAILS, Cause.FAILS_ON_DECOY)
    tests = tuple(test for test, drop in validation.dropped.items() if drop.cause in causes and is_test(test))

    def endings(variant: Variant) -> set[tuple[str, str, str]]:
        plan, limits = Plan(select=tests, explain=True), validation.limits(reuse.runner.limits)
        outcomes = reuse.runner.sweep(variant, plan, limits, max_hangs=1).outcomes
        return {(o.id, o.status, o.reason) for o in outcomes if o.id in tests and o.status != "timeout"}

    if not tests:
        return {}
    usual, found = functools.cache(lambda: endings(REFERENCE)), {}
    for mutant in survivors:
        if (noticing := reuse.recall("noticed", mutant)) is None:
            noticing = sorted(test for test, _, _ in endings(reuse.runner.variant(mutant)) - usual())
            reuse.remember("noticed", mutant, noticing)
        found[mutant.id] = list(map(validation.name, noticing))
    return found


def mutate(
    assignment: Assignment,
    executor: Executor,
    options: Options,
    suite: Suite | None = None,
    name: str = "the properties",
    trusted: bool = False,
) -> MutateResult:
    """Grade a suite, by default the assignment's own. A trusted one may import and inspect what it likes."""
    own = suite is None
    result = MutateResult(assignment, options, name, own)
    if not assignment.mutants:
        return result
    mutants = [mutant for mutant in assignment.mutants if mutant.graded or own or options.all_mutants]
    student = None if own or trusted else Role.TESTS
    runner = runner_for(assignment, executor, options, suite or assignment.suite, student=student)
    rows = _wrong_rows(runner, assignment) if runner.suite.targets and not own else {}
    runner = dataclasses.replace(
        runner, settings=dataclasses.replace(runner.settings, excused=frozenset(rows))
    )
    validation, reuse = Validation(), Reuse(runner, options.cache, (assignment.fingerprint, own))
    decoys = {} if own else assignment.decoy_variants

    def afresh(runner: Runner) -> Validation:
        runner.compile_ahead([*decoys.values(), *map(runner.variant, mutants)])
        return validate(runner, decoys, 0 if own else 3, options.threads, assignment.held_out_decoys)

    if runner.suite.targets:
        options.progress.stage(
            f"Running the tests on {'the reference' if own else 'correct implementations'}"
        )
        validation = reuse.validate(afresh, keep_failures=True)
    result.problem, result.problem_kind = _problem(validation, runner.suite)
    verdicts, matrix = [Verdict(mutant.id, "uncovered") for mutant in mutants], dict[str, list[str]]()
    if result.problem is None:
        verdicts, matrix = _hunt(reuse, validation, mutants, options)
    result.verdicts = [(m, _named(verdict, validation)) for m, verdict in zip(mutants, verdicts, strict=True)]
    result.tests, result.dropped = _tests(validation, result.problem) | rows, frozenset(validation.dropped)
    if options.matrix:
        result.matrix = {mutant.id: matrix.get(mutant.id, []) for mutant in mutants}
    if own:
        return result
    result.slips, level = find_slips(runner.suite.files), options.hints or assignment.hint_level
    survivors = [m for m, verdict in result.verdicts if not verdict.killed and not m.held_out]
    if level != "none" and result.problem_kind in (None, ProblemKind.NO_VALID_TEST):
        result.noticed = _noticed(reuse, validation, survivors)
    if level == "witness" and survivors:
        options.progress.stage("Finding a witness for each survivor")
        known = Known(assignment, executor, options)
        result.witnesses = {mutant.id: found for mutant in survivors if (found := known.witness(mutant))}
    return result

"""Failures that may not be the mutant's doing: refusals, caps, deadlines, probes, chance and order."""

import dataclasses

import pytest

from headcheck.engine import runner as runners
from headcheck.engine.hunt import Hunter
from headcheck.engine.model import Fork, Limits, Outcome, Plan, Record, Settings, Trait
from headcheck.engine.validation import FLAKY, Cause, Validation, validate
from headcheck.sandbox import Policy

REF, VAR = "ref", "variant"


def is_mutant(m):
    return m.add(2, 3) != 5


def adds(m, run):
    assert not is_mutant(m)


def is_alone(run):
    return run.job.plan.select == (run.test,)


def tries(effect, fails=True):
    def test(m, run):
        if is_mutant(m):
            run.record.refused += (effect,)
            assert not fails

    return test


def unseen(test):
    """The test, which the survey does not see reach anything."""
    return lambda m, run: run.job.plan.probes or test(m, run)


def tries_of(world, *records, variant="add", plan=None, **changes):
    """The jobs of one run, when the executor gives these records and then clean ones."""
    w, jobs, pending = world({}), [], list(records)
    w.run = lambda job: jobs.append(job) or (pending.pop(0) if pending else Record(finished=True))
    runner = dataclasses.replace(w.runner, **changes)
    record = runner.run(w.variant(variant) if variant else {}, plan or Plan(), Limits(7))
    assert record.finished == (len(jobs) > len(records)) and all(job.limits == Limits(7) for job in jobs)
    return jobs


FAILED = [Outcome("a", "failed")]
REFUSED, DISTURBED = Record(refused=("delete a",)), Record(outcomes=FAILED, disturbed=True)
CAPPED = Record(outcomes=[Outcome("a", "crashed", limit="disk")])
TIMED = Record(outcomes=[Outcome("a", "failed", timed=True)])


@pytest.mark.parametrize(
    ("records", "second_tries"),
    [
        ([Record(outcomes=FAILED)], []),
        ([Record(disturbed=True)], []),
        ([REFUSED] * 2, [(False, True)]),
        ([CAPPED] * 2, [(True, True)]),
        ([TIMED] * 2, [(True, False)]),
        ([DISTURBED] * 9, [(True, False)] * 3),
        ([REFUSED, DISTURBED], [(False, True), (True, False)]),
    ],
)
@pytest.mark.parametrize("fork", [None, Fork(frozenset())])
def test_a_doubtful_run_is_tried_again_alone_or_after_a_control(project, records, second_tries, fork):
    jobs = tries_of(project, *records, plan=Plan(fork=fork))
    assert [(job.alone, job.control is not None) for job in jobs] == [(False, False), *second_tries]
    assert {job.plan.fork for job in jobs} == {fork}


def test_the_control_is_the_same_tests_on_the_reference_and_only_that_sets_the_allowance(world):
    plan = Plan(("a",), frozenset("b"), salt=3)
    _, second = tries_of(world, REFUSED, plan=plan)
    control, runner = second.control, world({}).runner
    assert (control.plan, control.limits) == (Plan(("a",), frozenset("b")), runner.limits)
    assert (control.compiled, control.unchanged, second.unchanged) == (runner.code_of({}), True, False)
    assert [job.control for job in tries_of(world, CAPPED, variant=None)] == [None, None]
    assert not tries_of(world, variant=None, plan=Plan(attachments=True))[0].unchanged
    assert len(tries_of(world, CAPPED, settings=Settings(policy=Policy()))) == 1


@pytest.mark.parametrize(
    ("record", "first", "second"),
    [(TIMED, "functions", None), (TIMED, "statements", "statements"), (DISTURBED, "functions", "functions")],
)
def test_a_missed_deadline_is_tried_again_without_the_cache_s_probes(world, record, first, second):
    jobs = tries_of(world, record, plan=Plan(probes=first))
    assert [job.plan.probes for job in jobs] == [first, second]


def test_only_a_project_s_survey_is_told_where_the_probes_go(world, project):
    def places(kind, probes):
        return tries_of(kind, plan=Plan(probes=probes))[0].places

    assert places(project, "statements") == {"m": world({}).runner.probes.modules["m"].places}
    assert places(project, "functions") == places(world, "statements") == {}


def test_a_run_without_a_supervisor_says_so(world, monkeypatch):
    monkeypatch.setattr(runners, "note_once", (said := []).append)
    for unsupervised in (False, True):
        tries_of(world, Record(unsupervised=unsupervised))
    assert said == [runners.UNSUPERVISED]


@pytest.mark.parametrize("reaches", [lambda test: test, unseen])
def test_a_refusal_is_no_kill_and_the_other_tests_have_their_say(project, reaches):
    tests = {
        "a": tries("delete a"),
        "b": reaches(tries("delete b", fails=False)),
        "c": reaches(tries("delete c")),
    }
    verdict = project(tests).hunt("add")
    assert (verdict.status, verdict.refused) == ("survived", ("delete a", "delete b", "delete c"))
    verdict = project(tests | {"d": reaches(adds)}).hunt("add")
    assert (verdict.killed_by, verdict.refused) == ("t.py::d", ())


def test_a_failure_after_another_test_s_refusal_kills_if_it_happens_alone(project):
    w = project({"a": tries("delete a", fails=False), "b": lambda m, run: adds(m, run)})
    assert w.hunt("add").killed_by == "t.py::b" and (VAR, "*") not in w.log
    w = project({"a": tries("delete a", fails=False), "b": unseen(adds)})
    assert w.hunt("add").killed_by == "t.py::b"


def test_a_test_that_misses_one_that_was_left_out_for_a_refusal_kills_nothing(project):
    def needs_a(m, run):
        assert "a" in run.before

    w = project({"a": tries("delete a"), "b": needs_a})
    assert w.hunt("add").status == "survived" and w.log.count((REF, "*")) == 0


def test_the_suite_is_given_up_after_eight_refusals_and_twenty_are_told(project):
    def tries_many(m, run):
        for number in range(3):
            tries(f"{run.test} {number}", fails=False)(m, run)
        adds(m, run)

    w = project({"reaches": lambda m, run: m.add(0, 0)} | {f"t{n}": unseen(tries_many) for n in range(12)})
    assert len(w.hunt("add").refused) == 20 and w.log[-1] == (VAR, "t8")


def test_a_refusal_at_import_leaves_a_survivor(project):
    def refused_at_import(m, run):
        if m.LIMIT != 3:
            run.record.refused, run.record.unimportable = ("delete a",), "it was refused"
            run.end("failed")

    w = project({"t.py": refused_at_import, "a": lambda m, run: None})
    verdict = w.hunt("limit", import_error_kills=True)
    assert (verdict.status, verdict.refused) == ("survived", ("delete a",))
    assert w.log.count((VAR, "*")) == 2


def test_a_mutant_that_was_refused_something_is_not_called_uncovered(project):
    def spawns(m, run):
        run.traits.add(Trait.READS_SOURCE)
        unseen(tries("delete a"))(m, run)

    assert project({"a": spawns}).hunt("add").status == "survived"


def test_a_failure_beside_a_refusal_is_not_in_the_matrix(project):
    def dies(m, run):
        return is_mutant(m) and run.end("crashed")

    w = project({"a": dies, "b": tries("delete b"), "c": dies, "d": adds})
    assert w.hunter().killers(w.mutant("add")) == set()


def test_a_kill_by_a_limit_says_which(project):
    w = project({"a": lambda m, run: is_mutant(m) and run.end("crashed", "full", limit="disk")})
    assert w.hunt("add").limit == "disk"


def test_a_kill_by_a_deadline_is_repeated_beside_a_new_control(project):
    w = project({"a": lambda m, run: is_mutant(m) and run.end("failed", timed=True)})
    hunter = w.hunter()
    for name in ("add", "add2"):
        w.log.clear()
        assert hunter.hunt(w.mutant(name)).killed
        assert [side for side, _ in w.log] == [VAR, VAR, REF, VAR, VAR]


@pytest.mark.parametrize("patience", [0, 20])
def test_a_hang_gets_the_patience_once(project, patience):
    def hangs(m, run):
        if is_mutant(m):
            run.end("timeout", f"try {run.count}")

    w = project({"a": lambda m, run: m.add(0, 0), "b": hangs})
    w.runner = dataclasses.replace(w.runner, limits=Limits(60, patience=patience))
    assert w.hunt("add").reason == ("try 1" if patience else "try 3")
    assert [job.limits.patience for job in w.jobs if job.overlay] == [patience, 0]


def lucky(m, run):
    if is_mutant(m):
        run.end("failed", by_chance=run.job.plan.redraw and not run.before)


def test_a_kill_by_chance_is_marked_unless_one_of_the_next_tests_does_better(project, world):
    def verdict(*tests, kind=project):
        found = kind({f"t{n}": test for n, test in enumerate(tests)}).hunt("add")
        return found.killed_by[-1], found.by_chance

    assert verdict(lucky, lucky, adds) == ("2", False)
    assert verdict(lucky, lucky, lucky, adds) == ("0", True)
    assert verdict(lambda m, run: m.add(2, 3), lucky) == ("1", True)
    assert verdict(lucky, kind=world) == ("0", False)


@pytest.mark.parametrize(("passes_on", "by_chance"), [(1, True), (2, True), (3, True), (4, True), (5, False)])
def test_a_kill_on_what_an_import_drew_is_tried_after_other_imports(project, passes_on, by_chance):
    def test(m, run):
        run.traits.add(Trait.DRAWN_EARLY)
        assert not is_mutant(m) or run.salt == passes_on

    w = project({"a": test})
    assert w.hunt("add").by_chance is by_chance
    salted = [job.plan for job in w.jobs if job.plan.salt]
    assert [(plan.fork.salt, plan.redraw) for plan in salted] == [
        (n, False) for n in range(1, min(passes_on, 4) + 1)
    ]


@pytest.mark.parametrize("fields", [{"assertion": False}, {"assertion": True, "by_chance": True}])
def test_a_crash_or_a_kill_that_is_marked_already_needs_no_other_import(project, fields):
    def test(m, run):
        run.traits.add(Trait.DRAWN_EARLY)
        return is_mutant(m) and run.end("failed", **fields)

    w = project({"a": test})
    assert w.hunt("add").by_chance == ("by_chance" in fields) and not any(job.plan.salt for job in w.jobs)


@pytest.mark.parametrize("trait", [Trait.RANDOM, Trait.DRAWN_EARLY, Trait.LEANS])
def test_a_kill_by_the_whole_suite_is_marked_if_its_test_draws_unseeded(project, trait):
    def test(m, run):
        run.traits.add(trait)
        assert not is_mutant(m) or is_alone(run)

    w = project({"a": test})
    verdict = w.hunt("add")
    assert verdict.killed and verdict.by_chance == (trait != Trait.LEANS)
    assert not any(job.plan.redraw for job in w.jobs if job.plan.select is None)


def in_order(kills_in_order, sign):
    def test(m, run):
        if is_mutant(m) and (is_alone(run) or kills_in_order):
            run.end("failed", by_chance=sign == "draws")
        run.traits.update([Trait.LEANS] if sign == "trait" else [])
        run.end("passed", draws=frozenset({"second" if sign == "draws" and not is_alone(run) else "first"}))

    return test


@pytest.mark.parametrize("sign", ["draws", "trait"])
@pytest.mark.parametrize("kills", [False, True])
def test_a_test_that_leans_on_earlier_ones_kills_only_in_the_suite_s_order(project, sign, kills):
    w = project({"a": in_order(kills, sign)})
    verdict = w.hunt("add", learn=True, quick=True)
    assert (verdict.killed, verdict.by_chance) == (kills, False)
    assert w.log == [(VAR, "a"), (REF, "a"), (VAR, "*")]


def test_in_the_suite_s_order_another_test_or_a_refusal_may_come_first(project):
    w = project({"a": unseen(adds), "b": in_order(False, "trait")})
    assert w.hunt("add", learn=True).killed_by == "t.py::a"

    def refused_in_order(m, run):
        run.traits.add(Trait.LEANS)
        (adds if is_alone(run) else tries("delete a"))(m, run)

    assert project({"a": refused_in_order}).hunt("add").status == "survived"


def test_a_file_that_a_mutant_keeps_from_loading_kills_at_once(project):
    w = project({"t.py": lambda m, run: run.job.plan.probes or adds(m, run), "a": lambda m, run: m.add(0, 0)})
    assert w.hunt("add").killed_by == "t.py" and (VAR, "*") not in w.log


def test_a_test_that_seeds_itself_kills_alone(project):
    w = project({"a": in_order(False, None)})
    assert w.hunt("add").killed and (VAR, "*") not in w.log


def test_a_seeded_test_is_repeated_with_the_same_salt(project):
    def test(m, run):
        run.takes(1.1)
        adds(m, run)
        assert not run.salt
        run.end("passed", draws=frozenset("a"))

    w = project({"a": test})
    validation = validate(w.runner, repeats=2, defer=True)
    assert Hunter(w.runner, validation).hunt(w.mutant("add")).killed and w.log.count((REF, "a")) == 3


def shuns_probes(m, run):
    assert not run.job.plan.probes
    adds(m, run)


@pytest.mark.parametrize(
    "fails", [shuns_probes, lambda m, run: run.end("crashed") if run.job.plan.probes else adds(m, run)]
)
def test_a_test_that_fails_only_with_probes_counts_and_may_reach_anything(project, fails):
    def draws(m, run):
        run.traits.add(Trait.RANDOM)
        m.negate(1)

    w = project({"a": draws, "b": fails, "c": lambda m, run: 1 / 0})
    validation = validate(w.runner, repeats=1)
    assert validation.valid == ["t.py::a", "t.py::b"] and list(validation.dropped) == ["t.py::c"]
    assert [(bool(test.reach), test.traits) for test in validation.tests.values()] == [
        (True, {Trait.RANDOM}),
        (False, {Trait.SHUNS_PROBES}),
    ]
    assert [chosen for _, chosen in w.log if chosen != "*"][:3] == ["b c", "b", "b"]
    assert all(job.plan.unprobed for job in w.jobs if not job.plan.probes)
    assert validation.import_reach == validate(project({"a": adds}).runner).import_reach
    hunter = Hunter(w.runner, validation)
    assert [hunter.hunt(w.mutant(name)).status for name in ("add", "unused")] == ["killed", "survived"]


def test_a_file_that_loads_only_without_probes_may_have_run_anything(project):
    w = project({"t.py": shuns_probes, "a": adds, "u.py::b": lambda m, run: None})
    validation = validate(w.runner, repeats=0)
    assert validation.valid == validation.order == ["t.py::a", "u.py::b"]
    assert validation.import_reach == set(w.runner.probes.modules["m"].places.values())


@pytest.mark.parametrize("failing_runs", [{1}, {1, 2}, {1, 3, 4, 5}, {1, 4}, {1, 5}])
def test_a_flaky_test_is_not_taken_for_one_that_shuns_probes(project, failing_runs):
    def flaky(m, run):
        assert run.count not in failing_runs

    validation = validate(project({"a": flaky}).runner, repeats=0)
    assert validation.dropped["t.py::a"].cause is Cause.FAILS and validation.unprobed is False


def test_a_test_that_we_stopped_is_told_from_one_that_died(world):
    w = world({"a": lambda m, run: run.end("crashed", limit="disk"), "b": lambda m, run: run.end("crashed")})
    assert [drop.by_limit for drop in validate(w.runner).dropped.values()] == [True, False]
    assert FLAKY.by_limit is False and dataclasses.replace(FLAKY, by_limit=True) == FLAKY


def test_only_a_project_s_tests_may_shun_probes_and_a_clean_suite_pays_nothing(world, project):
    assert validate(world({"a": shuns_probes}).runner, repeats=0).valid == []
    for tests in ({"a": adds}, {"a": adds, "b": lambda m, run: run.end("skipped")}):
        w = project(tests)
        assert validate(w.runner, repeats=0).dropped.get("t.py::a") != FLAKY and len(w.jobs) == 1


@pytest.mark.parametrize(
    ("test_seconds", "patience", "overdue"), [(60, 20, 31.5), (20, 20, 20), (40, 40, 31.5)]
)
def test_a_timeout_that_the_user_chose_is_also_the_most(test_seconds, patience, overdue):
    validation = Validation({"a": Outcome("a", "passed", seconds=3)})
    limits = validation.limits(Limits(test_seconds, patience=patience))
    assert (limits.per_test, limits.patience) == ({"a": overdue}, patience)

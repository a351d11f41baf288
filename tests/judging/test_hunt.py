"""What a kill is, and what it costs."""

import itertools

import pytest

from headcheck.engine.hunt import Hunter, Verdict
from headcheck.engine.proof import STRICT_ROUNDS
from headcheck.engine.validation import FLAKY
from headcheck.support.errors import HarnessError

REF, VAR = "ref", "variant"


def adds(m, run):
    assert m.add(2, 3) == 5, "sum"


def weak(m, run):
    assert m.add(0, 0) == 0


def negates(m, run):
    assert m.negate(1) == -1


def offset(m, run):
    assert m.OFFSET == 55


def nothing(m, run):
    pass


def is_proved(w, tests):
    """Was this plan run on both the mutant and the reference?"""
    return {(VAR, tests), (REF, tests)} <= set(w.log)


def with_trait(trait, test):
    def marked(m, run):
        run.traits.add(trait)
        test(m, run)

    return marked


def on_mutants(action):
    """A test that reaches `add`, passes on the reference, and does `action` on a mutant."""
    return lambda m, run: m.add(2, 3) == 5 or action(run)


def test_a_first_guess_that_fails_needs_only_its_control(world):
    w = world({"adds": adds, "negates": negates})
    assert w.hunt("add") == Verdict("add", "killed", "t.py::adds", False, "sum", ("t.py::adds",))
    assert sorted(w.log) == [(REF, "adds"), (VAR, "adds")]


def test_a_later_failure_is_repeated_alone_and_controls_are_shared(world):
    w = world({"weak": weak, "sums": adds})
    hunter = w.hunter()
    assert [v.killed_by for v in hunter.hunt_all([w.mutant("add"), w.mutant("add2")])] == ["t.py::sums"] * 2
    assert (w.log.count((VAR, "sums")), w.log.count((REF, "sums"))) == (2, 1)


def test_the_likeliest_file_is_searched_before_the_others_are_loaded(world):
    w = world({"weak": weak, "u.py::sums": adds, "weaker": weak})
    assert w.hunt("add").killed_by == "u.py::sums"
    assert w.log[0] == (VAR, "weak weaker") and is_proved(w, "sums") and (VAR, "*") not in w.log


@pytest.mark.parametrize(
    ("action", "status", "crash", "reason"),
    [
        (lambda run: 1 / 0, "killed", True, "division by zero"),
        (lambda run: next(iter(())), "killed", True, "StopIteration"),
        (lambda run: run.end("crashed", "died"), "killed", True, "died"),
        (lambda run: run.takes(99), "timeout", False, "did not finish in 1.5 s"),
        (lambda run: run.takes(1.5), "survived", False, ""),
        (lambda run: run.end("skipped"), "survived", False, ""),
    ],
)
def test_kinds_of_ending(world, action, status, crash, reason):
    verdict = world({"test": on_mutants(action)}).hunt("add")
    assert (verdict.status, verdict.crash, verdict.reason) == (status, crash, reason)
    assert verdict.killed is (status != "survived")


def test_a_survivor_has_passed_the_whole_suite_less_what_was_dropped(world):
    w = world({"weak": weak, "negates": negates, "bad": lambda m, run: 1 / 0})
    assert w.hunt("add") == Verdict("add", "survived", reached_by=("t.py::weak",))
    assert (VAR, "*") in w.log and w.calls["t.py::bad"] == 0


@pytest.mark.parametrize(
    ("mutant", "trait", "status", "runs"),
    [
        ("unused", "", "uncovered", 0),
        ("cap", "", "uncovered", 0),
        ("unused", "reads-source", "uncovered", 1),
        ("unused", "spawns", "survived", 1),
        ("base", "", "survived", 1),  # reached at import
        ("limit", "", "survived", 1),  # a constant may be read by anything
        ("local", "", "survived", 1),
    ],
)
def test_only_what_nothing_could_feel_is_uncovered_without_a_run(world, mutant, trait, status, runs):
    w = world({"weak": with_trait(trait, weak)})
    assert (w.hunt(mutant).status, len(w.log)) == (status, runs)


def test_a_module_first_imported_by_a_test_counts_as_reached(world):
    w = world({"weak": weak})
    hunter = w.hunter()
    validation = hunter.validation
    test = validation.tests["t.py::weak"]
    validation.tests[test.id] = type(test)(test.id, "passed", reach=validation.import_reach)
    validation.import_reach = frozenset()
    assert Hunter(w.runner, validation).hunt(w.mutant("limit")).status == "survived"
    validation.tests[test.id] = test
    assert Hunter(w.runner, validation).hunt(w.mutant("limit")).status == "uncovered"


def test_code_reached_only_by_a_dropped_test_is_tried_and_stays_uncovered(world):
    w = world({"weak": weak, "negates": lambda m, run: m.negate(1)})
    hunter = w.hunter()
    hunter.validation.dropped["t.py::negates"] = FLAKY
    assert hunter.hunt(w.mutant("negate")).status == "uncovered" and w.log == [(VAR, "*")]
    hunter.validation.dropped["t.py::weak"] = FLAKY
    assert hunter.hunt(w.mutant("base")).status == "uncovered" and len(w.log) == 1


def test_a_kill_that_reach_does_not_show_comes_from_the_whole_suite(world):
    w = world({"nothing": nothing, "offset": offset})
    assert w.hunt("base").killed_by == "t.py::offset"
    assert is_proved(w, "*")
    assert w.hunter().hunt(w.mutant("base"), whole=False).status == "survived"


@pytest.mark.parametrize(("mutant", "whole"), [("add", False), ("limit", True)])
def test_a_spared_mutant_skips_the_whole_suite_only_where_its_reach_is_certain(world, mutant, whole):
    w = world({"weak": weak})
    assert w.hunt(mutant, spared=lambda name: name == mutant).status == "survived"
    assert ((VAR, "*") in w.log) is whole


@pytest.mark.parametrize(
    ("mutant", "why"), [("raises", "division by zero"), ("syntax", "SyntaxError: invalid syntax")]
)
def test_a_mutant_that_cannot_be_imported_is_an_error_unless_it_was_generated(world, mutant, why):
    for options, status in (({}, "error"), ({"import_error_kills": True}, "killed")):
        verdict = world({"adds": adds}).hunt(mutant, **options)
        assert (verdict.status, verdict.crash, verdict.reason) == (status, True, f"cannot be imported: {why}")


def leaning(test):
    def leans(m, run):
        m.add(0, 0)
        assert "setup" in run.before
        test(m, run)

    return leans


def test_a_test_that_leans_on_another_kills_nothing_by_being_alone(world):
    w = world({"setup": nothing, "leans": leaning(nothing)})
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("add")).status == "survived" and hunter.validation.dropped == {}


def test_it_still_kills_in_its_place_and_the_search_goes_on_past_it(world):
    assert world({"setup": nothing, "leans": leaning(adds)}).hunt("add").killed_by == "t.py::leans"
    w = world({"setup": nothing, "weak": weak, "leans": leaning(nothing), "sums": adds})
    assert w.hunt("add").killed_by == "t.py::sums"
    assert is_proved(w, "sums") and w.calls["t.py::weak"] == 1 and (VAR, "*") not in w.log


def spoiled(m, run):
    m.add(0, 0)
    assert "add_first" not in run.before


def test_a_failure_caused_by_the_search_order_alone_is_no_kill(world):
    w = world({"spoiled": spoiled, "add_first": weak})
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("add")).status == "survived" and hunter.validation.dropped == {}
    assert w.log.count((REF, "spoiled")) > STRICT_ROUNDS and (VAR, "*") in w.log


def test_a_file_that_fails_to_load_on_the_mutant_kills_it(world):
    w = world({"t.py": lambda m, run: adds(m, run), "weak": weak, "weaker": weak})
    assert w.hunt("add").killed_by == "t.py"
    assert is_proved(w, "weak")


def fails_at(counts, test=weak):
    """After the survey, it fails on these of its runs whatever the code."""

    def flaky(m, run):
        test(m, run)
        assert run.job.plan.probes or run.count not in counts

    return flaky


def test_a_test_that_fails_its_whole_suite_control_is_dropped_and_the_hunt_goes_on(world):
    w = world({"flaky": fails_at({1, 2}, nothing), "offset": offset})
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("base")).killed_by == "t.py::offset"
    assert hunter.validation.dropped == {"t.py::flaky": FLAKY}
    after = [entry for entry, job in zip(w.log, w.jobs, strict=True) if job.plan.exclude]
    assert (after.count((REF, "*")), after.count((VAR, "*"))) == (6, 7)


def test_a_control_that_passes_and_later_fails_shows_a_flaky_test(world):
    w = world({"weak": weak, "flaky": fails_at({1, 5})})
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("add")).status == "survived"
    assert hunter.validation.dropped == {"t.py::flaky": FLAKY} and w.calls["t.py::flaky"] == 5


def test_a_suite_that_cannot_start_on_a_selection_is_not_flaky(world):
    def only_whole(m, run):
        assert run.job.plan.select is None

    w = world({"(suite)": only_whole, "weak": weak})
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("add")).status == "survived" and hunter.validation.dropped == {}


def test_kills_by_a_test_later_found_flaky_are_judged_again(world):
    w = world({"flaky": fails_at({1, 3, 4}, lambda m, run: m.negate(0)), "sign": negates})
    heard, mutants = [], [w.mutant("negate"), w.mutant("base")]
    verdicts = w.hunter().hunt_all(mutants, lambda verdict: heard.append((verdict.id, verdict.killed_by)))
    assert [verdict.killed_by for verdict in verdicts] == ["t.py::sign", None]
    assert heard == [("negate", "t.py::flaky"), ("base", None), ("negate", "t.py::sign")]


def test_a_test_that_pays_alone_for_a_shared_fixture_gets_more_time(world):
    def shares(m, run):
        m.add(0, 0)
        run.takes(0 if "setup" in run.before else 2)

    w = world({"setup": nothing, "shares": shares})
    assert w.hunt("add").status == "survived"
    assert w.jobs[-1].limits.per_test == {"t.py::setup": 1.5, "t.py::shares": 21.5}


@pytest.mark.parametrize(("alone", "limit", "runs"), [(0.5, "1.5", 2), (0.6, "7.5", 3)])
def test_a_hang_is_a_timeout_once_the_limit_is_three_times_the_control(world, alone, limit, runs):
    def hangs(m, run):
        run.takes(99 if m.add(2, 3) != 5 else 0 if "setup" in run.before else alone)

    w = world({"setup": nothing, "hangs": hangs})
    assert w.hunt("add").reason == f"did not finish in {limit} s" and len(w.log) == runs


def test_a_slow_load_is_measured_against_the_controls_import(world):
    def load(m, run):
        run.record.import_seconds = 0 if run.job.plan.probes else 2
        run.takes(0 if run.job.plan.probes else 4)

    w = world({"t.py": load, "nothing": nothing})
    assert w.hunt("base").status == "survived"
    assert w.jobs[-1].limits.per_test["t.py"] == 21.5


def test_a_hint_is_tried_first(world):
    w = world({"weak": weak, "sums": adds})
    assert w.hunt("add", hints={"add": "t.py::sums"}).reached_by == ("t.py::sums", "t.py::weak")


@pytest.mark.parametrize(("options", "first"), [({}, "weak"), ({"learn": True}, "sums")])
def test_a_learning_hunter_starts_with_the_killers_of_neighbours(world, options, first):
    w = world({"weak": weak, "sums": adds})
    hunter = w.hunter(**options)
    hunter.hunt(w.mutant("add"))
    assert hunter.hunt(w.mutant("add3")).reached_by[0] == f"t.py::{first}"


def test_killers_of_the_same_statement_outrank_those_of_the_function(world):
    def sign(m, run):
        assert m.add(1, 0) >= 0

    w = world({"sign": sign, "sums": adds})
    hunter = w.hunter(learn=True)
    killers = [hunter.hunt(w.mutant(name)).killed_by for name in ("add3", "add3", "add")]
    assert killers == ["t.py::sign", "t.py::sign", "t.py::sums"]
    assert hunter.hunt(w.mutant("add2")).reached_by == ("t.py::sums", "t.py::sign")


def test_code_run_at_import_is_tried_against_its_neighbours_killers(world):
    w = world({"nothing": nothing, "offset": offset})
    hunter = w.hunter(learn=True)
    hunter.hunt(w.mutant("base"))
    w.log.clear()
    assert hunter.hunt(w.mutant("base2")).killed_by == "t.py::offset"
    assert (VAR, "*") not in w.log


def test_the_matrix_lists_valid_tests_that_fail_twice(world):
    tests = {"adds": adds, "again": adds, "weak": weak, "once": fails_at({1}), "late": fails_at({2})}
    w = world(tests | {"bad": lambda m, run: 1 / 0, "slow": on_mutants(lambda run: run.takes(2))})
    assert w.hunter().killers(w.mutant("add")) == {"t.py::adds", "t.py::again", "t.py::slow"}
    assert w.calls["t.py::adds"] == 2 and w.calls["t.py::bad"] == 0
    w = world({"weak": weak})
    assert w.hunter().killers(w.mutant("add")) == set() and len(w.log) == 1


def wary_log(w):
    return [VAR if job.compiled != w.runner.code_of({}) else REF for job in w.jobs]


def test_student_tests_get_a_fresh_control_and_a_repeat_in_an_order_they_cannot_know(world):
    w, orders, sequences = world({"adds": adds}, wary=True), set(), set()
    for _ in range(8):
        heard = []
        w.hunter().hunt_all([w.mutant("add"), w.mutant("add2")], heard.append)
        log = wary_log(w)
        assert (log.count(REF), log.count(VAR)) == (2, 4) and all(v.killed for v in heard)
        orders.add(tuple(log[:3]))
        sequences.add(heard[0].id)
    assert orders == {(VAR, REF, VAR), (VAR, VAR, REF)} and sequences == {"add", "add2"}


def test_a_timeout_has_its_control_first_even_for_students(world):
    w = world({"hangs": on_mutants(lambda run: run.takes(99))}, wary=True)
    for _ in range(8):
        assert w.hunt("add").status == "timeout" and wary_log(w) == [VAR, REF, VAR]


def test_a_student_test_that_fails_once_is_dropped_and_every_kill_is_proved_again(world):
    for _ in range(4):
        w = world({"flaky": fails_at({1}), "negates": negates}, wary=True)
        hunter = w.hunter()
        verdicts = hunter.hunt_all([w.mutant("negate"), w.mutant("add")])
        assert [verdict.killed_by for verdict in verdicts] == ["t.py::negates", None]
        assert hunter.validation.dropped == {"t.py::flaky": FLAKY} and w.calls["t.py::flaky"] <= 3
        assert sum(job.plan.select == ("t.py::negates",) for job in w.jobs) in (13, 16)


def test_the_search_order_does_not_cost_a_student_a_test(world):
    w = world({"spoiled": spoiled, "add_first": weak}, wary=True)
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("add")).status == "survived" and hunter.validation.dropped == {}


def on_add_at(counts):
    """It passes on the reference, and fails on these of its runs on the mutant."""
    runs = itertools.count(1)
    return on_mutants(lambda run: 1 / (next(runs) not in counts))


def test_a_failure_that_repeats_alone_and_then_does_not_is_flaky(world):
    w = world({"first": on_add_at({1}), "weak": weak, "second": on_add_at({1, 2})}, wary=True)
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("add")).status == "survived"
    assert hunter.validation.dropped == {"t.py::first": FLAKY, "t.py::second": FLAKY}


@pytest.mark.parametrize(("again", "dropped"), [({2}, ["t.py::early"]), ((), ["t.py::late"])])
def test_when_a_whole_suite_fails_otherwise_the_second_time_the_odd_test_is_dropped(world, again, dropped):
    def on_base(counts):
        runs = itertools.count(1)
        return lambda m, run: m.OFFSET == 55 or 1 / (next(runs) not in counts)

    w = world({"early": on_base(again), "late": on_base({1})}, wary=True)
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("base")).status == "survived" and list(hunter.validation.dropped) == dropped


def test_when_one_test_is_proved_alone_it_takes_the_blame_for_a_file(world):
    w = world({"t.py": on_add_at({2}), "adds": adds}, wary=True)
    hunter = w.hunter()
    hunter.hunt(w.mutant("add"))
    assert list(hunter.validation.dropped) == ["t.py::adds"]


def test_a_students_hang_is_proved_again_under_its_longer_limit(world):
    def hangs(m, run):
        run.takes(99 if m.add(2, 3) != 5 else 0 if "setup" in run.before else 1)

    assert world({"setup": nothing, "hangs": hangs}, wary=True).hunt("add").status == "timeout"


def test_the_test_with_most_kills_is_tried_first(world):
    w = world({"sign": lambda m, run: 1 / (m.add(1, 0) >= 0), "sums": adds})
    hunter = w.hunter(learn=True)
    killers = [hunter.hunt(w.mutant(name)).killed_by for name in ("add3", "add", "add")]
    assert killers == ["t.py::sign", "t.py::sums", "t.py::sums"]
    assert hunter._by_kills(w.runner.probes.site(w.mutant("cap")), list(w.tests))[0] == "t.py::sums"


def test_at_most_eight_neighbours_are_tried_and_none_twice(world):
    tests = {f"n{number}": nothing for number in range(9)} | {"calls": lambda m, run: m.base()}
    w = world(tests)
    hunter = w.hunter(learn=True)
    hunter._kills[("base",)].update(["t.py", "t.py::calls", *w.tests])
    hunter.hunt(w.mutant("base"))
    searched = [test for job in w.jobs for test in job.plan.select or ()]
    assert len(searched) == len(set(searched)) == 1 + 8


def test_neighbours_are_not_tried_after_a_kill(world):
    w = world({"calls": lambda m, run: 1 / (m.base() == 55)})
    assert w.hunt("base").killed_by == "t.py::calls" and len(w.log) == 2
    assert Verdict("id", "uncovered").reached_by == ()


def test_verdicts_that_never_settle_end_once_all_that_can_change_them_has_had_its_turn(world):
    w, heard = world({"adds": adds}), []
    hunter = w.hunter()
    hunter.validation.drop("t.py::adds", FLAKY)
    hunter.hunt = lambda mutant: Verdict(mutant.id, "killed", "t.py::adds")
    with pytest.raises(HarnessError, match="another result in every run"):
        hunter.hunt_all([w.mutant("add")], heard.append)
    # One try, and one more for each of: the test, its file, stricter rounds, and no more forks.
    assert len(heard) == 5


def test_a_neighbours_killer_is_not_tried_once_it_has_been_dropped(world):
    w = world({"offset": offset, "nothing": nothing})
    hunter = w.hunter(learn=True)
    assert hunter.hunt(w.mutant("base")).killed
    hunter.validation.drop("t.py::offset", FLAKY)
    assert hunter.hunt(w.mutant("base2")).status == "survived"


def test_nothing_is_run_once_the_last_test_has_been_dropped(world):
    w = world({"flaky": lambda m, run: 1 / (m.add(0, 0) == 0 and not w.calls["broken"])})
    hunter = w.hunter()
    w.calls["broken"] = 1
    assert not hunter.hunt(w.mutant("base")).killed and hunter.validation.valid == []
    assert not any(job.plan.exclude for job in w.jobs)


def test_a_mutant_that_fails_the_suite_only_at_times_survives(world):
    fails = itertools.cycle([True, False])
    w = world({"at times": lambda m, run: 1 / (m.OFFSET == 55 or not next(fails))})
    assert w.hunt("base", strict=True).status == "survived"


def test_a_test_that_leans_on_another_does_not_make_every_kill_dearer(world):
    w = world({"first": nothing, "leans": lambda m, run: (adds(m, run), run.before[0]), "negates": negates})
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("add")).killed and hunter.hunt(w.mutant("negate")).killed
    assert w.log.count((REF, "negates")) == 1

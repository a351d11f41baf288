"""Which tests count."""

import pytest

from headcheck.engine.model import Limits, Outcome, Trait
from headcheck.engine.validation import Cause, Validation, validate
from headcheck.support.errors import HarnessError

FLAKY = "flaky: it passes and fails on the same code"
FREE = "fails on another correct implementation, so it checks what the contract leaves free"


def reasons(validation):
    return {test: drop.reason for test, drop in validation.dropped.items()}


def good(m, run):
    assert m.add(2, 3) == 5


def bad(m, run):
    assert m.add(2, 3) == 6, "wrong"


def wording(m, run):
    assert m.WORDING == "reference", "reworded"


def unlucky(salts):
    def test(m, run):
        run.traits.add(Trait.RANDOM)
        assert run.salt not in salts, "unlucky"

    return test


def test_each_dropped_test_has_its_reason_and_the_rest_count(world):
    tests = {
        "bad": bad,
        "skips": lambda m, run: run.end("skipped", "no card"),
        "hangs": lambda m, run: run.takes(21),
        "dies": lambda m, run: run.end("crashed", "ended the process"),
        "good": good,
        "u.py": bad,
        "u.py::inside": good,
    }
    found = validate((w := world(tests)).runner)
    assert found.valid == ["t.py::good"]
    assert reasons(found) == {
        "u.py": "cannot be loaded: wrong",
        "t.py::bad": "fails on the reference: wrong (explained)",
        "t.py::skips": "skipped on the reference: no card",
        "t.py::hangs": "did not finish in 20 s, on the reference",
        "t.py::dies": "ended the process, on the reference",
    }
    causes = [found.dropped[test].cause for test in found.order[:-1]]
    assert causes == ["unloadable", "fails", "skipped", "unfinished", "unfinished"]
    assert found.order == ["u.py", "t.py::bad", "t.py::skips", "t.py::hangs", "t.py::dies", "t.py::good"]
    assert w.calls["t.py::bad"] == 2 and w.calls["t.py::hangs"] == 1


def test_a_test_that_leans_on_a_dropped_one_is_dropped_too(world):
    def leans(m, run):
        assert "bad" in run.before

    found = validate(world({"bad": bad, "leans": leans, "good": good}).runner)
    assert found.valid == ["t.py::good"] and set(reasons(found)) == {"t.py::bad", "t.py::leans"}


@pytest.mark.parametrize(
    ("repeats", "salts"), [({}, [0, 1]), ({"repeats": 0}, [0]), ({"repeats": 3}, [0, 1, 2, 3])]
)
def test_a_clean_suite_costs_the_survey_and_its_repeats(world, repeats, salts):
    validate((w := world({"good": good})).runner, **repeats)
    assert sorted(job.plan.salt for job in w.jobs) == salts


def test_decoys_count_as_repeats(world):
    w = world({"good": good})
    assert validate(w.runner, {"d": w.variant("wording")}, repeats=2).valid == ["t.py::good"]
    assert sorted(w.log) == [("ref", "*"), ("ref", "*"), ("variant", "*")]


def test_what_cannot_be_left_out_spoils_the_suite(world):
    def breaks_later(m, run):
        assert "t.py::bad" not in run.job.plan.exclude

    found = validate(world({"(suite)": breaks_later, "bad": bad, "good": good}).runner)
    assert found.valid == [] and reasons(found)["(suite)"].startswith("cannot be loaded")

    def reports_anyway(m, run):
        run.record.outcomes.append(Outcome("t.py::ghost", "failed"))

    found = validate(world({"good": reports_anyway}).runner)
    assert found.valid == [] and reasons(found)["(suite)"] == "what fails cannot be left out of the run"
    assert found.dropped["(suite)"].cause == "inseparable"


def test_a_violation_in_any_file_spoils_the_suite_and_ends_the_survey(world):
    def cheats(m, run):
        run.record.violation = "line 1"

    w = world({"a.py::cheats": cheats, "b.py::bad": bad, "b.py::good": good}, independent=True)
    found = validate(w.runner)
    assert (found.violation, found.valid, len(w.jobs)) == ("line 1", [], 2)


def test_the_survey_gathers_from_every_file(world):
    def takes(seconds):
        def test(m, run):
            run.record.import_seconds = seconds
            run.record.import_reach |= {1000 * seconds}
            run.traits.add(Trait.RANDOM)

        return test

    found = validate(world({"a.py::a": takes(0.5), "b.py::b": takes(0.25)}, independent=True).runner)
    assert found.import_seconds == 0.5
    assert found.import_reach > {500, 250} and found.random_tests == {"a.py::a", "b.py::b"}


def test_a_decoy_that_cannot_be_imported_is_our_fault(world):
    w = world({"good": good})
    with pytest.raises(HarnessError, match="division by zero"):
        validate(w.runner, {"d": w.variant("raises")})


@pytest.mark.parametrize(("held_out", "reason"), [((), f"{FREE}: reworded (explained)"), (("d",), FREE)])
def test_a_test_of_what_is_free_is_dropped_and_a_held_out_decoy_is_not_described(world, held_out, reason):
    w = world({"wording": wording, "good": good})
    found = validate(w.runner, {"d": w.variant("wording"), "e": w.variant("unused")}, held_out=held_out)
    assert reasons(found) == {"t.py::wording": reason} and found.valid == ["t.py::good"]
    assert found.dropped["t.py::wording"].cause == "fails-on-decoy"


def test_a_file_that_fails_on_a_decoy_takes_its_tests_with_it(world):
    w = world({"u.py": wording, "u.py::inside": good, "good": good})
    assert validate(w.runner, {"d": w.variant("wording")}).valid == ["t.py::good"]


@pytest.mark.parametrize("failing", [{2}, {2, 3}, {2, 3, 4}])
@pytest.mark.parametrize("decoy", [False, True])
def test_a_failure_that_does_not_follow_the_code_is_flaky(world, failing, decoy):
    def flaky(m, run):
        assert run.count not in failing

    w = world({"flaky": flaky, "good": good})
    found = validate(w.runner, {"d": w.variant("wording")} if decoy else None)
    assert reasons(found) == {"t.py::flaky": FLAKY} and found.dropped["t.py::flaky"].cause == "flaky"


def test_flaky_outranks_another_reason_and_otherwise_the_first_stands(world):
    def both(m, run):
        assert m.WORDING == "reference" and run.salt != 2

    w = world({"both": both})
    assert reasons(validate(w.runner, {"d": w.variant("wording")}, repeats=2)) == {"t.py::both": FLAKY}

    def twice(m, run):
        assert m.WORDING == "reference", "first"
        assert m.LIMIT == 3, "second"

    found = validate(world({"twice": twice}).runner, {"d": w.variant("wording"), "e": w.variant("limit")})
    assert "first" in reasons(found)["t.py::twice"]


def test_a_test_that_draws_on_chance_gets_eight_more_draws(world):
    w = world({"lucky": unlucky(()), "good": good})
    assert reasons(validate(w.runner)) == {}
    assert [(job.plan.salt, job.plan.select) for job in w.jobs[2:]] == [
        (salt, ("t.py::lucky",)) for salt in range(100, 108)
    ]
    assert reasons(validate(world({"unlucky": unlucky({107})}).runner)) == {"t.py::unlucky": FLAKY}


def test_a_random_test_that_only_leans_on_another_is_not_flaky(world):
    def leans(m, run):
        run.traits.add(Trait.RANDOM)
        assert "good" in run.before

    assert reasons(validate(world({"good": good, "leans": leans}).runner)) == {}


@pytest.mark.parametrize(("bad_salts", "flaky", "runs"), [(1, True, 3), (8, True, 10), (9, False, 10)])
def test_a_test_that_fails_the_survey_by_chance_is_told_so(world, bad_salts, flaky, runs):
    w = world({"unlucky": unlucky(range(bad_salts)), "bad": bad})
    found = validate(w.runner)
    assert (reasons(found)["t.py::unlucky"] == FLAKY) is flaky and found.valid == []
    assert len(w.jobs) == w.calls["t.py::unlucky"] == runs and w.calls["t.py::bad"] == 2


def test_an_explaining_run_that_passes_leaves_the_reason(world):
    def once(m, run):
        assert run.count > 1, "first time"

    assert reasons(validate(world({"once": once}).runner)) == {
        "t.py::once": "fails on the reference: first time"
    }


def test_tests_named_after_the_function_come_first_and_then_the_narrowest(world):
    def wide(m, run):
        m.add(1, 1), m.negate(1)

    tests = {
        "add.py::wide": wide,
        "narrow": good,
        "TestA_DD::test": wide,
        "other": lambda m, run: m.negate(1),
    }
    w = world(tests)
    site = w.runner.probes.site(w.mutant("add"))
    expected = ["t.py::TestA_DD::test", "t.py::narrow", "add.py::wide"]
    assert validate(w.runner).reaching(site) == expected
    assert validate(w.runner).reaching(type(site)(site.probes, True, 0, ("_A_dd_",))) == expected


def test_on_a_mutant_a_test_gets_a_grace_and_ten_times_its_time():
    validation = Validation({"t": Outcome("t", "passed", seconds=2.0)}, import_seconds=0.5)
    assert validation.limits(Limits(20, 100, 64)) == Limits(8.0, 1000, 64, {"t": 21.5})
    assert Validation().limits(Limits()).test_seconds == 3.0


def test_a_control_has_the_surveys_draws_or_else_the_decoys(world):
    only_lucky = lambda m, run: (run.traits.add(Trait.RANDOM), 1 / (run.salt == 0))  # noqa: E731
    assert reasons(validate(world({"lucky": only_lucky}).runner, repeats=0)) == {"t.py::lucky": FLAKY}
    w = world({"unseen": lambda m, run: 1 / (run.salt != 1)})
    assert reasons(validate(w.runner, {"d": w.variant("wording")})) == {"t.py::unseen": FLAKY}


def test_a_random_test_is_remembered_after_it_has_left_the_survey(world):
    found = validate(world({"unlucky": unlucky({0}), "good": good}).runner)
    assert reasons(found) == {"t.py::unlucky": FLAKY} and found.violation is None


def test_reports_spell_each_cause_as_its_name():
    assert [cause.value for cause in Cause] == [cause.name.lower().replace("_", "-") for cause in Cause]


def test_a_failing_case_that_a_later_survey_makes_up_is_blamed_on_its_function(world):
    def invents(m, run):
        if "t.py::bad" in run.job.plan.exclude:
            run.record.outcomes.append(Outcome("t.py::invents[#2]", "failed"))

    found = validate(world({"bad": bad, "invents": invents, "good": good}).runner)
    assert found.order == ["t.py::bad", "t.py::invents", "t.py::good"] and found.valid == ["t.py::good"]


def test_surveys_end_after_twenty(world):
    def invents(m, run):
        run.record.outcomes.append(Outcome(f"new{run.count}.py", "failed"))

    validate((w := world({"invents": invents})).runner, repeats=0)
    assert len(w.jobs) == 20


def test_a_slow_suite_is_repeated_at_once_unless_deferring_is_asked_for(world):
    w = world({"slow": lambda m, run: run.takes(2), "bad": bad})
    assert validate(w.runner).deferred_salts == ()


@pytest.mark.parametrize("student", [False, True])
def test_a_skipped_test_stays_in_the_run_with_the_full_time_unless_it_is_a_students(world, student):
    found = validate(world({"skips": lambda m, run: run.end("skipped"), "good": good}, wary=student).runner)
    assert ("t.py::skips" in found.excluded) is student
    assert found.limits(Limits(7)).per_test.get("t.py::skips") == (None if student else 7)


def test_no_test_of_a_spoilt_suite_reaches_anything(world):
    w = world({"good": good})
    found, site = validate(w.runner), w.runner.probes.site(w.mutant("add"))
    assert found.reaching(site) and Validation().violation is None
    found.violation = "line 1"
    assert found.reaching(site) == []

"""A project's hunt: where its runs may begin, and what becomes of kills when a fork cannot be trusted."""

import dataclasses
import json

import pytest

from headcheck.engine import runner as runners
from headcheck.engine.forks import Forks
from headcheck.engine.hunt import Hunter
from headcheck.engine.model import Environment, Fork, Guard, Outcome, Plan, Record, Settings, Trait
from headcheck.engine.reach import Site
from headcheck.engine.validation import FLAKY, Cause, Drop, Validation, validate
from headcheck.support.errors import HarnessError

REF, VAR = "ref", "variant"


def adds(m, run):
    assert m.add(2, 3) == 5


def weak(m, run):
    m.add(0, 0)


def taking(seconds, test=lambda m, run: None, trait=None):
    def slow(m, run):
        run.takes(seconds)
        run.traits.update([trait] if trait else [])
        test(m, run)

    return slow


@pytest.mark.parametrize(("mutant", "forked"), [("add", True), ("base", False), ("limit", False)])
def test_a_mutant_and_its_control_are_forked_unless_the_import_runs_the_change(project, mutant, forked):
    w = project({"adds": adds, "all": lambda m, run: 1 / (m.base() == 55 and not m.within(3))})
    assert w.hunt(mutant).killed and w.forked() == {forked}
    assert [bool(job.swap) for job in w.jobs] == [forked and bool(job.overlay) for job in w.jobs]


def test_a_declined_swap_is_run_afresh_and_so_is_its_control(project):
    w = project({"adds": adds}, declines=lambda job: job.swap)
    assert w.hunt("add").killed and w.forked() == {False}


@pytest.mark.parametrize("change", [{"explain": True}, {"shrink": True}, {"probes": "statements"}])
def test_a_plan_that_needs_its_own_import_is_not_forked(project, change):
    w = project({"adds": adds})
    assert w.runner.run({}, Plan(fork=Fork(frozenset()))).forked
    assert not w.runner.run({}, Plan(fork=Fork(frozenset()), **change)).forked


def test_only_a_project_s_own_files_are_shared_between_runs(project):
    runner = project({}).runner
    others = [
        {"environment": Environment()},
        {"settings": Settings(guard=Guard(".", (), ()))},
        {"settings": Settings(policy=object())},
        {"subject": dataclasses.replace(runner.subject, entry="m")},
        {"subject": dataclasses.replace(runner.subject, paths={})},
    ]
    assert runner.can_fork and not any(dataclasses.replace(runner, **other).can_fork for other in others)


def test_a_test_that_fails_only_in_a_fork_kills_nothing_and_still_counts(project):
    w = project({"pid": lambda m, run: (weak(m, run), 1 / (not run.record.forked))})
    hunter = w.hunter()
    assert hunter.hunt(w.mutant("add")).status == "survived" and hunter.validation.dropped == {}
    w.jobs.clear()
    assert hunter.hunt(w.mutant("add2")).status == "survived" and w.forked() == {False}


@pytest.mark.parametrize(
    "lost", [lambda job: not job.swap, lambda job: job.swap and len(job.plan.select) == 1]
)
def test_a_kill_is_proved_afresh_when_its_control_or_repeat_cannot_be_forked(project, lost):
    w = project({"weak": weak, "sums": adds}, declines=lost)
    assert w.hunt("add").killed_by == "t.py::sums"
    fresh = {entry for entry, job in zip(w.log, w.jobs, strict=True) if not job.plan.fork}
    assert fresh >= {(VAR, "sums"), (REF, "sums")}


def test_kills_are_taken_back_when_the_parent_turns_out_to_have_aged(project):
    def ages(m, run):
        assert m.add(2, 2) == 4 and (run.count < 3 or not run.record.forked)

    w = project({"ages": ages})
    verdicts = w.hunter().hunt_all([w.mutant("add"), w.mutant("add2")])
    assert [verdict.status for verdict in verdicts] == ["killed", "survived"]


def test_a_survivor_is_spared_only_the_tests_before_any_that_can_feel_it(project):
    w = project({"a": taking(1), "b": taking(1), "weak": weak, "after": taking(1)})
    assert w.hunt("add").status == "survived"
    assert (w.calls["t.py::a"], w.calls["t.py::b"], w.calls["t.py::after"]) == (0, 0, 1)
    w = project({"a": taking(1), "b": taking(1, trait=Trait.SPAWNS), "weak": weak})
    assert w.hunt("add").status == "survived" and (w.calls["t.py::a"], w.calls["t.py::b"]) == (0, 1)


@pytest.mark.parametrize(("needs", "status"), [("a", "survived"), ("nothing", "killed")])
def test_a_failure_after_spared_tests_must_repeat_with_them(project, needs, status):
    def later(m, run):
        assert m.total == 5 or needs in run.before

    w = project({"a": taking(1), "stores": lambda m, run: setattr(m, "total", m.add(2, 3)), "later": later})
    assert w.hunt("add").status == status and w.forked() == {True}


def test_a_fork_leaves_out_what_the_whole_suite_does(project):
    w = project({"bad": lambda m, run: 1 / 0, "a": taking(1.1), "weak": weak})
    validation = validate(w.runner, defer=True)
    assert w.jobs[-1].plan.collect_only and w.jobs[-1].plan.fork == Fork(frozenset({"t.py::bad"}))
    w.jobs.clear()
    assert Hunter(w.runner, validation).hunt(w.mutant("add")).status == "survived"
    assert {job.plan.fork.exclude for job in w.jobs} == {validation.excluded}


@pytest.mark.parametrize(
    ("failing", "killer"), [("t.py::invents[#2]", "t.py::invents"), ("(end of the session)",) * 2]
)
def test_a_failure_that_the_survey_never_saw_kills_under_a_known_id(project, failing, killer):
    def invents(m, run):
        if m.add(2, 3) != 5:
            run.record.outcomes.append(Outcome(failing, "failed"))

    w = project({"invents": invents})
    assert w.hunt("add").killed_by == killer and w.forked() == {True}


def outcomes(*seconds, **fields):
    tests = [
        Outcome(f"t::{at}", "passed", seconds=s, reach=frozenset({at}), **fields)
        for at, s in enumerate(seconds)
    ]
    return Validation({test.id: test for test in tests}, order=["file", *(test.id for test in tests)])


def site(*probes):
    return Site(frozenset(probes), True, -1, ())


def test_parents_wait_at_a_bounded_number_of_places_that_are_worth_it():
    def spared(validation, excluded=frozenset()):
        forks = Forks(validation, excluded)
        return [len(forks.before_first_use(site(at)).prefix) for at in range(len(validation.tests))]

    assert spared(outcomes(*[1] * 24)) == [at // 2 * 2 for at in range(24)]
    assert len(set(spared(outcomes(*[1] * 156)))) == 12
    assert spared(outcomes(0.05, 0.05, 0.05, 0.04, 1)) == [0, 0, 2, 2, 2]
    assert spared(outcomes(1, 1, 1), frozenset({"t::0"})) == [0, 0, 1]
    forks = Forks(outcomes(1, 2, 4), frozenset())
    assert [forks.seconds_from(each) for each in (None, site(0), site(1, 2), site(9))] == [7, 7, 6, 7]


def test_lines_may_move_only_where_no_test_reads_the_source(project):
    plain, reading = (Forks(outcomes(1, traits=t), frozenset("x")) for t in ((), {Trait.READS_SOURCE}))
    assert (
        plain.after_collection(site(0), True)
        == reading.after_collection(site(0), False)
        == Fork(frozenset("x"))
    )
    assert reading.after_collection(site(0), True) is plain.after_collection(site(), False) is None
    for lines, forked in (("", True), ("\n", False)):
        w = project({"adds": taking(0, adds, Trait.READS_SOURCE)})
        mutant = w.mutant("add")
        edit = dataclasses.replace(mutant.edits[0], text=f"(a -{lines} b)")
        assert w.hunter().hunt(dataclasses.replace(mutant, edits=(edit,))).killed and w.forked() == {forked}


@pytest.mark.parametrize(("elsewhere", "searched"), [(0, 9), (289, 33), (300, 100)])
def test_a_search_that_is_most_of_the_suite_gives_way_to_the_whole_suite(project, elsewhere, searched):
    tests = {f"w{at}": taking(1 / 64, weak) for at in range(99)} | {"last": taking(1 / 64, adds)}
    w = project(tests | {"other": taking(elsewhere / 64)})
    assert w.hunt("add", learn=True).killed_by == "t.py::last"
    assert len(w.jobs[0].plan.select) == searched and (REF, "*") not in w.log
    assert w.forked() == {True}


@pytest.mark.parametrize(
    ("forks", "before", "options", "searched"),
    [
        (True, 100, {"learn": True}, 1),
        (False, 100, {"learn": True}, 10),
        (False, 0, {"learn": True}, 1),
        (True, 0, {}, 10),
        (True, 0, {"learn": True, "quick": True}, 10),
    ],
)
def test_a_search_is_cut_short_only_for_a_whole_suite_run_that_costs_little_more(
    project, world, forks, before, options, searched
):
    tests = {f"a{at}": taking(before / 10) for at in range(10)} | {
        f"w{at}": taking(1, weak) for at in range(10)
    }
    w = (project if forks else world)(tests)
    assert w.hunt("add", **options).status == "survived" and len(w.jobs[0].plan.select) == searched


def test_a_dropped_test_adds_nothing_to_the_time_of_the_whole_suite(project):
    w = project({f"w{at}": taking(0.1, weak) for at in range(10)} | {"slow": taking(19)})
    hunter = w.hunter(learn=True)
    hunter.validation.drop("t.py::slow", FLAKY)
    assert hunter.hunt(w.mutant("add")).status == "survived" and len(w.jobs[0].plan.select) == 1


@pytest.mark.parametrize(
    ("seconds", "searched"),
    [
        ([1, 1, 1, 1], "*"),
        ([1, 1, 1, 1, 1], "w0"),
        ([0, 1, 1, 1, 1, 1], "w0"),
        ([4, 0.2, 1, 0.2, 0.2], "w1 w3"),
        ([0.03, 0], "w0 w1"),
        ([0.03 / 0.92], "w0"),
        ([0.25, 0.25, 2.25], "w0"),
    ],
)
def test_a_survivor_runs_only_its_quick_tests_twice(project, seconds, searched):
    w = project({f"w{at}": taking(each, weak) for at, each in enumerate(seconds)})
    assert w.hunt("add", learn=True).status == "survived"
    assert w.log == [(VAR, tests) for tests in dict.fromkeys([searched, "*"])]


def test_a_test_that_has_its_control_is_tried_before_one_that_has_none(project):
    w = project({"sums": adds, "both": lambda m, run: (adds(m, run), 1 / (m.negate(1) == -1))})
    verdicts = w.hunter(learn=True).hunt_all([w.mutant("negate"), w.mutant("add")])
    assert [verdict.killed_by for verdict in verdicts] == ["t.py::both"] * 2


@pytest.mark.parametrize(
    ("obstacle", "seconds", "said"),
    [
        ("starts a thread", 0.6, "because that import starts a thread. Move"),
        (None, 0.6, "slow. Name the libraries"),
        ("starts a thread", 0.5, None),
    ],
)
def test_a_slow_import_that_cannot_be_shared_is_named(project, monkeypatch, obstacle, seconds, said):
    w, notes = project({}), []
    monkeypatch.setattr(runners, "note_once", notes.append)
    w.run = lambda job: (
        Record(declined=True, obstacle=obstacle) if job.plan.fork else Record(import_seconds=seconds)
    )
    plan = Plan(select=("a",), fork=Fork(frozenset()))
    w.runner.run({}, plan)
    w.runner.run(w.variant("add"), Plan())
    dataclasses.replace(w.runner, environment=Environment()).run(w.variant("add"), plan)
    assert notes == []
    w.runner.run(w.variant("add"), plan)
    w.runner.run(w.variant("add"), Plan(select=("a",)))
    assert [said in notes[0], notes[1][:4]] == [True, "some"] if said else notes == []
    assert all(note.endswith("`preload`") for note in notes)


def test_quick_gives_a_survivor_the_tests_that_reach_it_or_that_probes_cannot_follow(project):
    w = project({"weak": weak, "other": taking(0), "spawns": taking(0, trait=Trait.SPAWNS)})
    verdict = w.hunt("add", quick=True)
    assert (verdict.status, verdict.quick) == ("survived", True)
    assert set(w.calls) == {"t.py::weak", "t.py::spawns"} and not w.hunt("add").quick
    for at_import in ("base", "limit"):
        assert not w.hunt(at_import, quick=True).quick and w.calls["t.py::other"]


def test_quick_runs_the_suite_on_a_change_that_may_be_felt_without_a_call(project):
    w = project({"weak": weak})
    assert not w.hunt("local", quick=True).quick and w.calls["t.py::weak"]
    assert project({"uses": lambda m, run: m.unused()}).hunt("local", quick=True).quick


def lifted(m, run):
    if m.add(2, 3) == 5:
        run.end("skipped", "right")
    run.takes(10)
    raise AssertionError


@pytest.mark.parametrize("quick", [False, True])
def test_a_skip_that_the_mutant_lifts_kills_it_but_not_for_a_student(world, quick):
    tests = {"lifted": lifted, "other": taking(0)}
    w = world(tests)
    assert [v.status for v in w.hunter(quick=quick).hunt_all([w.mutant("add")])] == ["killed"]
    assert world(tests, wary=True).hunt("add").status == "uncovered"


def test_there_is_no_survivor_where_a_process_may_have_bypassed_the_mutant(project):
    w = project({"weak": weak, "isolated": taking(0, lambda m, run: 1 / (m.negate(1) == -1), Trait.BYPASSES)})
    verdict = w.hunt("add")
    assert verdict.status == "error" and verdict.reason.startswith("cannot be judged: t.py::isolated starts")
    assert "PYTHONPATH" in verdict.reason
    assert w.hunt("negate").status == "killed"


@pytest.mark.parametrize(("seconds", "runs"), [(1, 3), (1.1, 1)])
def test_only_a_slow_suite_s_repeats_are_deferred(project, seconds, runs):
    w = project({"adds": taking(seconds, adds)})
    validate(w.runner, repeats=2, defer=True)
    assert sum(not job.plan.collect_only for job in w.jobs) == runs


@pytest.mark.parametrize("salt", [None, 1, 2, 100, 107])
def test_a_killer_pays_for_the_deferred_repeats(project, salt):
    w = project({"adds": taking(1.1, lambda m, run: (adds(m, run), 1 / (run.salt != salt)), Trait.RANDOM)})
    validation = validate(w.runner, repeats=2, defer=True)
    assert validation.dropped == {}
    assert Hunter(w.runner, validation).hunt(w.mutant("add")).killed is (salt is None)
    assert validation.dropped == ({"t.py::adds": FLAKY} if salt else {})
    assert sum(job.plan.salt == 0 for job in w.jobs if job.plan.select) == 2 or salt


def stores(m, run):
    m.total = m.add(2, 3)


def reads(m, run):
    assert m.total == 5


@pytest.mark.parametrize(
    ("draws", "dropped"),
    [
        (lambda m, run: None, set()),
        (lambda m, run: 1 / (run.salt != 107), {"t.py::draws"}),
        (lambda m, run: m.total, set()),  # it cannot run alone, so its further draws would prove nothing
    ],
)
def test_a_kill_by_the_whole_suite_pays_for_the_draws_of_its_random_tests(project, draws, dropped):
    w = project({"stores": stores, "reads": reads, "draws": taking(1.1, draws, Trait.RANDOM)})
    validation = validate(w.runner, defer=True)
    assert Hunter(w.runner, validation).hunt(w.mutant("add")).killed_by == "t.py::reads"
    assert validation.dropped.keys() == dropped
    assert {job.plan.select for job in w.jobs if job.plan.salt >= 100} <= {("t.py::draws",)}


def test_a_kill_owes_no_draws_where_none_were_deferred(project):
    w = project({"stores": stores, "reads": reads, "draws": taking(0, trait=Trait.RANDOM)})
    assert w.hunt("add").killed and (REF, "draws") not in w.log


def test_a_suite_that_makes_up_new_tests_in_every_run_ends(world):
    def invents(m, run):
        run.record.outcomes.append(Outcome(f"new{run.count}.py::test", "failed"))

    w = world({"invents": invents, "adds": adds})
    validation = validate(w.runner, repeats=0)
    assert len(w.jobs) <= 25 and "t.py::adds" in validation.valid
    w.log.clear()
    with pytest.raises(HarnessError, match="another result in every run"):
        Hunter(w.runner, validation).hunt(w.mutant("base"))
    assert w.log.count((VAR, "*")) == len(validation.order) + len(w.suite.files) + 1


def test_an_unknown_test_takes_the_place_of_what_holds_it():
    validation = Validation(order=["a/t.py::C::f[#1]"])
    places = ["a/t.py::C::f[#1]", "a/t.py::C::f[#2]", "a/t.py::C::g", "a/t.py::h", "a/u.py::f", "v.py::f"]
    expected = ["a/t.py::C::f[#1]", "a/t.py::C::f", "a/t.py::C", "a/t.py", "a", "v.py"]
    assert list(map(validation.place, places)) == expected


def test_a_name_is_kept_only_while_every_run_agrees():
    validation = Validation()
    validation.learn_names(Record(names={"f[#1]": "f[a]", "f[#2]": "f[b]", "f[#3]": "f[c]"}))
    validation.learn_names(Record(names={"f[#1]": "f[a]", "f[#2]": "f[x]"}))
    validation.compare_names(Record(names={"f[#3]": "f[secret]", "f[#4]": "f[secret]"}))
    assert [validation.name(f"f[#{at}]") for at in (1, 2, 3, 4)] == ["f[a]", "f[#2]", "f[#3]", "f[#4]"]


def test_a_validation_is_stored_whole():
    validation = dataclasses.replace(
        outcomes(1, traits=frozenset({Trait.SPAWNS})),
        dropped={"a": Drop(Cause.SKIPPED, "why")},
        skipped={"a": Outcome("a", "skipped")},
        random_tests={"b"},
        import_reach=frozenset({1}),
        deferred_salts=(1,),
        deferred_random_salts=(2,),
    )
    stored = Validation.from_json(json.loads(json.dumps(validation.to_json())))
    assert stored == validation and stored.excluded == frozenset()


@pytest.mark.parametrize("seconds", [0.2, 2])
def test_each_fork_first_imports_what_the_survey_s_tests_did(project, seconds):
    def imports(m, run):
        run.takes(seconds)
        run.record.late_imports += ["torch.b", "torch.a", "torch.b"] if run.job.plan.trace else []

    w = project({"imports": imports, "weak": weak})
    validation = validate(w.runner, repeats=2, defer=True)
    assert Validation.from_json(json.loads(json.dumps(validation.to_json()))) == validation
    for quick in (False, True):
        Hunter(w.runner, validation, quick=quick).hunt_all([w.mutant("add"), w.mutant("add2")])
    assert {job.plan.fork.imports for job in w.jobs if job.plan.fork} == {("torch.b", "torch.a")}

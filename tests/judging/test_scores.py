"""From verdicts to a score and a pass."""

import dataclasses
import threading

import pytest

from headcheck.course.mutate import MutateResult, mutate
from headcheck.course.options import Options
from headcheck.engine.model import DisallowedImport


def adds(m, run):
    assert m.add(2, 3) == 5


def negates(m, run):
    assert m.negate(1) == -1


def wording(m, run):
    assert m.WORDING == "reference", "reworded"


def bad(m, run):
    raise AssertionError("wrong")


def graded(w, assignment, **options):
    return mutate(assignment, w, Options(**options), w.suite, "theirs")


@pytest.mark.parametrize(
    ("required", "threshold", "passed"), [("add", 0.5, True), ("add", 0.51, False), ("negate", 0.5, False)]
)
def test_a_pass_needs_the_threshold_and_every_required_mutant(world, required, threshold, passed):
    w = world({"adds": adds, "bad": bad})
    mutants = [w.mutant(name, required=name == required) for name in ("add", "negate")]
    result = graded(w, w.assignment(mutants, threshold=threshold))
    assert (result.score, result.passed, result.threshold) == (0.5, passed, threshold)
    assert result.tests == {"t.py::adds": None, "t.py::bad": "fails on the reference: wrong (explained)"}
    assert (result.suite, result.own, result.matrix, result.witnesses) == ("theirs", False, None, {})
    assert [(m.id, v.status) for m, v in result.verdicts] == [
        ("add", "killed"),
        ("negate", "uncovered"),
    ]


def test_ungraded_mutants_count_only_for_the_assignments_own_properties(world):
    w = world({"adds": adds})
    assignment = w.assignment(["add", w.mutant("negate", graded=False)])
    results = graded(w, assignment), graded(w, assignment, all_mutants=True), mutate(assignment, w, Options())
    assert [(len(r.verdicts), r.score, r.passed) for r in results] == [
        (1, 1, True),
        (2, 1, True),
        (2, 0.5, False),
    ]
    assert results[2].suite == "the properties" and results[2].options == Options(
        cache=results[2].options.cache, progress=results[2].options.progress
    )


@pytest.mark.parametrize(("tests", "passed"), [({}, True), ({"bad": bad}, False)])
def test_the_assignments_own_properties_must_all_be_valid(world, tests, passed):
    w = world({"adds": adds} | tests)
    result = mutate(w.assignment(), w, Options())
    assert (result.score, result.passed) == (1, passed)


def test_a_broken_mutant_leaves_no_pass(world):
    w = world({"adds": adds})
    result = graded(w, w.assignment(["add", "raises"]))
    assert result.errors == ["mutant raises cannot be imported: division by zero"] and not result.passed


def cheats(m, run):
    run.record.violation = "line 1 imports the reference"


@pytest.mark.parametrize(
    ("tests", "text", "problem"),
    [
        (
            {},
            b"",
            "no tests were found: pytest looks for test_* functions in files named test_*.py or *_test.py",
        ),
        ({"bad": bad}, b"assert x", "no test passes on every correct implementation"),
        ({"adds": adds}, b"f()", "the suite asserts nothing, so it checks nothing"),
        ({"adds": adds, "cheats": cheats}, b"assert x", "line 1 imports the reference"),
        ({"(suite)": bad, "adds": adds}, b"assert x", "the suite cannot be loaded: wrong"),
    ],
)
def test_a_suite_with_a_problem_scores_nothing_at_any_threshold(world, tests, text, problem):
    w = world(tests, text=text)
    result = graded(w, w.assignment(threshold=0), matrix=True)
    assert (result.problem, result.score, result.passed, result.matrix) == (problem, 0, False, {"add": []})
    assert all(result.tests.values()) and bool(w.jobs) is bool(tests)
    assert [(v.id, v.status) for _, v in result.verdicts] == [("add", "uncovered")]


def test_the_tests_of_a_dropped_file_are_given_its_reason(world):
    w = world({"u.py": wording, "u.py::adds": adds, "negates": negates})
    result = graded(w, w.assignment(decoys=["wording"]))
    reason = "cannot be loaded: reworded (explained)"
    assert result.tests == {"u.py::adds": reason, "t.py::negates": None, "u.py": reason} and result.score == 0


def test_a_held_out_decoy_is_not_described(world):
    w = world({"wording": wording, "adds": adds})
    result = graded(w, w.assignment(decoys=["wording"], held_out_decoys=frozenset({"wording"})))
    assert result.tests["t.py::wording"].endswith("leaves free")


@pytest.mark.parametrize(
    ("own", "arguments", "guarded", "runs", "on"),
    [
        (True, {}, False, 1, "the reference"),
        (False, {}, True, 4, "correct implementations"),
        (False, {"trusted": True}, False, 4, "correct implementations"),
    ],
)
def test_other_peoples_tests_are_guarded_and_meet_the_decoys(world, heard, own, arguments, guarded, runs, on):
    w = world({"adds": adds})
    suite = None if own else w.suite
    mutate(w.assignment(decoys=["wording"]), w, Options(progress=heard), suite, **arguments)
    assert {job.settings.guard and job.settings.guard.role for job in w.jobs} == {"." if guarded else None}
    assert sum(job.plan.select is None for job in w.jobs) == runs
    assert heard.stages == [[f"Running the tests on {on}", 0, 0], ["Running the tests on mutants", 1, 1]]


def test_the_matrix_has_every_killer(world, heard):
    w = world({"adds": adds, "also": adds, "negates": negates})
    result = graded(w, w.assignment(["add", "unused"]), matrix=True, progress=heard)
    assert result.matrix == {"add": ["t.py::adds", "t.py::also"], "unused": []}
    assert heard.stages[-1] == ["Running every test on every mutant", 2, 2]


def test_a_result_is_reused_until_something_that_it_read_changes(world, cache, tmp_path):
    data = tmp_path / "data.txt"

    def reads(m, run):
        run.record.dependencies.append(f"content:{data}")
        adds(m, run)

    w = world({"reads": reads})
    assignment = w.assignment()

    def runs(assignment=assignment, **options):
        w.jobs.clear()
        assert graded(w, assignment, cache=cache, **options).score == 1
        return bool(w.jobs)

    assert [runs(), runs(), runs(seed=1), runs(matrix=True), runs(w.assignment(["add2"]))] == [1, 0, 1, 1, 1]
    data.touch()
    assert runs()


def test_witnesses_are_for_survivors_that_are_not_held_out(world, heard):
    w = world({"adds": adds, "p.py::negates": negates, "p.py::unused": lambda m, run: 1 / (m.unused() - 8)})
    assignment = w.assignment(["add", "negate", w.mutant("unused", held_out=True)], hint_level="witness")
    theirs = dataclasses.replace(w.suite, targets=("t.py",))
    assert list(mutate(assignment, w, Options(progress=heard), theirs).witnesses) == ["negate"]
    assert heard.stages[-1][0] == "Finding a witness for each survivor"
    assert mutate(assignment, w, Options(hints="symptom"), theirs).witnesses == {}


def test_asking_for_the_ungraded_mutants_is_another_result(world, cache):
    w = world({"adds": adds})
    assignment = w.assignment(["add", w.mutant("negate", graded=False)])
    assert [len(graded(w, assignment, cache=cache, all_mutants=every).verdicts) for every in (0, 1)] == [1, 2]


def test_a_test_keeps_its_own_reason_when_its_file_is_dropped_later(world):
    def on_one_decoy(m, run):
        assert m.LIMIT == 3, "file"

    w = world({"t.py": on_one_decoy, "adds": adds, "wording": wording, "u.py::adds": adds})
    result = graded(w, w.assignment(decoys=["limit", "wording"]))
    assert "file" in result.tests["t.py::adds"] and "reworded" in result.tests["t.py::wording"]


def test_one_submission_of_a_class_keeps_to_its_one_thread(world):
    threads = set()

    def notes(m, run):
        threads.add(threading.current_thread())
        adds(m, run)

    w = world({"notes": notes})
    w.slots = 2
    graded(w, w.assignment(), threads=1, matrix=True)
    assert threads == {threading.current_thread()}


def test_decoys_and_mutants_are_compiled_ahead(world, monkeypatch):
    w, ahead = world({"adds": adds}), []
    monkeypatch.setattr(type(w.runner), "compile_ahead", lambda self, variants: ahead.extend(variants))
    graded(w, w.assignment(decoys=["wording"]))
    assert ahead == [w.variant("wording"), w.variant("add")]


@pytest.mark.parametrize(
    ("text", "trait", "score"),
    [(b"import time; assert x", "chance", 0), (b"assert x", "unsteady", 0), (b"assert x", "chance", 1)],
)
def test_failing_twice_is_not_enough_where_no_seed_fixes_the_suite(world, text, trait, score):
    failures = iter([True, True])

    def lucky(m, run):
        run.traits.add(trait)
        assert m.add(2, 3) == 5 or not next(failures, False)

    w = world({"lucky": lucky, "negates": negates}, text=text)
    assert graded(w, w.assignment(["add"])).score == score


def test_without_mutants_nothing_is_run(world):
    w, options = world({"adds": adds}), Options()
    assignment = w.assignment([])
    result = mutate(assignment, w, options, w.suite, "theirs")
    assert result == MutateResult(
        assignment, options, "theirs", False, [], {}, None, None, {}, [], {}, frozenset(), None
    )
    assert result.passed and w.jobs == []


@pytest.mark.parametrize(("kind", "problem"), [(str, "violation"), (DisallowedImport, "import-not-allowed")])
def test_a_violation_has_its_kind(world, kind, problem):
    w = world({"cheats": lambda m, run: setattr(run.record, "violation", kind("line 1"))})
    assert graded(w, w.assignment()).problem_kind == problem


def test_a_killer_is_reported_under_pytests_name(world):
    w = world({"f[#1]": lambda m, run: (run.record.names.update({run.test: "t.py::f[2-3]"}), adds(m, run))})
    result = graded(w, w.assignment(["add", "negate"]))
    assert [verdict.killed_by for _, verdict in result.verdicts] == ["t.py::f[2-3]", None]
    w = world({"calls": lambda m, run: m.add(1, 2)})
    assert [(v.status, v.reached_by) for _, v in graded(w, w.assignment()).verdicts] == [("survived", ())]


def test_a_stored_result_costs_no_run_and_no_step(world, cache, heard):
    w = world({"adds": adds})
    first = graded(w, w.assignment(), cache=cache, matrix=True)
    w.jobs.clear()
    assert graded(w, w.assignment(), cache=cache, matrix=True, progress=heard).matrix == first.matrix
    assert w.jobs == [] and heard.stages[0][2] == 0


def test_a_new_decoy_is_not_answered_from_the_cache(world, cache):
    w = world({"adds": adds, "wording": wording})
    results = [graded(w, w.assignment(decoys=decoys), cache=cache) for decoys in ([], ["wording"])]
    assert [bool(result.tests["t.py::wording"]) for result in results] == [False, True]


def test_a_stored_kill_stands_when_a_test_is_added_behind_its_killer(world, cache):
    assignment = world({}).assignment()
    for tests in ({"test_a": adds}, {"test_a": adds, "test_b": adds}):
        w = world(tests, text="".join(f"def {name}():\n    assert x\n" for name in tests).encode())
        assert graded(w, assignment, cache=cache).score == 1
    assert w.jobs and all(job.plan.select is None for job in w.jobs)

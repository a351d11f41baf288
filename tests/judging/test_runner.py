"""From a plan and a variant to jobs, and a sweep that gives every test an outcome."""

import dataclasses
import marshal
import threading

import pytest

from headcheck.engine.model import (
    FLAGS,
    CodeUnderTest,
    Environment,
    Fork,
    Guard,
    Limits,
    Outcome,
    Plan,
    Record,
    Settings,
    Suite,
)


def passes(m, run):
    pass


def fails(m, run):
    raise AssertionError


def hangs(m, run):
    run.takes(99)


def dies(m, run):
    run.end("crashed")


@pytest.mark.parametrize(
    ("code", "wanted"),
    [(b"from hypothesis.strategies import text\ntext()", True), (b"# 3 characters", False)],
)
def test_hypothesis_s_tables_are_built_only_for_a_suite_that_draws_text(code, wanted):
    assert bool(Suite({"t.py": code}, ()).text_tables) == wanted


def statuses(record):
    return [outcome.status for outcome in record.outcomes]


def test_a_sweep_goes_on_after_a_failure_a_death_and_a_hang(world):
    w = world({"a": fails, "b": dies, "c": hangs, "d": passes, "left": passes})
    record = w.runner.sweep({}, Plan(exclude=frozenset({"t.py::left"})))
    assert statuses(record) == ["failed", "crashed", "timeout", "passed"] and len(w.jobs) == 3
    assert record.collected == [f"t.py::{name}" for name in "abcd"]


def test_a_sweep_keeps_what_each_process_found(world):
    def notes(name, violation):
        def test(m, run):
            run.record.violation = violation
            run.record.import_reach = frozenset({ord(name)})
            dies(m, run)

        return test

    w = world({"a": notes("a", None), "b": notes("b", "first"), "c": notes("c", "second")})
    record = w.runner.sweep({}, Plan())
    assert record.violation == "first"
    assert record.import_reach == {97, 98, 99}


def test_after_two_hangs_the_rest_get_a_quarter_of_the_time(world):
    w = world({"a": hangs, "b": dies, "c": hangs, "d": dies, "e": hangs, "f": passes})
    w.runner.sweep({}, Plan(), Limits(test_seconds=8))
    assert [job.limits.test_seconds for job in w.jobs] == [8, 8, 8, 2, 2, 2]


def test_max_hangs_ends_a_sweep(world):
    w = world({"a": dies, "b": hangs, "c": passes})
    assert statuses(w.runner.sweep({}, Plan(), max_hangs=1)) == ["crashed", "timeout"]


@pytest.mark.parametrize(("seconds", "last"), [(2.25, "timeout"), (2.3, "passed")])
def test_the_suites_time_is_shared_by_its_processes(world, seconds, last):
    tests = {"a": lambda m, run: run.takes(1), "b": hangs, "c": passes}
    outcomes = world(tests, test_seconds=1, suite_seconds=seconds).runner.sweep({}, Plan()).outcomes
    reason = "not run: the suite's 2.25 s had run out" * (last == "timeout")
    assert outcomes[2:] == [Outcome("t.py::c", last, reason)]


def test_a_sweep_ends_when_leaving_a_test_out_cannot_help(world):
    w = world({"(suite)": dies, "a": passes})
    assert statuses(w.runner.sweep({}, Plan())) == ["crashed"]
    assert w.runner.sweep(w.variant("raises"), Plan()).unimportable and len(w.jobs) == 2

    w = world({"a": passes})
    w._test = lambda module, job, record, flags: record.outcomes.extend(
        [Outcome("t.py::b", "passed"), Outcome("t.py::c", "passed"), Outcome("t.py::a", "crashed")]
    )
    w.runner.sweep({}, Plan())
    assert len(w.jobs) == 2


def test_only_an_independent_suite_is_split(world):
    tests = {"a.py::a": passes, "b.py::b": passes}
    assert [shard.suite.targets for shard in world(tests).runner.shards()] == [("a.py", "b.py")]
    runner = world(tests, independent=True).runner
    assert [shard.suite.targets for shard in runner.shards()] == [("a.py",), ("b.py",)]
    for shared in ("probes", "_bytecode"):
        assert all(vars(shard)[shared] is getattr(runner, shared) for shard in runner.shards())


@pytest.mark.parametrize(("folder", "opaque"), [(None, False), (".solution", False), (".", True)])
@pytest.mark.parametrize("probes", [None, "statements", "functions"])
def test_student_tests_are_given_code_without_line_numbers(world, folder, opaque, probes):
    runner = dataclasses.replace(world({}).runner, settings=Settings(guard=folder and Guard(folder, (), ())))
    code = marshal.loads(runner.code_of({}, probes)["m"])
    assert (max(line or 0 for *_, line in code.co_lines()) == 1) is opaque


@pytest.mark.parametrize("native", [False, True])
def test_a_projects_mutant_replaces_its_file(world, native):
    w = world({"a": passes})
    w.run = lambda job: Record(attachments=[job])
    subject = CodeUnderTest({"m": "A = 1", "n": "B = 1"}, {"m": "src/m.py"})
    runner = dataclasses.replace(w.runner, subject=subject, environment=Environment(native=native))
    [job] = runner.run({"m": "A = 2", "n": "B = 2"}, Plan()).attachments
    assert list(job.compiled) == ["n"] and job.overlay["src/m.py"] == b"A = 2"
    assert len(job.overlay) == 1 + (not native)
    assert (job.environment, job.settings, job.limits) == (runner.environment, runner.settings, runner.limits)


def test_a_file_that_variants_replace_gets_no_bytecode(world):
    w = world({"a": passes, "m.py::b": passes})
    w.run = lambda job: Record(attachments=[job])
    runner = dataclasses.replace(w.runner, subject=CodeUnderTest({"m": "A = 1"}, {"m": "m.py"}))
    [job] = runner.run({}, Plan()).attachments
    assert [path.partition(".cpython")[0] for path in job.overlay] == ["./__pycache__/t"]


def test_variants_are_compiled_in_the_background_and_a_broken_one_is_passed_over(world, monkeypatch):
    w, seen, finished = world({}), [], threading.Event()

    def code_of(self, variant):
        seen.append((variant, threading.current_thread().daemon))
        if variant != "last":
            raise variant
        finished.set()

    monkeypatch.setattr(type(w.runner), "code_of", code_of)
    w.runner.compile_ahead([SyntaxError, ValueError, "last"])
    assert finished.wait(10) and seen == [(SyntaxError, True), (ValueError, True), ("last", True)]


def test_code_is_named_after_its_module(world):
    for probes in (None, "functions"):
        code = world({}).runner.code_of({}, probes)["m"]
        assert marshal.loads(code).co_filename == "<m>" and (FLAGS.encode() in code) is bool(probes)


def test_a_sweep_keeps_the_attachments_of_each_process(world):
    def sends(m, run):
        run.record.attachments.append((run.test, "text"))
        dies(m, run)

    record = world({"a": sends, "b": sends}).runner.sweep({}, Plan())
    assert record.attachments == [("t.py::a", "text"), ("t.py::b", "text")]


def test_a_sweep_ends_though_each_process_dies_in_a_new_test(world):
    w = world({"a": passes})
    w._test = lambda module, job, record, flags: record.outcomes.append(Outcome(f"t{len(w.jobs)}", "crashed"))
    assert statuses(w.runner.sweep({}, Plan())) == ["crashed"] * 2


@pytest.fixture
def job_of(world):
    """The job that a project of two modules gets for a plan that asks to be forked."""
    w = world({})
    w.run = lambda job: Record(attachments=[job])
    subject = CodeUnderTest(dict.fromkeys("mn", "\ndef f():\n    return 1\n"), {"m": "m.py", "n": "n.py"})

    def job_of(changed, probes=None, native=True):
        runner = dataclasses.replace(w.runner, subject=subject, environment=Environment(native=native))
        variant = {name: subject.modules[name].replace("1", "2") for name in changed}
        return runner.run(variant, Plan(fork=Fork(frozenset()), probes=probes)).attachments[0]

    return job_of


def test_only_a_change_to_one_module_of_a_project_is_forked(job_of):
    jobs = job_of("m"), job_of("mn"), job_of("m", native=False)
    assert [job.plan.fork is not None for job in jobs] == [True, False, False]


@pytest.mark.parametrize("probes", [None, "functions"])
def test_a_fork_has_the_reference_and_a_swap_with_probes_in_both_or_in_neither(job_of, probes):
    job = job_of("m", probes)
    assert [FLAGS.encode() in code for code in (job.compiled["m"], job.swap.code)] == [bool(probes)] * 2
    reference = marshal.loads(job.compiled["m"])
    assert reference.co_filename == "<m>" and 2 in {line for *_, line in reference.co_lines()}


def test_a_sweep_is_charged_for_each_restart(world):
    w = world(dict.fromkeys("abcd", dies), suite_seconds=0.5)
    assert statuses(w.runner.sweep({}, Plan())) == ["crashed", "crashed", "timeout", "timeout"]

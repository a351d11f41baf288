"""Under `quick`, mutants share a process. What such a run shows counts only after its controls."""

import dataclasses

import pytest

from headcheck.engine.model import Fork, Limits, Outcome, Plan, Record, Trait
from headcheck.engine.proof import STRICT_ROUNDS

REF, VAR = "ref", "variant"
ADDS = "t.py::adds"
FAILS, PASSES = Outcome(ADDS, "failed", "sum"), Outcome(ADDS, "passed")


def adds(m, run):
    assert m.add(2, 3) == 5


def batch_record(*parts, **fields):
    """Each part is what one variant got, and the last is the control."""
    record = Record(**{"finished": True, "forked": True} | fields)
    for part in parts:
        record.swaps.append(len(record.outcomes))
        record.outcomes += part
    return record


@pytest.fixture
def batching(project):
    """A project whose batches give this record, or by default a kill of each mutant by its first test."""

    class Batching(project):
        def __init__(self, record=None, tests=None):
            super().__init__(tests or {"adds": adds})
            self.record, self.batches = record, []

        def run(self, job):
            if not job.plan.batch:
                return super().run(job)
            self.batches.append(job)
            kills = [[Outcome(tests[0], "failed")] if swap else [] for swap, tests in job.plan.batch]
            return self.record or batch_record(*kills, [PASSES])

        def hunt_all(self, *names, **options):
            self.last = self.hunter(**{"quick": True} | options)
            return self.last.hunt_all([self.mutant(name) for name in names])

    return Batching


def test_the_kills_of_a_batch_need_only_one_control_alone(batching):
    w = batching(batch_record([FAILS], [PASSES, FAILS], [PASSES]))
    w.runner = dataclasses.replace(w.runner, limits=Limits(patience=9))
    verdicts = w.hunt_all("add", "add2")
    assert [(v.killed_by, v.reason, v.quick) for v in verdicts] == [(ADDS, "sum", True)] * 2
    assert w.log == [(REF, "adds")] and w.forked() == {True}
    (job,) = w.batches
    assert (job.unchanged, job.swap, job.plan.select, job.plan.fork) == (
        False,
        None,
        (ADDS,),
        Fork(frozenset()),
    )
    assert job.plan.redraw and job.limits.patience == 0 and job.limits.per_test == {ADDS: 1.5}
    assert len({swap.code for swap, _ in job.plan.batch}) == 2


@pytest.mark.parametrize(
    "record",
    [
        batch_record([FAILS], [FAILS], [FAILS]),
        batch_record([FAILS], [FAILS], [Outcome(ADDS, "skipped")]),
        batch_record([FAILS], [FAILS], [PASSES], finished=False),
        batch_record([FAILS], [FAILS], [PASSES], refused=("delete a",)),
        batch_record([FAILS], [FAILS], [PASSES], disturbed=True),
        batch_record([Outcome(ADDS, "crashed", limit="disk")], [FAILS], [PASSES]),
        batch_record([PASSES], [], []),
        batch_record(
            *([dataclasses.replace(FAILS, **{why: True})] for why in ("timed", "by_chance")), [PASSES]
        ),
        Record(declined=True),
    ],
)
def test_whatever_a_batch_leaves_in_doubt_is_judged_singly(batching, record):
    w = batching(record)
    assert [(v.status, v.quick) for v in w.hunt_all("add", "add2")] == [("killed", False)] * 2
    assert len(w.batches) == 1 and w.log.count((VAR, "adds")) == 2


def test_a_test_that_has_failed_its_control_is_in_no_later_batch(batching):
    w = batching(batch_record([FAILS], [FAILS], [FAILS]), {"adds": adds, "again": adds})
    w.hunt_all("add", "add2")
    w.record = batch_record([], [], [Outcome("t.py::again", "failed")])
    for _ in range(2):
        w.last.hunt_all([w.mutant("add"), w.mutant("add2")])
    assert [job.plan.select for job in w.batches] == [(ADDS, "t.py::again"), ("t.py::again",)]


@pytest.mark.parametrize("name", ["alone", "seeded"])
def test_a_batch_s_killer_must_not_lean_on_other_tests(batching, name):
    def leans(m, run):
        m.add(0, 0)
        assert name == "seeded" or run.before

    w = batching(tests={"first": lambda m, run: None, "adds": leans})
    hunter = w.hunter(quick=True)
    if name == "seeded":
        tests = hunter.validation.tests
        tests[ADDS] = dataclasses.replace(tests[ADDS], draws=frozenset({"torch 1"}))
    assert not any(v.killed for v in hunter.hunt_all([w.mutant("add"), w.mutant("add2")])) and w.batches


def test_a_batch_has_only_what_can_be_swapped_in_and_plain_tests_that_are_worth_it(batching):
    def slow(m, run):
        run.takes(1)
        adds(m, run)

    def odd(m, run):
        run.traits.add(Trait.LEANS)
        adds(m, run)

    w = batching(tests={"slow": slow, "odd": odd, "adds": adds, "base": lambda m, run: m.base()})
    verdicts = w.hunt_all("base", "unused", "add")
    assert [v.quick for v in verdicts] == [False, False, True]
    assert [tests for _, tests in w.batches[0].plan.batch] == [(ADDS,)]


def test_a_variant_that_is_no_swap_keeps_its_place_in_a_batch(batching):
    w, plan = batching(), Plan(fork=Fork(frozenset()))
    other, add = (w.variant("limit"), ("other",)), (w.variant("add"), (ADDS,))
    assert w.runner.run_batch([other], plan, Limits()) == w.batches == []
    records = w.runner.run_batch([other, add], plan, Limits())
    assert [[o.status for o in record.outcomes] for record in records] == [[], ["failed"], ["passed"]]
    assert w.batches[0].plan.select == (ADDS,)


@pytest.mark.parametrize(
    ("count", "slots", "quick", "sizes"),
    [(52, 1, True, [25, 25, 2]), (26, 1, True, [25]), (8, 2, True, [3, 5]), (3, 1, False, [])],
)
def test_the_mutants_are_divided_into_batches_for_every_slot(batching, count, slots, quick, sizes):
    w = batching()
    w.slots = slots
    mutants = [dataclasses.replace(w.mutant("add"), id=str(at)) for at in range(count)]
    assert [v.id for v in w.hunter(quick=quick).hunt_all(mutants) if v.killed] == [m.id for m in mutants]
    assert sorted(len(job.plan.batch) for job in w.batches) == sorted(sizes)


def test_once_every_kill_must_repeat_a_batch_s_must_repeat_alone(batching):
    w = batching()
    assert [(v.killed, v.quick) for v in w.hunt_all("add", "add2", strict=True)] == [(True, False)] * 2
    assert w.log.count((VAR, "adds")) == w.log.count((REF, "adds")) == 2 * STRICT_ROUNDS


def test_a_batch_s_kills_fall_when_forks_are_no_longer_trusted(batching):
    w = batching(tests={"adds": lambda m, run: (m.add(0, 0), 1 / (not run.record.forked))})
    assert [v.status for v in w.hunt_all("add", "add2")] == ["survived"] * 2
    assert len(w.batches) == 1

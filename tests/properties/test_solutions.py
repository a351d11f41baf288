"""The properties on solutions written from the contract alone: correct ones, and single faults in them."""

import dataclasses
import tomllib
from pathlib import Path

import pytest

from headcheck.course.assignment import load_assignment
from headcheck.course.options import Options, runner_for
from headcheck.course.verify import verify
from headcheck.engine.hunt import Hunter
from headcheck.engine.local import LocalExecutor
from headcheck.engine.model import Edit, Mutant
from headcheck.engine.validation import validate

HEADS = load_assignment()
FILES = [
    tomllib.loads(path.read_text()) for path in sorted((Path(__file__).parent / "data" / "faults").iterdir())
]


def faults(decoy):
    source, found = HEADS.decoys[decoy]["heads.py"], []
    for fault in (fault for file in FILES if file["base"] == decoy for fault in file["faults"]):
        assert [source.count(edit["old"]) for edit in fault["edits"]] == [1] * len(fault["edits"]), fault[
            "id"
        ]
        places = [(source.index(edit["old"]), edit) for edit in fault["edits"]]
        found.append(
            Mutant(fault["id"], "heads", tuple(Edit(at, at + len(e["old"]), e["new"]) for at, e in places))
        )
    return found


@pytest.fixture(scope="module")
def executor():
    with LocalExecutor() as running:
        yield running


def test_every_fault_still_applies():
    assert (
        sum(len(faults(decoy)) for decoy in HEADS.decoys) == sum(len(file["faults"]) for file in FILES) > 300
    )


@pytest.mark.full
@pytest.mark.parametrize(("decoy", "seed"), [(name, seed) for seed, name in enumerate(HEADS.decoys, 1)])
def test_a_correct_solution_raises_no_alarm_on_other_seeds(executor, decoy, seed):
    solution = {"heads.py": HEADS.decoys[decoy]["heads.py"].encode()}
    result = verify(HEADS, executor, Options(seed=seed), solution, decoy, student=True)
    assert [(found.name, found.reason) for found in result.properties if not found.passed] == []


@pytest.mark.full
@pytest.mark.parametrize("decoy", HEADS.decoys)
def test_every_single_fault_is_found(executor, decoy):
    assignment = dataclasses.replace(HEADS, files=HEADS.decoys[decoy])
    runner = runner_for(assignment, executor, Options(seed=7), assignment.suite)
    verdicts = Hunter(runner, validate(runner, repeats=0), import_error_kills=True).hunt_all(faults(decoy))
    assert [verdict.id for verdict in verdicts if not verdict.killed] == []

"""The built-in assignment through the engine, where torch is involved."""

import subprocess
import sys
from pathlib import Path

import pytest

from headcheck.course.assignment import load_assignment
from headcheck.course.stubs import stubs

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def heads():
    return load_assignment()


def test_a_students_suite_kills_the_graded_mutants(grade, heads):
    report = grade({"test_heads.py": (ROOT / "bench" / "class_suite.py").read_text()}, assignment=heads)
    assert (report.dropped, len(report.killed), report["passed"]) == ({}, 17, True)


def test_blocks_and_strategies_are_allowed_and_initial_weights_are_not_checked(grade, heads):
    suite = """
        import copy, io, torch, heads
        from hypothesis import given, settings
        from headcheck.impl import BertConfig, BertEncoder
        from headcheck.properties.strategies import hidden_batches

        def model(): return heads.SequenceClassifier(BertEncoder(BertConfig(9, 4, 8, 2, 1, 8)), 8, 2, rng=1)

        @settings(max_examples=20)
        @given(hidden_batches())
        def test_last(batch):
            h, mask = batch
            for row, real, pooled in zip(h, mask, heads.pool(h, mask, "last")):
                assert torch.equal(pooled, row[real][-1])

        def test_copies():
            torch.save(copy.deepcopy(model()), file := io.BytesIO())
            assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).n_classes == 2

        def test_initial_bias(): assert not model().classifier.bias.any()
    """
    report = grade({"test_heads.py": suite}, assignment=heads, hints="witness")
    assert (report.dropped.keys(), report.killed) == ({"test_initial_bias"}, {"s01"})
    assert all("import heads" in m["witness"]["counterexample"] for m in report["mutants"][1:])

    pasted = {f"test_{m['id']}.py": m["witness"]["counterexample"] for m in report["mutants"][1:]}
    pasted = {name: "def test_it():\n    " + code.replace("\n", "\n    ") for name, code in pasted.items()}
    again = grade(pasted, assignment=heads)
    assert (again.dropped, again.killed >= {m["id"] for m in report["mutants"][1:]}) == ({}, True)


@pytest.mark.parametrize("line", ["from headcheck.impl.heads import *", "from headcheck.impl import heads"])
def test_the_reference_cannot_be_handed_in_or_used_as_an_oracle(check, heads, line):
    report = check(
        {"heads.py": line, "test_heads.py": f"{line}\ndef test_a(): assert dir()"}, assignment=heads
    )
    assert report["verify"]["problem"].startswith("heads.py:1 imports headcheck.impl.heads")
    assert report["mutate"]["problem"].startswith("test_heads.py:1 imports headcheck.impl.heads")


@pytest.mark.parametrize(
    ("line", "refusal"),
    [
        ("from headcheck.impl.fast import pool", "imports headcheck.impl.fast"),
        ("import headcheck.impl as i; open(i.__path__[0] + '/fast/plain.py')", "is not for student code"),
    ],
)
def test_nor_can_the_fast_pool(check, heads, line, refusal):
    report = check(
        {"heads.py": line, "test_heads.py": f"{line}\ndef test_a(): assert dir()"}, assignment=heads
    )
    assert (report["verify"]["score"], report["mutate"]["score"]) == (0, 0)
    assert refusal in str(report["verify"])
    assert refusal in str(report["mutate"])


def test_stubs_show_as_not_written_and_earn_nothing(check, heads):
    begun = stubs(heads.reference, heads.public) + "\nbegun = True\n"
    files = {"heads.py": begun, "test_heads.py": heads.example.read_text()}
    report = check(files, assignment=heads)
    assert report["verify"]["score"] == 0
    assert all(found["unwritten"] for found in report["verify"]["properties"] if found["status"] == "failed")
    assert [test["valid"] for test in report["mutate"]["tests"]] == [True]


def test_plain_pytest_runs_the_properties_on_a_mutant():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "properties",
        "-k",
        "test_pool_worked",
        "--headcheck-impl",
        "s01",
    ]
    done = subprocess.run([*command, "-p", "no:cacheprovider"], cwd=ROOT, capture_output=True, text=True)
    assert "1 failed" in done.stdout

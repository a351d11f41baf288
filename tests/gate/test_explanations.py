"""A survivor gets a kind only where the recorded calls show it, and the evidence says where to look."""

import math

import numpy as np
import pytest

from headcheck.gate.explaining.calls import Call
from headcheck.gate.explaining.differences import differences
from headcheck.gate.explaining.explain import compare
from headcheck.gate.explaining.observations import MAX_NUMBERS, Observation


def leaves(value):
    return Observation({"result": value}).leaves


def calls(*results, **fields):
    usual = {"shown": "f(1)", "given": "x"} | fields
    sent = [Call(**usual, result=leaves(result)).to_json() for result in results]
    return {"test": [Call.from_json(text) for text in sent]}


def finding(original, mutant, **fields):
    return compare(calls(original, **fields), calls(original, **fields), calls(mutant, **fields))


def test_a_difference_counts_only_where_the_original_repeats_itself():
    assert compare(calls(1, 2), calls(1, 2), calls(1, 3)).kind == "unnoticed"
    assert compare(calls(1, 2), calls(1, 2), calls(1, 2)).kind == "indistinct"
    assert compare(calls(1, 2), calls(1, 4), calls(1, 3)).kind is None


def test_sameness_needs_every_call_seen_whole():
    assert compare(calls(1), calls(1), calls(1, 1)).kind is None
    assert compare(calls(1), calls(1), calls(1, given="y")).kind is None
    assert finding(1, 1, whole=False).kind is None
    assert finding(None, None).kind is None


SINGLE = np.array([0.1, 0.7], dtype=np.float32)


@pytest.mark.parametrize(
    ("original", "mutant", "evidence"),
    [
        (2.0, 32.0, "returned 32.0, where the original returned 2.0"),
        ({"a": [1, 2]}, {"a": [1, 3]}, "result['a'][1] is 3, not 2"),
        ([1], [1, 1], "returned a list of 2, where the original returned a list of 1"),
        (1, 1.0, "returned 1.0, where the original returned 1"),
        ([1], (1,), "result has type tuple, not list"),
        (1.5, None, "returned None, where the original returned 1.5"),
        (1.0, 1.0000001, "returned 1.0000001, where the original returned 1.0"),
        (np.eye(2), 3 * np.eye(2), "result[0, 0] is 3, not 1 (2 of 4 values differ, by up to 2)"),
        (np.ones(2), np.array([1, math.nan]), "result[1] is nan, not 1 (1 of 2 values differs)"),
        (np.ones(2), np.ones((2, 1)), "result has shape [2, 1], not [2]"),
        (SINGLE, SINGLE.astype(float), "result has dtype float64, not float32"),
        (np.float32([-1e9, 0.5]), np.float32([-1e9, 0.6]), "result[1] is 0.6, not 0.5"),
        (np.array([10**9]), np.array([10**9 + 1]), "result[0] is 1000000001, not 1000000000"),
        (
            "a" * 500 + "b",
            "a" * 500 + "c",
            f"returned ...{'a' * 20}c', where the original returned ...{'a' * 20}b'",
        ),
    ],
)
def test_the_evidence_says_where_and_how_large(original, mutant, evidence):
    found = finding(original, mutant)
    assert found.kind == "unnoticed"
    gap = " " if evidence.startswith("returned") else ": "
    assert found.evidence.startswith(f"in test, f(1){gap}{evidence}")


@pytest.mark.parametrize(
    ("original", "mutant", "precision"),
    [
        (0.3, 0.1 + 0.2, "float64"),
        (0.0, 1e-16, "float64"),
        (SINGLE, np.nextafter(SINGLE, 1), "float32"),
        (1e6 * SINGLE, np.nextafter(1e6 * SINGLE, 1), "float32"),
        (float(SINGLE[1]), float(np.nextafter(SINGLE, 1)[1]), "float32"),  # as `.item()` gives them
    ],
)
def test_rounding_is_no_difference(original, mutant, precision):
    found = finding(original, mutant)
    assert found.kind == "indistinct"
    assert "beyond rounding" in found.evidence and precision in found.evidence


def test_the_inputs_limit_the_precision_of_the_result():
    assert finding(1.0, 1.0000001, precision="float32").kind == "indistinct"


def test_floats_too_many_to_compare_are_called_neither_same_nor_different():
    large = np.ones(MAX_NUMBERS + 1)
    assert finding(large, large + 1e-15).kind is None
    assert finding(large, large.copy()).kind == "indistinct"


def test_nan_equals_nan_and_a_set_has_no_order():
    assert list(differences(leaves([math.nan, {0, 8}]), leaves([-math.nan, {8, 0}]))) == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("body", "call", "kind"),
    [
        ("a.append(-1.5)", "f([])", "unnoticed"),
        ("a.write_text('%s' % -1.5)", "f(tmp_path / 'out')", "unnoticed"),
        ("print(-1.5)", "f(0)", None),
        ("yield -1.5", "list(f(0))", None),
        ("return lambda: -1.5", "f(0)", None),
        ("import time; return time.time(), -1.5", "f(0)", None),
        ("return abs(-1.5)", "f(tmp_path)", "indistinct"),
    ],
)
def test_kinds_of_real_survivors(calc, body, call, kind):
    calc.write(
        {
            "calc.py": f"def f(a):\n    {body}\n",
            "test_add.py": f"from calc import f\ndef test(tmp_path): {call}",
        }
    )
    entry = calc.mutants("test_add.py")[body.replace("-", "+")]
    assert (entry["status"], entry["kind"]) == ("survived", kind)


@pytest.mark.full
def test_tensors_are_compared_by_value_and_by_gradient(calc):
    source = "import torch\n@torch.no_grad()\ndef f(x):\n    return x.sum(dim=1)\n"
    test = "import torch\nfrom calc import f\ndef test(): f(torch.eye(2, requires_grad=True))"
    report = calc.write({"calc.py": source, "test_add.py": test}).report(
        "test_add.py", "--operators", "tensor"
    )
    kinds = {(entry["operator"], entry["replacement"]): entry["kind"] for entry in report["mutants"]}
    assert kinds["tensor.no-grad", ""] == kinds["tensor.aggregate", "mean"] == "unnoticed"
    assert kinds["tensor.axis", "0"] == "indistinct"

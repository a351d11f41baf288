"""A survivor gets a kind only where the recorded calls show it, and the evidence says where to look."""

import math

import numpy as np
import pytest

from headcheck.gate.explaining.calls import RecordedCall
from headcheck.gate.explaining.differences import differences
from headcheck.gate.explaining.explain import RecordedCalls, compare
from headcheck.gate.explaining.observations import MAX_NUMBERS, Observation


def leaves(value):
    return Observation({"result": value}).leaves


def calls(*results, complete=True, **fields):
    usual = {"shown": "f(1)", "given": {"a": "x"}} | fields
    sent = [RecordedCall(**usual, result=leaves(result)).to_json() for result in results]
    return RecordedCalls({"test": [RecordedCall.from_json(text) for text in sent]}, complete)


def kind(original, mutant, again=None):
    found = compare(original, mutant, lambda: again or original)
    assert found.evidence
    return found.kind


def finding(original, mutant, **fields):
    return compare(calls(original, **fields), calls(mutant, **fields), lambda: calls(original, **fields))


def test_a_difference_counts_only_where_the_original_repeats_itself():
    assert kind(calls(1, 2), calls(1, 3)) == "unnoticed"
    assert kind(calls(1, 2), calls(1, 2)) == "indistinct"
    assert kind(calls(1, 2), calls(1, 3), again=calls(1, 4)) is None


def test_sameness_needs_every_call_seen_whole():
    assert kind(calls(1), calls(1, 1)) is None
    assert kind(calls(1), calls(1, given={"a": "y"})) is None
    assert kind(calls(1, complete=False), calls(1)) is None
    assert finding(1, 1, whole=False).kind is None
    assert finding(None, None).kind is None


def test_only_the_first_calls_are_compared_unless_one_mutant_is_asked_for(calc):
    source = "def f(a):\n    return 1000 if a < 400 else -a\n"
    test = "from calc import f\ndef test():\n    for a in range(500):\n        assert f(a) is not None\n"
    found = calc.write({"calc.py": source, "test_add.py": test}).mutants("test_add.py")
    early, late = found["return 1001 if a < 400 else -a"], found["return 1000 if a < 400 else +a"]
    assert "f(0) returned 1001" in early["evidence"]
    assert late["kind"] is None and "calls showed no difference; --only" in calc.out
    (late,) = calc.report("test_add.py", "--only", late["id"])["mutants"]
    assert "f(400) returned 400" in late["evidence"]


AWKWARD = '''
class Base:
  def f(self, n): return n
class A(Base):
  __step = 2
  def f(self, n, *rest, by=3, **named):
    """Two
    lines."""
    text = """a
    b"""
    return super().f(n) * by + self.__step + len(text) + (self.f(n - 1) if n else 0)
'''


def test_the_recorder_leaves_a_function_as_it_is_and_a_test_that_it_breaks_costs_no_evidence(calc):
    tests = """
        import inspect, calc
        def test_source():
            assert calc.A().f(0) is not None and "super" in inspect.getsource(calc.A.f).splitlines()[-1]
        def test_call():
            assert calc.A().f(1) is not None
    """
    found = calc.write({"calc.py": AWKWARD, "test_add.py": tests}).mutants("test_add.py")
    default = found["def f(self, n, *rest, by=4, **named):"]
    assert default["evidence"].endswith("f(<A>, 1) returned 22, where the original returned 21")
    assert (found["__step = 3"]["kind"], found["__step = 3"]["evidence"]) == (
        None,
        "it lies outside any function",
    )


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
        ("print(-1.5)", "f(0)", "unnoticed"),
        ("global last; last = -1.5", "f(0)", "unnoticed"),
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

"""A survivor gets a kind only where the recorded calls show it."""

import pytest

from headcheck.generated.explain import compare


def calls(*results, **fields):
    usual = {"given": "x", "left": "x", "seen": True, "silent": False, "call": "f(1)"} | fields
    return {"test": [usual | {"gave": result, "said": f"returned {result}"} for result in results]}


def test_a_difference_counts_only_where_the_reference_repeats_itself():
    assert compare(calls(1, 2), calls(1, 2), calls(1, 3))[0] == "unnoticed"
    assert compare(calls(1, 2), calls(1, 2), calls(1, 2))[0] == "indistinct"
    assert compare(calls(1, 2), calls(1, 4), calls(1, 3))[0] is None


def test_sameness_needs_every_call_seen_whole():
    assert compare(calls(1), calls(1), calls(1, 1))[0] is None
    assert compare(calls(1), calls(1), calls(1, given="y"))[0] is None
    assert compare(calls(1, seen=False), calls(1), calls(1))[0] is None
    assert compare(calls(1, silent=True), calls(1), calls(1))[0] is None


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

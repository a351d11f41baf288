"""The assertion helpers fail when they should, and their counterexamples fail for the same reason."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

from headcheck.properties import case as case_module
from headcheck.properties.case import Broken, Case, for_all
from headcheck.properties.literals import literal
from headcheck.properties.strategies import as_array
from headcheck.properties.tolerances import Tolerance, mean_of, rounding


def throw(error):
    def function(x):
        raise error

    return function


def same(x):
    return x


def double_in_place(x):
    x *= 2


def check_unchanged(case):
    case.run("heads.f(x)")
    case.unchanged("x")


def check_close(case):
    case.close("heads.f(x)", [1.0, 1.0], Tolerance(atol=0.1))


# A check, a function that passes it, one that does not, and what is then shown as actual.
CHECKS = {
    "far": (check_close, lambda x: x + 0.09, lambda x: x + 0.125, "[1.125, 1.125]"),
    "NaN": (check_close, same, lambda x: x * math.nan, "[np.nan, np.nan]"),
    "broadcast": (check_close, same, lambda x: x[:1], "[1.0] of shape (1,), not (2,)"),
    "raises": (check_close, same, throw(KeyError("W")), "raised KeyError: 'W'"),
    "None": (check_close, same, lambda x: None, "raised TypeError: None is not a number"),
    "agree": (lambda case: case.agree("heads.f(x)", "x"), same, lambda x: -x, "[-1.0, -1.0]"),
    "equal": (lambda case: case.equal("heads.f(x)", 2), len, lambda x: "2", "'2'"),
    "equal array": (lambda case: case.equal("heads.f(x)", 2), len, same, "torch.tensor([1.0, 1.0]"),
    "holds": (lambda case: case.holds("heads.f(x) > 1", "two"), len, lambda x: 0, "not so"),
    "run": (lambda case: case.run("y = x", "heads.f(y)"), same, throw(OSError("full")), "raised OSError"),
    "accepted": (lambda case: case.refuses("heads.f(x)"), throw(ValueError()), same, "no error"),
    "other error": (
        lambda case: case.refuses("heads.f(x)"),
        throw(ValueError()),
        throw(KeyError()),
        "raised",
    ),
    "accepts": (lambda case: case.accepts("heads.f(x)"), throw(ValueError()), throw(KeyError()), "raised"),
    "changed": (check_unchanged, same, double_in_place, "[2.0, 2.0]"),
}


def attempt(check, function):
    with Case(SimpleNamespace(f=function), x=torch.ones(2), unused=[7]) as case:
        check(case)


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_and_its_counterexample_tell_right_from_wrong(name, monkeypatch):
    check, right, wrong, actual = CHECKS[name]
    attempt(check, right)
    with pytest.raises(Broken) as caught:
        attempt(check, wrong)
    broken = caught.value
    assert broken.actual.startswith(actual)
    assert broken.expected and broken.expected in str(broken)
    assert "x = torch.tensor([1.0, 1.0], dtype=torch.float32)" in broken.counterexample
    assert "unused" not in broken.counterexample

    monkeypatch.setitem(sys.modules, "heads", SimpleNamespace(f=wrong))
    with pytest.raises((AssertionError, KeyError, OSError, RuntimeError, TypeError)):
        exec(broken.counterexample, {})
    monkeypatch.setitem(sys.modules, "heads", SimpleNamespace(f=same if name == "accepts" else right))
    exec(broken.counterexample, {})


@pytest.mark.parametrize("name", CHECKS)
def test_a_stub_is_not_a_failure(name):
    with pytest.raises(NotImplementedError):
        attempt(CHECKS[name][0], throw(NotImplementedError()))


def test_a_written_function_that_refuses_with_not_implemented_is_broken():
    def check(case):
        case.refuses("heads.f(x)", valid="heads.f(None)")

    with pytest.raises(NotImplementedError):
        attempt(check, throw(NotImplementedError()))
    with pytest.raises(Broken, match="raised NotImplementedError"):
        attempt(check, lambda x: x is None or throw(NotImplementedError())(x))


def test_a_result_that_trips_the_property_itself_is_reported():
    with pytest.raises(Broken) as caught:
        attempt(lambda case: case.run("y = heads.f(x)") or case.value("y").shape, lambda x: None)
    assert "y = heads.f(x)" in caught.value.counterexample
    assert "AttributeError" in caught.value.actual


def test_nothing_is_formatted_until_it_is_read(monkeypatch):
    monkeypatch.setattr(case_module, "literal", throw(LookupError()))
    with pytest.raises(Broken) as caught:
        attempt(check_close, lambda x: -x)
    with pytest.raises(LookupError):
        _ = caught.value.counterexample


def test_a_case_leaves_no_trace():
    state = torch.get_rng_state()
    with pytest.raises(Broken), Case(None) as case:
        folder = case.make_folder()
        case.run("(tmp / 'file').touch()", "torch.rand(3)", "torch.set_grad_enabled(False)", "1 / 0")
    assert not folder.exists()
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)


def test_for_all_runs_corners_in_order_then_a_share_of_the_profile():
    seen = []
    for_all(st.integers(0, 10**9), -1, -2, share=0.1)(lambda value: seen.append(value))()
    assert seen[:2] == [-1, -2]
    assert len(seen) == 2 + max(1, round(settings().max_examples / 10))


def test_for_all_raises_one_failure_with_the_shrunk_input():
    @for_all(st.integers(0, 1000))
    def check(n):
        with Case(None, n=n) as case:
            case.holds("n < 5", "a small number")

    with pytest.raises(Broken) as caught:
        check()
    assert "n = 5\n" in caught.value.counterexample


VALUES = [0.1, -0.0, 1 / 3, 6e4, 1e-7, math.nan, -math.inf]


@pytest.mark.parametrize(
    "value",
    [
        *(
            torch.tensor([VALUES], dtype=d)
            for d in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        ),
        *(np.array(VALUES, dtype=d) for d in (np.float16, np.float32, np.float64)),
        np.array([[1, -100]], dtype=np.int32),
        np.array([], dtype=np.int64),
        torch.tensor([True, False]),
        torch.tensor(5e-324, dtype=torch.float64),
        np.float32(0.1),
    ],
)
def test_a_literal_gives_back_the_same_bits(value):
    copy = eval(literal(value), {"np": np, "torch": torch})
    assert (type(copy), copy.dtype, copy.shape) == (type(value), value.dtype, value.shape)
    assert repr(as_array(copy).tolist()) == repr(as_array(value).tolist())


def test_a_literal_keeps_containers_and_text():
    value = {"a": [(1,), (), None, 'say "é"\n'], "b": (math.inf, True, torch.float16)}
    assert eval(literal(value), {"np": np, "torch": torch}) == value


def test_tolerances_follow_dtype_and_size():
    assert rounding(torch.float64, 4).atol < 1e-13 < rounding(torch.float32, 4).atol < 1e-5
    assert rounding(torch.float32, 4).atol < rounding(torch.float32, 400).atol


def test_the_mean_tolerance_allows_one_rounding_but_not_two():
    h = (1 + torch.rand(7, 256, generator=torch.Generator().manual_seed(0))).bfloat16()
    exact, tolerance = as_array(h).mean(axis=0), mean_of(torch.bfloat16, 7, 2.0)
    assert np.allclose(as_array(h.float().mean(dim=0).bfloat16()), exact, *tolerance)
    assert not np.allclose(as_array(h.sum(dim=0) / 7), exact, *tolerance)

"""Every path of the fast pool holds the pooling properties, and is right at the kernel's seams."""

import importlib.util
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck

from headcheck.impl import fast
from headcheck.impl.fast import cpu, dispatch
from headcheck.oracles import pooling as oracle
from headcheck.properties.profiles import PROFILES
from headcheck.properties.strategies import DTYPES, as_array, hidden_batches
from headcheck.properties.tolerances import largest, mean_of

heads = ModuleType("heads")
heads.pool = fast.pool


def assert_close(actual, expected, rtol, atol):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol, atol)


def properties():
    """A private copy, whose `heads` is ours."""
    spec = importlib.util.find_spec("headcheck.properties.heads.test_pooling")
    module, before = importlib.util.module_from_spec(spec), hypothesis.settings.get_current_profile_name()
    examples = min(PROFILES["default"], hypothesis.settings().max_examples)
    hypothesis.settings.register_profile("fast", max_examples=examples, derandomize=True, deadline=None)
    hypothesis.settings.load_profile("fast")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "heads", heads)
        spec.loader.exec_module(module)
    hypothesis.settings.load_profile(before)
    return {name: test for name, test in vars(module).items() if name.startswith("test_pool_")}


PROPERTIES = properties()


@pytest.fixture(params=["kernel", "threads", "plain"])
def path(request, monkeypatch):
    # OpenMP's threads end with the thread that started them, so this process stays safe to fork.
    with ThreadPoolExecutor(1) as worker:
        if request.param == "threads":
            run = cpu._parallel_for
            monkeypatch.setattr(cpu, "_parallel_for", lambda *call: worker.submit(run, *call).result())
            monkeypatch.setattr(cpu, "THREAD_BYTES", 1)  # the smallest row is cut into parts
            monkeypatch.setattr(cpu, "HUGE_BYTES", 1)
        elif request.param == "plain":
            monkeypatch.setattr(dispatch, "_cpu", lambda: None)
        yield request.param


def test_the_properties_were_found():
    assert len(PROPERTIES) >= 18


@pytest.mark.parametrize("name", PROPERTIES)
def test_property(path, name):
    PROPERTIES[name]()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_seams(path, dtype):
    """Around a vector, an unrolled loop and six streams."""
    generator = torch.Generator().manual_seed(0)
    widths = [(2, 11, width) for width in (1, 7, 15, 16, 17, 31, 33, 64, 65, 4099)]
    lengths = [(2, length, 3) for length in (5, 6, 7, 13, 2049)]
    for rows, length, width in [*widths, *lengths, (130, 2, 5), (1, 40, 4099)]:
        mask = torch.rand(rows, length, generator=generator) < 0.7
        mask[0], mask[:, length // 2] = True, True
        # A window of a larger tensor, so that a read outside the real tokens meets NaN.
        h = torch.full((rows + 1, length + 2, width + 2), math.nan, dtype=dtype)[1:, 1:-1, 1:-1]
        h[mask] = torch.rand(int(mask.sum()), width, generator=generator).mul(3).sub(1).to(dtype)
        for how in oracle.POOLS:
            expected = oracle.pool(as_array(h), mask.numpy(), how)
            actual = fast.pool(h.requires_grad_(), mask.long().T.contiguous().T, how)
            assert_close(as_array(actual), expected, *mean_of(dtype, length, 2))
            upstream = torch.rand(width, rows, generator=generator).to(dtype).T
            expected = oracle.pool_grad(as_array(h), mask.numpy(), how, as_array(upstream))
            gradient = as_array(torch.autograd.grad(actual, h, upstream)[0])
            assert_close(gradient, expected, *mean_of(dtype, 1, 0.5))


@pytest.mark.parametrize("how", oracle.POOLS)
@hypothesis.settings(
    max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@hypothesis.given(batch=hidden_batches())
def test_packed_and_transposed_rows_pool_as_padded_ones(path, how, batch):
    h, mask = batch.h.detach().requires_grad_(), torch.as_tensor(batch.mask)
    offsets = [0, *mask.sum(dim=1).cumsum(0).tolist()]
    expected = oracle.pool_packed(as_array(h[mask]), offsets, how)
    np.testing.assert_array_equal(expected, oracle.pool(as_array(h), mask.numpy(), how))
    tolerance = mean_of(h.dtype, h.shape[1], largest(as_array(h[mask])))
    upstream = torch.linspace(-1, 1, expected.size).view(expected.shape).to(h.dtype)
    wanted = oracle.pool_grad(as_array(h), mask.numpy(), how, as_array(upstream))
    for pooled in (fast.pool_packed(h[mask], offsets, how), fast.pool(h.mT.contiguous().mT, mask, how)):
        assert pooled.dtype == h.dtype
        assert_close(as_array(pooled), expected, *tolerance)
        gradient = as_array(torch.autograd.grad(pooled, h, upstream)[0])
        assert_close(gradient, wanted, *mean_of(h.dtype, 1, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shifts", [[0], [0, 1], [0, 1, 0], [0, 1, 1], [0, 2**15], [0, 77, 3001]], ids=str)
def test_the_kernel_widens_and_rounds_every_half_precision_number_as_torch_does(dtype, shifts):
    """Neighbours make every tie, and a miss on each side of it. Subnormals and NaN are among them."""
    numbers = torch.arange(2**16).to(torch.int16).view(dtype)
    tokens = [numbers.roll(shift) for shift in shifts]
    expected = (sum(token.float() for token in tokens) / len(tokens)).to(dtype)
    actual = fast.pool(torch.stack(tokens)[None], None, "mean")[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_long_half_precision_sum_neither_stalls_nor_overflows(path, dtype):
    h = torch.full((2, 3000, 40), 96.0, dtype=dtype)
    assert fast.pool(h, None, "mean").unique().tolist() == [96]


@pytest.mark.parametrize("path", ["threads"], indirect=True)
def test_the_number_of_threads_changes_no_bit(path, monkeypatch):
    h = torch.randn(3, 200, 40, generator=torch.Generator().manual_seed(0))
    threaded = fast.pool(h, None, "mean")
    run = cpu._parallel_for
    monkeypatch.setattr(cpu, "_parallel_for", lambda begin, end, _, *rest: run(begin, end, end, *rest))
    assert torch.equal(fast.pool(h, None, "mean"), threaded)


def test_the_gradient_counts_more_tokens_than_float16_can(path):
    # Two rows, as torch divides by a single number in float32 whatever its dtype.
    h = torch.ones(2, 2**16, 1, dtype=torch.float16, requires_grad=True)
    fast.pool(h, None, "mean").sum().backward()
    assert (h.grad == 2**-16).all()


def test_an_empty_row_has_a_nan_mean_if_it_is_trusted(path):
    assert fast.pool(torch.ones(1, 1, 1), [[0]], "mean", check=False).isnan()

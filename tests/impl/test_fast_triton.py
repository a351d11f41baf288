"""What the Triton kernels compute and touch, through the interpreter. The properties are in tests/gpu."""

from collections import Counter

import pytest
import torch

from headcheck.impl import fast

from .exact_means import check, spaced, states
from .without_a_card import addresses, cut_small, op, watched

# In parts of four and tiles of two: a gap, a late start, an empty part, an early end and a short last part.
MASK = torch.tensor(
    [[1, 0, 1, 1, 0, 1, 1, 1, 1], [0, 1, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 0, 0, 1]]
).bool()


@pytest.fixture
def launches():
    with watched() as seen:
        yield seen


def test_real_tokens_are_read_once_and_each_result_is_written_once(launches, monkeypatch):
    cut_small(monkeypatch, block_t=2, block_d=2, span=4)
    h = spaced(states(MASK, 3))
    check(h, spaced(MASK))

    assert [launch.grid for launch in launches] == [(18,), (6,), (30,)]
    forward = {"num_warps": 8, "maxnreg": 80}
    assert [launch.options for launch in launches] == [forward, forward, {"num_warps": 8}]
    in_h = set(addresses(h).flat)
    assert Counter(a for a in launches[0].read if a in in_h) == Counter(addresses(h)[MASK].flat)
    for launch, results in zip(launches, (2, 2, 1), strict=True):
        assert sorted(launch.written) == sorted(
            a for t in launch.tensors[-results:] for a in addresses(t).flat
        )
    # For each strip: 27 flags to find the stretches, and only the 12 inside them again.
    flags = set(addresses(launches[0].tensors[1]).flat)
    assert sum(address in flags for address in launches[0].read) == 2 * (27 + 12)
    # Each of the 9 parts takes a load and two stores, and each of the 8 tiles with a real token two loads.
    assert launches[0].steps == 2 * (9 * 3 + 8 * 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_sums_keep_their_precision_between_launches(dtype, launches, monkeypatch):
    cut_small(monkeypatch, block_t=2, block_d=2, span=2)
    big = 2.0**40 if dtype == torch.float64 else 4096.0
    h = torch.tensor([big, 1, 1, -big, 1], dtype=dtype).reshape(1, 5, 1)
    check(h, torch.ones(1, 5, dtype=torch.bool))
    assert len(launches) == 4


def test_a_row_that_fits_one_part_takes_one_launch(launches):
    mask = (torch.arange(16) % 3 > 0).long()[None]
    check(states(mask, 2), mask)
    assert [launch.grid for launch in launches] == [(1,), (1,)]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((64, 512, 768, 2), (128, 128, 6, 512)),
        ((11, 512, 768, 4), (128, 64, 12, 512)),  # 132 programs
        ((131, 512, 1, 4), (128, 64, 1, 128)),
        ((66, 513, 1, 4), (128, 64, 1, 512)),
        ((1, 8192, 1024, 2), (128, 128, 8, 128)),
        ((2, 32, 257, 4), (32, 256, 2, 32)),
        ((2, 33, 64, 8), (64, 64, 1, 64)),
        ((2, 1, 513, 4), (16, 512, 2, 16)),
    ],
)
def test_the_geometry(shape, expected):
    assert repr(op.geometry(*shape)) == repr(op.Geometry(*expected))


def test_an_empty_row_has_a_nan_mean_and_no_gradient(launches):
    h = torch.ones(2, 1, 1, requires_grad=True)
    mean = op.masked_mean(h, torch.tensor([[False], [True]]))
    mean.sum().backward()
    assert mean[0].isnan() and mean[1] == 1
    assert h.grad.flatten().tolist() == [0, 1]


@pytest.mark.parametrize("shape", [(0, 2, 3), (1, 0, 3), (1, 2, 0)])
def test_a_size_may_be_zero(shape, launches):
    h = torch.ones(shape, requires_grad=True)
    mean = op.masked_mean(h, torch.ones(shape[:2], dtype=torch.bool))
    mean.sum().backward()
    assert mean.shape == (shape[0], shape[2]) and mean.isnan().all() and h.grad.shape == shape


def test_the_gradient_has_a_gradient(launches):
    h, upstream = torch.ones(1, 3, 1, requires_grad=True), torch.ones(1, 1, requires_grad=True)
    mean = op.masked_mean(h, torch.tensor([[True, False, True]]))
    (grad,) = torch.autograd.grad(mean, h, upstream, create_graph=True)
    grad.backward(torch.tensor([[[2.0], [9.0], [4.0]]]))
    assert upstream.grad.tolist() == [[3]]


def test_the_fake_results_are_like_the_real_ones(launches):
    def layouts(device):
        h, mask = torch.ones(1, 2, 3, dtype=torch.half, device=device), torch.ones(1, 2, device=device).bool()
        mean, counts = torch.ops.headcheck.masked_mean(h, mask)
        grad = torch.ops.headcheck.masked_mean_backward(mean, mask, counts)
        return [(result.shape, result.stride(), result.dtype) for result in (mean, counts, grad)]

    assert layouts("meta") == layouts("cpu")


def test_the_kernels_run_on_the_tensors_own_card(launches, monkeypatch):
    entered = []
    monkeypatch.setattr(torch.cuda, "device_of", lambda t: entered.append(t.shape) or torch.cuda.device(-1))
    op.masked_mean(torch.ones(1, 2, 3, requires_grad=True), torch.ones(1, 2).bool()).sum().backward()
    assert entered == [(1, 2, 3), (1, 3)]


def test_pool_uses_the_kernel_only_when_asked_and_for_the_mean(launches):
    h, mask = torch.tensor([[[2.0], [4.0]]]), torch.ones(1, 2, dtype=torch.int64)
    assert (fast.pool(h, mask, "mean"), fast.pool(h, mask, "last", triton=True), launches) == (3, 4, [])
    for given, check_it in ((mask, False), (mask, True), (mask.float(), False)):
        assert fast.pool(h, given, "mean", check=check_it, triton=True) == 3
    assert [launch.tensors[1].dtype for launch in launches] == [torch.int64, torch.bool, torch.bool]
    with pytest.raises(ValueError, match="real token"):
        fast.pool(h, 0 * mask, "mean", triton=True)
    assert fast.pool(h, mask == 0, "mean", check=False, triton=True).isnan()


def test_what_the_kernels_cannot_take_is_refused():
    h, mask = torch.ones(2, 3, 4), torch.ones(2, 3, dtype=torch.bool)
    longest = torch.empty(1, 2**31, 1, device="meta")
    for wrong in (h[0], h[None], h.long(), longest):
        with pytest.raises(ValueError, match="h must be"):
            op.masked_mean(wrong, mask)
    for flags in (mask.float(), mask.T, mask[0], mask.to("meta")):
        with pytest.raises(ValueError, match="mask must be"):
            op.masked_mean(h, flags)
    assert op.masked_mean(longest[:, 1:], longest[:, 1:, 0].bool()).shape == (1, 1)
    with pytest.raises(ValueError, match="CUDA device"):
        op.masked_mean(h, mask)

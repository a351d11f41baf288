"""What the Triton kernels compute and touch, through the interpreter. The properties are in tests/gpu."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from headcheck.impl import fast

from .exact_means import addresses, check, on_triton, packed, spaced, states
from .without_a_card import cut_small, gpu, watched

op = pytest.importorskip("headcheck.impl.fast.op")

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
    ("length", "itemsize", "expected"),
    [(512, 2, (128, 128)), (8192, 4, (128, 64)), (32, 4, (32, 256)), (33, 8, (64, 64)), (1, 4, (16, 512))],
)
def test_the_tiles(length, itemsize, expected):
    assert repr(gpu.tile(length, itemsize)) == repr(gpu.Tile(*expected))


@pytest.mark.parametrize(("length", "grids"), [(512, [(1,)]), (513, [(2,), (1,)])])
def test_a_long_row_is_cut_into_parts(launches, length, grids):
    assert on_triton(torch.ones(1, length, 1), torch.arange(length)[None] == length - 1) == 1
    assert [launch.grid for launch in launches] == grids


def test_packed_rows_are_read_and_written_once(launches, monkeypatch):
    cut_small(monkeypatch, block_t=2, block_d=2, span=2)
    h, offsets = (
        spaced(states(torch.ones(1, 12), 3)[0]).requires_grad_(),
        spaced(torch.tensor([0, 9, 10, 12])),
    )
    fast.pool_packed(h, offsets, "mean", triton=True).sum().backward()
    assert [launch.grid for launch in launches] == [(12,), (6,), (12,)] and launches[2].options == {
        "num_warps": 8
    }
    in_h = set(addresses(h).flat)
    assert sorted(a for a in launches[0].read if a in in_h) == sorted(in_h)
    assert sorted(launches[2].written) == sorted(addresses(launches[2].tensors[-1]).flat)
    # Each program loads two offsets and stores twice; the parts of the rows are 2, 3, 0, 1, 1 and 1 tiles.
    assert launches[0].steps == 2 * (6 * 4 + 8) and launches[2].steps == 2 * (6 * 5 + 8)
    check(states(MASK, 3), MASK, partial(packed, triton=True))


def test_packed_rows_get_the_tiles_of_their_mean_length(launches):
    h = torch.ones(34, 513, requires_grad=True)
    fast.pool_packed(h[:, :300], [0, 1, 34], "mean", triton=True).sum().backward()
    assert [launch.grid for launch in launches] == [(4,), (4,)]


def test_trusted_offsets_lead_to_no_memory_outside_the_states(launches):
    pooled = fast.pool_packed(torch.arange(4.0)[:, None], [-9, 2, 99], "mean", check=False, triton=True)
    assert pooled.tolist() == [[0.5], [2.5]]


@pytest.mark.parametrize("last", [0, 2, -1, 0.5])
def test_the_kernels_check_the_mask(launches, monkeypatch, last):
    cut_small(monkeypatch, block_t=2, block_d=2, span=4)
    h, mask = torch.arange(10.0).view(2, 5, 1), torch.tensor([[1, 1, 0, 0, 0], [0, last, last, 0, 0]])
    with pytest.raises(ValueError, match="0/1" if last else "real token"):
        on_triton(h, mask)
    assert launches[0].tensors[1] is mask
    assert launches[-1].tensors[-1].dtype == torch.int32 and launches[-1].tensors[-1][1] == (
        -1 if last else 0
    )
    assert launches[0].tensors[-1][1, 0] == (-1 if last else 0)
    if last:
        assert fast.pool(h, mask, "mean", check=False, triton=True)[1] == 6.5


def test_a_stray_value_is_not_outweighed_by_other_parts(launches, monkeypatch):
    cut_small(monkeypatch, block_t=2, block_d=2, span=4)
    with pytest.raises(ValueError, match="0/1"):
        on_triton(torch.ones(1, 8, 1), [[1, 1, 1, 1, 1, 1, 1, 2]])


def test_the_kernels_run_only_when_asked_for_and_only_for_a_mean(launches):
    h = torch.tensor([[2.0], [4.0]])
    assert fast.pool(h[None], None, "mean") == fast.pool_packed(h, [0, 2], "mean") == 3
    assert (
        fast.pool(h[None], None, "last", triton=True) == fast.pool_packed(h, [0, 2], "last", triton=True) == 4
    )
    assert launches == []


def test_forward_mode_gradients_take_plain_torch_and_the_bare_ops_refuse_them(launches, monkeypatch):
    h, mask = torch.ones(1, 2, 1), torch.tensor([[True, False]])
    assert torch.func.jvp(lambda h: on_triton(h, mask), (h,), (3 * h,))[1] == 3
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(on_triton(forward_ad.make_dual(h, 3 * h), mask)).tangent == 3
        with pytest.raises(NotImplementedError, match="forward-mode"):
            op.forward(h, mask)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            op.backward(h[0], mask, mask.sum(dim=1))
    assert launches == []


def test_a_compiler_gets_the_custom_op_only_when_it_is_asked_for(launches, monkeypatch):
    cut_small(monkeypatch, block_t=2, block_d=2, span=4)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    h, mask = states(MASK[:, :4], 1), MASK[:, :4]
    fast.pool(h[:2], mask[:2], "mean")
    assert launches == []
    check(h[:2], mask[:2].long())
    assert [launch.words for launch in launches] == [["trusted"], []]
    with pytest.raises(ValueError, match="real token"):
        on_triton(h, 0 * mask)
    assert fast.pool(h, 0 * mask, "mean", check=False, triton=True).isnan().all()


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


def test_what_the_kernels_cannot_take_is_refused(monkeypatch):
    h, mask = torch.ones(2, 3, 4), torch.ones(2, 3, dtype=torch.bool)
    with pytest.raises(ValueError, match="CUDA device"):
        on_triton(h, mask)
    monkeypatch.setattr(gpu, "_launch", lambda *arguments, **options: None)
    longest = torch.empty(1, 2**31, 1, device="meta")
    with pytest.raises(ValueError, match="positions"):
        gpu.masked_mean(longest, longest[:, :, 0], False)
    assert gpu.masked_mean(longest[:, 1:], longest[:, 1:, 0], False)[0].shape == (1, 1)

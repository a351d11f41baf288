"""The custom op as its users call it. Nothing here needs Hypothesis."""

from functools import partial
from itertools import product

import pytest
import torch

from headcheck.impl import fast
from headcheck.impl.fast.dispatch import DTYPES

from ..impl.exact_means import check, on_triton, packed, spaced, states
from .conftest import NEEDS_A_CARD

op = pytest.importorskip("headcheck.impl.fast.op")


def ragged(batch, length, device):
    """Rows padded on both sides by different amounts, with gaps, and each with a real token."""
    generator, position = torch.Generator().manual_seed(0), torch.arange(length)
    first, last = torch.randint(length, (2, batch, 1), generator=generator).sort(dim=0).values
    kept = torch.rand(batch, length, generator=generator) < 0.8
    return ((position == first) | (kept & (first < position) & (position <= last))).to(device)


def without_waiting(h, mask):
    return fast.pool(h, mask, "mean", check=False, triton=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_several_strips_and_tiles(dtype, device):
    mask = ragged(2, 140, device)
    check(states(mask, 144, dtype), mask, layout=torch.clone)
    check(states(mask, 144, dtype), mask, partial(packed, triton=True), layout=torch.clone)


def test_parts_of_several_tiles(device):
    mask = (torch.arange(700, device=device) % 5 > 0).long()[None]
    check(states(mask, 3), mask)


def test_any_strides(device):
    mask = ragged(2, 5, device)
    check(spaced(states(mask, 3)), spaced(mask))
    check(states(mask, 17)[:, :, 1:], mask)  # not aligned
    check(states(mask[:1], 3).expand(2, 5, 3), mask[:1].expand(2, 5))


@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_32_bits(axis, device):
    """The stride fits 32 bits and twice it does not. On the CPU, the 4 GiB are never touched."""
    mask, strides = torch.ones(3, 3, dtype=torch.bool, device=device), [9, 3, 1]
    strides[axis] = 2**30 + 16
    h = torch.empty_strided((3, 3, 3), strides, dtype=torch.float16, device=device)
    check(h.copy_(states(mask, 3)), mask)


def test_an_empty_row_spoils_only_itself(device):
    mask = torch.arange(200, device=device) < torch.tensor([[0], [150]], device=device)
    h = torch.ones(2, 200, 2, device=device, requires_grad=True)
    mean = without_waiting(h, mask)
    mean.backward(torch.full_like(mean, 150))
    assert mean[0].isnan().all() and (mean[1] == 1).all()
    assert torch.equal(h.grad, mask[:, :, None].expand_as(h).float())


def test_opcheck(device):
    mask = ragged(1, 3, device)
    h = torch.randn(1, 2, 3, device=device).mT.requires_grad_()
    mean, counts = op.forward(h.detach(), mask)
    for custom_op, arguments in (
        (op.forward, (h, mask)),
        (op.backward, (mean.requires_grad_(), mask, counts)),
    ):
        assert set(torch.library.opcheck(custom_op, arguments).values()) == {"SUCCESS"}


def test_it_compiles_to_one_graph_for_every_shape(device, monkeypatch):
    backend = "inductor" if device == "cuda" else "aot_eager"  # on the CPU, Inductor would build C++
    torch.compiler.reset()
    monkeypatch.setattr(torch._dynamo.config, "error_on_recompile", True)
    compiled = torch.compile(without_waiting, fullgraph=True, dynamic=True, backend=backend)
    for batch, length in ((2, 5), (3, 7)):
        mask = ragged(batch, length, device).long()
        check(states(mask, 4), mask, compiled, layout=torch.clone)


@NEEDS_A_CARD
class TestOnCuda:
    SHAPES = ((64, 512, 768), (1, 8192, 1024), (8, 1025, 2048), (70000, 3, 16), (2, 70000, 48), (33, 77, 300))

    @pytest.mark.parametrize(("shape", "dtype"), list(product(SHAPES, DTYPES)), ids=str)
    def test_real_sizes(self, shape, dtype):
        mask = ragged(*shape[:2], "cuda")
        check(states(mask, shape[2], dtype), mask.long(), layout=torch.clone)
        check(states(mask, shape[2], dtype), mask, packed, layout=torch.clone)

    @pytest.mark.parametrize(
        "dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16], ids=str
    )
    def test_the_kernel_checks_any_mask(self, dtype, monkeypatch):
        monkeypatch.delattr("headcheck.impl.fast.plain.pool")
        mask = ragged(5, 2500, "cuda").to(dtype)
        check(h := states(mask, 1100), mask, on_triton, torch.clone)
        mask[3] = 0
        with pytest.raises(ValueError, match="real token"):
            on_triton(h, mask)
        if dtype != torch.bool:
            mask[3, 2000] = 2
            with pytest.raises(ValueError, match="0/1"):
                on_triton(h, mask)

    def test_a_gradient_of_over_two_billion_elements(self):
        if torch.cuda.mem_get_info()[0] < 12 * 2**30:
            pytest.skip("needs 12 GiB of free memory")
        h = torch.ones(1, 1, 1, dtype=torch.float16, device="cuda").expand(5, 2**17, 2**12).requires_grad_()
        mask = (torch.arange(2**17, device="cuda") % 2**7 == 1).expand(5, -1)
        (grad,) = torch.autograd.grad(on_triton(h, mask).sum(), h)
        assert all(torch.equal(ends, mask.half() / 2**10) for ends in grad.aminmax(dim=2))

    def test_results_repeat_bit_for_bit(self):
        h, mask = torch.randn(4, 4096, 1024, device="cuda"), ragged(4, 4096, "cuda")
        first = on_triton(h, mask)
        assert all(torch.equal(on_triton(h, mask), first) for _ in range(20))

    def test_the_host_never_waits(self):
        h, mask = torch.randn(2, 600, 64, device="cuda", requires_grad=True), ragged(2, 600, "cuda").long()
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.autograd.grad(without_waiting(h, mask).sum(), h)
            with pytest.raises(RuntimeError, match="synchroniz"):  # so a wait would have been seen
                fast.pool(h, mask, "mean", triton=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def test_it_replays_in_a_cuda_graph(self):
        h, mask = torch.randn(2, 600, 64, device="cuda"), ragged(2, 600, "cuda")
        without_waiting(h, mask)  # compiles the kernels
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            mean = without_waiting(h, mask)
        h.normal_()
        mask.copy_(mask.flip(0))
        graph.replay()
        assert torch.equal(mean, without_waiting(h, mask))

"""The kernels compile for an H100, with no card, to the instructions that their speed depends on."""

import re

import pytest
import torch

from ..impl.without_a_card import compiled_for_sm_90, cut_small, gpu

op = pytest.importorskip("headcheck.impl.fast.op")

WIDE = r"global\.(?:v4\.b32|v2\.b64)"  # 16 bytes for each thread


@pytest.fixture
def compiled(tmp_path):
    with compiled_for_sm_90(tmp_path) as kernels:
        yield kernels


@pytest.mark.parametrize(
    ("dtype", "mask_dtype", "shape", "names"),
    [
        (torch.bfloat16, torch.int64, (64, 512, 768), ["add_up", "share_out"]),
        (torch.float32, torch.bool, (1, 8191, 1024), ["add_up", "add_up", "share_out"]),
        (torch.float16, torch.bool, (512, 32, 384), ["add_up", "share_out"]),
        (torch.float64, torch.bool, (64, 512, 768), ["add_up", "share_out"]),
    ],
    ids=["bfloat16", "float32-split", "float16-short", "float64"],
)
def test_tiles_move_16_bytes_at_a_time(dtype, mask_dtype, shape, names, compiled):
    mean, counts = op.forward(
        torch.empty(shape, dtype=dtype), mask := torch.empty(shape[:2], dtype=mask_dtype)
    )
    op.backward(mean, mask, counts)
    assert [kernel.name for kernel in compiled] == names
    for kernel in compiled:
        ptx, sass = kernel.asm["ptx"], kernel.asm["sass"]
        assert ".target sm_90" in ptx
        assert len(re.findall(rf"@%p\d+ {'ld' if kernel.name == 'add_up' else 'st'}\.{WIDE}", ptx)) >= 8
        assert not re.search(r"\b(atom|red)\.|div\.(full|approx)|cvt\.rz\.b?f16", ptx)
        assert not re.search(r"\b(LDL|STL)\b", sass), "registers spill"
    # Most of a tile's eight loads are in flight before the first addition. Left alone, ptxas may issue two.
    order = re.findall(r"LDG\.E\.128|[FD]ADD", compiled[0].asm["sass"])
    assert order[:6] == ["LDG.E.128"] * 6


def test_sizes_of_1_compile_though_triton_makes_them_constants(compiled, monkeypatch):
    cut_small(monkeypatch, block_t=2, block_d=64, span=2)  # as the properties split rows on a card
    mean, counts = op.forward(torch.empty(1, 1, 1).bfloat16(), mask := torch.empty(1, 1, dtype=torch.bool))
    op.backward(mean, mask, counts)
    assert [kernel.src.signature["width"] for kernel in compiled] == ["constexpr", "constexpr"]


def test_a_stride_may_need_64_bits(compiled):
    h = torch.empty_strided((1, 2, 3), (2**33, 1, 2))
    op.forward(h, torch.empty(1, 2, dtype=torch.bool))
    assert compiled[0].src.signature["h_b"] == "i64"


def test_a_new_length_needs_no_new_kernel(compiled):
    for length in (300, 320, 511):
        op.forward(
            torch.empty(64, length, 768, dtype=torch.bfloat16), torch.empty(64, length, dtype=torch.int64)
        )
    assert len({kernel.hash for kernel in compiled}) == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16], ids=str)
def test_the_checking_and_packed_kernels_compile(compiled, dtype):
    h, mask = torch.empty(2, 600, 64), torch.empty(2, 600, dtype=dtype)
    gpu.mean(h, mask, "checked", 600, h.dtype)
    offsets = torch.tensor([0, 300, 600], dtype=torch.int32)
    gpu.packed_gradient(gpu.packed_mean(h[0], offsets), offsets, 600)
    assert [kernel.name for kernel in compiled] == ["add_up", "add_up", "add_up", "share_out_packed"]

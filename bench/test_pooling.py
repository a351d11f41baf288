"""Throughput of the reference's three pools: `pytest bench/test_pooling.py`.

A token is a position of the batch, padding included, and the rate comes from the median call. It is printed,
and kept in `extra_info` for `--benchmark-json`. A checkout with torch, NumPy, pytest and pytest-benchmark is
enough, so that this runs on a GPU machine where nothing can be installed.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

ROWS, LENGTH, WIDTH = 32, 256, 768


def pooling_modules():
    """The reference and its oracle, whether or not the package and its other dependencies are installed."""
    if "headcheck" not in sys.modules and find_spec("headcheck") is None:
        sys.modules["headcheck"] = package = ModuleType("headcheck")
        package.__path__ = [str(Path(__file__).resolve().parent.parent)]
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("safetensors") is None:  # imported for saving models, which pooling never does
            for name in ("safetensors", "safetensors.torch"):
                patch.setitem(sys.modules, name, ModuleType(name))
        return import_module("headcheck.impl.heads"), import_module("headcheck.oracles.pooling")


reference, oracle = pooling_modules()
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")


@pytest.fixture(scope="module")
def batch():
    """Right-padded rows from one token to full, with NaN in the padding so that a leak fails the check."""
    mask = torch.arange(LENGTH) < torch.linspace(1, LENGTH, ROWS).round()[:, None]
    h = torch.randn(ROWS, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0))
    return h.masked_fill(~mask[:, :, None], torch.nan), mask


@pytest.mark.benchmark(max_time=0.3, min_rounds=10)
@pytest.mark.parametrize("how", reference.POOLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_pool(benchmark, capsys, batch, device, dtype, how):
    h, mask = batch[0].to(device, dtype), batch[1].to(device)

    def pool():
        pooled = reference.pool(h, mask, how)
        if device == "cuda":
            torch.cuda.synchronize()  # a kernel's launch returns before its work is done
        return pooled

    # The result is rounded once to its dtype, after a sum in at least float32. This call is the warm-up too.
    np.testing.assert_allclose(
        pool().double().cpu().numpy(),
        oracle.pool(h.double().cpu().numpy(), mask.cpu().numpy(), how),
        rtol=torch.finfo(dtype).eps,
        atol=LENGTH**0.5 * torch.finfo(torch.float32).eps,
        equal_nan=False,
    )

    benchmark.group = f"pool {list(h.shape)}, {dtype}, {device}"
    benchmark(pool)
    if benchmark.disabled:
        return
    rate = mask.numel() / benchmark.stats["median"]
    hardware = (
        torch.cuda.get_device_name() if device == "cuda" else f"CPU, threads: {torch.get_num_threads()}"
    )
    benchmark.extra_info.update(tokens_per_second=rate, hardware=hardware, torch=str(torch.__version__))
    with capsys.disabled():
        print(f"\n{how:>4} {dtype!s:<14} {rate:>15,.0f} tokens/s ({hardware})", end=" ")

"""Run the Numba kernel on torch's own threads. Importing this imports Numba."""

import ctypes
import math
import platform
import sys
from functools import cache, partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from . import cpu_kernel, masks
from .cpu_kernel import COPY, SPREAD, SUM, TASKS, Call

Shape = tuple[int, ...]
HOWS = {"cls": cpu_kernel.CLS, "mean": cpu_kernel.MEAN, "last": cpu_kernel.LAST}
TYPES = {  # as stored, and as summed
    torch.float16: (np.int16, np.float32),
    torch.bfloat16: (np.uint16, np.float32),
    torch.float32: (np.float32, np.float32),
    torch.float64: (np.float64, np.float64),
}
THREAD_BYTES = 2**18  # less than this is read before another thread has started
HUGE_BYTES = 2**25  # from here on malloc maps new pages for each block, and NumPy asks for huge ones


def _load_parallel_for() -> Any:
    """From torch's stable ABI. Numba's own threads would compete with torch's, and abort after a fork."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    function = library.torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


_parallel_for = _load_parallel_for()


@cache
def _converts_float16() -> bool:
    """Whether the processor does. Numba has no library to do it instead."""
    modern = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return not numba.config.CPU_NAME and (modern or platform.machine() in ("arm64", "aarch64"))


def takes(h: Tensor) -> bool:
    """Whether the states' columns or tokens are adjacent, and the kernel can read their dtype."""
    adjacent = h.stride(-1) == 1 or h.stride(-2) == 1
    return adjacent and (h.dtype != torch.float16 or _converts_float16())


@cache
def _kernel(dtype: torch.dtype) -> Any:
    return cpu_kernel.compiled(*TYPES[dtype])


def _describe(
    how: str, source: Tensor, strides: Shape, mask: Tensor, mask_size: int, out: Tensor, shape: Shape
) -> Call:
    """`strides` and `shape` are of `[B, T, d]`. No keywords or views: they take longer than a tiny batch."""
    memory = source.data_ptr(), mask.data_ptr(), out.data_ptr()
    return Call(*memory, HOWS[how], *strides, source.itemsize, mask_size, *shape)


def _run(job: int, call: Call, count: int, moved: Tensor) -> None:
    """Run a job of so many tasks, rows or tokens, which reads or writes about the bytes of `moved`."""
    call.job = job
    grain = count if moved.nbytes < THREAD_BYTES else 1  # the least that a thread is given
    _parallel_for(0, count, grain, _kernel(moved.dtype).address, ctypes.addressof(call))


def _parts(rows: int, nbytes: int) -> int:
    """This depends on the shape alone, so the number of threads never changes the order of additions.

    Each task starts slowly, and the last one keeps threads waiting. The square root balances the two.
    """
    tasks = min(math.isqrt(nbytes // THREAD_BYTES), TASKS)
    return max(-(-tasks // rows), 1)


def _mean(call: Call, h: Tensor) -> None:
    call.parts = _parts(call.rows, h.nbytes) if call.column_stride == 1 else 1
    tasks = call.rows * call.parts
    if call.parts > 1:
        sums = h.new_empty(tasks, 2 * call.width if h.itemsize == 2 else call.width)  # room for float32
        call.sums = sums.data_ptr()
    _run(SUM, call, tasks, h)


def _pool(how: str, h: Tensor, mask: Tensor, check: bool) -> tuple[Tensor, str]:
    """The pooled rows, and what `gradient` needs."""
    # What tokenizers give is read and checked as it is.
    mask = (mask if mask.dtype in (torch.int64, torch.bool) else masks.as_bool(mask, check)).contiguous()
    rows, _, width = shape = h.shape
    out = h.new_empty(rows, width)
    call = _describe(how, h, h.stride(), mask, mask.itemsize, out, shape)
    if how == "mean":
        _mean(call, h)
    else:
        _run(COPY, call, rows, out)
    if check and (call.not_binary or call.empty_row):
        raise ValueError(masks.NOT_BINARY if call.not_binary else masks.EMPTY_ROW)
    return out, how


POOLS = {how: partial(_pool, how) for how in HOWS}


def packed_mean(h: Tensor, offsets: Tensor) -> Tensor:
    rows = offsets.numel() - 1
    offsets, out = offsets.long().contiguous(), h.new_empty(rows, h.shape[1])
    _mean(_describe("mean", h, (0, *h.stride()), offsets, 0, out, (rows, *h.shape)), h)
    return out


def _spread(how: str, upstream: Tensor, mask: Tensor, mask_size: int, *positions: int) -> Tensor:
    """The states' gradient, `[*positions, d]`. Most of the time for a large one is a fault for each page."""
    (rows, width), tokens = upstream.shape, math.prod(positions)
    if tokens * width * upstream.itemsize < HUGE_BYTES:
        out = upstream.new_empty(*positions, width)
    else:
        out = torch.from_numpy(np.empty((*positions, width), TYPES[upstream.dtype][0])).view(upstream.dtype)
    upstream = upstream.contiguous()
    strides = width, *upstream.stride()  # as rows of one token
    call = _describe(how, upstream, strides, mask, mask_size, out, (rows, positions[-1], width))
    _run(SPREAD, call, tokens, out)
    return out


def gradient(upstream: Tensor, real: Tensor, how: str) -> Tensor:
    return _spread(how, upstream, real.contiguous(), real.itemsize, *real.shape)


def packed_gradient(upstream: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """`offsets` is contiguous int64."""
    return _spread("mean", upstream, offsets, 0, tokens)

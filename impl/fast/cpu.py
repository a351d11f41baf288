"""Run the Numba kernel on torch's own threads. Importing this imports Numba."""

import ctypes
import math
import platform
import sys
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from . import cpu_kernel, masks
from .cpu_kernel import COPY, JOIN, SPREAD, SUM, Call

HOWS = {"cls": cpu_kernel.CLS, "mean": cpu_kernel.MEAN, "last": cpu_kernel.LAST}
TYPES = {  # as stored, and as summed
    torch.float16: (np.int16, np.float32),
    torch.bfloat16: (np.uint16, np.float32),
    torch.float32: (np.float32, np.float32),
    torch.float64: (np.float64, np.float64),
}
THREAD_BYTES = 2**18  # less than this is read before another thread has started
TASKS = 16  # rows are cut until a batch has about this many tasks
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


def _describe(how: str, source: Tensor, mask: Tensor, mask_size: int, out: Tensor, length: int) -> Call:
    """`source` is `[B, T, d]`. The fields go by position, as keywords take longer than a tiny batch."""
    rows, _, width = source.shape
    memory = source.data_ptr(), mask.data_ptr(), out.data_ptr()
    return Call(*memory, HOWS[how], *source.stride(), source.itemsize, mask_size, rows, length, width, 1)


def _run(job: int, call: Call, dtype: torch.dtype, nbytes: int) -> None:
    """Run the tasks, which together move so many bytes."""
    call.job, call.taken = job, 0
    if nbytes < THREAD_BYTES:
        _kernel(dtype).ctypes(0, 0, ctypes.addressof(call))
    else:
        _parallel_for(0, torch.get_num_threads(), 1, _kernel(dtype).address, ctypes.addressof(call))


def _parts(rows: int, nbytes: int) -> int:
    """This depends on the shape alone, so the number of threads never changes the order of additions."""
    return max(min(nbytes // (rows * THREAD_BYTES), -(-TASKS // rows)), 1)


def _mean(call: Call, h: Tensor) -> None:
    if call.column_stride == 1 and (parts := _parts(call.rows, h.nbytes)) > 1:
        sums = h.new_empty(call.rows, parts, call.width, dtype=torch.promote_types(h.dtype, torch.float32))
        call.parts, call.sums = parts, sums.data_ptr()
        _run(SUM, call, h.dtype, h.nbytes)
        _run(JOIN, call, h.dtype, sums.nbytes)
    else:
        _run(SUM, call, h.dtype, h.nbytes)


def pool(h: Tensor, mask: Tensor, how: str, check: bool) -> tuple[Tensor, str]:
    """The pooled rows, and what `gradient` needs."""
    # What tokenizers give is read and checked as it is.
    mask = (mask if mask.dtype in (torch.int64, torch.bool) else masks.as_bool(mask, check)).contiguous()
    rows, length, width = h.shape
    out = h.new_empty(rows, width)
    call = _describe(how, h, mask, mask.itemsize, out, length)
    if how == "mean":
        _mean(call, h)
    else:
        _run(COPY, call, h.dtype, out.nbytes)
    if check and (call.not_binary or call.empty_row):
        raise ValueError(masks.NOT_BINARY if call.not_binary else masks.EMPTY_ROW)
    return out, how


def packed_mean(h: Tensor, offsets: Tensor) -> Tensor:
    (tokens, width), rows = h.shape, len(offsets) - 1
    offsets, out = offsets.long().contiguous(), h.new_empty(rows, width)
    _mean(_describe("mean", h.expand(rows, -1, -1), offsets, 0, out, tokens), h)
    return out


def _spread(how: str, upstream: Tensor, mask: Tensor, mask_size: int, shape: tuple[int, ...]) -> Tensor:
    """The gradient of states of this shape. Most of the time for a large one is a fault for each new page."""
    if math.prod(shape) * upstream.itemsize < HUGE_BYTES:
        out = upstream.new_empty(shape)
    else:
        out = torch.from_numpy(np.empty(shape, TYPES[upstream.dtype][0])).view(upstream.dtype)
    upstream = upstream.contiguous().unsqueeze(1)
    call = _describe(how, upstream, mask, mask_size, out, shape[-2])
    call.parts = _parts(call.rows, out.nbytes)
    _run(SPREAD, call, out.dtype, out.nbytes)
    return out


def gradient(upstream: Tensor, real: Tensor, how: str) -> Tensor:
    return _spread(how, upstream, real.contiguous(), real.itemsize, (*real.shape, upstream.shape[1]))


def packed_gradient(upstream: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    return _spread("mean", upstream, offsets.long(), 0, (tokens, upstream.shape[1]))

"""The bandwidth limit: ways to move a case's bytes and do nothing else. The fastest of them counts."""

import ctypes
from functools import cache, partial
from pathlib import Path

import torch

from headcheck.impl.fast import cpu, native

COPY_BYTES = 2**29  # far past any L2 cache, and long enough that the launch does not count


@cache
def _readers():
    """Loops in C, which read up to twice as fast as any torch reduction."""
    if not cpu.kernel():
        return []
    library = native.load(Path(__file__).with_name("read.c"))
    readers = [library.read4, library.read8, library.read12]
    for reader in readers:
        reader.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return readers


@cache
def _copy_buffers():
    return torch.ones(2, COPY_BYTES, dtype=torch.uint8, device="cuda")


def limits(case, h):
    """Calls, and the bytes that each of them moves."""
    if h.is_cuda:
        source, target = _copy_buffers()
        return [partial(target.copy_, source)], 2 * COPY_BYTES
    if case.direction == "backward":  # a real gradient is new memory too, whose pages the system must supply
        return [torch.zeros_like(h).zero_], case.bytes
    words = h.view(-1).view(torch.int64)[: case.bytes // 8]
    threads = torch.get_num_threads() if case.bytes >= 2**18 else 1
    return [words.sum, *(partial(read, h.data_ptr(), case.bytes, threads) for read in _readers())], case.bytes

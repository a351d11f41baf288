"""The bandwidth limit: ways to move a case's bytes and do nothing else. The fastest of them counts."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

COPY_BYTES = 2**29  # far past any L2 cache, and long enough that the launch does not count


@cache
def _library():
    """Loops in C, which read up to twice as fast as any torch reduction, and write on huge pages."""
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-O3", "-fopenmp", "-shared", "-fPIC"]
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        compiler.append("-mavx2")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "limits.so")
        subprocess.run([*compiler, Path(__file__).with_name("limits.c"), "-o", built], check=True)
        return ctypes.CDLL(str(built))


def _loops(*names):
    loops = [getattr(_library(), name) for name in names]
    for loop in loops:
        loop.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return loops


def _fill_new(fill, like, threads):
    new = torch.empty_like(like)
    fill(new.data_ptr(), new.nbytes, threads)


@cache
def _copy_buffers():
    return torch.ones(2, COPY_BYTES, dtype=torch.uint8, device="cuda")


def limits(case, h):
    """Calls, and the bytes that each of them moves."""
    if h.is_cuda:
        source, target = _copy_buffers()
        return [partial(target.copy_, source)], 2 * COPY_BYTES
    threads = torch.get_num_threads() if case.bytes >= 2**18 else 1
    if case.direction == "backward":  # a gradient is new memory, whose pages the system must supply
        fills = [partial(_fill_new, fill, h, threads) for fill in _loops("fill")]
        return [partial(torch.zeros_like, h), *fills], case.bytes
    words = h.as_strided([h.numel()], [1]).view(torch.int64)[: case.bytes // 8]
    reads = [partial(read, h.data_ptr(), case.bytes, threads) for read in _loops("read4", "read8", "read12")]
    return [words.sum, *reads], case.bytes

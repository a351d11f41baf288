"""The CPU kernel's loops run as Python, with every access checked, in place of seconds of compiling."""

import ctypes
import operator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from headcheck.impl.fast import cpu, cpu_kernel
from headcheck.impl.fast.cpu_kernel import Call


class Pointer:
    """What `_at` gives. It reaches only the storages that the kernel was given, and notes each address."""

    def __init__(self, run, address, dtype):
        assert dtype is not None
        self.run, self.address, self.dtype = run, operator.index(address), np.dtype(dtype)

    def _cell(self, index, log):
        address, size = self.address + int(index) * self.dtype.itemsize, self.dtype.itemsize
        assert any(start <= address <= end - size for start, end in self.run.blocks), "out of bounds"
        log.append(address)
        return np.frombuffer((ctypes.c_char * size).from_address(address), self.dtype)

    def __getitem__(self, index):
        return self._cell(index, self.run.read)[0]

    def __setitem__(self, index, value):
        self._cell(index, self.run.written)[0] = value


class Dirty:
    """NumPy, but for memory that is not cleared: that holds neither zeros nor a position."""

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype):
        assert dtype is not None
        return np.full(shape, 7777, dtype)


@contextmanager
def interpreted():
    """Gives the `jobs` that ran, the tasks `taken` at each turn, and the addresses `read` and `written`."""
    run = SimpleNamespace(blocks=set(), read=[], written=[], jobs=[], taken=[], summed=[], threads=[])
    data_ptr = torch.Tensor.data_ptr

    def lend(tensor):
        storage = tensor.untyped_storage()
        run.blocks.add((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        return data_ptr(tensor)

    def parallel_for(begin, end, grain, dtype, address):
        """Two threads, one after the other and the later half first."""
        call, run.call = Call.from_address(address), address
        run.jobs.append((call.job, call.parts))
        run.threads.append(range(begin, end, grain))
        middle = (begin + end) // 2 if end - begin > grain else begin
        for share in ((middle, end), (begin, middle)):
            if range(*share):
                cpu_kernel.work(*share, address, *cpu.TYPES[dtype])

    def fetch_and_add(pointer, amount):
        assert pointer.dtype == np.int64 and amount > 0
        counter = ctypes.c_int64.from_address(pointer.address)
        assert counter.value < 1000, "a loop does not end"
        if pointer.address == run.call + Call.taken.offset:
            run.taken.append(amount)
        else:
            run.summed.append((pointer.address - run.call - Call.summed.offset) / 8)
        counter.value += amount
        return counter.value - amount

    def carray(pointer, count):
        assert (pointer.dtype.itemsize, count) == (Call.summed.offset, 1)
        return [Call.from_address(pointer.address)]

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(torch.Tensor, "data_ptr", lend)
        patch.setattr(cpu, "_kernel", lambda dtype: SimpleNamespace(address=dtype))
        patch.setattr(cpu, "_parallel_for", parallel_for)
        patch.setattr(cpu_kernel, "np", Dirty())
        patch.setattr(cpu_kernel, "numba", SimpleNamespace(carray=carray))
        patch.setattr(cpu_kernel, "_at", lambda address, dtype: Pointer(run, address, dtype))
        patch.setattr(cpu_kernel, "_fetch_and_add", fetch_and_add)
        patch.setattr(cpu_kernel, "_from_float16", lambda bits: np.float32(bits.view(np.float16)))
        patch.setattr(cpu_kernel, "_to_float16", lambda value: np.float16(value).view(np.int16))
        yield run

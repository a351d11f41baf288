"""Let a run use `multiprocessing`, although it has no /dev/shm and no sockets."""

import ctypes
import importlib
import mmap
from multiprocessing import context, heap, reduction
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)
_multiprocessing: Any = importlib.import_module("_multiprocessing")
_SemLock: Any = _multiprocessing.SemLock
_pages: list[mmap.mmap] = []  # a semaphore lasts as long as its page


def _send_tensors_by_value() -> None:
    """torch would send them through /dev/shm, and a queue that fails to send leaves its reader waiting."""
    reducers = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for kind in [kind for kind in reducers if kind.__module__.partition(".")[0] == "torch"]:
        del reducers[kind]


class _Unnamed(_SemLock):  # type: ignore[misc]
    """A semaphore in memory that forked processes share."""

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        if not unlink:  # a spawned process would open it by name, so this is refused
            return _SemLock(kind, value, maxvalue, name, unlink)
        _send_tensors_by_value()
        _pages.append(page := mmap.mmap(-1, mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        if _LIBC.sem_init(ctypes.c_void_p(address), 1, ctypes.c_uint(value)):
            raise OSError(ctypes.get_errno(), "cannot make a semaphore")
        return _SemLock._rebuild(address, kind, maxvalue, None)


def share_by_forking() -> None:
    """Keep locks and shared values out of /dev/shm, and fork in place of a fork server."""
    _multiprocessing.SemLock = _Unnamed
    heap.Arena._dir_candidates = []  # type: ignore[attr-defined]
    server: Any = context.ForkServerContext
    server.Process, server._name = context.ForkProcess, "fork"

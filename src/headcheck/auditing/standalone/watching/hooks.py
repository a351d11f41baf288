"""What the four kinds of hooks share: the plan of a run, and how a function is wrapped."""

import contextlib
import dataclasses
import functools
import sys
import traceback
import zlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor

from headcheck.auditing.standalone.preserving import checksum, is_plain_leaf
from headcheck.auditing.standalone.watching.trace import Trace

WRAPPERS = ("OptimizedModule", "DataParallel", "DistributedDataParallel", "_FabricModule")


@dataclasses.dataclass
class WatchPlan:
    """How far a run goes, and what is changed in it."""

    updates: int = sys.maxsize
    epochs: dict[int, int] = dataclasses.field(default_factory=dict)  # shorter lengths, by a loader's own
    # By the number of a sweep, what gives its batches in place of the loader.
    evaluations: dict[int, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    enough: Callable[[Trace], bool] = lambda trace: False  # asked before each backward pass


def digest(tensors: list[Tensor]) -> int:
    """A checksum of some tensors."""
    return zlib.crc32(repr([checksum(t) for t in tensors if is_plain_leaf(t.detach())]).encode())


def is_within(function: str) -> bool:
    """Whether a function of this name is on the stack."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(sys._getframe()))


class Hooks(contextlib.ExitStack):
    """Fills a part of `trace` from when it is entered until it is closed."""

    def __init__(self, trace: Trace, plan: WatchPlan) -> None:
        super().__init__()
        self.trace, self.plan = trace, plan
        self.inside: set[str] = set()  # the names of the wrappers that are running
        self.callback(self.inside.add, "closed")  # a module may have imported one of our functions

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` get a function and its arguments, but for the calls that it makes of itself."""
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if wrapper.__name__ in self.inside or "closed" in self.inside:
                return plain(*args, **kwargs)
            self.inside.add(wrapper.__name__)
            try:
                return wrapper(plain, *args, **kwargs)
            finally:
                self.inside.discard(wrapper.__name__)

        self.enter_context(mock.patch.object(owner, name, wrapped))

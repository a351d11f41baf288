"""Watch the data: the batches that each DataLoader gives, their losses, and what is printed after them."""

import contextlib
import inspect
import io
import itertools
import logging
from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor, nn
from torch.utils.data import DataLoader

from headcheck.auditing.standalone.watching.hooks import Hooks, digest
from headcheck.auditing.standalone.watching.trace import Sweep, Trace, tensors_of

LOSS_FUNCTIONS = (
    "cross_entropy nll_loss mse_loss l1_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
MAX_EVALUATION = 32  # batches


class Printed(io.TextIOWrapper):
    """Stands for both of the process's streams."""

    def fileno(self) -> int:
        return 2


def outline(tensor: Tensor) -> tuple[Any, int]:
    """A batch's shape, and how much of it is masked or ignored."""
    is_mask = tensor.ndim == 2 and tensor.numel() and not tensor.is_floating_point() and tensor.max() == 1
    return tensor.shape, int((tensor == (0 if is_mask else -100)).sum())


class BatchHooks(Hooks):
    """Notes the sweeps, cuts them as the plan says, and takes all that is printed or logged."""

    def __enter__(self) -> Self:
        self.written = io.BytesIO()
        self.output = Printed(self.written, "utf-8", "replace", write_through=True)
        self.heard: list[tuple[Sweep | Trace, int]] = []  # what has ended, and where the output then stood
        self.callback(self.read_output)
        self.callback(self.heard.append, (self.trace, 0))
        for name in LOSS_FUNCTIONS.split():
            self.wrap(nn.functional, name, self.scoring)
        self.wrap(DataLoader, "__len__", self.length)
        self.wrap(DataLoader, "__iter__", self.iterating)
        self.wrap(logging.Logger, "handle", self.logged)
        self.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.NOTSET)
        self.enter_context(contextlib.redirect_stdout(self.output))
        self.enter_context(contextlib.redirect_stderr(self.output))
        return self

    def logged(self, plain: Any, logger: Any, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # as logging itself treats a bad format
            print(record.getMessage(), file=self.output)

    def read_output(self) -> None:
        for ended, start in self.heard:
            self.written.seek(start)
            ended.printed = self.written.read().decode(errors="replace")
        self.heard.clear()

    def length(self, plain: Any, loader: Any) -> int:
        size: int = plain(loader)
        return self.plan.epochs.get(size, size)

    def iterating(self, plain: Any, loader: Any) -> Iterator[Any]:
        sweep = Sweep(loader, None)
        with contextlib.suppress(TypeError):  # a stream has no length
            sweep.size = inspect.unwrap(DataLoader.__len__)(loader)
        change = self.plan.evaluations.get(len(self.trace.sweeps), lambda same: same)
        self.trace.sweeps.append(sweep)
        return self.batches_of(sweep, plain(change(loader)))

    def batches_of(self, sweep: Sweep, source: Iterator[Any]) -> Iterator[Any]:
        for batch in itertools.islice(source, self.plan.epochs.get(sweep.size or 0)):
            self.read_output()
            sweep.batches.append(digest(tensors := tensors_of(batch)))
            sweep.shapes.add(tuple(map(outline, tensors)))
            self.trace.sweep, self.trace.fresh_batch = sweep, True
            yield batch
            if sweep.evaluates and not sweep.trains and len(sweep.batches) >= MAX_EVALUATION:
                break
        sweep.ended = True
        self.trace.was_shortened |= len(sweep.batches) < (sweep.size or 0)
        self.heard.append((sweep, self.written.tell()))

    def scoring(self, plain: Any, *args: Any, **kwargs: Any) -> Any:
        loss, sweep = plain(*args, **kwargs), self.trace.sweep
        if sweep and not sweep.trains and kwargs.get("reduction", "mean") == "mean" and not loss.ndim:
            sweep.losses.append(float(loss.detach()))
        return loss

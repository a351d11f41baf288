"""Choose where jobs run: on this machine, or on a Dask cluster."""

import contextlib
from collections.abc import Iterator

from headcheck.engine.local import LocalExecutor
from headcheck.engine.model import Executor


@contextlib.contextmanager
def open_executor(jobs: int | None = None, scheduler: str | None = None) -> Iterator[Executor]:
    """An executor with `jobs` slots (default: every core), closed when the block ends."""
    if scheduler is None:
        executor: Executor = LocalExecutor(jobs)
    else:
        from headcheck.engine.distributed import DaskExecutor

        executor = DaskExecutor(scheduler, jobs)
    with contextlib.closing(executor):
        yield executor

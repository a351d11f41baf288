"""Choose where jobs run: on this machine, or on a Dask cluster."""

import contextlib
from collections.abc import Iterator

from headcheck.engine.local import LocalExecutor
from headcheck.engine.model import Executor
from headcheck.support.errors import UsageError

MAX_JOBS = 256


@contextlib.contextmanager
def open_executor(jobs: int | None = None, scheduler: str | None = None) -> Iterator[Executor]:
    """An executor with `jobs` slots (default: every core), closed when the block ends."""
    if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
        raise UsageError(f"jobs: {jobs!r} is not a whole number from 1 to {MAX_JOBS}")
    if scheduler is None:
        executor: Executor = LocalExecutor(jobs)
    else:
        from headcheck.engine.distributed import DaskExecutor

        executor = DaskExecutor(scheduler, jobs)
    with contextlib.closing(executor):
        yield executor

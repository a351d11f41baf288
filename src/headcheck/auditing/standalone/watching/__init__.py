"""Watch any training loop through torch's hooks."""

import contextlib
from collections.abc import Iterator

from headcheck.auditing.standalone.watching.batches import BatchHooks
from headcheck.auditing.standalone.watching.hooks import WatchPlan
from headcheck.auditing.standalone.watching.passes import PassHooks
from headcheck.auditing.standalone.watching.saves import SaveHooks
from headcheck.auditing.standalone.watching.trace import Trace
from headcheck.auditing.standalone.watching.updates import UpdateHooks


@contextlib.contextmanager
def watching(trace: Trace, plan: WatchPlan) -> Iterator[None]:
    """Fill a trace. The hooks of updates come after those of passes, so as to see a backward pass first."""
    with BatchHooks(trace, plan), PassHooks(trace, plan), UpdateHooks(trace, plan), SaveHooks(trace, plan):
        yield

"""The warm parent: it imports the heavy libraries once, and then keeps one worker for each slot.

A worker forks a child for each order. It never reads what the child is to run, so no child inherits a trace
of an earlier variant.
"""

import contextlib
import os
import pickle
import sys
from pathlib import Path

from headcheck.engine.child import forking
from headcheck.engine.child import main as child
from headcheck.engine.child.warm import warm
from headcheck.engine.workspace import remove_tree
from headcheck.support.errors import HarnessError


def serve(folder: Path, channels: list[int]) -> None:
    """Keep a worker on each channel until the judge has closed them all."""
    early = warm(pickle.loads((folder / "environment").read_bytes()), folder / "warm")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    forking.adopt_orphans()

    def start(slot: int) -> int:
        if pid := os.fork():
            return pid
        try:
            for other in channels[:slot] + channels[slot + 1 :]:
                os.close(other)
            child.run(folder / f"{slot:04}", forking.serve(channels[slot]), early)
        finally:
            os._exit(1)  # we then tell the judge, which would otherwise wait for ever

    workers = {start(slot): slot for slot in range(len(channels))}
    while workers:
        pid, status = os.wait()
        slot = workers.pop(pid, None)
        if slot is not None and status:  # an uncontained test killed its worker
            forking.kill_children(spare=workers)
            with contextlib.suppress(OSError):
                os.write(channels[slot], b"exit %d\n" % os.waitstatus_to_exitcode(status))
                workers[start(slot)] = slot
    forking.kill_children()


if __name__ == "__main__":
    try:
        serve(Path(sys.argv[1]), [int(fd) for fd in sys.argv[2:]])
    except HarnessError as error:
        sys.exit(str(error))
    finally:
        remove_tree(Path(sys.argv[1]))  # the judge may have been killed
    os._exit(0)

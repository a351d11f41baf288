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
from headcheck.sandbox import hooks
from headcheck.sandbox.processes import adopt_orphans, kill_children
from headcheck.support.errors import HarnessError
from headcheck.support.trees import remove_tree


def serve(folder: Path, channels: list[int]) -> None:
    """Keep a worker on each channel until the judge has closed them all."""
    environment = pickle.loads((folder / "environment").read_bytes())
    # A process can have one supervisor, and a contained run needs its warden.
    supervised = not environment.policies and hooks.can_supervise()
    early = warm(environment, folder / "warm")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    adopt_orphans()

    def start(slot: int) -> int:
        if pid := os.fork():
            return pid
        try:
            for other in channels[:slot] + channels[slot + 1 :]:
                os.close(other)
            if supervised:
                hooks.supervise(folder / f"{slot:04}", forked=lambda: os.close(channels[slot]))
            child.run(folder / f"{slot:04}", forking.serve(channels[slot]), early)
        finally:
            os._exit(1)  # we then tell the judge, which would otherwise wait for ever

    workers = {start(slot): slot for slot in range(len(channels))}
    while workers:
        pid, status = os.wait()
        slot = workers.pop(pid, None)
        if slot is not None and status:  # an uncontained test killed its worker
            kill_children(spare=workers)
            with contextlib.suppress(OSError):
                os.write(channels[slot], b"exit %d\n" % os.waitstatus_to_exitcode(status))
                workers[start(slot)] = slot
    kill_children()


if __name__ == "__main__":
    try:
        serve(Path(sys.argv[1]), [int(fd) for fd in sys.argv[2:]])
    except HarnessError as error:
        sys.exit(str(error))
    finally:
        remove_tree(Path(sys.argv[1]))  # the judge may have been killed
    os._exit(0)

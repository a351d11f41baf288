"""Print the median cost of `enter` in forks of a parent that has imported torch."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

from headcheck import sandbox

if __name__ == "__main__":
    # A hole in site-packages is the dear case, as with headcheck installed from a wheel.
    policy = sandbox.Policy(hidden=(str(Path(torch.__file__).parent.with_name("headcheck") / "mutants"),))
    sandbox.prepare(policy)
    reader, writer = os.pipe()
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(100):
            if not (pid := os.fork()):
                started = time.process_time()
                sandbox.enter(policy, Path(folder))
                os.write(writer, str(time.process_time() - started).encode())
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
            costs.append(float(os.read(reader, 64)))
    entries = len(list(Path(torch.__file__).parents[1].iterdir()))
    print(f"{1000 * statistics.median(costs):.1f} ms of CPU, with {entries} entries in site-packages")

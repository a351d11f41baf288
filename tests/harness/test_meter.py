"""What a run is charged for."""

import subprocess
import sys

import psutil

from headcheck.engine.watch import Meter
from headcheck.sandbox.processes import descendants

BURN = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
RELAY = "import subprocess, sys; input(); subprocess.run([sys.executable, '-c', *sys.argv[1:]])"


def python(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([sys.executable, "-c", *arguments], **pipes)


def test_a_process_started_later_is_charged_and_a_stranger_is_not():
    with python(RELAY, BURN) as run, python(BURN) as stranger:
        stranger.stdout.readline()
        meter = Meter()
        meter.sample(run.pid)
        assert meter.seconds < 0.25 and descendants(psutil.Process(run.pid)) == []
        run.stdin.write(b"\n")
        run.stdout.readline()
        meter.sample(run.pid)
        assert meter.seconds > 0.25 and len(descendants(psutil.Process(run.pid))) == 1
        for process in (run, stranger):
            process.stdin.write(b"\n")

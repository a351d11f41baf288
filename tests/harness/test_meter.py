"""What a run is charged for."""

import contextlib
import itertools
import os
import subprocess
import sys

import psutil
import pytest

from headcheck.engine import watch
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


@pytest.mark.parametrize(("seconds", "is_charged"), [(0.0, True), (0.001, True), (0.02, False)])
def test_sleep_is_told_from_a_wait_for_a_core_where_every_process_is_called_running(
    monkeypatch, seconds, is_charged
):
    meter, used = Meter(), itertools.count(1.0, seconds)
    monkeypatch.setattr(watch, "STATUS_SHOWS_SLEEP", False)
    monkeypatch.setattr(watch, "descendants", lambda _: [])
    monkeypatch.setattr(psutil.Process, "status", lambda _: psutil.STATUS_RUNNING)
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (next(used), 0, 0, 0))
    monkeypatch.setattr(psutil.Process, "oneshot", lambda _: contextlib.nullcontext())
    for _ in range(30):
        meter.sample(os.getpid())
    assert (meter.seconds - meter.cpu, meter.is_busy) == (pytest.approx(2 * is_charged), not is_charged)

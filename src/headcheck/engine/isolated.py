"""Run a Python program in a workspace, so that it changes nothing of the user's.

Run as a program, this is what starts the other: it takes the workspace's folder, a module and its arguments.
"""

import contextlib
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from headcheck.engine.allowance import free_room
from headcheck.engine.model import Tree, Usage
from headcheck.engine.watch import TICK, DiskMeter, Meter, past_a_cap
from headcheck.engine.workspace import Workspace
from headcheck.sandbox import hooks
from headcheck.sandbox.ledger import Action, Rules
from headcheck.sandbox.monitor import services
from headcheck.sandbox.overlay import Overlay, Redirector
from headcheck.sandbox.processes import Reaper, kill_tree
from headcheck.support.notes import note_once

MAX_OUTPUT_BYTES = 2**16


@dataclass(frozen=True)
class Finished:
    """A program that has ended."""

    code: int
    stopped: str  # the limit that it passed, in words, if it was ended for that
    output: str  # the end of what it printed
    refused: tuple[str, ...]  # what it tried outside the workspace, such as "connect to example.com:443"
    space: Workspace  # as it left it


@contextlib.contextmanager
def run_isolated(
    tree: Tree,
    module: str,
    arguments: Sequence[str] = (),
    *,
    seconds: float,
    variables: Mapping[str, str] | None = None,
    allow: Sequence[str] = (),
    in_place: bool = False,
) -> Iterator[Finished]:
    """Run `python -m MODULE ARGUMENTS` in the like of `tree`. The workspace lasts as long as the block.

    It has no allowance: its changes to outside files are redirected into the workspace, and it may reach
    only the services, and without a supervisor start only the programs, that the patterns in `allow` name.
    It may use most of the free memory and half of the free disk.

    With `in_place` it runs in the user's own folder and is refused nothing, and its files are put back.
    """
    with contextlib.closing(Reaper()) as reaper:
        space = Workspace(reaper.folder / "run")
        space.lay_out(Tree({}) if in_place else tree, {})
        space.events.touch()
        room = free_room(space.folder)
        caps = Usage(int(0.9 * room.memory), room.disk // 2, room.processes)
        space.ledger.begin(
            Rules(not in_place, allow=tuple(allow), services=services(), redirect=not in_place)
        )
        output = space.temp / "output"
        with output.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(space.folder), module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=Path(tree.origin or "", tree.start) if in_place else space.start,
                env=os.environ
                | {"TMPDIR": str(space.temp), "GIT_OPTIONAL_LOCKS": "0"}
                | dict(variables or {}),
                start_new_session=True,
            )
        reaper.toggle(process.pid)
        try:
            stopped = _wait(process, space, seconds, caps)
        finally:
            kill_tree(process.pid, running=process.poll() is None)
            process.wait()
            reaper.toggle(process.pid)
            effects = space.ledger.end()
        if not space.ledger.supervised.exists():
            note_once(hooks.UNSUPERVISED)
        with output.open("rb") as log:
            log.seek(max(0, output.stat().st_size - MAX_OUTPUT_BYTES))
            said = log.read().decode(errors="replace")
        refused = tuple(dict.fromkeys(target for action, target in effects if action is Action.REFUSED))
        yield Finished(process.returncode, stopped, said, refused, space)


def _wait(process: "subprocess.Popen[bytes]", space: Workspace, seconds: float, caps: Usage) -> str:
    meter, disk = Meter(), DiskMeter(space)
    while process.poll() is None:
        time.sleep(TICK)
        meter.sample(process.pid)
        disk.sample(meter.pids)
        if meter.seconds > seconds:
            return f"did not finish in {seconds:g} s"
        if breach := past_a_cap(Usage(meter.memory, disk.bytes, meter.processes), caps):
            return breach.reason
    return ""


if __name__ == "__main__":
    folder, sys.argv[:] = Path(sys.argv[1]), sys.argv[2:]
    hooks.supervise(folder)
    tempfile.tempdir = os.environ["TMPDIR"]
    if (monitor := hooks.install(folder)).rules().redirect:
        Redirector(Overlay(monitor.is_free, folder)).install()
    sys.path.insert(0, str(Path.cwd()))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)

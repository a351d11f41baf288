"""Record what each test reaches, and the traits of it that probes cannot see."""

import builtins
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headcheck.engine.child.observing import START_A_PROCESS, SYSTEM_FOLDERS, Observer
from headcheck.engine.child.surroundings import may_bypass
from headcheck.engine.child.swapping import is_finding_doctests
from headcheck.engine.model import FLAGS, CodeUnderTest, Flags, Plan, Trait
from headcheck.engine.workspace import Workspace
from headcheck.sandbox.monitor import WRITING

# The command and the environment, from the arguments of each event that has them.
_COMMANDS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "subprocess.Popen": lambda program, command, folder, environment: (command, environment),
    "os.posix_spawn": lambda program, command, environment: (command, environment),
    "os.system": lambda command: (command, None),
}
_started = ["count(1)"]  # the counter of multiprocessing's processes, when it was last looked at
_ENTROPY = ("/dev/random", "/dev/urandom")
_ASK_THE_SYSTEM = tuple(str(Path(os.__file__).parent / name) for name in ("platform.py", "ctypes/util.py"))


def _has_workers() -> bool:
    """multiprocessing starts most of its processes with no audit event, and a pool may outlast a test."""
    process: Any = sys.modules.get("multiprocessing.process")
    if process is None:
        return False
    started, _started[0] = _started[0], repr(process._process_counter)
    return started != _started[0] or bool(process._children)


class Tracer:
    """Collects what a plan asks for: passed probes (`probes`), traits (`trace`), dependencies (`observe`)."""

    def __init__(self, plan: Plan, subject: CodeUnderTest, space: Workspace) -> None:
        self._flags = Flags()
        self._traits: set[str] = set()
        self._sources = {str(space.root / path) for path in subject.paths.values()}
        self._known = (str(space.folder), *SYSTEM_FOLDERS)
        self._root = str(space.top)
        self._children: float | None = None  # their CPU time, from the end of collection on
        self._observer = Observer(space, is_survey=plan.probes == "statements") if plan.observe else None
        if plan.probes:
            setattr(builtins, FLAGS, self._flags)
        if plan.trace:
            sys.addaudithook(self._observe)

    def _observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path):
            path = os.path.abspath(arguments[0])  # noqa: PTH100 (no system call, and no ".." left)
            if path in self._sources:
                if not is_finding_doctests():
                    self._traits.add(Trait.READS_SOURCE)
            elif path in _ENTROPY:
                self._traits.add(Trait.UNSTEADY)
            elif path.startswith(self._known):
                return
            elif arguments[2] & WRITING and f"{os.sep}__pycache__{os.sep}" not in path:
                self._traits.add(Trait.UNSTEADY)  # what it writes there outlives the run
        elif event in START_A_PROCESS and self._sources and self._for_the_suite():
            self._traits.add(Trait.SPAWNS)
            if event in _COMMANDS and may_bypass(*_COMMANDS[event](*arguments)):
                self._traits.add(Trait.BYPASSES)

    def _for_the_suite(self) -> bool:
        """A plugin that asks git or `file` a question while pytest starts runs none of the code."""
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(file.endswith(_ASK_THE_SYSTEM) for file in files):
            return False
        return "PYTEST_CURRENT_TEST" in os.environ or any(file.startswith(self._root) for file in files)

    def restart(self) -> None:
        """Go on in a process that has just been forked, and so has had no children."""
        self._children = 0.0

    def forget_sources(self) -> None:
        """Make the next reader of the code under test open its file, where it can be seen."""
        for path in self._sources.intersection(linecache.cache):
            del linecache.cache[path]

    def reach(self) -> list[int]:
        """The probes passed since the last call."""
        if self._children is None:
            self._children = os.times().children_user
        return self._flags()

    def dependencies(self) -> list[str]:
        """All that the run has read so far, if it is observed."""
        return self._observer.dependencies() if self._observer else []

    def traits(self) -> list[str]:
        """The traits that have shown since the last call, which is made after each test."""
        if self._observer:
            self._observer.after_test()
        self.forget_sources()
        children, self._children = self._children, os.times().children_user
        if self._sources and (children != self._children or _has_workers()):
            self._traits.add(Trait.SPAWNS)
        found, self._traits = sorted(self._traits), set()
        return found

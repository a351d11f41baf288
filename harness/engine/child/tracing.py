"""What the survey learns of each test: the statements it ran, and what it did that probes cannot see."""

import builtins
import os
import site
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from headcheck.engine.child.observing import Observer
from headcheck.engine.model import FLAGS, Flags, Plan, Subject

_SPAWNS = frozenset({"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.spawn"})
_ENTROPY = ("/dev/random", "/dev/urandom")
_ASK_THE_SYSTEM = tuple(str(Path(os.__file__).parent / name) for name in ("platform.py", "ctypes/util.py"))


class Tracer:
    def __init__(self, plan: Plan, subject: Subject, root: Path) -> None:
        self._flags = Flags()
        self._traits: set[str] = set()
        self._sources = {str(root / path) for path in subject.paths.values()}
        libraries = (*sysconfig.get_paths().values(), site.getusersitepackages())
        self._known = (
            str(root.parent),
            "/proc/",
            "/sys/",
            "/dev/",
            *(p for p in libraries if "lib" in p.lower()),
        )
        self._root = str(root)
        self._children: float | None = None  # their CPU time, from the end of collection on
        self._observer = Observer(root, native_reads=plan.probes == "statements") if plan.observe else None
        if plan.probes:
            setattr(builtins, FLAGS, self._flags)
        if plan.trace:
            sys.addaudithook(self._observe)

    def _observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path):
            path = os.path.abspath(arguments[0])  # noqa: PTH100 (no system call, and no ".." left)
            if path in self._sources:
                self._traits.add("reads-source")
            elif path in _ENTROPY:
                self._traits.add("unsteady")
            elif path.startswith(self._known):
                return
            elif arguments[2] & os.O_ACCMODE != os.O_RDONLY and "/__pycache__/" not in path:
                self._traits.add("unsteady")  # what it writes there outlives the run
        elif event in _SPAWNS and self._sources and self._for_the_suite():
            self._traits.add("spawns")

    def _for_the_suite(self) -> bool:
        """A plugin that asks git or `file` a question while pytest starts runs none of the code."""
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(file.endswith(_ASK_THE_SYSTEM) for file in files):
            return False
        return "PYTEST_CURRENT_TEST" in os.environ or any(file.startswith(self._root) for file in files)

    def reach(self) -> list[int]:
        """The probes passed since the last call."""
        if self._children is None:
            self._children = os.times().children_user
        return self._flags()

    def dependencies(self) -> list[str]:
        """All that the run has read so far, if it is observed."""
        return self._observer.dependencies() if self._observer else []

    def traits(self) -> list[str]:
        if self._observer:
            self._observer.after_test()
        children, self._children = self._children, os.times().children_user
        if self._sources and children != self._children:
            self._traits.add("spawns")
        found, self._traits = sorted(self._traits), set()
        return found

"""Keep the user's code from changing the user's files, in a process that is not in a workspace."""

import contextlib
import functools
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headcheck.auditing.options import IN_WORKSPACE
from headcheck.auditing.standalone.preserving import is_users_frame
from headcheck.sandbox.overlay import Overlay, Redirector
from headcheck.support.hub import caches
from headcheck.support.trees import is_inside, remove_tree

# By audit event, which of its arguments are paths that change.
WRITE_EVENTS = {
    **dict.fromkeys(("open", "os.truncate", "os.chmod", "os.utime", "os.remove", "os.rmdir"), slice(1)),
    **dict.fromkeys(("os.mkdir", "shutil.rmtree"), slice(1)),
    **dict.fromkeys(("os.symlink", "os.link"), slice(1, 2)),
    "os.rename": slice(2),
}


class Layer:
    """What one `files_kept` lets the user's code change."""

    def __init__(self, training: bool) -> None:
        self.training = training
        self.free: list[str] = LAYERS[-1].free if LAYERS else [*caches(), "/dev", "/proc"]
        if IN_WORKSPACE in os.environ:
            self.free.append(tempfile.gettempdir())
        self.other_threads = set(threading.enumerate()) - {threading.current_thread()}

    def is_free(self, path: str) -> bool:
        """Whether a change is made where it was meant to be."""
        if threading.current_thread() in self.other_threads or re.search("__pycache__|torchinductor_", path):
            return True
        return any(is_inside(path, folder) for folder in self.free) or Path(path).name.lower() == "nul"


LAYERS = list[Layer]()  # those in force


def watch_writes(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook: refuse a change that was not redirected, and a program that a training step starts."""
    if not LAYERS:
        return
    layer = LAYERS[-1]
    if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):  # whoever makes one also removes it
        layer.free.append(os.path.realpath(os.fsdecode(arguments[0])))
    elif event in ("subprocess.Popen", "os.system") and layer.training and IN_WORKSPACE not in os.environ:
        caller: Any = sys._getframe(1)
        while caller.f_globals.get("__name__") in ("subprocess", "os"):
            caller = caller.f_back
        is_ours = threading.current_thread() not in layer.other_threads
        if is_ours and is_users_frame(caller):
            raise PermissionError("it starts a program, whose writes could not be kept from your files")
    elif event in WRITE_EVENTS and IN_WORKSPACE not in os.environ:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event in ("os.remove", "os.rmdir") and arguments[1] != -1:
            return  # relative to an open folder, as in rmtree, whose own event has been seen
        for path in arguments[WRITE_EVENTS[event]]:
            if not isinstance(path, int) and not layer.is_free(os.path.realpath(os.fsdecode(path))):
                raise PermissionError(f"an audit does not change {os.fsdecode(path)}")


@functools.cache
def install_hook() -> None:
    """An audit hook cannot be removed, so it is added once."""
    sys.addaudithook(watch_writes)


def entries_under(folder: Path) -> dict[Path, Path | None]:
    """All that is in a workspace but its temporary files, outermost first, and where each link leads."""
    tops = [top for top in folder.iterdir() if top.name != "tmp"]
    inner = [Path(at, name) for top in tops for at, dirs, files in os.walk(top) for name in dirs + files]
    return {path: path.readlink() if path.is_symlink() else None for path in (*tops, *inner)}


@functools.cache
def first_entries(folder: Path) -> tuple[int, dict[Path, Path | None]]:
    """The audit's own process, and the workspace as that found it."""
    return os.getpid(), entries_under(folder)


def remove_additions() -> None:
    """In a workspace, remove the new files, so that a script's next run finds none to resume from."""
    if IN_WORKSPACE not in os.environ:
        return
    process, before = first_entries(folder := Path(os.environ[IN_WORKSPACE]))
    if process != os.getpid():  # forks run side by side
        return
    for path, target in before.items():
        if target and not path.is_symlink() and path.parent.is_dir():  # it was borrowed, and then changed
            remove_tree(path)
            path.symlink_to(target)
    for path in sorted(entries_under(folder).keys() - before.keys(), reverse=True):
        remove_tree(path)


@contextlib.contextmanager
def files_kept(training: bool = False) -> Iterator[None]:
    """Changes to files go to an overlay, which is then dropped. In `training`, no program may be started."""
    with contextlib.ExitStack() as stack:
        if IN_WORKSPACE in os.environ and not training:  # programs and C libraries do not see an overlay
            remove_additions()
        else:
            install_hook()
            LAYERS.append(layer := Layer(training))
            stack.callback(LAYERS.pop)
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            stack.enter_context(Redirector(Overlay(layer.is_free, Path(folder)))).install()
        yield

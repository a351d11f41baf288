"""Keep the user's code from changing the user's files.

A write to a file that is there goes to a scratch copy, and so does its removal or renaming. New files are
made where they were meant to be, so that any library can read them back, and are removed afterwards.
"""

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from headcheck.auditing.standalone.containing import when_imported
from headcheck.auditing.standalone.preserving import is_users

CACHE_VARIABLES = ("_CACHE", "_CACHE_DIR", "CACHE_HOME", "HF_HOME", "TORCH_HOME", "TRANSFORMERS_HOME")
# By audit event: which of its arguments are paths that change, and whether a link there is followed.
WRITE_EVENTS = {
    "open": ([0], True),
    "os.truncate": ([0], True),
    "os.chmod": ([0], True),
    "os.utime": ([0], True),
    "os.remove": ([0], False),
    "os.rmdir": ([0], False),
    "os.rename": ([0, 1], False),
    "os.mkdir": ([0], False),
    "os.symlink": ([1], False),
    "os.link": ([1], False),
    "shutil.rmtree": ([0], False),
}
CREATING_EVENTS = ("os.mkdir", "os.symlink", "os.link")  # they fail on a path that is there


def is_cache(path: Path) -> bool:
    """Whether a path is in a library's cache, where downloads belong, or is a device."""
    named = [value for key, value in os.environ.items() if key.endswith(CACHE_VARIABLES) and value]
    caches = [Path(folder).expanduser().resolve() for folder in (*named, "~/.cache", "/dev", "/proc")]
    inside = any(path.is_relative_to(cache) and not Path.cwd().is_relative_to(cache) for cache in caches)
    return inside or "__pycache__" in path.parts or path.name.lower() == "nul"


class ScratchLayer:
    """The scratch copies of the user's files, and the files that are new."""

    def __init__(self, folder: str) -> None:
        self.folder, self.copies = folder, dict[Path, Path]()
        self.made: list[Path] = []
        self.temporary = {Path(folder).resolve()}  # made by `tempfile`, whose callers remove them
        self.other_threads = set(threading.enumerate()) - {threading.current_thread()}
        self.training = False

    def located(self, name: Any, follow: bool) -> Path | None:
        """The absolute path; None for a descriptor or a buffer, and in a thread that is not the audit's."""
        is_path = isinstance(name, str | bytes | os.PathLike)
        if not is_path or threading.current_thread() in self.other_threads:
            return None
        path = Path(os.fsdecode(name))
        return path.resolve() if follow or path.name in ("", "..") else path.parent.resolve() / path.name

    def is_protected(self, path: Path) -> bool:
        """Whether a path that is about to be written is the user's. A new one is noted for removal."""
        if path in self.made or not self.temporary.isdisjoint([path, *path.parents]) or is_cache(path):
            return False
        if not os.path.lexists(path):
            self.made.append(path)
            return False
        return path.is_file() or path.is_dir() or path.is_symlink()

    def place(self, name: Any, event: str = "open", contents: bool = False) -> Any:
        """Where a change to this path goes. The copy starts with the file's `contents`, or else empty."""
        path = self.located(name, WRITE_EVENTS[event][1])
        if path is None or not self.is_protected(path):
            return name
        if path not in self.copies and event not in CREATING_EVENTS:
            self.copies[path] = twin = Path(tempfile.mkdtemp(dir=self.folder), path.name)
            if path.is_dir() and not path.is_symlink():
                twin.mkdir()
            elif contents:
                shutil.copyfile(path, twin)
            else:
                twin.touch()
        return str(self.copies[path]) if path in self.copies else name

    def opened(self, name: Any, writes: bool, truncates: bool) -> Any:
        """The file to open in place of this one."""
        if writes:
            return self.place(name, contents=not truncates)
        twin = self.copies.get(self.located(name, True) or Path()) if self.copies else None
        return str(twin) if twin and twin.is_file() else name

    def undo(self, count: int) -> None:
        """Remove the new files and folders after the first `count`. A folder that others have used stays."""
        for path in sorted(self.made[count:], reverse=True):
            with contextlib.suppress(OSError):
                if path.is_dir() and not path.is_symlink():
                    path.rmdir()
                else:
                    path.unlink()
        del self.made[count:]


LAYERS = list[ScratchLayer]()  # the one in force, if any


def watch_writes(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook: refuse a change that was not redirected, and a program that a training step starts."""
    if not LAYERS:
        return
    layer = LAYERS[-1]
    if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
        layer.temporary.add(Path(os.fsdecode(arguments[0])).resolve())
    elif event in ("subprocess.Popen", "os.system") and layer.training and layer.located(".", True):
        caller: Any = sys._getframe(1)
        while caller.f_globals.get("__name__") in ("subprocess", "os"):
            caller = caller.f_back
        if is_users(str(caller.f_globals.get("__name__")).partition(".")[0]):
            raise PermissionError("it starts a program, whose writes could not be kept from your files")
    elif event == "sqlite3.connect" and layer.training:
        if (path := layer.located(arguments[0], True)) and layer.is_protected(path):
            raise PermissionError(f"an audit does not change {path}")
    elif event in WRITE_EVENTS and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        if event in ("os.remove", "os.rmdir") and arguments[1] != -1:
            return  # relative to an open folder, as in rmtree, whose own event has been seen
        places, follow = WRITE_EVENTS[event]
        paths = [path for i in places if (path := layer.located(arguments[i], follow))]
        for path in paths:
            if layer.is_protected(path) and event not in CREATING_EVENTS:
                raise PermissionError(f"an audit does not change {path}")
        if event == "os.rename" and paths and paths[-1] in layer.made:  # a folder takes its files along
            layer.made += [paths[-1] / inner.relative_to(paths[0]) for inner in paths[0].rglob("*")]


def redirected(function: Any, event: str, places: list[int]) -> Callable[..., Any]:
    """The function, with its arguments at these places redirected while a layer is in force."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        if LAYERS and kwargs.get("dir_fd") is None:
            for i in [i for i in places if i < len(args)]:
                given[i] = LAYERS[-1].place(args[i], event)
        return function(*given, **kwargs)

    return functools.update_wrapper(call, function, updated=())


def redirected_open(function: Any) -> Callable[..., Any]:
    """The same for `open` and `os.open`, which read a file's copy once it has one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not LAYERS or not args or kwargs.get("dir_fd") is not None:
            return function(*args, **kwargs)
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        if isinstance(mode, str):
            writes, truncates = bool(set(mode) & set("wax+")), "w" in mode
        else:
            writes, truncates = bool(mode & (os.O_WRONLY | os.O_RDWR)), bool(mode & os.O_TRUNC)
        return function(LAYERS[-1].opened(args[0], writes, truncates), *args[1:], **kwargs)

    return call


@functools.cache
def install_hook() -> None:
    """An audit hook cannot be removed, so it is added once."""
    sys.addaudithook(watch_writes)


@contextlib.contextmanager
def layered() -> Iterator[None]:
    """Put a layer in force, and patch the functions that write."""

    def patch(owner: Any, name: str, event: str, places: list[int]) -> None:
        stack.enter_context(mock.patch.object(owner, name, redirected(getattr(owner, name), event, places)))

    # These write from C++ or Rust, where no audit hook sees them.
    native: dict[str, Callable[[Any], Any]] = {
        "safetensors.torch": lambda module: patch(module, "serialize_file", "open", [1]),
        "tokenizers": lambda module: patch(module.Tokenizer, "save", "open", [1]),
    }
    install_hook()
    with contextlib.ExitStack() as stack:
        layer = ScratchLayer(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        for event, (places, _) in WRITE_EVENTS.items():
            if event != "open":
                module, name = event.split(".")
                patch(sys.modules[module], name, event, places)
        patch(os, "unlink", "os.remove", [0])
        patch(os, "replace", "os.rename", [0, 1])
        patch(torch.serialization._open_zipfile_writer_file, "__init__", "open", [1])
        patch(torch.jit._script.RecursiveScriptModule, "save", "open", [1])
        for owner in (builtins, io, os):
            stack.enter_context(mock.patch.object(owner, "open", redirected_open(owner.open)))
        for name, act in native.items():
            stack.enter_context(when_imported(name, act))
        LAYERS.append(layer)
        stack.callback(LAYERS.pop)
        yield


@contextlib.contextmanager
def files_kept(training: bool = False) -> Iterator[None]:
    """Afterwards the user's files are as they were. In `training`, the user's code may start no program."""
    with contextlib.nullcontext() if LAYERS else layered():
        layer = LAYERS[-1]
        count = len(layer.made)
        try:
            with mock.patch.multiple(layer, copies=dict(layer.copies), training=training):
                yield
        finally:
            layer.undo(count)

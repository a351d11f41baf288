"""Redirect a program's changes to files into a folder of ours, where it finds them again."""

import builtins
import contextlib
import errno
import functools
import io
import itertools
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from headcheck.sandbox.monitor import WRITING
from headcheck.support.imports import after_import
from headcheck.support.trees import is_inside, remove_tree

# By module, the functions that hand a path to C: its position and keyword, and whether they write there.
_SAFETENSORS = {"serialize_file": (1, "filename", True), "safe_open": (0, "filename", False)}
_NATIVE = {
    "torch.serialization": {"_open_zipfile_writer_file.__init__": (1, "name", True)},
    "torch": {"load": (0, "f", False), "jit._script.RecursiveScriptModule.save": (1, "f", True)},
    "sqlite3": {"connect": (0, "database", True)},
    "safetensors": _SAFETENSORS,
    "safetensors.torch": _SAFETENSORS,
    "transformers.modeling_utils": {"safe_open": _SAFETENSORS["safe_open"]},
    "tokenizers": {"Tokenizer.save": (1, "path", True), "Tokenizer.from_file": (0, "path", False)},
    "pyarrow": {"memory_map": (0, "path", False)},
}


class _Limit(threading.local):
    """Redirectors may nest, and are numbered from the disk up. In each thread, those below this one act."""

    number = math.inf


_LIMIT, _NUMBERS = _Limit(), itertools.count(1)


@contextlib.contextmanager
def _below(number: float) -> Iterator[None]:
    """Pass by this redirector and the later ones. Below 0 is the disk itself."""
    before, _LIMIT.number = _LIMIT.number, number
    try:
        yield
    finally:
        _LIMIT.number = before


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Overlay:
    """A layer over the whole disk. It holds each changed file, and a mark for each that was deleted."""

    def __init__(self, is_free: Callable[[str], bool], folder: Path) -> None:
        self._is_free = is_free
        self._upper, self._deleted = folder / "private" / "outside", folder / "private" / "deleted"

    def covers(self, path: str) -> bool:
        """Is a change to this path redirected?"""
        places = os.path.abspath(path), os.path.realpath(path)  # noqa: PTH100
        return not any(map(self._is_free, places))

    def _within(self, layer: Path, path: str | Path) -> Path:
        real = Path(os.path.realpath(path))
        return layer.joinpath(real.drive.strip(":\\"), *real.parts[1:])

    def _is_deleted(self, path: str | Path) -> bool:
        mark = self._within(self._deleted, path)
        return any(
            place.is_file() for place in (mark, *mark.parents) if is_inside(str(place), str(self._deleted))
        )

    def may_hold(self, path: str) -> bool:
        """A quick test, which is false of most paths: might this one have been changed or deleted?"""
        with _below(0):
            if self._deleted.exists() and self._is_deleted(path):
                return True
            return self._upper.exists() and os.path.lexists(self._within(self._upper, path))

    def for_reading(self, path: str) -> str:
        """Where the program's view of this path is. A folder that is in both layers is the real one."""
        upper = self._within(self._upper, path)
        merged = upper.is_dir() and Path(path).is_dir()
        return str(upper) if self._is_deleted(path) or (upper.exists() and not merged) else path

    def for_writing(self, path: str, keep: bool = True) -> str:
        """Where to change this path. A file that is there is copied first, if its content is to be kept."""
        if not self.covers(path):
            return path
        upper = self._within(self._upper, path)
        if Path(self.for_reading(str(Path(path).absolute().parent))).is_dir():
            upper.parent.mkdir(parents=True, exist_ok=True)
        if not upper.exists() and (seen := Path(self.for_reading(path))).exists():
            if seen.is_dir():
                upper.mkdir()
            elif keep:
                shutil.copy2(seen, upper)
            else:
                upper.touch()
        return str(upper)

    def entries(self, path: str) -> list[os.DirEntry[str]]:
        """What a folder holds, in both layers."""
        found = {e.name: e for e in os.scandir(self.for_reading(path)) if self.for_reading(e.path) == e.path}
        with contextlib.suppress(OSError):
            return list(({e.name: e for e in os.scandir(self._within(self._upper, path))} | found).values())
        return list(found.values())

    def mkdir(self, path: str) -> None:
        Path(self.for_writing(path, keep=False)).mkdir()

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all that it holds."""
        if not os.path.lexists(self.for_reading(path)):
            raise _error(errno.ENOENT, path)
        remove_tree(self._within(self._upper, path))
        if os.path.lexists(path) and not self._is_deleted(path):
            remove_tree(mark := self._within(self._deleted, path))
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def rename(self, source: str, target: str) -> None:
        if self.covers(source) and Path(self.for_reading(source)).is_dir() and Path(source).is_dir():
            raise _error(errno.EXDEV, source)  # as between two disks, where `shutil.move` copies
        Path(self.for_writing(source)).replace(self.for_writing(target, keep=False))
        if self.covers(source) and os.path.lexists(self.for_reading(source)):
            self.remove(source)


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


class Redirector(contextlib.ExitStack):
    """Replaces Python's functions on paths, until it is closed, by ones that go through an overlay."""

    def __init__(self, overlay: Overlay) -> None:
        super().__init__()
        self._overlay = overlay
        self._number: float = next(_NUMBERS)

    def _set(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self.callback(setattr, owner, name, original := vars(owner)[name])
        setattr(owner, name, staticmethod(function) if isinstance(original, staticmethod) else function)

    def _covered(self, path: object, named: dict[str, Any], reads: bool = False) -> str | None:
        if self._number >= _LIMIT.number or not isinstance(path, str | bytes | os.PathLike):
            return None
        relative = any(value is not None for name, value in named.items() if name.endswith("dir_fd"))
        if relative or (name := os.fsdecode(path)) in ("", ":memory:"):
            return None
        if reads and not self._overlay.may_hold(name):
            return None
        with _below(self._number):
            return name if self._overlay.covers(name) else None

    def _translate(
        self, owner: Any, name: str, position: int, keyword: str, writes: Callable[..., Any]
    ) -> None:
        """Have a function get the redirected path. `writes` tells from its arguments what it will do."""
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def redirected(*arguments: Any, **named: Any) -> Any:
            given = arguments[position] if position < len(arguments) else named.get(keyword)
            flags = writes(*arguments, **named)
            if path := self._covered(given, named, reads=not flags & WRITING):
                with _below(self._number):
                    keep, overlay = not flags & os.O_TRUNC, self._overlay
                    place = overlay.for_writing(path, keep) if flags & WRITING else overlay.for_reading(path)
                if place != path and position < len(arguments):
                    arguments = (*arguments[:position], place, *arguments[position + 1 :])
                elif place != path:
                    named[keyword] = place
            return original(*arguments, **named)

        self._set(owner, name, redirected)

    def _replace(self, owner: Any, name: str, count: int, instead: Callable[..., Any]) -> None:
        """Have `instead` get a function's first `count` arguments, if one of them is an outside path."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def redirected(*arguments: Any, **named: Any) -> Any:
            paths = arguments[:count]
            if len(paths) < count or not any(self._covered(path, named) for path in paths):
                return original(*arguments, **named)
            with _below(self._number):
                return instead(*map(os.fsdecode, paths))

        self._set(owner, name, redirected)

    def install(self) -> None:
        """Take effect."""
        # A module that is imported meanwhile may keep one of our functions, which must then do nothing.
        self.callback(setattr, self, "_number", math.inf)
        overlay = self._overlay

        def by_mode(file: object = None, mode: str = "r", *_: object, **__: object) -> int:
            if "w" in mode:
                return os.O_TRUNC
            return os.O_RDWR if set(mode) & set("ax+") else os.O_RDONLY

        def remove_tree_if_there(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                overlay.remove(path)

        def remove_if_empty(path: str) -> None:
            if overlay.entries(path):
                raise _error(errno.ENOTEMPTY, path)
            overlay.remove(path)

        for owner in (builtins, io):
            self._translate(owner, "open", 0, "file", by_mode)
        self._translate(os, "open", 0, "path", lambda path, flags, *_, **__: flags)
        for name in {"stat", "lstat", "statvfs", "access", "chdir", "readlink", "listxattr"} & {*vars(os)}:
            self._translate(os, name, 0, "path", lambda *_, **__: os.O_RDONLY)
        for name in ("chmod", "utime", "truncate"):
            self._translate(os, name, 0, "path", lambda *_, **__: os.O_RDWR)
        # A hard link is made to a copy, or a write to it would reach the user's file.
        for name, flags in (("link", os.O_RDWR), ("symlink", os.O_RDONLY)):
            self._translate(os, name, 0, "src", lambda *_, flags=flags, **__: flags)
            self._translate(os, name, 1, "dst", lambda *_, **__: os.O_CREAT)
        self._replace(os, "listdir", 1, lambda path: [entry.name for entry in overlay.entries(path)])
        self._replace(os, "scandir", 1, lambda path: _Listing(overlay.entries(path)))
        self._replace(os, "mkdir", 1, overlay.mkdir)
        self._replace(os, "rmdir", 1, remove_if_empty)
        self._replace(shutil, "rmtree", 1, remove_tree_if_there)
        for name in ("remove", "unlink"):
            self._replace(os, name, 1, overlay.remove)
        for name in ("rename", "replace"):
            self._replace(os, name, 2, overlay.rename)
        for library in _NATIVE:
            self.callback(after_import(library, self._patch))

    def _patch(self, library: Any) -> None:
        for name, (position, keyword, writes) in _NATIVE[library.__name__].items():
            flags = os.O_RDWR if writes else os.O_RDONLY
            *inner, name = name.split(".")
            owner = functools.reduce(getattr, inner, library)
            self._translate(owner, name, position, keyword, lambda *_, flags=flags, **__: flags)

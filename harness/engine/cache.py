"""Results on disk, under a key made of everything that can change them."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import platformdirs

from headcheck.support.errors import UsageError
from headcheck.support.files import write_atomic

_PACKAGES = ("headcheck", "headcheck.impl", "headcheck.oracles", "headcheck.properties", "headcheck.mutants")


def package_folder(name: str) -> Path:
    """Where one of our packages is, found without importing it."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


@functools.cache
def own_digest() -> str:
    """Of headcheck's own files, which an editable install changes without changing its version."""
    hashed = hashlib.sha256()
    for folder in map(package_folder, _PACKAGES):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".json", ".toml") and "__pycache__" not in path.parts:
                with contextlib.suppress(OSError):
                    hashed.update(path.read_bytes())
    return hashed.hexdigest()


@functools.cache
def installed() -> list[str]:
    """Python's version and every package's, read from folder names because that takes no time."""
    found = [sys.version]
    extra = [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    for folder in [*map(Path, sys.path[1:]), *extra]:
        suffixes = (".dist-info", ".egg-info", ".pth", *([".py"] if folder in extra else []))
        with contextlib.suppress(OSError):
            found += sorted(path.name for path in folder.iterdir() if path.name.endswith(suffixes))
    return found


def digest(*parts: object) -> str:
    """Of values whose repr is stable."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def _stamp(path: str) -> list[int] | None:
    try:
        found = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [found.st_size, found.st_mtime_ns]


class Cache:
    """A damaged or unwritable cache only costs time."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.folder = Path(os.environ.get("HEADCHECK_CACHE_DIR") or platformdirs.user_cache_dir("headcheck"))

    def _path(self, key: object) -> Path:
        return self.folder / f"{digest(key, own_digest(), installed())}.json"

    def get(self, key: object) -> Any:
        """The stored value, or None."""
        if self.enabled:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                entry = json.loads(self._path(key).read_bytes())
                fresh = all(_stamp(path) == stamp for path, stamp in entry["outside"].items())
                if fresh and entry["digest"] == digest(entry["value"]):
                    return entry["value"]
        return None

    def put(self, key: object, value: object, outside: Iterable[str] = ()) -> None:
        """`outside` names files that the runs read from outside their snapshot."""
        if self.enabled:
            stored = json.loads(json.dumps(value))
            entry = {"value": stored, "digest": digest(stored), "outside": {p: _stamp(p) for p in outside}}
            with contextlib.suppress(UsageError):
                write_atomic(self._path(key), json.dumps(entry))

"""A store of results on disk, by key. `caching/` builds on it for results that depend on what runs read."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import sys
import zlib
from pathlib import Path
from typing import Any

import platformdirs

from headcheck.support.errors import HeadcheckError
from headcheck.support.files import write_atomic

PACKAGES = ("headcheck", "headcheck.impl", "headcheck.oracles", "headcheck.properties", "headcheck.mutants")


def package_folder(name: str) -> Path:
    """The folder of one of our packages, found without importing it."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


@functools.cache
def own_digest(packages: tuple[str, ...] = PACKAGES) -> str:
    """A digest of headcheck's own files, which an editable install changes without changing its version."""
    hashed = hashlib.sha256()
    for folder in map(package_folder, packages):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".json", ".toml") and "__pycache__" not in path.parts:
                with contextlib.suppress(OSError):
                    hashed.update(path.read_bytes())
    return hashed.hexdigest()


def _checksum(path: Path) -> int:
    """A package may be installed again at the same version, as a sibling in a monorepo is."""
    with contextlib.suppress(OSError):
        return zlib.crc32((path / "RECORD" if path.is_dir() else path).read_bytes())
    return 0


@functools.cache
def installed() -> list[tuple[str, object]]:
    """Python's version, and each package's name with a checksum of its files' hashes."""
    found: list[tuple[str, object]] = [("python", sys.version)]
    extra = [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    for folder in [*map(Path, sys.path[1:]), *extra]:
        suffixes = (".dist-info", ".egg-info", ".pth", *([".py"] if folder in extra else []))
        with contextlib.suppress(OSError):
            paths = sorted(path for path in folder.iterdir() if path.name.endswith(suffixes))
            found += [(path.name, _checksum(path)) for path in paths]
    return found


def digest(*parts: object) -> str:
    """A SHA-256 of some values, whose repr must be the same in every process."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


class Cache:
    """A folder of JSON values, each under a key and the versions of headcheck, Python and all packages.

    A damaged or unwritable cache only costs time. One that is not `enabled` is neither read nor written.
    """

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.folder = Path(os.environ.get("HEADCHECK_CACHE_DIR") or platformdirs.user_cache_dir("headcheck"))

    def _path(self, key: object) -> Path:
        return self.folder / f"{digest(key, own_digest(), installed())}.json"

    def get(self, key: object) -> Any:
        """The stored value, or None."""
        if self.enabled:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                entry = json.loads(self._path(key).read_bytes())
                if entry["digest"] == digest(entry["value"]):
                    return entry["value"]
        return None

    def put(self, key: object, value: object) -> None:
        """Store a value that JSON can hold."""
        if self.enabled:
            stored = json.loads(json.dumps(value))
            with contextlib.suppress(HeadcheckError):
                write_atomic(self._path(key), json.dumps({"value": stored, "digest": digest(stored)}))

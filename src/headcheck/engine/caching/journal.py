"""Results on disk, each written the moment it is known, with a digest of all that it depends on."""

import contextlib
import json
import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headcheck.engine.cache import digest
from headcheck.engine.caching.stamps import Stamps
from headcheck.support.errors import HeadcheckError
from headcheck.support.files import write_atomic

VERSIONS = 3  # of one result, so that undoing an edit costs nothing


class Journal:
    """A file with one JSON line for each result. A damaged line or an unwritable file only costs time."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._entries: defaultdict[str, deque[dict[str, Any]]] = defaultdict(lambda: deque(maxlen=VERSIONS))
        self._writer = secrets.token_hex(4)
        lines: list[bytes] = []
        with contextlib.suppress(OSError):
            lines = path.read_bytes().split(b"\n")
        for line in lines:
            check, _, text = line.decode(errors="replace").partition(" ")
            if check == digest(text):
                entry = json.loads(text)
                earlier = self._entries[entry["name"]]
                if earlier and earlier[-1]["writer"] == entry["writer"]:
                    earlier.pop()  # the same run has thought better of it
                earlier.append(entry)
        kept = [entry for entries in self._entries.values() for entry in entries]
        if len(lines) > 2 * len(kept) + 100:
            with contextlib.suppress(HeadcheckError):
                write_atomic(path, "".join(map(self._line, kept)))

    @staticmethod
    def _line(entry: dict[str, Any]) -> str:
        text = json.dumps(entry)
        return f"\n{digest(text)} {text}"  # the newline first ends a line that was cut short

    def values(self, name: str) -> list[Any]:
        """What has been stored under a name, the latest first, whether or not it still stands."""
        return [entry["value"] for entry in reversed(self._entries.get(name, ()))]

    def get(self, name: str, key: object, stamps: Stamps) -> Any:
        """The value stored under this name and key, if its dependencies are as they were, and else None."""
        for entry in reversed(self._entries.get(name, ())):
            if entry["key"] == digest(key) and entry["seal"] == stamps.seal(entry["dependencies"]):
                return entry["value"]
        return None

    def put(self, name: str, key: object, value: object, dependencies: Iterable[str], stamps: Stamps) -> None:
        """Store a value for later runs. With a dependency that is unknowable, no `get` will return it."""
        dependencies = sorted(dependencies)
        seal = stamps.seal(dependencies)
        entry = {"name": name, "writer": self._writer, "key": seal and digest(key), "value": value}
        line = self._line(entry | {"seal": seal, "dependencies": dependencies if seal else []})
        with self._lock, contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                file.write(line.encode())

"""Verdicts on disk, each written the moment it is known, with the digest of what it rests on."""

import contextlib
import json
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from headcheck.engine.cache import digest
from headcheck.support.errors import UsageError
from headcheck.support.files import write_atomic

EVERYTHING = ("*",)


class Journal:
    """A JSON line for each verdict; an id's last stands. A damaged or unwritable file only costs time."""

    def __init__(self, path: Path | None, parts: Mapping[str, str]) -> None:
        self._path, self._parts = path, parts
        self._lines: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()
        if path is None:
            return
        with contextlib.suppress(OSError):
            lines = path.read_bytes().split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    entry = json.loads(line)
                    if entry.pop("check") == digest(entry):
                        self._lines[entry["id"]] = entry
            if len(lines) > 4 * len(self._lines) + 1000:
                with contextlib.suppress(UsageError):
                    write_atomic(path, "".join(map(self._line, self._lines.values())))

    @staticmethod
    def _line(entry: dict[str, Any]) -> str:
        return "\n" + json.dumps(entry | {"check": digest(entry)})  # the newline first ends a line cut short

    def _seal(self, change: object, parts: Collection[str]) -> str:
        return digest(change, [(part, self._parts.get(part)) for part in parts])

    def killers(self) -> dict[str, str]:
        """The test that last killed each mutant, whether or not that verdict still stands."""
        return {
            id: line["value"]["killed_by"] for id, line in self._lines.items() if line["value"]["killed_by"]
        }

    def get(self, mutant: str, change: object) -> dict[str, Any] | None:
        line = self._lines.get(mutant)
        return dict(line["value"]) if line and line["seal"] == self._seal(change, line["parts"]) else None

    def put(
        self, mutant: str, change: object, value: Mapping[str, Any], parts: Collection[str] = EVERYTHING
    ) -> None:
        if self._path is None:
            return
        parts = sorted(parts)
        entry = json.loads(
            json.dumps({"id": mutant, "value": value, "parts": parts, "seal": self._seal(change, parts)})
        )
        with self._lock, contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                file.write(self._line(entry).encode())

"""Write the lines from which the judge builds a run's record."""

import errno
import json
import os
from collections.abc import Callable
from pathlib import Path

from headcheck.engine.events import NO_SPACE_EXIT

Emit = Callable[..., None]


class Emitter:
    """Call it with an event and its fields. A process that a test forks reports nothing."""

    def __init__(self, path: Path, token: str) -> None:
        # Bound now, before a test can replace them.
        self._write, self._encode, self._getpid, self._exit = os.write, json.dumps, os.getpid, os._exit
        self._open(path, token)

    def _open(self, path: Path, token: str) -> None:
        self._fd, self._token = os.open(path, os.O_WRONLY | os.O_APPEND), token
        self._owner: int | None = None

    def reopen(self, path: Path, token: str) -> None:
        """Report from now on for the run that this process was forked for."""
        os.close(self._fd)
        self._open(path, token)

    def close(self) -> None:
        """Report nothing more."""
        os.close(self._fd)
        self._owner = -1

    def __call__(self, event: str, **fields: object) -> None:
        self._owner = self._owner or self._getpid()
        line = f"\n{self._token} {self._encode({'event': event, **fields})}\n".encode()
        try:
            while line and self._getpid() == self._owner:
                line = line[self._write(self._fd, line) :]
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._exit(NO_SPACE_EXIT)
            raise

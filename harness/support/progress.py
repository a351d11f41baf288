"""Progress on standard error: one changing line on a terminal, and a plain line for each stage in a pipe."""

import shutil
import sys
import threading


class Progress:
    """This one is silent."""

    def stage(self, title: str, total: int = 0) -> None:
        """Begin a stage of `total` steps."""

    def step(self) -> None:
        """One step of the stage is done."""

    def clear(self) -> None:
        """Leave the line free for other output."""


class StderrProgress(Progress):
    def __init__(self) -> None:
        self._title, self._done, self._total = "", 0, 0
        self._terminal = sys.stderr.isatty()
        self._lock = threading.Lock()

    def stage(self, title: str, total: int = 0) -> None:
        self._title, self._done, self._total = title, 0, total
        self._show(in_pipe=True)

    def step(self) -> None:
        with self._lock:
            self._done = min(self._done + 1, self._total)
            self._show(in_pipe=self._total >= 100 and self._done % (self._total // 10) == 0)

    def clear(self) -> None:
        if self._terminal:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def _show(self, in_pipe: bool) -> None:
        count = f" {self._done}/{self._total}" if self._total and (self._terminal or self._done) else ""
        if self._terminal:
            filled = 20 * self._done // self._total if self._total else 0
            bar = f" [{'#' * filled:<20}]" if self._total else " ..."
            line = f"{self._title}{bar}{count}"[: shutil.get_terminal_size().columns - 1]
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
        elif in_pipe:
            print(f"{self._title}{count}", file=sys.stderr, flush=True)

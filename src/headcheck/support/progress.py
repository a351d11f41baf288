"""Tell the user how far a long job has come."""

import sys
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

PIPE_SECONDS = 10.0  # the longest that a log stays silent during a stage
PACE_SECONDS, PACE_STEPS = 10.0, 20  # a stage shows the time left once it has lasted both


def duration(seconds: float) -> str:
    """A rounded time, such as "40 s", "12 min" or "2.5 h"."""
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Progress:
    """Receives the stages and steps of a job. This one shows nothing; subclass it to show them your way."""

    def stage(self, title: str, total: int = 0) -> None:
        """Begin a stage of `total` steps."""

    def step(self) -> None:
        """One step of the stage is done."""

    def clear(self) -> None:
        """Leave the line free for other output, until the next stage or step."""


class StderrProgress(Progress):
    """Shows a bar on standard error if that is a terminal.

    Otherwise it prints a line for each stage, for each tenth of a long one, and after too long a silence.
    """

    def __init__(self) -> None:
        self._on_terminal, self._lock = sys.stderr.isatty(), threading.RLock()
        self._title, self._done, self._total, self._began = "", 0, 0, 0.0
        self._bar: rich.progress.Progress | None = None
        self._timer: threading.Timer | None = None

    def stage(self, title: str, total: int = 0) -> None:
        from headcheck.support.reporting.markup import printable

        with self._lock:
            self._title, self._done, self._total, self._began = printable(title), 0, total, time.monotonic()
            if self._on_terminal:
                self._draw()
            else:
                self._print()

    def step(self) -> None:
        with self._lock:
            self._done = min(self._done + 1, self._total)
            if self._on_terminal:
                self._draw()
            elif self._total >= 100 and self._done % (self._total // 10) == 0:
                self._print()
            elif self._timer is None:
                self._wait()

    def clear(self) -> None:
        with self._lock:
            if self._bar:
                self._bar.stop()
            if self._timer:
                self._timer.cancel()
            self._bar = self._timer = None

    def _draw(self) -> None:
        from rich import progress
        from rich.console import Console

        if self._bar is None:
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(20),
                progress.TextColumn("{task.fields[count]}"),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("", count="")
            self._bar.start()
            self._bar.console.show_cursor()  # an error may end the job before `clear`
        self._bar.update(
            self._bar.task_ids[0],
            description=self._title,
            total=self._total or 1,
            completed=self._done,
            count=self._count() if self._total else "",
            refresh=True,
        )

    def _count(self) -> str:
        count, spent = f"{self._done}/{self._total}", time.monotonic() - self._began
        if spent < PACE_SECONDS or not PACE_STEPS <= self._done < self._total:
            return count
        return f"{count}, {duration(spent * (self._total / self._done - 1))} left at this pace"

    def _print(self, suffix: str = "") -> None:
        count = f" {self._count()}" if self._total and (self._done or suffix) else ""
        print(f"{self._title}{count}{suffix}", file=sys.stderr, flush=True)
        self._wait()

    def _wait(self) -> None:
        self.clear()
        self._timer = threading.Timer(PIPE_SECONDS, self._remind)
        self._timer.daemon = True
        self._timer.start()

    def _remind(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._print(f" ({time.monotonic() - self._began:.0f} s)")

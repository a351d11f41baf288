"""Time a test in a way that a loaded machine does not change."""

import contextlib
import os
import sys
import time


class Stopwatch:
    """CPU time plus time asleep: the wall clock less the time spent waiting for a core."""

    def __init__(self) -> None:
        self._clock = time.perf_counter  # taken before any test can replace it
        self._statistics: int | None = None
        self.restart()

    def restart(self) -> None:
        """Start from zero, for the process that calls this."""
        with contextlib.suppress(OSError):
            if self._statistics is not None:
                os.close(self._statistics)
            self._statistics = None
            if sys.platform == "linux":
                self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._last = self.now()

    def lap(self) -> float:
        """The seconds since the last lap."""
        last, self._last = self._last, self.now()
        return max(0.0, self._last - last)

    def now(self) -> float:
        """Seconds from some start."""
        try:
            queued = 0 if self._statistics is None else int(os.pread(self._statistics, 128, 0).split()[1])
        except (OSError, ValueError, IndexError):
            queued = 0
        return self._clock() - queued / 1e9

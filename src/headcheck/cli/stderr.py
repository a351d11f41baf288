"""Print errors and notes on standard error."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from headcheck.api import own_credentials, printable, without_commands


def say(text: str) -> None:
    """Print a line, in place of the progress bar if one is showing."""
    start = "\r\033[K" if sys.stderr.isatty() else ""
    print(start + without_commands(printable(own_credentials().hide(text))), file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._said:
            self._said.add(text)
            say(f"Note: {text}")


@contextlib.contextmanager
def printing_notes() -> Iterator[None]:
    """Within the block, print each of the `headcheck` logger's notes once."""
    logger, handler = logging.getLogger("headcheck"), _Notes()
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated

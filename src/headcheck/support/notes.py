"""Tell the user how an input was read, without changing the result.

Notes go to the `headcheck` logger as warnings, and the command line prints them on standard error.
"""

import functools
import logging

LOGGER = logging.getLogger("headcheck")


def note(text: str) -> None:
    """Log one note, such as `note("roster.csv: skipped 2 title lines")`."""
    # Handed over directly, since an audit disables logging to keep other libraries quiet.
    LOGGER.handle(LOGGER.makeRecord(LOGGER.name, logging.WARNING, "", 0, "%s", (text,), None))


@functools.cache
def note_once(text: str) -> None:
    """Log a note about the machine, which one process need hear only once."""
    note(text)

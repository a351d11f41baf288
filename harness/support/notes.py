"""Tell the user how an input was read, without changing the result.

Notes go to the `headcheck` logger as warnings, and the command line prints them on standard error.
"""

import logging

LOGGER = logging.getLogger("headcheck")


def note(text: str) -> None:
    """Log one note, such as `note("roster.csv: skipped 2 title lines")`."""
    LOGGER.warning("%s", text)

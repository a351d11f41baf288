"""Write rows as CSV in which no text can become a spreadsheet's formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from headcheck.support.names import printable

_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@＝＋－＠])")


def to_csv(rows: Iterable[Sequence[str | float | bool | None]]) -> str:
    """The rows as CSV. Text that would be run as a formula gets a leading apostrophe."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return out.getvalue()


def _cell(value: str | float | bool | None) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    return f"{value:.10g}"

"""CSV: read as spreadsheets save it, and written so that no cell runs as a formula."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path

from headcheck.support.errors import UsageError
from headcheck.support.files import MAX_TEXT_BYTES
from headcheck.support.names import printable
from headcheck.support.records import read_sheet, table_records

_YES, _NO = (
    ("yes", "y", "true", "1", "x", "late", "pass", "passed"),
    ("no", "n", "false", "0", "fail", "failed"),
)
# A spreadsheet set to another separator also starts a cell after a semicolon.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@＝＋－＠])")


@dataclass(frozen=True)
class Line:
    """One row, by the names that `read_table` was given for its columns."""

    where: str
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def error(self, column: str, problem: str) -> UsageError:
        return UsageError(f"{self.where}: {column} is {self[column]!r}: {problem}")

    def number(self, column: str) -> float | None:
        text = unicodedata.normalize("NFKC", self[column]).replace("−", "-")
        if not text:
            return None
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise self.error(column, "the comma could mark decimals or thousands; write it as 1.5 or 1500")
        if not re.fullmatch(r"[+-]?(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][+-]?0?\d)?", text):
            raise self.error(column, "write a plain number, like 7.5")
        return float(text.replace(",", "."))

    def flag(self, column: str) -> bool | None:
        text = self[column].casefold()
        if text and text not in _YES + _NO:
            raise self.error(column, "write yes or no")
        return text in _YES if text else None

    def moment(self, column: str, day_ends: bool = False) -> datetime | None:
        try:
            return parse_moment(self[column], day_ends) if self[column] else None
        except ValueError as problem:
            raise self.error(column, str(problem)) from None


def parse_moment(text: str, day_ends: bool = False) -> datetime:
    """A time with its year first, local unless it has an offset. With `day_ends`, a date lasts all day."""
    day = re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ] *(\d\d?)(:.*))?", text.strip())
    try:
        if not day:
            raise ValueError
        rest = re.sub(r" (?=Z$|[+-]\d)", "", (day[5] or ":00").replace("UTC", "Z"))
        moment = datetime.fromisoformat(f"{day[1]}-{day[2]:0>2}-{day[3]:0>2}T{day[4] or 0:0>2}{rest}")
        return (datetime.combine(moment, time.max) if day_ends and not day[4] else moment).astimezone()
    except (ValueError, OverflowError):
        raise ValueError("write the year first, like 2026-03-01 23:59 or 2026-03-01T23:59-05:00") from None


def read_table(path: Path, columns: Mapping[str, Sequence[str]], keys: Sequence[str]) -> list[Line]:
    """The rows under the header, which is the row that has most of `columns` and at least one of `keys`.

    `columns` gives the headings that each column goes by, best first. Case and punctuation do not count.
    """
    text, _ = read_sheet(path, MAX_TEXT_BYTES)
    found = table_records(text, path, columns, lambda has: not has.isdisjoint(keys))
    if found is None:
        wanted = ", ".join(columns[key][0] for key in keys)
        raise UsageError(f"{path}: no header row found; it needs one of these columns: {wanted}")
    return [
        Line(f"{path}, {place}", {column: _clean(cell) for column, cell in cells.items()})
        for place, cells in found.rows
    ]


def _clean(cell: str) -> str:
    """The cell's text on one line, without what a spreadsheet, or `to_csv`, adds to keep it text."""
    text = printable(" ".join(cell.replace("\u200b", "").split()))
    return re.sub(r'^="(.*)"$', r"\1", re.sub(r"(^|;)'(?=[\s\"]*[=+\-@＝＋－＠\d])", r"\1", text))


def to_csv(rows: Iterable[Sequence[str | float | bool | None]]) -> str:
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

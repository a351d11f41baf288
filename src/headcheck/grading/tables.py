"""Read the instructor's sheets as spreadsheets save them: their cells, numbers and times."""

import contextlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path

from headcheck.support.errors import UsageError
from headcheck.support.files import MAX_TEXT_BYTES
from headcheck.support.names import printable
from headcheck.support.notes import note
from headcheck.support.records import first_row, read_sheet, split_rows, table_records

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = re.compile(rf"(?i)\b({'|'.join(_MONTHS)})")
_SLASHED = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)(?![\d/.-]),?(.*)")
DATE_ORDERS = ("dmy", "mdy")
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 20, 1))
_YES, _NO = (
    ("yes", "y", "true", "1", "x", "late", "pass", "passed"),
    ("no", "n", "false", "0", "fail", "failed"),
)


@dataclass(frozen=True)
class SheetRow:
    """One row, by the names that `Sheet.lines` was given for its columns."""

    where: str
    cells: dict[str, str]
    date_order: str | None = None

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def error(self, column: str, problem: str) -> UsageError:
        """The error to raise for a cell that cannot be used."""
        return UsageError(f"{self.where}: {column} is {self[column]!r}: {problem}")

    def number(self, column: str) -> float | None:
        """The number in a cell, with a decimal point or comma; None if it is empty."""
        text = unicodedata.normalize("NFKC", self[column]).replace("−", "-")
        if not text:
            return None
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise self.error(column, "the comma could mark decimals or thousands; write it as 1.5 or 1500")
        if not re.fullmatch(r"[+-]?(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][+-]?0?\d)?", text):
            raise self.error(column, "write a plain number, like 7.5")
        return float(text.replace(",", "."))

    def flag(self, column: str) -> bool | None:
        """The yes or no in a cell; None if it is empty."""
        text = self[column].casefold()
        if text and text not in _YES + _NO:
            raise self.error(column, "write yes or no")
        return text in _YES if text else None

    def moment(self, column: str, day_ends: bool = False, or_skip: bool = False) -> datetime | None:
        """The time in a cell; None if it is empty or a dash. With `or_skip`, also if it cannot be read."""
        try:
            return parse_moment(self[column], day_ends, self.date_order) if self[column].strip("-") else None
        except ValueError as problem:
            if not or_skip:
                raise self.error(column, str(problem)) from None
        note(f"{self.where}: {column} is {self[column]!r}, which was not read as a time")
        return None


def _in_words(text: str) -> tuple[datetime, bool]:
    """A date that names its month in English, and whether it gives a time of day."""
    import dateutil.parser

    def zone(name: str | None, offset: int | None) -> timezone | None:
        if name and offset is None:
            raise ValueError  # "CST" is one of several
        return None if offset is None else timezone(timedelta(seconds=offset))

    if not (_MONTH.search(text) and re.search(r"\b\d{4}\b", text)):
        raise ValueError
    # What the text leaves out comes from the default, and so differs between the two.
    one, other = (dateutil.parser.parse(text, default=default, tzinfos=zone) for default in _DEFAULTS)
    if one.date() != other.date():
        raise ValueError
    return one, one.hour == other.hour


def _readings(text: str) -> dict[str, date]:
    """The day that a date such as 3/25/2026 is in each order that fits it."""
    found = {}
    if parts := _SLASHED.fullmatch(text):
        first, second, year = map(int, parts.groups()[:3])
        for order, day, month in (("dmy", first, second), ("mdy", second, first)):
            with contextlib.suppress(ValueError):
                found[order] = date(year if year > 99 else 2000 + year, month, day)
    return found


def _with_month_named(text: str, order: str | None) -> str:
    """`3/25/2026 8:10 PM` as `25 Mar 2026 8:10 PM`. Other text stays as it is."""
    if not (parts := _SLASHED.fullmatch(text)):
        return text
    days = {day for fitting, day in _readings(text).items() if order in (None, fitting)}
    if not days:
        raise ValueError(f"there is no such day in the order {order}" if order else "there is no such day")
    if len(days) > 1 or (order is None and len(parts[3]) == 2):  # such a year may also come first
        raise ValueError("the order of day and month is not clear: add --date-order dmy or --date-order mdy")
    day = days.pop()
    return f"{day.day} {_MONTHS[day.month - 1]} {day.year} {parts[4]}"


def parse_moment(text: str, day_ends: bool = False, order: str | None = None) -> datetime:
    """A time, local unless it has an offset. `order` settles a date that has two readings.

    With `day_ends`, a date alone lasts all day.
    """
    text = _with_month_named(text.strip(), order)
    try:
        if day := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ] *(\d\d?)(:.*))?", text):
            rest = re.sub(r" (?=Z$|[+-]\d)", "", (day[5] or ":00").replace("UTC", "Z"))
            moment = datetime.fromisoformat(f"{day[1]}-{day[2]:0>2}-{day[3]:0>2}T{day[4] or 0:0>2}{rest}")
            timed = bool(day[4])
        else:
            moment, timed = _in_words(text[:100])
        return (datetime.combine(moment, time.max) if day_ends and not timed else moment).astimezone()
    except (ValueError, OverflowError):
        raise ValueError(
            "write the year first, like 2026-03-01 23:59 or 2026-03-01T23:59-05:00, or name the month"
        ) from None


class Sheet:
    """A CSV file of the instructor's. Whatever is assumed or skipped in reading it is told in a note."""

    def __init__(self, path: Path, date_order: str | None = None) -> None:
        self._path, self._date_order = path, date_order
        self.unread: list[str] = []  # after `lines`, the headings of the other columns
        self.text, notes = read_sheet(path, MAX_TEXT_BYTES)
        self._tell(notes)

    def _tell(self, notes: list[str]) -> None:
        for text in notes:
            note(f"{self._path}: {text}")

    def as_it_stands(self) -> tuple[list[str], list[list[str]]]:
        """The first row and the rest, for a file whose headings are not known. Nothing, if it is no CSV."""
        try:
            rows = [cells for _, cells in split_rows(self.text, first_row(self.text)[0], self._path)]
        except UsageError:
            rows = []
        return (rows[0], rows[1:]) if rows else ([], [])

    def lines(self, columns: Mapping[str, Sequence[str]], keys: Sequence[str]) -> list[SheetRow]:
        """The rows under the header, which is the row that has most of `columns` and one of `keys`.

        `columns` gives the headings that each column goes by, best first. Case and punctuation do not count.
        """
        found = table_records(self.text, self._path, columns, lambda has: not has.isdisjoint(keys))
        if found is None:
            wanted = ", ".join(columns[key][0] for key in keys if key in columns)
            raise UsageError(f"{self._path}: no header row found; it needs one of these columns: {wanted}")
        self._tell(found.notes)
        self.unread = found.unread
        rows = [
            (place, {column: _clean(cell) for column, cell in cells.items()}) for place, cells in found.rows
        ]
        # A sheet has one order, which any date with a single reading shows.
        dates = [_readings(cell) for _, cells in rows for cell in cells.values() if re.search(r"\d{4}", cell)]
        shown = {order for readings in dates if len(readings) == 1 for order in readings}
        order = self._date_order or (shown.pop() if len(shown) == 1 else None)
        return [SheetRow(f"{self._path}, {place}", cells, order) for place, cells in rows]


def _clean(cell: str) -> str:
    """The cell's text on one line, without what a spreadsheet, or `to_csv`, adds to keep it text."""
    text = printable(" ".join(cell.replace("\u200b", "").split()))
    return re.sub(r'^="(.*)"$', r"\1", re.sub(r"(^|;)'(?=[\s\"]*[=+\-@＝＋－＠\d])", r"\1", text))

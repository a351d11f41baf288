"""Read the rows of a CSV, TSV, JSON Lines or JSON file as people save them, noting what is left out."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from headcheck.support.errors import UsageError
from headcheck.support.files import decode, read_bytes
from headcheck.support.names import fold, listed

MAX_BYTES = 64 * 2**20
HEADER_WITHIN = 20  # rows
SEPARATORS = ",;\t|"

# The headings that each column goes by, best first. Case and punctuation do not count.
Columns: TypeAlias = Mapping[str, Sequence[str]]
Row: TypeAlias = tuple[int, list[str]]  # the line on which it starts, and its cells

_NOT_TEXT = {
    "a workbook": (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"),
    "compressed": (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"),
    "a binary table": (b"PAR1\x15", b"ARROW1\0", b"\x93NUMPY"),
    "a picture or a PDF": (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"%PDF-"),
}
_RULE = re.compile(r"[-=_:+| ]{3,}|```\w*")


@dataclass
class Records:
    """The rows of a table, and notes for the user on how it was read."""

    rows: list[tuple[str, Any]]  # a place, such as "line 7", and the values by column
    notes: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # the headings of the other columns that hold anything


def read_sheet(path: Path, limit: int = MAX_BYTES) -> tuple[str, list[str]]:
    """The file's text, and a note if its encoding had to be assumed."""
    data = read_bytes(path, limit)
    for kind, marks in _NOT_TEXT.items():
        if data.startswith(marks):
            raise UsageError(f"{path}: this is {kind}; save it as CSV")
    notes: list[str] = []
    text = decode(data, tell=notes.append)
    return re.sub("[\0\ufeff]", "", text).rstrip("\x1a"), notes


def matching(headings: Sequence[object], columns: Columns) -> dict[str, int]:
    """Where each of `columns` stands among `headings`. An exact match comes before a likeness."""
    exact = [str(heading) for heading in headings]
    folded = [fold(heading) or heading for heading in exact]
    found = {}
    for column, names in columns.items():
        if name := next((name for name in names if (fold(name) or name) in folded), None):
            found[column] = exact.index(name) if name in exact else folded.index(fold(name))
    return found


def _parse(text: str, separator: str, strict: bool, bare: bool = False) -> Iterator[Row]:
    """Every row that is not blank. With `bare`, a quote is a character like any other."""
    quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )
    start = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {start}: not valid CSV ({error}); check its quotes") from None


def split_rows(text: str, separator: str, path: Path) -> list[Row]:
    """Split text into rows. A quote that never closes is refused, as it would swallow the rows below."""
    bare = list(_parse(text, separator, strict=False, bare=True)) if separator == "\t" else []
    # Tab-separated text is often written with no quoting at all. Then every line is a whole row.
    lines = sum(bool(line.strip()) for line in text.split("\n")) if bare else 0
    whole = len(bare) == lines and len({len(cells) for _, cells in bare}) == 1
    try:
        try:
            rows = list(_parse(text, separator, strict=True))
        except ValueError:  # spaces after a closing quote are harmless
            tidy = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', text, flags=re.MULTILINE)
            rows = list(_parse(tidy, separator, strict=True))
    except ValueError as error:
        if whole:
            return bare
        raise UsageError(f"{path}, {error}") from None
    return bare if whole and len(rows) < len(bare) else rows


def first_row(text: str) -> tuple[str, list[str]]:
    """The separator that splits the first row most, and the cells that it gives. A tab always wins."""
    splits = [(separator, next(_parse(text, separator, False), (1, []))[1]) for separator in SEPARATORS]
    return max(splits, key=lambda split: (split[0] == "\t" and len(split[1]) > 1, len(split[1])))


def table_records(
    text: str, path: Path, columns: Columns, enough: Callable[[Set[str]], bool], separators: str = SEPARATORS
) -> Records | None:
    """The rows under the header: the row with most of `columns`, of which it must have `enough`."""
    candidates = [
        (line, cells, found, separator)
        for separator in separators
        for line, cells in itertools.islice(_parse(text, separator, strict=False), HEADER_WITHIN)
        if enough((found := matching(cells, columns)).keys())
    ]
    if not candidates:
        return None
    start, header, found, separator = max(candidates, key=lambda one: (len(one[2]), len(one[1])))
    for column, index in found.items():
        if fold(header[index]) and list(map(fold, header)).count(fold(header[index])) > 1:
            raise UsageError(f"{path}: two columns are headed {column}; remove one")

    *above, body = text.split("\n", start - 1)
    skipped = [str(line) for line, title in enumerate(above, 1) if title.strip(separator + " ")]
    rows, spanning, stray, filled = [], [], [], set[int]()
    headed = max(index for index, heading in enumerate(header) if heading) + 1
    for line, cells in split_rows("\n" * len(above) + body, separator, path)[1:]:
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: more cells than the header has; quote any with {separator!r}"
            )
        if cells == header or all(_RULE.fullmatch(cell) for cell in cells if cell):
            skipped.append(str(line))
            continue
        if any("\n" in cell for cell in cells):
            spanning.append(str(line))
        if any(cells[headed:]):
            stray.append(str(line))
        cells += [""] * (len(header) - len(cells))
        filled.update(index for index, cell in enumerate(cells) if cell)
        rows.append((f"line {line}", {column: cells[index] for column, index in found.items()}))
    kinds = {
        "left out as a title, a rule or the header again": skipped,
        "a quoted cell runs over several lines": spanning,
        "cells past the last heading, perhaps the rest of a text, were not read": stray,
    }
    unread = [header[index] for index in sorted(filled - set(found.values())) if header[index]]
    return Records(rows, [f"{kind}: line {listed(lines)}" for kind, lines in kinds.items() if lines], unread)


def by_column(value: Any, columns: Columns) -> Any:
    """A JSON object's values by column. Anything else stays as it is."""
    if not isinstance(value, dict):
        return value
    values = list(value.values())
    return {column: values[index] for column, index in matching(list(value), columns).items()}


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Parsers disagree on which of two equal keys counts."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return found


def json_records(text: str, path: Path, columns: Columns) -> Records | None:
    """The values of JSON Lines, or the items of a JSON list. None if the file is not meant as either."""
    if not text.lstrip().startswith(("{", "[")) and path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return None
    rows: list[tuple[str, Any]] = []
    decoder, content = json.JSONDecoder(object_pairs_hook=without_repeats), re.compile(r"\S")
    start, end, line = 0, 0, 1
    while ahead := content.search(text, end):
        line, start = line + text.count("\n", start, ahead.start()), ahead.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if not rows and path.suffix.lower() in (".csv", ".tsv", ".txt"):
                return None  # a first line that happens to start with a bracket
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise UsageError(f"{path}, line {where}: not valid JSON: {cause}") from None
        if isinstance(value, list):
            rows += [(f"row {i}", by_column(item, columns)) for i, item in enumerate(value, len(rows) + 1)]
        else:
            rows.append((f"line {line}", by_column(value, columns)))
    return Records(rows)

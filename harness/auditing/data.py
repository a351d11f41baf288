"""Labelled examples, from CSV, TSV, JSON Lines or JSON."""

import csv
import io
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headcheck.errors import UsageError
from headcheck.files import read_text

MAX_BYTES, MAX_ROWS = 64 * 2**20, 256
_COLUMNS = {
    "text": ("text", "sentence", "sentence1", "premise", "query", "review", "input"),
    "text_pair": ("text_pair", "sentence2", "hypothesis", "passage", "document"),
    "label": ("label", "labels", "class", "target", "tags", "ner_tags"),
    "tokens": ("tokens", "words"),
    "ids": ("input_ids", "ids"),
    "prompt": ("prompt", "question"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
_EXPECTED = "text and label, tokens and labels, input_ids and label, or chosen and rejected"


@dataclass
class Data:
    name: str
    rows: list[dict[str, Any]]  # a sample, each with the "place" where it stands
    labels: list[int | str]  # every distinct one in the file

    @property
    def pairs(self) -> bool:
        return "chosen" in self.rows[0]

    @property
    def classes(self) -> int | None:
        numbers = [label for label in self.labels if isinstance(label, int)]
        return None if self.pairs else max(2, len(self.labels), *(n + 1 for n in numbers))


def _role(column: object) -> str | None:
    name = str(column).strip().lower().replace(" ", "_")
    return next((role for role, names in _COLUMNS.items() if name in names), None)


def _complete(roles: set[str | None]) -> bool:
    return {"chosen", "rejected"} <= roles or ("label" in roles and bool({"text", "tokens", "ids"} & roles))


def _table(text: str, name: str) -> list[tuple[str, Any]]:
    """The rows under the first line that is a header, with whichever separator makes it one."""
    lines = text.split("\n")
    for start, line in enumerate(lines[:20]):
        for separator in ",\t;|":
            if not _complete(set(map(_role, next(csv.reader([line[:10_000]], delimiter=separator), [])))):
                continue
            body, problem = "\n".join(lines[start:]), ""
            # Tab-separated text often has bare quotes, which are then part of it.
            for bare in (False, True)[: 1 + (separator == "\t")]:
                reader = csv.reader(
                    io.StringIO(body),
                    delimiter=separator,
                    quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
                    strict=True,
                    skipinitialspace=True,
                )
                try:
                    header = next(reader)
                    found = [
                        (f"line {start + reader.line_num}", cells)
                        for cells in reader
                        if any(map(str.strip, cells))
                    ]
                except csv.Error as error:
                    problem = f"line {start + reader.line_num}: {error}"
                    continue
                for place, cells in found:
                    if any(map(str.strip, cells[len(header) :])):
                        raise UsageError(
                            f"{name}, {place}: more cells than columns: put quotes around the text"
                        )
                return [
                    (place, dict(zip(header, cells, strict=False)))
                    for place, cells in found
                    if cells != header
                ]
            raise UsageError(f"{name}, {problem}")
    raise UsageError(f"{name}: needs a header with the columns {_EXPECTED}")


def _records(path: Path) -> list[tuple[str, Any]]:
    text = read_text(path, MAX_BYTES)
    if not text.lstrip().startswith(("{", "[")):
        return _table(text, str(path)) if text.strip() else []
    found, decoder, position = [], json.JSONDecoder(), 0
    while position < len(text):
        if text[position].isspace() or text[position] == "\ufeff":
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}: not valid JSON: {error}") from None
        found += value if isinstance(value, list) else [value]
    return [(f"row {i}", record) for i, record in enumerate(found, 1)]


def _label(value: Any) -> int | str:
    text = str(int(value) if isinstance(value, bool) else value).strip()
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return text
    if not number.is_integer():
        raise ValueError(f"the label {value!r} is not a class")
    return int(number)


def _row(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"must be an object with {_EXPECTED}")
    row = {
        role: value
        for key, value in reversed(record.items())
        if (role := _role(key)) and value not in (None, "")
    }
    if not _complete(set(row)):
        raise ValueError(f"needs {_EXPECTED}, and one is missing or empty")
    if "chosen" in row and "rejected" in row:
        return {role: row[role] for role in ("prompt", "chosen", "rejected") if role in row}
    row.pop("chosen", None)
    for role in ("tokens", "ids", "label"):
        if isinstance(value := row.get(role), str) and (role != "label" or "tokens" in row):
            row[role] = json.loads(value) if value.lstrip().startswith("[") else value.split()
    if isinstance(row["label"], list):
        if not isinstance(units := row.get("tokens", row.get("ids")), list) or len(units) != len(
            row["label"]
        ):
            raise ValueError("a list of labels needs one for each of its tokens or input_ids")
        return row | {"label": [_label(label) for label in row["label"]]}
    return row | {"label": _label(row["label"])}


def read_data(source: str | Path | list[dict[str, Any]], seed: int) -> Data:
    given = isinstance(source, str | Path)
    name = str(source) if given else "data"
    records = _records(Path(name)) if given else [(f"row {i}", row) for i, row in enumerate(source, 1)]  # type: ignore[arg-type]
    rows = []
    for place, record in records:
        try:
            rows.append(_row(record) | {"place": place})
        except ValueError as error:
            raise UsageError(f"{name}, {place}: {error}") from None
        if len({("chosen" in row, isinstance(row.get("label"), list)) for row in (rows[0], rows[-1])}) > 1:
            raise UsageError(f"{name}, {place}: not the same kind of example as {rows[0]['place']}")
    if not rows:
        raise UsageError(f"{name}: there are no examples in it")
    nested = (
        row["label"] if isinstance(row["label"], list) else [row["label"]] for row in rows if "label" in row
    )
    labels = sorted({label for some in nested for label in some} - {-100}, key=str)
    if len({type(label) for label in labels}) > 1:
        name_among = next(label for label in labels if isinstance(label, str))
        raise UsageError(
            f"{name}: the label {name_among!r} stands among numbers: use all names or all numbers"
        )
    kept = sorted(random.Random(seed).sample(range(len(rows)), min(len(rows), MAX_ROWS)))
    return Data(name, [rows[i] for i in kept], labels)

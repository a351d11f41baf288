"""Read labelled examples from CSV, TSV, JSON Lines or JSON."""

import json
import random
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headcheck.support.errors import UsageError
from headcheck.support.examples import COLUMNS, parse_label, spellings
from headcheck.support.notes import note
from headcheck.support.records import by_column, json_records, read_sheet, table_records

MAX_ROWS = 256
_COLUMNS = {
    **COLUMNS,
    "label": ("label", "labels", "class", "target", "tags", "ner_tags", *COLUMNS["label"]),
    "tokens": ("tokens", "words"),
    "ids": ("input_ids", "ids"),
    "prompt": ("prompt", "question"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
_EXPECTED = "text and label, tokens and labels, input_ids and label, or chosen and rejected"


@dataclass
class Data:
    """The examples of `--data`."""

    name: str
    rows: list[dict[str, Any]]  # a sample, each with the "place" where it stands
    labels: list[int | str]  # every distinct one in the file

    @property
    def pairs(self) -> bool:
        """Whether they are chosen and rejected answers."""
        return "chosen" in self.rows[0]

    @property
    def classes(self) -> int | None:
        """How many classes a head needs for these labels."""
        numbers = [label for label in self.labels if isinstance(label, int)]
        return None if self.pairs else max(2, len(self.labels), *(n + 1 for n in numbers))


def _complete(roles: Set[str]) -> bool:
    return {"chosen", "rejected"} <= roles or ("label" in roles and bool({"text", "tokens", "ids"} & roles))


def _records(path: Path) -> list[tuple[str, Any]]:
    text, notes = read_sheet(path)
    found = json_records(text, path, _COLUMNS) or table_records(text, path, _COLUMNS, _complete)
    if found is None and text.strip():
        raise UsageError(f"{path}: needs a header with the columns {_EXPECTED}")
    for said in [*notes, *(found.notes if found else [])]:
        note(f"{path}: {said}")
    return found.rows if found else []


def _label(value: Any) -> int | str:
    return parse_label(int(value) if isinstance(value, bool) else value)


def _row(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"must be an object with {_EXPECTED}")
    row = {role: value for role, value in record.items() if value not in (None, "")}
    if not _complete(set(row)):
        raise ValueError(f"needs {_EXPECTED}, and one is missing or empty")
    if "chosen" in row and "rejected" in row:
        return {role: row[role] for role in ("prompt", "chosen", "rejected") if role in row}
    row.pop("chosen", None)
    for role in ("tokens", "ids", "label"):
        if isinstance(value := row.get(role), str) and (role != "label" or "tokens" in row):
            row[role] = json.loads(value) if value.lstrip().startswith("[") else value.split()
    if isinstance(row["label"], list):
        units = row.get("tokens", row.get("ids"))
        if not isinstance(units, list) or len(units) != len(row["label"]):
            raise ValueError("a list of labels needs one for each of its tokens or input_ids")
        return row | {"label": [_label(label) for label in row["label"]]}
    return row | {"label": _label(row["label"])}


def read_data(source: str | Path | list[dict[str, Any]], seed: int) -> Data:
    """Read and check every row of a file or a list, and keep a seeded sample."""
    if isinstance(source, str | Path):
        name, records = str(source), _records(Path(source))
    else:
        name, records = "data", [(f"row {i}", by_column(row, _COLUMNS)) for i, row in enumerate(source, 1)]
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
    labels = []
    for row in rows:
        some = row.get("label", [])
        labels += [(row["place"], label) for label in (some if isinstance(some, list) else [some])]
    class_of = spellings([(place, label) for place, label in labels if label != -100], name)
    kept = [rows[i] for i in sorted(random.Random(seed).sample(range(len(rows)), min(len(rows), MAX_ROWS)))]
    for row in kept:
        if isinstance(some := row.get("label"), list):
            row["label"] = [class_of.get(label, label) for label in some]
        elif some is not None:
            row["label"] = class_of.get(some, some)
    return Data(name, kept, list(dict.fromkeys(class_of.values())))

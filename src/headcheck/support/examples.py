"""Read texts and their labels from a table, sort the labels into classes, and hold out a part."""

import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from headcheck.support import records
from headcheck.support.errors import UsageError
from headcheck.support.names import listed, same_key
from headcheck.support.records import Columns, Records

T = TypeVar("T")
COLUMNS = {
    "text": ("text", "sentence", "sentence1", "premise", "query", "review", "input", "message", "comment"),
    "text_pair": ("text_pair", "sentence2", "hypothesis", "passage", "document"),
    "label": ("label", "labels", "class", "target", "sentiment", "category", "intent"),
}
_WHOLE_LINE = "\x1f"  # a separator that no text has: under a lone heading, a comma is part of the text


@dataclass
class Texts:
    """Texts, with the file and the lines that they came from."""

    name: str
    texts: list[str]
    places: list[str]  # such as "line 7"
    notes: list[str]  # what the user should hear about how the file was read

    @property
    def keys(self) -> list[str]:
        """Equal for texts that differ only in case and spacing."""
        return [" ".join(text.casefold().split()) for text in self.texts]


@dataclass
class Examples(Texts):
    """Texts with their labels."""

    labels: list[int]  # each an index in `classes`
    classes: list[str]

    def index(self, name: str) -> int | None:
        """The class that `name` is a spelling of."""
        try:
            return [_spelling(known) for known in self.classes].index(_spelling(str(parse_label(name))))
        except ValueError:
            return None


def _spelling(label: int | str) -> Any:
    """Equal for two ways to type one name."""
    if isinstance(label, int):
        return label
    return re.sub(r"(?<=\w)\.$", "", same_key(unicodedata.normalize("NFKC", label)))


def parse_text(value: Any) -> str:
    """A cell as a text. Raises ValueError if it is none."""
    if isinstance(value, bool | list | dict):
        raise ValueError(f"the text is a {type(value).__name__}, not a string")
    text = unicodedata.normalize("NFC", "" if value is None else str(value))
    text = re.sub("[\xa0\u202f]", " ", text.replace("\0", "")).strip()
    if not text:
        raise ValueError("the text is missing or empty")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("the text is not valid Unicode")
    return text


def parse_label(value: Any) -> int | str:
    """A whole number however it is written, or else a name."""
    if isinstance(value, list | dict):
        raise ValueError(f"the label is a {type(value).__name__}: each example takes one class")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    text = " ".join(unicodedata.normalize("NFC", text.replace("\u200b", "")).split())
    if value is None or text.lower() in ("", "nan", "null", "#n/a"):
        raise ValueError("the label is missing or empty")
    digits = unicodedata.normalize("NFKC", text).replace("−", "-").replace(",", ".")
    if not (number := re.fullmatch(r"'?([+-]?(\d+\.?\d*|\.\d+)([eE][+-]\d+)?)", digits)):
        return text
    if re.fullmatch(r"[+-]?\d{1,99}", number[1]):
        return int(number[1])
    if not float(number[1]).is_integer():
        raise ValueError(f"the label {value!r} is not a class")
    return int(float(number[1]))


def spellings(labels: Iterable[tuple[str, int | str]], name: str) -> dict[int | str, int | str]:
    """The class of each label, in the classes' order. Of the spellings of a name, the commonest stands."""
    counts, first = Counter[int | str](), dict[type, tuple[str, int | str]]()
    for place, label in labels:
        counts[label] += 1
        first.setdefault(type(label), (place, label))
    if len(first) > 1:
        few_names = 2 * sum(n for label, n in counts.items() if isinstance(label, str)) <= counts.total()
        (place, odd), others = (first[str], "numbers") if few_names else (first[int], "names")
        raise UsageError(
            f"{name}, {place}: the label {odd!r} stands among {others}: use all names or all numbers"
        )
    keys = {label: _spelling(label) for label in counts}
    commonest = {keys[label]: label for label, _ in reversed(counts.most_common())}
    return {label: commonest[keys[label]] for label in sorted(counts, key=keys.__getitem__)}


def _columns(**chosen: str | None) -> Columns:
    return {column: [name] if name else COLUMNS[column] for column, name in chosen.items()}


def _values(
    found: Records, path: Path | str, columns: Columns, column: str, parse: Callable[[Any], T]
) -> list[T]:
    if not found.rows:
        raise UsageError(f"{path}: there are no examples in it")
    values = []
    for place, row in found.rows:
        try:
            if not isinstance(row, dict):
                if len(columns) > 1:
                    raise ValueError("must be an object with a text and a label")
                row = {column: row}
            if column not in row:
                raise ValueError(f"there is no key {columns[column][0]!r}; name it with --{column}-column")
            values.append(parse(row[column]))
        except ValueError as error:
            raise UsageError(f"{path}, {place}: {error}") from None
    return values


def _no_header(text: str, path: Path, columns: Columns) -> UsageError:
    _, cells = records.first_row(text)
    if not cells:
        return UsageError(f"{path}: there are no examples in it")
    wanted = " and ".join(repr(names[0]) for names in columns.values())
    flags = " and ".join(f"--{column}-column" for column in columns)
    seen = listed([repr(cell[:30]) for cell in cells], 8)
    return UsageError(
        f"{path}: no header row has {wanted}. The first row has {seen}; add one, or use {flags}"
    )


def _headerless(text: str, path: Path) -> Records | None:
    """Two columns, of which one repeats a few values, the first row's too. A heading would not repeat."""
    separator, cells = records.first_row(text)
    if len(cells) != 2:
        return None
    rows = records.split_rows(text, separator, path)
    for line, cells in rows:
        if len(cells) < 2 or any(cells[2:]):
            raise UsageError(f"{path}, line {line}: with no header, each row must be one label and one text")
    counts = [Counter(cells[i].casefold() for _, cells in rows) for i in (0, 1)]
    label = int(len(counts[1]) < len(counts[0]))
    if 2 * len(counts[label]) > len(counts[1 - label]) or counts[label][rows[0][1][label].casefold()] < 2:
        return None
    found = [(f"line {line}", {"label": cells[label], "text": cells[1 - label]}) for line, cells in rows]
    return Records(found, [f"it has no header, so column {label + 1} was taken for the labels"])


def _labelled(found: Records, path: Path, columns: Columns, texts: list[str], notes: list[str]) -> Examples:
    places = [place for place, _ in found.rows]
    given = _values(found, path, columns, "label", parse_label)
    class_of = spellings(zip(places, given, strict=True), str(path))
    index = {label: i for i, label in enumerate(dict.fromkeys(class_of.values()))}
    if len(index) < 2:
        raise UsageError(f"{path}: every label is {given[0]!r}, and there must be at least two classes")
    if merged := [f"{label!r} as {chosen!r}" for label, chosen in class_of.items() if label != chosen]:
        notes = [*notes, f"read the label {listed(merged)}"]
    labels, notes = [index[class_of[label]] for label in given], [f"{path}: {note}" for note in notes]
    return Examples(str(path), texts, places, notes, labels, [str(label) for label in index])


def read_examples(path: Path, text_column: str | None = None, label_column: str | None = None) -> Examples:
    """Read labelled texts from a table. The columns are found by their headings unless they are named."""
    text, notes = records.read_sheet(path)
    columns = _columns(text=text_column, label=label_column)
    sought = columns if text_column else {**columns, **_columns(text_pair=None)}
    found = (
        records.json_records(text, path, sought)
        or records.table_records(text, path, sought, lambda has: has >= columns.keys())
        or (None if text_column or label_column else _headerless(text, path))
    )
    if found is None:
        raise _no_header(text, path, columns)
    if any(isinstance(row, dict) and row.get("text_pair") and "text" in row for _, row in found.rows):
        raise UsageError(f"{path}: these are pairs of texts; join each pair, or pick one with --text-column")
    texts = _values(found, path, columns, "text", parse_text)
    if all(row["text"] == row["label"] for _, row in found.rows):
        raise UsageError(f"{path}: the texts are the labels; check --text-column and --label-column")
    return _labelled(found, path, columns, texts, notes + found.notes)


def _one_column(path: Path, column: str, heading: str | None) -> tuple[Records, Columns]:
    """A column of a table or a key of JSON objects; or else a list, with one value on each line."""
    text, notes = records.read_sheet(path)
    columns = _columns(**{column: heading})
    plain = not heading and path.suffix.lower() not in (".csv", ".tsv")
    found = records.json_records(text, path, columns)
    # In a list, a later line that happens to be "review" is no header.
    if not found and (not plain or records.matching(records.first_row(text)[1], columns)):
        found = records.table_records(text, path, columns, bool, _WHOLE_LINE + records.SEPARATORS)
    if not found:
        separator, cells = records.first_row(text)
        if heading or (len(cells) > 1 and (not plain or separator == "\t")):
            raise _no_header(text, path, columns)
        if plain:
            rows = [(line, [value]) for line, value in enumerate(text.split("\n"), 1) if value.strip()]
        else:
            rows = records.split_rows(text, _WHOLE_LINE, path)
            notes.append(f"it has no heading {columns[column][0]!r}, so its first row is a {column} too")
        found = Records([(f"line {line}", cells[0]) for line, cells in rows])
    return Records(found.rows, notes + found.notes), columns


def read_texts(path: Path, text_column: str | None = None) -> Texts:
    """Read texts with no labels, from a table or from a file with one on each line."""
    found, columns = _one_column(path, "text", text_column)
    texts, places = _values(found, path, columns, "text", parse_text), [place for place, _ in found.rows]
    return Texts(str(path), texts, places, [f"{path}: {note}" for note in found.notes])


def typed_texts(words: Sequence[str]) -> Texts:
    """Texts from the command line."""
    found = Records([(f"text {i}", word) for i, word in enumerate(words, 1)])
    name = "the command line"
    texts = _values(found, name, _columns(text=None), "text", parse_text)
    return Texts(name, texts, [place for place, _ in found.rows], [])


def read_labels(path: Path, label_column: str | None = None) -> Examples:
    """Labels with no texts."""
    found, columns = _one_column(path, "label", label_column)
    return _labelled(found, path, columns, [], found.notes)


class TooFewError(ValueError):
    """The class `label` cannot be on both sides of a split."""

    def __init__(self, label: int) -> None:
        super().__init__("each class needs two distinct examples: one to train on and one to hold out")
        self.label = label


def held_out_split(
    labels: Sequence[int], keys: Sequence[Hashable], share: float, seed: int
) -> tuple[list[int], list[int]]:
    """Rows to train on, and to hold out: `share` of each class's distinct keys. Equal keys stay together."""
    groups = defaultdict[Hashable, list[int]](list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    by_class: dict[int, list[list[int]]] = {label: [] for label in sorted(set(labels))}
    for rows in groups.values():
        by_class[Counter(labels[row] for row in rows).most_common(1)[0][0]].append(rows)
    rng, held = random.Random(seed), set[int]()
    for label, members in by_class.items():
        if len(members) < 2:
            raise TooFewError(label)
        for rows in rng.sample(members, min(max(1, round(share * len(members))), len(members) - 1)):
            held.update(rows)
    return [row for row in range(len(labels)) if row not in held], sorted(held)


def split_examples(
    examples: Examples, keys: Sequence[Hashable], share: float, seed: int
) -> tuple[list[int], list[int]]:
    """`held_out_split`, with a refusal by line. Repeats and disputed labels are added to the notes."""
    try:
        train, held_out = held_out_split(examples.labels, keys, share, seed)
    except TooFewError as error:
        place, name = examples.places[examples.labels.index(error.label)], examples.classes[error.label]
        raise UsageError(f"{examples.name}, {place}: too few are labelled {name!r}; {error}") from None
    if repeats := len(keys) - len(set(keys)):
        examples.notes.append(f"rows that repeat another, and stay on its side of the split: {repeats:,}")
    labels_of = Counter(key for key, _ in set(zip(keys, examples.labels, strict=True)))
    if disputed := [place for place, key in zip(examples.places, keys, strict=True) if labels_of[key] > 1]:
        examples.notes.append(f"equal examples have different labels: {listed(disputed, 6)}")
    return train, held_out

"""Embeddings from a file: a `.npy` array, or saved `/v1/embeddings` replies."""

import base64
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from headcheck.oracles.arrays import Floats
from headcheck.support.errors import UsageError
from headcheck.support.files import decode, read_text
from headcheck.support.records import without_repeats

MAX_NUMBERS = 2**27  # a GiB of float64
MAX_JSON_BYTES = 512 * 2**20
_NPY = b"\x93NUMPY"
_ARCHIVES = (".npz", ".pkl", ".pickle", ".pt", ".pth", ".safetensors")
_REPLY = re.compile(r'\s*(\[\s*)?\{(\s*"error"\s*:|.*?(?<!\\)"data"\s*:\s*\[)', re.DOTALL)
_BETWEEN = re.compile(r"[\s\ufeff\x1a]*")


@dataclass(frozen=True)
class Embeddings:
    """Rows of embeddings, and the model that made them."""

    rows: Floats  # [n, dim]
    model: str | None  # where it is known
    notes: list[str] = field(default_factory=list)


def same_model(one: str, other: str) -> bool:
    """Whether two names mean one embedding model.

    A folder has many names, and sentence-transformers finds its own models with or without the prefix.
    """
    with contextlib.suppress(OSError, ValueError):
        if Path(one).samefile(other):
            return True
    return one.removeprefix("sentence-transformers/") == other.removeprefix("sentence-transformers/")


def _start(path: Path) -> bytes:
    with contextlib.suppress(OSError):  # the reader that comes next says what is wrong
        if path.is_file():
            with path.open("rb") as file:
                return file.read(2**16)
    return b""


def holds_embeddings(path: Path) -> bool:
    """Whether a file holds embeddings rather than texts."""
    start = _start(path)
    binary = start.startswith(_NPY) or path.suffix.lower() in (".npy", *_ARCHIVES)
    return binary or bool(_REPLY.match(decode(start)))


def _array(path: Path) -> Floats:
    try:
        # Mapped, so that a header which claims a vast array allocates nothing.
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:
        if "Python objects" in str(error):
            raise ValueError("holds pickled objects, which are never loaded: save a float array") from None
        raise ValueError(f"cut short, or not a valid .npy file ({error})") from None
    if stored.dtype.kind not in "fi" or stored.ndim not in (1, 2) or not stored.size:
        found = f"{stored.dtype} of shape {list(stored.shape)}"
        raise ValueError(f"holds {found}, not floats or signed integers of shape [rows, dim]")
    if stored.size > MAX_NUMBERS:
        raise ValueError(f"{stored.size:,} numbers is over the limit of {MAX_NUMBERS:,}")
    with np.errstate(over="ignore"):
        return np.array(stored, dtype=np.float64, ndmin=2, order="C")


def _compact(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Each embedding becomes an array as soon as it is parsed: a list takes four times the memory."""
    found = without_repeats(pairs)
    if isinstance(values := found.get("embedding"), list) and {*map(type, values)} <= {int, float}:
        with contextlib.suppress(OverflowError):
            found["embedding"] = np.array(values, dtype=np.float64)
    return found


def _documents(text: str) -> Iterator[Any]:
    """One JSON value, a list of them, or several in a row."""
    decoder, position = json.JSONDecoder(object_pairs_hook=_compact), 0
    while (gap := _BETWEEN.match(text, position)) and gap.end() < len(text):
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"not a .npy file, and cut short or not JSON: {error}") from None
        yield from value if isinstance(value, list) else [value]


def _vector(value: Any) -> Floats:
    if isinstance(value, str):
        try:
            with np.errstate(invalid="ignore"):
                value = np.frombuffer(base64.b64decode(value, validate=True), dtype="<f4").astype(np.float64)
        except ValueError:
            raise ValueError("an embedding is text, but not base64 of float32 numbers") from None
    if not isinstance(value, np.ndarray) or not value.size:
        raise ValueError('each item of "data" needs an "embedding": a list of numbers, or base64')
    return value


def _items(reply: Any, before: int) -> list[Floats]:
    """In the order of the request. `before` is how many the earlier replies hold."""
    if isinstance(reply, dict) and reply.get("error"):
        raise ValueError(f"the server sent an error: {str(reply['error'])[:200]}")
    data = reply.get("data") if isinstance(reply, dict) else None
    if not isinstance(data, list) or not data or not all(isinstance(item, dict) for item in data):
        raise ValueError('not a /v1/embeddings reply, which has a "data" list of embeddings')
    indices = [item.get("index") for item in data]
    if any(index is not None for index in indices):
        ordered = sorted(index for index in indices if type(index) in (int, float))
        if not any(ordered == list(range(first, first + len(data))) for first in (0, before)):
            raise ValueError(
                f'"index" must be each number from 0 to {len(data) - 1} once, not {indices!s:.60}'
            )
        data = sorted(data, key=lambda item: item["index"])
    return [_vector(item.get("embedding")) for item in data]


def _replies(path: Path) -> Embeddings:
    rows: list[Floats] = []
    model = None
    for number, reply in enumerate(_documents(read_text(path, MAX_JSON_BYTES)), 1):
        try:
            vectors, named = _items(reply, len(rows)), reply.get("model") or None
            if not isinstance(named, str | None):
                raise ValueError('"model" must be a name')
            if rows and named != model:
                raise ValueError(f"its model is {named!r}, but that of reply 1 is {model!r}")
            model, dim = named, len((rows or vectors)[0])
            if others := {len(vector) for vector in vectors} - {dim}:
                raise ValueError(f"an embedding has {min(others)} entries, but the first has {dim}")
        except ValueError as error:
            raise UsageError(f"{path}, reply {number}: {error}") from None
        rows += vectors
    if not rows:
        raise ValueError("there are no embeddings in it")
    return Embeddings(np.stack(rows), model)


def read_embeddings(path: Path, model: str | None) -> Embeddings:
    """Read a file of embeddings, and refuse one that says it was made by another model than `model`."""
    try:
        if (start := _start(path)).startswith(_NPY):
            found = Embeddings(_array(path), None)
        elif start.startswith((b"PK", b"\x80")) or (start and path.suffix.lower() in _ARCHIVES):
            raise ValueError("pickles and archives are never loaded: save the array with numpy.save")
        else:
            found = _replies(path)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    if not (finite := np.isfinite(found.rows).all(axis=1)).all():
        raise UsageError(f"{path}, embedding {finite.argmin() + 1}: holds NaN or infinity")
    if model and found.model and not same_model(model, found.model):
        raise UsageError(f"{path}: the replies are from {found.model!r}, but --model says {model!r}")
    notes = []
    if (zero := ~found.rows.any(axis=1)).any():
        first = f"the first is number {zero.argmax() + 1}"
        notes.append(f"{path}: {zero.sum()} of {zero.size} embeddings are zero, and score alike; {first}")
    return Embeddings(found.rows, found.model or model, notes)

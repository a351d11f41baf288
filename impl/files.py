"""Reading and writing files with care: size limits, strict JSON, errors that name the file, atomic saves."""

import json
import os
import shutil
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import resources
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

MAX_JSON_BYTES = 16 * 2**20
MAX_WEIGHTS_BYTES = 8 * 2**30
MAX_MESSAGE = 400


@contextmanager
def blaming(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turn a ValueError, or one of `errors`, into a one-line ValueError that names the file."""
    expected: tuple[type[Exception], ...] = (ValueError, *errors)
    try:
        yield
    except expected as error:
        raise ValueError(f"{path}: {textwrap.shorten(str(error), MAX_MESSAGE)}") from error


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{size:,} bytes is over the limit of {limit:,}")


def check_file(path: Path, limit: int) -> None:
    """Refuse, without opening it, what is missing, too large, or a folder, pipe or device."""
    if not path.is_file():
        raise ValueError("missing, or not a regular file")
    check_size(path.stat().st_size, limit)


def check_schema(document: object, name: str) -> None:
    """Refuse a document that breaks the shipped `NAME.schema.json`."""
    import jsonschema  # slow to import, and only files need it

    schema = json.loads(resources.files("headcheck.impl").joinpath(f"{name}.schema.json").read_bytes())
    for error in jsonschema.Draft202012Validator(schema).iter_errors(document):
        raise ValueError(f"breaks the {name} schema at {error.json_path}: {error.message}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    check_file(path, MAX_JSON_BYTES)
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_unique_keys, parse_constant=_no_constant)
    except UnicodeDecodeError as error:
        raise ValueError(f"not Unicode text at byte {error.start}: save it as JSON in UTF-8") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"cut short, or not JSON: {error}") from error
    if not isinstance(document, dict):
        raise ValueError("the JSON must be an object")
    return document


def json_bytes(document: Mapping[str, Any]) -> bytes:
    """What `read_json` reads back. Python writes each float as the shortest decimal that restores it."""
    text = json.dumps(document, indent=2, allow_nan=False, default=np.generic.item) + "\n"
    check_size(len(text), MAX_JSON_BYTES)
    return text.encode()


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write all of the named files, or leave the old ones as they were. Put the largest last.

    Nothing is renamed into place until everything is on disk. The last rename completes the save; should
    it fail, the files before it are restored from copies.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ExitStack() as undo:
        for name, data in contents.items():
            with Path(scratch, name).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for name in list(contents)[:-1]:
            if (folder / name).exists():
                backup = shutil.copy2(folder / name, Path(scratch, f"{name}.old"))
                undo.callback(os.replace, backup, folder / name)
            else:
                undo.callback((folder / name).unlink, missing_ok=True)
        for name in contents:
            Path(scratch, name).replace(folder / name)
        undo.pop_all()

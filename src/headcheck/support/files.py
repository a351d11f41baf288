"""Read users' files within a limit on size, and write files whole or not at all."""

import contextlib
import json
import os
import tempfile
import tomllib
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headcheck.support.decoding import decode as decode
from headcheck.support.decoding import decode_source as decode_source
from headcheck.support.decoding import using_encoding as using_encoding
from headcheck.support.errors import UsageError
from headcheck.support.notes import note

MAX_TEXT_BYTES = 8 * 2**20
# No report has such a name, so it is a slip that would destroy code, data or weights.
_NEVER_REPLACED = (".py", ".toml", ".csv", ".tsv", ".npy", ".safetensors")


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """The content of a regular file of at most `limit` bytes."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path}: not a regular file")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise UsageError(f"{path}: larger than the limit of {limit / 2**20:g} MiB")
    return data


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a file, with a note to the user if its encoding had to be assumed."""
    return decode(read_bytes(path, limit), tell=lambda how: note(f"{path}: {how}"))


def read_source(path: Path) -> str:
    """The text of a Python file, with a note to the user if its encoding had to be assumed."""
    return decode_source(read_bytes(path), lambda how: note(f"{path}: {how}"))


def read_toml(path: Path) -> dict[str, Any]:
    """The tables of a TOML file."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise UsageError(f"{path}: its values are nested too deeply to read") from None


def read_json(path: Path) -> Any:
    """The value of a JSON file."""
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None


def check_writable(path: Path) -> None:
    """Refuse now a file that `write_atomic` would refuse after the work. Nothing is created."""
    try:
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # a name that is too long, a loop of links, a file in place of a folder
        if not (path.is_char_device() or path.is_fifo()):
            nearest = next((folder for folder in path.resolve().parents if folder.exists()), path)
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from None


def check_outputs(inputs: Iterable[Path | None] = (), **outputs: Path | None) -> None:
    """Check that each flag's file can be written, and is neither an input nor another flag's."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        check_writable(path)
        if path.is_dir() or path.suffix.lower() in _NEVER_REPLACED or os.path.realpath(path) in taken:
            raise UsageError(f"{path}: --{flag} needs the name of a file that it may replace")
        taken.add(os.path.realpath(path))


def write_atomic(path: Path, data: str | bytes) -> None:
    """Replace `path`, creating its folder. A reader sees the old file or the new one, never a part."""
    payload = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    try:
        if path.is_char_device() or path.is_fifo():  # /dev/stdout cannot be replaced
            path.write_bytes(payload)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(payload)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from None


def write_json(path: Path, document: object) -> None:
    """Write indented JSON, whole or not at all."""
    write_atomic(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")

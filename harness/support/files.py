"""Reading files as people save them, and writing them whole or not at all."""

import codecs
import contextlib
import json
import os
import re
import tempfile
import tomllib
import uuid
from pathlib import Path
from typing import Any

from headcheck.support.errors import UsageError

MAX_TEXT_BYTES = 8 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_COOKIE = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*)([-\w.]+)")


def decode(data: bytes, fallback: str = "cp1252") -> str:
    """Text with LF line ends, from UTF-8, UTF-16 or UTF-32, or else from `fallback`."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode(fallback, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_source(data: bytes) -> str:
    """Python source as `decode` gives it, still valid when it is written back as UTF-8."""
    cookie = _COOKIE.match(data[:400].decode("latin-1").replace("\r\n", "\n"))
    try:
        text = decode(data, cookie[2] if cookie else "cp1252")
    except LookupError:
        text = decode(data)
    return _COOKIE.sub(r"\1utf-8", text)


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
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
    return decode(read_bytes(path, limit))


def read_source(path: Path) -> str:
    return decode_source(read_bytes(path))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None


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
    write_atomic(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")

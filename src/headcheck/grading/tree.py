"""Present folders and archives as one lazy, read-only tree.

Nothing is extracted by its stored path and no link is followed, so an archive cannot reach outside itself.
"""

import gzip
import os
import re
import stat
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from headcheck.support.decoding import named_encoding
from headcheck.support.errors import HeadcheckError
from headcheck.support.names import decode_name, printable
from headcheck.support.notes import note
from headcheck.support.trees import ENVIRONMENT_MARKS, is_clutter

MAX_ARCHIVE_BYTES = 512 * 2**20
MAX_ARCHIVE_ENTRIES = 500_000

ARCHIVE = re.compile(r"(?i)\.(zip|tar|tgz|tar\.gz)$")
FOREIGN_ARCHIVE = re.compile(r"(?i)\.(rar|7z|tar\.bz2|tar\.xz|tar\.zst)$")

_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    zlib.error,
    struct.error,
    EOFError,
    ValueError,
    NotImplementedError,
)
_ASSUMED = "some names are not UTF-8, so a western code page was assumed (--encoding names another)"
_LINK = "links are not followed"
_ENVIRONMENT = ENVIRONMENT_MARKS | {"bin", "etc", "include", "lib", "lib64", "library", "scripts", "share"}


class Damaged(HeadcheckError):
    """An archive, or a file in one, cannot be read. The message says why."""


@dataclass(frozen=True, slots=True)
class File:
    """A regular file, which is read only when it is opened."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True, slots=True)
class Folder:
    """A folder, which is listed only when its children are asked for."""

    name: str
    children: Callable[[], list["Node"]]


@dataclass(frozen=True, slots=True)
class Unusable:
    """Something that is never opened, such as a link."""

    name: str
    why: str


Node = File | Folder | Unusable


def folder_of(name: str, nodes: list[Node]) -> Folder:
    """A folder that holds these nodes."""
    return Folder(name, lambda: nodes)


def without_clutter(nodes: list[Node]) -> tuple[list[Node], list[str]]:
    """The work among one folder's `nodes`, and the names of what tools and systems left there.

    An environment is known by its parts, so that work beside them (`python -m venv .`) is kept.
    """
    environment = any(node.name in ENVIRONMENT_MARKS for node in nodes)
    work, clutter = [], []
    for node in nodes:
        escapes = isinstance(node, Unusable) and "/" in node.name
        if not escapes and (is_clutter(node.name) or (environment and node.name.lower() in _ENVIRONMENT)):
            clutter.append(node.name)
        else:
            work.append(node)
    return work, clutter


@contextmanager
def reading(file: File) -> Iterator[IO[bytes]]:
    """The open file. Damage is raised as `Damaged`; trouble with the disk stays an `OSError`."""
    try:
        with file.open() as stream:
            yield stream
    except _DAMAGE as error:
        raise Damaged(f"it is damaged ({printable(str(error))})") from None


def disk_folder(path: Path, skip: frozenset[Path] = frozenset()) -> Folder:
    """A folder on disk, without the paths in `skip`."""
    return Folder(_disk_name(path), partial(_disk_children, path, skip))


def _disk_name(path: Path) -> str:
    return printable(decode_name(os.fsencode(path.name)))


def _open_on_disk(path: Path) -> IO[bytes]:
    return path.open("rb")


def _disk_children(folder: Path, skip: frozenset[Path]) -> list[Node]:
    nodes: list[Node] = []
    for path in folder.iterdir():
        if path in skip:
            continue
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            nodes.append(disk_folder(path, skip))
        elif stat.S_ISREG(status.st_mode):
            nodes.append(File(_disk_name(path), status.st_size, partial(_open_on_disk, path)))
        else:
            why = _LINK if stat.S_ISLNK(status.st_mode) else "it is not a regular file"
            nodes.append(Unusable(_disk_name(path), why))
    return sorted(nodes, key=lambda node: node.name)


def open_zip(name: str, stream: IO[bytes], stack: ExitStack) -> Folder:
    """A zip as a folder, readable until `stack` closes."""
    try:
        archive = stack.enter_context(zipfile.ZipFile(stream))
    except _DAMAGE:
        raise Damaged("it is not a zip, or is cut short") from None
    if not named_encoding() and any(map(_is_in_a_code_page, archive.infolist())):
        note(f"{name}.zip: {_ASSUMED}")
    return _archive_folder(name, (_zip_entry(archive, info) for info in archive.infolist()))


def open_archive(file: File, stack: ExitStack) -> tuple[Folder, int]:
    """An archive within the tree, by way of a temporary copy that `stack` removes; and the copy's size."""
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with reading(file) as stream:
        start = stream.read(2)
        stream.seek(0)
        source = gzip.GzipFile(fileobj=stream) if start == b"\x1f\x8b" else stream
        while chunk := source.read(2**20):
            copy.write(chunk)
            if copy.tell() > MAX_ARCHIVE_BYTES:
                raise Damaged(f"it is larger than the limit of {MAX_ARCHIVE_BYTES // 2**20} MiB")
    size, name = copy.tell(), ARCHIVE.sub("", file.name)
    copy.seek(0)
    if start == b"PK":
        return open_zip(name, copy, stack), size
    try:
        archive = stack.enter_context(tarfile.open(fileobj=copy, mode="r:"))  # noqa: SIM115
        return _archive_folder(name, (_tar_entry(archive, info) for info in archive)), size
    except _DAMAGE:
        raise Damaged("it is not a zip or a tar archive, or is cut short") from None


# A stored path, and what stands there: a file's size and opener, why it is unusable, or None for a folder.
_Entry = tuple[str, tuple[int, Callable[[], IO[bytes]]] | str | None]


def _zip_entry(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> _Entry:
    path = decode_name(_stored_name(info))
    if path.endswith(("/", "\\")):
        return path, None
    if stat.S_ISLNK(info.external_attr >> 16):
        return path, _LINK
    if info.flag_bits & 1:
        return path, "it is locked with a password"
    # zipfile bounds the memory of a read for these two methods only.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return path, "it is compressed by a method other than deflate"
    if info.header_offset < 0:
        return path, "it is damaged"
    return path, (info.file_size, partial(archive.open, info))


def _stored_name(info: zipfile.ZipInfo) -> bytes:
    """An entry's path as bytes, in UTF-8 if the zip has it so."""
    if info.flag_bits & 0x800:
        return info.orig_filename.encode()
    raw, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        kind, size = struct.unpack("<HH", extra[:4])
        if kind == 0x7075 and extra[5:9] == struct.pack("<L", zlib.crc32(raw)):  # Info-ZIP's Unicode path
            return extra[9 : 4 + size]
        extra = extra[4 + size :]
    return raw


def _is_in_a_code_page(info: zipfile.ZipInfo) -> bool:
    raw = _stored_name(info)
    return raw.decode(errors="ignore").encode() != raw


def _tar_entry(archive: tarfile.TarFile, info: tarfile.TarInfo) -> _Entry:
    path = decode_name(os.fsencode(info.name))
    if info.isdir():
        return path, None
    if not info.isfile():
        return path, _LINK if info.issym() or info.islnk() else "it is not a regular file"
    return path, (info.size, lambda: cast(IO[bytes], archive.extractfile(info)))


def _archive_folder(name: str, entries: Iterable[_Entry]) -> Folder:
    root: dict[Any, Any] = {}  # name -> the dict of a folder; running number -> any other node
    for number, (stored, content) in enumerate(entries):
        if number >= MAX_ARCHIVE_ENTRIES:
            raise Damaged(f"it has more than the limit of {MAX_ARCHIVE_ENTRIES:,} entries")
        path = printable(stored).replace("\\", "/")
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if not parts:
            continue
        if re.match(r"/|[A-Za-z]:/", path):
            parts, content = [path], "its path leads outside the archive"
        elif ".." in parts:
            up = parts.index("..")
            parts, content = (
                [*parts[:up], "../" + "/".join(parts[up + 1 :])],
                "its path leads outside its folder",
            )
        here, folders = root, parts if content is None else parts[:-1]
        for part in folders:
            here = here.setdefault(part, {})
        if content is not None:
            here[number] = (
                Unusable(parts[-1], content) if isinstance(content, str) else File(parts[-1], *content)
            )
    return Folder(name, partial(_archive_children, root))


def _archive_children(folder: dict[Any, Any]) -> list[Node]:
    nodes = [
        Folder(key, partial(_archive_children, value)) if isinstance(value, dict) else value
        for key, value in folder.items()
    ]
    return sorted(nodes, key=lambda node: node.name)

"""Keep the output folder: its lock, its files, and the report that records each submission's grade."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import filelock
import jsonschema

from headcheck.course.marks import Document
from headcheck.grading.overrides import TEMPLATE
from headcheck.support.errors import UsageError
from headcheck.support.files import write_atomic, write_json
from headcheck.support.names import file_stem
from headcheck.support.notes import note
from headcheck.support.schema import schema

REPORT_VERSION = 1
CLASS_FILES = ("grades.csv", "canvas.csv", "moodle.csv", "index.html")
MARK = "headcheck-grades.json"
_SCRATCH, _DIGESTS, _SEEN = ".unpacked", ".written", ".seen.json"
_OURS = (*CLASS_FILES, MARK, "reports", "feedback", "replays", _SCRATCH, _DIGESTS, _SEEN)


@dataclass(frozen=True)
class Store:
    """The output folder, and where each thing is kept in it."""

    folder: Path

    @property
    def scratch(self) -> Path:
        """Where submissions are unpacked while they are graded."""
        return self.folder / _SCRATCH

    @property
    def overrides(self) -> Path:
        """The sheet of overrides that is read unless another is named."""
        return self.folder / "overrides.csv"

    def offer_overrides(self) -> None:
        """Leave an empty sheet to fill in, unless there is one."""
        with suppress(OSError), self.overrides.open("x") as file:
            file.write(TEMPLATE)

    def require_apart_from(self, inputs: list[Path]) -> None:
        """Refuse inputs that a run would overwrite or remove."""
        folder = self.folder.resolve()
        ours = [folder / name for name in _OURS]
        for path in inputs:
            if path.resolve() == folder or any(map(path.resolve().is_relative_to, ours)):
                raise UsageError(
                    f"{path}: the results would be written over it; move it, or choose another --out"
                )

    def require_unused(self) -> None:
        """Refuse a folder that has anything of its own under a name that we write."""
        for path in (self.folder / name for name in _OURS):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise UsageError(f"{path} was not written by `headcheck grade`; choose another --out")

    def report(self, name: str) -> Path:
        """The record of a submission's grade."""
        return self.folder / "reports" / f"{file_stem(name)}.json"

    def feedback(self, name: str) -> Path:
        """The text for a student."""
        return self.folder / "feedback" / f"{file_stem(name)}.txt"

    def replay(self, name: str) -> Path:
        """The record of a submission's last replay."""
        return self.folder / "replays" / f"{file_stem(name)}.json"

    def recorded(self, name: str) -> Document | None:
        """The submission's last report; None if there is none, or it is damaged."""
        path = self.report(name)
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        version = record.get("version") if isinstance(record, dict) else None
        if isinstance(version, int) and version > REPORT_VERSION:
            raise UsageError(f"{path}: written by a newer headcheck; upgrade, or choose another --out")
        return record if jsonschema.Draft202012Validator(schema("grade")).is_valid(record) else None

    def strangers(self, names: list[str]) -> list[str]:
        """The reports here that belong to none of `names`."""
        ours = {self.report(name).name.casefold() for name in names}
        found = (self.folder / "reports").glob("*.json")
        return sorted(path.stem for path in found if path.name.casefold() not in ours)

    def older_than_the_work(self, now: dict[str, tuple[str | None, str]]) -> list[str]:
        """Those whose override was decided on other files. `now` has each one's digest and override."""
        before: dict[str, list[str | None]] = {}
        with suppress(OSError, ValueError):
            before = json.loads((self.folder / _SEEN).read_bytes())
        seen = {}
        for name, (files, override) in now.items():
            last_files, last_override, decided_on = before.get(name, (files, None, None))
            if override != last_override:  # it was written after the last run, on what that run showed
                decided_on = last_files
            seen[name] = files, override, decided_on
        write_json(self.folder / _SEEN, before | seen)
        return [
            name
            for name, (files, override, on) in seen.items()
            if override and files is not None and files != on
        ]

    @cached_property
    def _written(self) -> set[str]:
        """The digest of every text that we have written here. A folder with no list has its files trusted."""
        path = self.folder / _DIGESTS
        if not path.exists():
            found = [*(self.folder / name for name in CLASS_FILES), *self.folder.glob("feedback/*.txt")]
            write_atomic(path, "".join(f"{_digest(file.read_bytes())}\n" for file in found if file.is_file()))
        return set(path.read_text("utf-8").split())

    def write(self, path: Path, text: str) -> None:
        """Write a file of the folder. One that the instructor has edited is first copied to `edited/`."""
        new, written = text.encode(errors="backslashreplace"), self._written
        old = path.read_bytes() if path.is_file() else None
        if old == new:
            return
        if path.suffix != ".json":
            if old and _digest(old) not in written:
                copy = self.folder / "edited" / f"{path.stem}-{_digest(old)[:8]}{path.suffix}"
                write_atomic(copy, old)
                note(f"{path} had been edited, and is kept as {copy}. Change a grade with an override.")
            written.add(_digest(new))
            with (self.folder / _DIGESTS).open("a") as digests:
                digests.write(f"{_digest(new)}\n")
        write_atomic(path, new)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """Lock `folder` for this process alone. The lock ends with the process, however that ends."""
    store = Store(folder)
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"{folder}: another `headcheck grade` is writing here; wait for it to end") from None
    except OSError as error:
        raise UsageError(f"{folder}: cannot be written: {error.strerror}") from None
    try:
        shutil.rmtree(store.scratch, ignore_errors=True)  # from a run that was killed
        store.scratch.mkdir(mode=0o700, exist_ok=True)
        yield store
    finally:
        shutil.rmtree(store.scratch, ignore_errors=True)
        lock.release()

"""A submission's files while they are being repaired."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from headcheck.course.handin import syntax
from headcheck.course.repository import RepositoryLayout
from headcheck.support.files import decode_source
from headcheck.support.names import printable

MAX_NOTES = 30

FileTree = dict[PurePosixPath, bytes]


@dataclass
class HandedIn:
    """The files, with a note for the student on each change that was made to them."""

    files: FileTree
    module: str  # the name that the assignment gives the implementation
    public: Mapping[str, str] = field(default_factory=dict)  # each name to define, and its module
    modules: tuple[str, ...] = ()  # those of the reference that tests may import
    example: str = ""  # the test file that the assignment hands out
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # the notes on what was left out and may be work
    layout: RepositoryLayout | None = None  # of a repository
    _parsed: dict[bytes, list[ast.stmt]] = field(default_factory=dict)

    def doubt(self, note: str) -> None:
        """Note that something was left out which may be part of the work."""
        self.notes.append(note)
        self.doubts.append(note)

    def told(self) -> list[str]:
        """The notes as they are shown: the doubtful first, and not too many."""
        notes = list(dict.fromkeys([*self.doubts, *self.notes]))
        if len(notes) > MAX_NOTES:
            notes[MAX_NOTES:] = [f"There are {len(notes) - MAX_NOTES} more notes like these."]
        return list(map(printable, notes))

    def python(self) -> list[PurePosixPath]:
        """The Python files, the least deeply nested first."""
        return sorted((p for p in self.files if p.suffix == ".py"), key=lambda p: (len(p.parts), p))

    def source(self, path: PurePosixPath) -> str:
        """The text of a Python file."""
        return decode_source(self.files[path])

    def body(self, path: PurePosixPath) -> list[ast.stmt]:
        """The top-level statements of a Python file; none if it is not valid."""
        if (data := self.files[path]) not in self._parsed:
            self._parsed[data] = syntax.statements(self.source(path))
        return self._parsed[data]

    def has_tests(self, path: PurePosixPath) -> bool:
        """Whether a file defines a test, whatever its name."""
        return any(
            syntax.is_test(node) and not syntax.binds(node) & {*self.public} for node in self.body(path)
        )

    def has_own_tests(self, path: PurePosixPath) -> bool:
        """Whether a file defines a test, and is not the example that the assignment hands out."""
        return self.has_tests(path) and self.source(path).split() != self.example.split()

    def is_stubs(self, path: PurePosixPath) -> bool:
        """Whether a file is the stubs that the assignment hands out, with nothing written yet."""
        return any(map(syntax.is_stub, self.body(path))) and not self.written_in([path])

    def written(self, body: list[ast.stmt]) -> set[str]:
        """The assignment's functions and classes that these statements define as more than stubs."""
        defined = (
            node for node in body if isinstance(node, syntax.FunctionOrClass) and not syntax.is_stub(node)
        )
        return {node.name for node in defined if node.name in self.public}

    def written_in(self, paths: Iterable[PurePosixPath]) -> set[str]:
        """All that these files have `written`."""
        return {name for path in paths for name in self.written(self.body(path))}

    def imports_module(self, path: PurePosixPath) -> bool:
        """Whether a file imports the assignment's module, or something from it."""
        parts = {part for name in syntax.imported_as(self.body(path)).values() for part in name.split(".")}
        return not parts.isdisjoint([self.module, *self.modules])

    def is_free(self, path: PurePosixPath) -> bool:
        """Whether a file can be added there, on any file system."""
        name = str(path).casefold()
        others = (str(other).casefold() for other in self.files)
        return not any(o == name or o.startswith(f"{name}/") or name.startswith(f"{o}/") for o in others)

    def add(self, path: PurePosixPath, data: bytes) -> PurePosixPath:
        """Add a file under this name, or under one like it if it is taken."""
        while not self.is_free(path):
            blocked = any(str(up).casefold() == str(p).casefold() for up in path.parents for p in self.files)
            path = PurePosixPath(path.name) if blocked else path.with_stem(path.stem + "_")
        self.files[path] = data
        return path


def write_files(files: FileTree, folder: Path) -> None:
    """Write the files under a folder of ours."""
    folder.mkdir(parents=True, exist_ok=True)
    for path, data in files.items():
        target = folder.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)

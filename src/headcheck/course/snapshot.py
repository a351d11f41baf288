"""Take a suite, or a solution, from a user's tree: the files named, and those that they import or mention."""

import ast
import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from headcheck.course.handin.syntax import statements
from headcheck.engine.model import Suite
from headcheck.support.errors import UsageError
from headcheck.support.files import decode_source, read_bytes, read_source
from headcheck.support.notes import note
from headcheck.support.pytest_settings import INI_FILES, find_settings
from headcheck.support.trees import is_junk, walk

MAX_FILES, MAX_BYTES = 2000, 32 * 2**20
MAX_UNMENTIONED_BYTES = 2**20  # a larger data file is taken only if some code names it
_OUR_REPORT = b'{\n  "format": "headcheck.'


def _mentions(source: str) -> Iterator[tuple[int, str]]:
    """Relative paths that a module may need, each with its level if it is a relative import."""
    for node in (node for top in statements(source) for node in ast.walk(top)):
        level, modules = 0, []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            level, prefix = node.level, f"{node.module}." if node.module else ""
            modules = [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and 0 < len(node.value) < 200:
            modules = [node.value] if node.value.replace(".", "_").isidentifier() else []
            if node.value.isprintable() and node.value.strip("./\\ "):
                yield 0, node.value
        for module in modules:
            parts = [part for part in module.split(".") if part]
            for stem in ("/".join(parts[:length]) for length in range(1, len(parts) + 1)):
                yield from ((level, f"{stem}.py"), (level, f"{stem}/__init__.py"))


def alias_source(module: str) -> bytes:
    """A module that is another under a second name, whether it is imported or loaded by its path."""
    imports = f"import sys, {module}\nfrom {module} import *\n"
    return f"{imports}sys.modules[__name__] = sys.modules[{module!r}]\n".encode()


class _Gatherer:
    """Collects files under a root, within the limits, and follows what their code imports and names."""

    def __init__(
        self, root: Path, search: list[Path], module: str | None, skip: Collection[Path], confined: bool
    ) -> None:
        self.files: dict[str, bytes] = {}
        self._root, self._search, self._skip, self._confined = root, search, skip, confined
        self._module = module
        self._size = 0
        self.passed_over: list[Path] = []  # large data files
        self._pending: list[tuple[Path, str]] = []

    def add(self, path: Path) -> None:
        name = path.relative_to(self._root).as_posix()
        escapes = self._confined and not path.resolve().is_relative_to(self._root.resolve())
        if name in self.files or escapes or path.resolve() in self._skip:
            return
        if path.name == f"{self._module}.py":  # so `from . import heads` also gets what the harness binds
            self.files[name] = alias_source(str(self._module))
            return
        data = read_bytes(path, MAX_BYTES)
        if data.startswith(_OUR_REPORT):
            return
        if path.suffix == ".py" or path.name in INI_FILES:
            text = decode_source(data, lambda how: note(f"{name}: {how}"))
            data = text.encode()
            self._pending += [(path, text)] if path.suffix == ".py" else []
        self.files[name] = data
        self._size += len(data)
        if len(self.files) > MAX_FILES or self._size > MAX_BYTES:
            limit = f"{MAX_FILES} files and {MAX_BYTES // 2**20} MiB"
            raise UsageError(f"{path}: with this file the suite is past the limit of {limit}")

    def add_folder(self, folder: Path, wanted: Callable[[str], bool] = bool) -> None:
        for path in (path for path in walk(folder) if wanted(path.relative_to(folder).as_posix())):
            if path.suffix == ".py" or path.stat().st_size <= MAX_UNMENTIONED_BYTES:
                self.add(path)
            else:
                self.passed_over.append(path)

    def follow(self, path: Path, source: str) -> None:
        """Add what this module imports or mentions, and so on."""
        self._pending.append((path, source))
        while self._pending:
            path, source = self._pending.pop()
            above = [folder for folder in path.parents if folder.is_relative_to(self._root)]
            mentions = sorted(set(_mentions(source)))
            names = self._names([*above, *self._search])
            for level, mention in (m for m in mentions if m[1].partition("/")[0] in names):
                folders = above[level - 1 : level] if level else [*above, *self._search]
                for folder in folders:
                    self._add_mentioned(Path(os.path.normpath(folder / mention)), path)
        code = b"\n".join(data for name, data in self.files.items() if name.endswith(".py"))
        for path in self.passed_over:
            if path.stem.encode(errors="replace") in code:
                self.add(path)

    @staticmethod
    def _names(folders: list[Path]) -> set[str]:
        """What a path from one of these folders can begin with. Most strings are ruled out by this."""
        names = {"", ".", ".."}
        for folder in folders:
            with contextlib.suppress(OSError):
                names.update(path.name for path in folder.iterdir())
        return names

    def _add_mentioned(self, found: Path, by: Path) -> None:
        with contextlib.suppress(OSError):  # most strings are no file's name, and some cannot be
            if not found.is_relative_to(self._root) or by.is_relative_to(found):
                return
            if found.is_file():
                self.add(found)
            elif found.is_dir() and not is_junk(found) and not found.is_symlink():
                self.add_folder(found)


def _root(start: Path) -> Path:
    """pytest's rootdir, which test ids start from, raised until it holds the tests' whole package."""
    ini, here = find_settings([start, *start.parents]).file, Path.cwd()
    root = here if start.is_relative_to(here) else start
    if ini:
        root = ini.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def take_suite(
    target: Path, module: str, confined: bool = False, skip: Collection[Path] = (), whole: bool = False
) -> Suite:
    """Copy the tests at `target`, and what they need. With `confined`, nothing outside it is read.

    Large data files are taken if the code names them, or the suite is wanted `whole`.
    """
    if not target.exists():
        raise UsageError(f"{target}: no such file or folder")
    if not target.is_dir() and target.suffix != ".py":
        raise UsageError(f"{target}: a suite is a .py file or a folder")
    target = Path(os.path.abspath(target))  # noqa: PTH100 (links keep their names)
    start = target if target.is_dir() else target.parent
    root = start if confined else _root(start)
    chain = [folder for folder in (start, *start.parents) if folder.is_relative_to(root)]
    settings = find_settings(chain)
    ini = settings.file
    search = (
        [Path(os.path.normpath(ini.parent / entry)) for entry in settings.words("pythonpath")] if ini else []
    )
    gatherer = _Gatherer(root, search, module, skip, confined)
    gatherer.add_folder(target) if target.is_dir() else gatherer.add(target)
    for path in (ini, *(folder / name for folder in chain for name in ("conftest.py", "__init__.py"))):
        if path is not None and path.is_file():
            gatherer.add(path)
    if whole:
        for path in gatherer.passed_over:
            gatherer.add(path)
    if target != root or gatherer.passed_over:  # otherwise all of it is already taken
        gatherer.follow(target, "")

    name = target.relative_to(root).as_posix()
    present = name == "." or any(file == name or file.startswith(f"{name}/") for file in gatherer.files)
    addopts = " ".join(settings.words("addopts")).replace("--import-mode ", "--import-mode=")
    options = tuple(word for word in addopts.split() if word.startswith("--import-mode="))
    return Suite(gatherer.files, (name,) if present else (), options)


def take_solution(
    file: Path, module: str, within: Path | None = None, also: Collection[str] = ()
) -> dict[str, bytes]:
    """Copy a file or a package under the module's name, with the helpers beside it that it needs.

    `also` names further modules beside it that are wanted whether or not it imports them. `within` is the
    submission's folder: helpers are looked for up to there, and nothing outside it is read.
    """
    given, file = file, Path(os.path.abspath(file))  # noqa: PTH100 (links keep their names)
    root = Path(os.path.abspath(within)) if within else file.parent  # noqa: PTH100
    gatherer = _Gatherer(root, [root / "src"], None, {file.resolve()}, confined=within is not None)
    if file.is_dir():
        gatherer.add_folder(file, is_part_of_package)
    else:
        gatherer.follow(file, source := read_source(given))
    gatherer.follow(file, "".join(f"import {name}\n" for name in also))
    found = {}
    for name, data in sorted(
        gatherer.files.items(), key=lambda item: (root / item[0]).is_relative_to(file.parent)
    ):
        path = root / name
        if path.is_relative_to(file):
            found[f"{module}/{path.relative_to(file).as_posix()}"] = data
        else:
            nearest = next(
                up
                for up in (*file.parents[: len(file.parts) - len(root.parts) - 1], root / "src", root)
                if path.is_relative_to(up)
            )
            found[path.relative_to(nearest).as_posix()] = data
    if file.is_dir():
        return {f"{module}/__init__.py": b""} | {n: data for n, data in found.items() if n != f"{module}.py"}
    found.pop(f"{module}/__init__.py", None)
    return found | {f"{module}.py": source.encode()}


def model_suite(place: Path, module: str, independent: bool, skip: Collection[Path] = ()) -> Suite:
    """An assignment's own tests, one target for each file."""
    suite = take_suite(place, module, confined=True, skip=skip, whole=True)
    files = {name: data for name, data in suite.files.items() if name != "__init__.py"}
    tests = [name for name in files if is_test_file(name)]
    if place.is_dir() and not tests:
        raise UsageError(f"{place}: there is no test_*.py file in it")
    return Suite(
        files, tuple(tests) if place.is_dir() else suite.targets, suite.options, independent=independent
    )


def is_test_file(path: str) -> bool:
    """Whether pytest collects a file at this POSIX path."""
    name = path.rpartition("/")[2]
    return name.endswith(".py") and (name.startswith("test_") or name.endswith("_test.py"))


def is_part_of_package(path: str) -> bool:
    """Whether a file inside a package belongs to it, and not to tests that are kept there."""
    *folders, name = path.split("/")
    return not (is_test_file(name) or name == "conftest.py" or {"test", "tests"} & {*folders})


def top_level_names(files: Iterable[str]) -> set[str]:
    """The names that a suite's modules may be imported by, as pytest puts their folders on the path."""
    return {part for path in files if path.endswith(".py") for part in path.removesuffix(".py").split("/")}

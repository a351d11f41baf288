"""What each dependency is now, as a value that changes whenever it does."""

import ast
import fnmatch
import functools
import hashlib
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath

from headcheck.engine.cache import digest
from headcheck.engine.caching.dependencies import Kind, split
from headcheck.engine.caching.outline import Outline, mentions
from headcheck.engine.compiling import parse
from headcheck.engine.launch import variables
from headcheck.engine.reach import Function, units
from headcheck.engine.runner import Runner
from headcheck.support.trees import is_installed

MAX_HASHED_BYTES = 2**24  # a larger file outside the tree is known by its size and its times
IMPORTABLE = (".py", ".pyc", ".so", ".pyd")
_SET_BY_THE_SHELL = ("_", "OLDPWD", "SHLVL")
_OF_A_PATH = (Kind.CONTENT, Kind.EXISTENCE, Kind.IMPORT, Kind.NATIVE)


class UnknowableError(Exception):
    """A dependency has no stamp, so nothing that rests on it may be stored or reused."""


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.lru_cache(maxsize=8)
def _last_installation(packages: Path, changed: int) -> int:
    """When an installer last wrote a list of files there. `changed` is the folder's own time."""
    return max((record.stat().st_mtime_ns for record in packages.glob("*.dist-info/RECORD")), default=0)


def _edits_since_installation(package: Path) -> list[tuple[str, int]]:
    """Its Python files that are newer than any installation. An earlier edit is in `installed` already."""
    try:
        since = _last_installation(package.parent, package.parent.stat().st_mtime_ns)
        files = [package] if package.is_file() else package.rglob("*.py")
        times = ((str(file), file.stat().st_mtime_ns) for file in files)
        return sorted((file, changed) for file, changed in times if changed > since)
    except OSError:
        return []


def unit_digests(modules: Mapping[str, str]) -> dict[str, str]:
    """A digest for each of `reach.units`: a function's text, or all of a module but its functions' bodies."""
    digests = {}
    for module, source in modules.items():
        lines = source.split("\n")
        for name, node in list(units(module, parse(source))):
            if isinstance(node, Function):
                digests[name] = digest(lines[node.lineno - 1 : node.end_lineno])
                # Without being run, a function shows its signature, its docstring and whether it yields.
                yields = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
                node.body = [ast.Expr(ast.Constant(f"{yields} {ast.get_docstring(node, clean=False)}"))]
                continue
            try:
                digests[name] = digest(ast.dump(node))
            except RecursionError:
                digests[name] = digest(source)
    return digests


class Stamps:
    """The stamps of one runner's suite, subject and surroundings. Each is taken once.

    The files among `test_files` are stamped test by test, where that is safe.
    """

    def __init__(self, runner: Runner, test_files: Collection[str] = (), since: int | None = None) -> None:
        self.since = since or time.time_ns()  # no run began before this
        self.variables = variables(runner.environment)
        self._suite, self._subject = runner.suite, runner.subject
        self._remote = getattr(runner.executor, "remote", False)
        self._test_files = {file for file in test_files if file in self._suite.files and file.endswith(".py")}
        self._on_the_disk = dict.fromkeys([*self._suite.borrowed, *self._suite.links])
        self.stamp = functools.cache(self._stamp)
        self._outline = functools.cache(self._read_outline)

    def seal(self, dependencies: Iterable[str]) -> str | None:
        """One digest of all their stamps, or None if any is unknowable."""
        try:
            return digest([(dependency, self.stamp(dependency)) for dependency in sorted(dependencies)])
        except UnknowableError:
            return None

    @cached_property
    def _units(self) -> dict[str, str]:
        return unit_digests(self._subject.modules)

    def _is_on_the_disk(self, path: str) -> bool:
        """Is it borrowed, or behind a link, so that the suite does not hold it?"""
        return any(str(place) in self._on_the_disk for place in (path, *PurePosixPath(path).parents))

    def _stamp(self, dependency: str) -> object:
        """None stands for what is absent, or can have no effect."""
        kind, name = split(dependency)
        if kind is Kind.INSTALLED:
            return _edits_since_installation(Path(name)) or None
        if kind in _OF_A_PATH and self._suite.origin and self._is_on_the_disk(name):
            name = str(Path(self._suite.origin, name))
        outside = Path(name).is_absolute()
        # A worker must have the judge's code, but nothing says that it has its variables and its disk.
        of_the_machine = kind is Kind.VARIABLE or (outside and kind is not Kind.IMPORT)
        if kind is Kind.UNSEEN or (self._remote and of_the_machine):
            raise UnknowableError
        match kind:
            case Kind.VARIABLE if not name:
                return sorted(item for item in self.variables.items() if item[0] not in _SET_BY_THE_SHELL)
            case Kind.VARIABLE | Kind.PRELOAD_VARIABLE:
                return self.variables.get(name)
            case Kind.FUNCTION:
                return self._units.get(name)
            case Kind.PROBED_IMPORT:
                return name in self._suite.files
            case Kind.MODULE:
                return self._modules.get(name)
            case Kind.NAMES:
                paths = (*self._paths, *self._on_the_disk)
                return [path for path in paths if fnmatch.fnmatch(path.rpartition("/")[2], name)]
            case Kind.TREE:
                return self._suite.digest
            case Kind.NATIVE if not name:
                carried = [(path, self._content(path)) for path in self._paths if not path.endswith(".py")]
                origin = Path(self._suite.origin or "")
                data = (path for path in self._on_the_disk if not is_installed(origin / path))
                return digest(carried, [self.stamp(Kind.CONTENT.of(path)) for path in data])
            case Kind.TEST:
                file, _, test = name.partition("::")
                if outline := self._outline(file):
                    return outline.test(re.findall(r"\w+", test))
                return self.stamp(Kind.CONTENT.of(file))
            case Kind.IMPORT if outline := self._outline(name):
                return outline.effects()
            case _ if outside:
                return self._on_disk(Path(name), kind is not Kind.EXISTENCE)
            case Kind.EXISTENCE if name in self._suite.files:
                return "file"
            case Kind.EXISTENCE:
                return "folder" if name in self._folders else None
        return self._content(name)

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(self._suite.files)

    @cached_property
    def _folders(self) -> dict[str, dict[str, int | None]]:
        """Each folder's entries. A listing gives sizes for free, so those of data files count too."""
        folders: defaultdict[str, dict[str, int | None]] = defaultdict(dict)
        folders.update({folder: {} for folder in self._suite.folders})
        for path in map(PurePosixPath, sorted([*self._paths, *self._suite.folders, *self._on_the_disk])):
            data = self._suite.files.get(str(path))
            folders[str(path.parent)][path.name] = None if data is None or path.suffix == ".py" else len(data)
            for folder in path.parents[:-1]:
                folders[str(folder.parent)][folder.name] = None
        return dict(folders)

    @cached_property
    def _modules(self) -> dict[str, list[str]]:
        """The files and folders that might be imported under each last name."""
        found = defaultdict(list)
        for path in (*self._folders, *(p for p in self._paths if p.endswith(IMPORTABLE))):
            found[path.rpartition("/")[2].partition(".")[0]].append(path)
        return dict(found)

    def _content(self, path: str) -> str | None:
        if path in self._suite.files:
            return digest(_hash(self._suite.files[path]), path in self._suite.executable)
        return digest(self._folders[path]) if path in self._folders else None

    def _on_disk(self, path: Path, content: bool) -> object:
        try:
            status = path.stat()
            if not content:
                return status.st_mode, os.path.realpath(path)
            if status.st_ctime_ns >= self.since:  # a run may have read it as it was before
                raise UnknowableError
            if stat.S_ISDIR(status.st_mode):
                return digest(sorted((entry.name, entry.lstat().st_size) for entry in path.iterdir()))
            if not stat.S_ISREG(status.st_mode):
                raise UnknowableError
            if status.st_size > MAX_HASHED_BYTES:
                return status.st_size, status.st_mtime_ns, status.st_ctime_ns
            return _hash(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            return "denied"
        except (OSError, ValueError):
            raise UnknowableError from None

    def _parsed(self, path: str) -> ast.Module | None:
        try:
            return parse(self._suite.files[path].decode())
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None

    @cached_property
    def _named_elsewhere(self) -> set[str]:
        """The test files that other code may import. Python gives no sign when it finds one loaded."""
        stems = {file: PurePosixPath(file).stem for file in self._test_files}
        names = {*stems.values(), "test_"}  # the last begins a name that is computed
        pattern = re.compile(rf"\b({'|'.join(map(re.escape, names))})\b".encode())
        found = set()
        for path in self._paths:
            if path.endswith(".py") and (words := pattern.findall(self._suite.files[path])):
                tree = self._parsed(path)
                used = mentions(tree) if tree else set(map(bytes.decode, words))
                found |= {f for f, stem in stems.items() if f != path and (stem in used or "test_" in used)}
        return found

    def _read_outline(self, file: str) -> Outline | None:
        """None for a file that counts as a whole."""
        subject = self._subject
        if file not in self._test_files or file in self._named_elsewhere or file in subject.paths.values():
            return None
        own = {name.partition(".")[0] for name in (*subject.modules, *subject.aliases)}
        if any("fixture" in source for source in subject.modules.values()):
            own = set()
        try:
            outline = Outline(tree, own) if (tree := self._parsed(file)) else None
        except RecursionError:
            return None
        return None if outline and outline.reflects else outline

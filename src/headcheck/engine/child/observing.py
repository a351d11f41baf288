"""Record what a run depends on while it runs: files, folders, variables, modules, processes, connections.

Python's audit events tell most of it. `os.stat` and `os.environ` raise none, so they are wrapped.
"""

import contextlib
import functools
import os
import pkgutil
import site
import stat
import sys
import sysconfig
import urllib.parse
from collections.abc import Callable, Iterator
from os import fsdecode, getcwd, sep  # bound now, so that a test's mocks of `os` are never called from here
from os.path import isabs, normpath, realpath
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from headcheck.engine.caching.dependencies import Kind
from headcheck.engine.child.native_reads import OpenedPaths
from headcheck.engine.model import FLAGS
from headcheck.engine.workspace import Workspace

# Packages that read the suite in order to run it, and the parts of them that act for a test.
_RUNNERS = (
    *("_pytest.", "pytest.", "pluggy.", "hypothesis.", "_hypothesis_pytestplugin."),
    *("headcheck.engine.", "headcheck.sandbox."),
)
_FOR_A_TEST = ("_pytest._py.", "_pytest.monkeypatch.", "_pytest.legacypath.", f"{__name__}.")
_IMPORT_SYSTEM = ("importlib._bootstrap", "_frozen_importlib", "zipimport.")
# These start a process to learn about the machine, and not for the suite.
_ASK_THE_SYSTEM = ("platform.", "ctypes.util.")
# Functions that call `os.stat` and keep nothing of the answer but the kind of file.
_ASK_FOR_EXISTENCE = frozenset(
    {"exists", "lexists", "isfile", "is_file", "isdir", "is_dir", "islink", "is_symlink"}
    | {"realpath", "resolve", "samefile", "ismount"}
)
START_A_PROCESS = ("subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.spawn")
_LEAVE_THE_PROCESS = (*START_A_PROCESS, "os.exec", "socket.connect", "socket.sendto", "socket.sendmsg")
# Modules that start processes, or reach databases and servers, with no audit event.
_UNAUDITED = (
    *("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver"),
    *("multiprocessing.popen_spawn_win32", "joblib.externals.loky.backend.popen_loky_posix"),
    *("psycopg", "psycopg2", "MySQLdb", "mariadb", "pyodbc", "pymssql", "oracledb", "cx_Oracle", "duckdb"),
    *("apsw", "lmdb", "_dbm", "_gdbm", "grpc", "pycurl", "confluent_kafka"),
)
# What is installed is known by its version, and the system's own files say nothing that lasts.
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *(*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[2])),
)
SYSTEM_FOLDERS = tuple(
    f"{folder}{sep}" for folder in {*_LIBRARIES, *map(realpath, _LIBRARIES), "/proc", "/sys", "/dev", r"\\."}
)
_PRELOADED: set[str] = set()  # what the warm parent's imports read, on which every run forked from it depends


def _watch_variables(read: Callable[[str], None]) -> Callable[[], None]:
    """Call `read` with each variable that is looked up, or with "" when all are. Returns what ends that."""
    environ: Any = type(os.environ)
    get, walk = environ.__getitem__, environ.__iter__
    copiers: set[object] = set()  # instructions that walk all variables, and so may look up each in turn

    def instruction() -> object:
        outer = (
            frame for module, frame in _callers() if module not in (f"{__name__}.", "os.", "collections.abc.")
        )
        return next(((id(frame.f_globals), frame.f_lineno, frame.f_lasti) for frame in outer), None)

    def get_watched(variables: object, name: Any) -> Any:
        if name and isinstance(name, str | bytes) and not (copiers and instruction() in copiers):
            read(fsdecode(name))
        return get(variables, name)

    def walk_watched(variables: object) -> Any:
        read("")
        copiers.add(instruction())
        return walk(variables)

    def end() -> None:
        environ.__getitem__, environ.__iter__ = get, walk

    environ.__getitem__, environ.__iter__ = get_watched, walk_watched
    return end


@contextlib.contextmanager
def preloading() -> Iterator[None]:
    """Record the variables that the warm parent's imports read, and those of its modules not installed."""
    names: set[str] = set()
    end = _watch_variables(names.add)
    try:
        yield
    finally:
        end()
    _PRELOADED.update(Kind.PRELOAD_VARIABLE.of(name) for name in names if name)
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_absolute() and not file.startswith(SYSTEM_FOLDERS):
            _PRELOADED.add(Kind.IMPORT.of(file))


def _installed() -> set[str]:
    """The packages and modules that have been imported from site-packages."""
    tops = [getattr(module, "__dict__", {}) for name, module in list(sys.modules.items()) if "." not in name]
    files = (Path(file) for scope in tops if isinstance(file := scope.get("__file__"), str))
    places = (file.parent if file.name == "__init__.py" else file for file in files)
    return {Kind.INSTALLED.of(str(place)) for place in places if place.parent.name.endswith("-packages")}


class _Watched:
    """One of `os`'s functions on a path, which reports each call. Like the original, it is never a method."""

    def __init__(self, function: Callable[..., Any], report: Callable[[Any, Any], None]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._report = function, report

    def __call__(self, path: Any, *arguments: Any, **named: Any) -> Any:
        answer = None
        try:
            answer = self._function(path, *arguments, **named)
        finally:
            self._report(path, answer)
        return answer

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"os:{self._function.__name__}",)


class _Finder:
    """An entry of `sys.meta_path` that reports each module that it is asked for, and finds none."""

    def __init__(self, report: Callable[[str, Any], None]) -> None:
        self._report = report

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._report(name, path)


def _callers() -> Iterator[tuple[str, FrameType]]:
    """The frames of this thread, innermost first, each with its module's name and a final dot."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield f"{frame.f_globals.get('__name__')}.", frame
        frame = frame.f_back


class Observer:
    """Observes this process, and those forked from it, from now on.

    What pytest, Hypothesis and the import system list or look up is left out: they search the whole tree,
    and the modules and tests that they find there are recorded instead.
    """

    def __init__(self, space: Workspace, is_survey: bool) -> None:
        self._root, self._top, self._real_top = str(space.root), str(space.top), space.real_top
        # The launcher's folder holds the run's temporary files and orders, and has a new name every time.
        self._ignored = (*SYSTEM_FOLDERS, f"{space.folder.parent}{sep}")
        self._above = {self._name(folder) for folder in space.root.parents}  # which are always there
        self._found: set[str] = set()
        self._is_survey = is_survey
        self._opened: set[str] = set()  # by Python, since the last test
        self._watch: OpenedPaths | None = None
        if is_survey:
            try:
                self._watch = OpenedPaths(self._top, self._root)
            except OSError:
                self._found.add(Kind.NATIVE.of())
        handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            **dict.fromkeys(("os.listdir", "os.scandir"), self._list),
            "compile": lambda _, file: self._loaded(file, Kind.IMPORT),
            "exec": self._exec,
            "import": lambda _, file, *__: self._loaded(file, Kind.IMPORT),  # an extension module has a file
            "ctypes.dlopen": lambda file: self._loaded(file, Kind.CONTENT),
            "sqlite3.connect": self._connect,
            **{event: functools.partial(self._leave, event) for event in _LEAVE_THE_PROCESS},
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*arguments)

        sys.addaudithook(hook)
        sys.meta_path.insert(0, _Finder(self._sought))
        _watch_variables(self._variable)
        for name in ("stat", "lstat", "access"):
            original = getattr(os, name)
            setattr(os, name, watched := _Watched(original, self._stat))
            for able in (
                os.supports_dir_fd,
                os.supports_effective_ids,
                os.supports_fd,
                os.supports_follow_symlinks,
            ):
                if original in able:
                    able.add(watched)

    def after_test(self) -> None:
        """Note the files that were opened since the last call, and not by Python."""
        opened, self._opened = self._opened, set()
        if self._watch is None:
            return
        try:
            for path in self._watch.take():
                if (name := self._name(path)) and name not in opened and not name.endswith(".py"):
                    self._found.add(Kind.NATIVE.of(name))
        except OSError:
            self._found.add(Kind.NATIVE.of())

    def dependencies(self) -> list[str]:
        """All that has been recorded so far."""
        self.after_test()
        drivers = {Kind.UNSEEN.of(name) for name in _UNAUDITED if name in sys.modules}
        found = self._found | _PRELOADED | drivers
        if self._is_survey:  # a finder ahead of ours may have loaded a module, which a new file would shadow
            found |= _installed() | {Kind.MODULE.of(name) for name in list(sys.modules) if "." not in name}
        return sorted(found)

    def _name(self, path: object) -> str | None:
        """What to record a path as, or None if it is not worth recording."""
        try:
            full = fsdecode(path)  # type: ignore[arg-type]
            full = normpath(full if isabs(full) else f"{getcwd()}{sep}{full}")  # noqa: PTH109, PTH117
        except (TypeError, OSError):  # a file descriptor, or the working directory is gone
            return None
        folder = f"{full}{sep}"
        if f"{sep}__pycache__{sep}" in folder:
            return None
        if folder.startswith(f"{self._root}{sep}"):
            return full[len(self._root) + 1 :].replace(sep, "/") or "."
        if self._real_top and folder.startswith(f"{self._top}{sep}"):  # beside the project
            return str(self._real_top / full[len(self._top) + 1 :])
        return None if folder.startswith(self._ignored) or self._root.startswith(folder) else full

    def _is_in_tree(self, frame: FrameType) -> bool:
        return str(frame.f_globals.get("__file__")).startswith(self._top)

    def _asked_through(self) -> list[str] | None:
        """The standard library's functions through which the suite is asking, or None if a runner is."""
        through: list[str] = []
        for module, frame in _callers():
            if self._is_in_tree(frame):
                break
            if module.startswith(_IMPORT_SYSTEM) and frame.f_code.co_name != "get_data":
                return None
            if not (module.startswith(_FOR_A_TEST) or module.partition(".")[0] in sys.stdlib_module_names):
                return None if module.startswith(_RUNNERS) else through
            through.append(frame.f_code.co_name)
        return through

    def _is_for_the_suite(self) -> bool:
        """False while a library is being imported, and while a plugin starts."""
        for module, frame in _callers():
            if self._is_in_tree(frame):
                return True
            if module.startswith((*_IMPORT_SYSTEM, *_ASK_THE_SYSTEM)):
                return False
        return "PYTEST_CURRENT_TEST" in os.environ

    def _open(self, path: object, mode: object, flags: int) -> None:
        if name := self._name(path):
            self._opened.add(name)
            # A runner opens Python files to import them, or to quote them.
            if not flags & os.O_WRONLY and (not name.endswith(".py") or self._asked_through() is not None):
                self._found.add(Kind.CONTENT.of(name))

    def _list(self, path: object) -> None:
        if name := self._name("." if path is None else path):
            self._opened.add(name)
            if self._asked_through() is not None:
                self._found.add(Kind.CONTENT.of(name))

    def _stat(self, path: object, answer: object) -> None:
        if not (name := self._name(path)) or name in self._above:
            return
        is_file = isinstance(answer, os.stat_result) and stat.S_ISREG(answer.st_mode)
        if not is_file and Kind.EXISTENCE.of(name) in self._found:  # `realpath` asks of one folder very often
            return
        if (through := self._asked_through()) is not None:
            kind = Kind.CONTENT if is_file and _ASK_FOR_EXISTENCE.isdisjoint(through) else Kind.EXISTENCE
            self._found.add(kind.of(name))

    def _exec(self, code: object) -> None:
        if isinstance(code, CodeType):
            self._loaded(code.co_filename, Kind.PROBED_IMPORT if FLAGS in code.co_names else Kind.IMPORT)

    def _loaded(self, file: object, kind: Kind) -> None:
        # Code that is made up has a name such as "<string>", and a system's library has no folder.
        if isinstance(file, str | Path) and sep in str(file) and (name := self._name(file)):
            self._opened.add(name)
            self._found.add(kind.of(name))

    def _sought(self, name: str, folders: Any) -> None:
        """A new file may shadow a module, or supply a missing one, but not within an installed package."""
        if not folders or any(map(self._name, folders)):
            self._found.add(Kind.MODULE.of(name.rpartition(".")[2]))

    def _connect(self, database: Any) -> None:
        path = fsdecode(database)
        if path.startswith("file:"):
            path = urllib.parse.unquote(urllib.parse.urlsplit(path).path)
        if path not in ("", ":memory:"):
            for file in (path, f"{path}-wal"):
                self._open(file, "r", os.O_RDONLY)

    def _variable(self, name: str) -> None:
        if name == "PYTEST_CURRENT_TEST" or (read := Kind.VARIABLE.of(name)) in self._found:
            return
        if self._asked_through() is not None and (name or self._is_for_the_suite()):
            self._found.add(read)

    def _leave(self, event: str, *_: object) -> None:
        if self._is_for_the_suite():
            self._found.add(Kind.UNSEEN.of(event))

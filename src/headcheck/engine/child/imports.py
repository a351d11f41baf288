"""Keep student code away from the parts of headcheck that hold the answers."""

import builtins
import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from headcheck.engine.child.reasons import Area
from headcheck.engine.child.session import Emit
from headcheck.engine.model import Guard, Role

# pytest's rewritten assertions import some of these in the test's name. headcheck has a rule of its own.
_ALWAYS_ALLOWED = "__future__ builtins sys typing unittest pytest _pytest hypothesis headcheck".split()  # noqa: SIM905
_MARKER = "_headcheck_listed"  # in `sys.modules`, it follows those that `list_modules` saw
_listed: list[str] = []


def _our_modules() -> list[str]:
    """Reading the name of every module would copy a thousand pages of a fork, so the older ones are not."""
    newer = itertools.takewhile(lambda name: name != _MARKER, reversed(sys.modules))
    names = dict.fromkeys([*_listed, *newer])
    return [name for name in names if name.startswith("headcheck.") and name in sys.modules]


def list_modules() -> None:
    """In the zygote, after its last import."""
    _listed[:] = _our_modules()
    sys.modules[_MARKER] = ModuleType(_MARKER)


class OnlyInTree(importlib.abc.MetaPathFinder):
    """Finds these modules and their parts under `root` or nowhere, so no installed copy shows through."""

    def __init__(self, names: tuple[str, ...], root: Path) -> None:
        self._prefixes, self._tree = tuple(f"{name}." for name in names), Area(root)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not f"{name}.".startswith(self._prefixes):
            return None
        inside = [entry for entry in path or sys.path if self._tree.place(str(Path(entry).absolute()))]
        if spec := importlib.machinery.PathFinder.find_spec(name, inside):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _student_line(student: Area) -> str | None:
    """The innermost line of the student's that is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if where := student.place(str(frame.f_globals.get("__file__")), frame.f_lineno):
            return where
        frame = frame.f_back
    return None


def _allow_only(allowed: tuple[str, ...], own: tuple[str, ...], student: Area, emit: Emit) -> None:
    """Judge each import that the student's own lines make, as it is made."""
    free = {*allowed, *own, *_ALWAYS_ALLOWED, *(sys.stdlib_module_names if "stdlib" in allowed else ())}
    import_statement, import_module = builtins.__import__, importlib.import_module

    def judge(name: str, caller: FrameType) -> None:
        line = student.place(str(caller.f_globals.get("__file__")), caller.f_lineno)
        top = name.partition(".")[0]
        if not line or not top or top in free or name in free:
            return
        # A module that is missing is the import's own to report.
        origin = getattr(sys.modules.get(top), "__spec__", None) or importlib.util.find_spec(top)
        places = [origin.origin, *(origin.submodule_search_locations or ())] if origin else []
        if origin and not any(str(where).startswith((str(student.root), "<")) for where in places):
            rule = f"this assignment allows only {', '.join([*allowed, 'pytest', 'hypothesis'])}"
            emit("violation", reason=f"{line} imports {name}: {rule}", disallowed_import=True)
            raise ImportError(f"{name} is not allowed: {rule}", name=name)

    def guarded_statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level and fromlist != []:  # a list comes from a library's C code, whoever called that
            judge(name, sys._getframe(1))
        return import_statement(name, globals, locals, fromlist, level)

    def guarded_module(name: str, package: str | None = None) -> ModuleType:
        judge(name, sys._getframe(1))
        return import_module(name, package)

    builtins.__import__, importlib.import_module = guarded_statement, guarded_module


def restrict(
    guard: Guard, root: Path, student: Area, emit: Emit, own: tuple[str, ...] = ()
) -> Callable[[], None]:
    """Refuse the imports and reads that the guard does not allow. The student's `own` modules are allowed.

    Returns a function that hides again what trusted code has imported since.
    """
    always = guard.role == Role.TESTS
    for name in guard.importable:
        __import__(name)
    ours = _our_modules()
    parents = {
        name.rsplit(".", depth)[0] for name in guard.importable for depth in range(name.count(".") + 1)
    }
    # What an importable package loads is part of it. Its other modules, such as the reference, are not.
    parts = tuple(f"{name}." for name in guard.importable)
    allowed = parents | {"headcheck"} | {name for name in ours if name.startswith(parts)}
    hidden = tuple(path + os.sep for path in guard.hidden)

    def is_forbidden(name: str) -> bool:
        return name.startswith("headcheck.") and name not in allowed

    class ImportGuard(importlib.abc.MetaPathFinder):
        def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
            if is_forbidden(name) and ((line := _student_line(student)) or always) and exists(name, path):
                rule = f"of headcheck, only {' and '.join(guard.importable) or 'nothing'} may be imported"
                emit("violation", reason=f"{line or 'the suite'} imports {name}: {rule}")
                raise ImportError(f"{name} is not for student code: {rule}", name=name)

    def exists(name: str, path: Sequence[str] | None) -> bool:
        """A mistyped block, `from headcheck.impl import Pcg32`, is looked for as a module too."""
        finders = [finder for finder in sys.meta_path if not isinstance(finder, ImportGuard)]
        return any(finder.find_spec(name, path) for finder in finders)

    def refuse_hidden(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            path = os.path.realpath(os.fsdecode(arguments[0])) + os.sep
            memory = path.startswith("/proc/") and path.endswith("/mem/")
            checks = path.startswith(f"{root}{os.sep}") and path.endswith((f".py{os.sep}", f".pyc{os.sep}"))
            checks = checks and student.root != root  # in a repository, their code imports the course's
            secret = memory or path.startswith(hidden) or (checks and not student.place(path))
            if secret and (always or _student_line(student)):
                raise PermissionError(f"{arguments[0]!s} is not for student code")

    def hide_modules(names: Iterable[str]) -> None:
        for name in list(filter(is_forbidden, names)):
            del sys.modules[name]
            parent, _, attribute = name.rpartition(".")
            if parent in allowed:
                vars(sys.modules[parent]).pop(attribute, None)

    if guard.allowed is not None:
        _allow_only(guard.allowed, own, student, emit)
    sys.meta_path.insert(0, ImportGuard())
    sys.addaudithook(refuse_hidden)
    hide_modules(ours)
    return lambda: hide_modules(sys.modules)

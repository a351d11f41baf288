"""Import the code under test before any test does, and put student code under its rules."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from headcheck.engine.child import imports, tampering
from headcheck.engine.child.banning import Ban
from headcheck.engine.child.binding import Binder, Pinned
from headcheck.engine.child.inspection import forbid_inspection
from headcheck.engine.child.reasons import Area
from headcheck.engine.child.session import Emit, Session
from headcheck.engine.events import ENTRY
from headcheck.engine.model import HELPER, CodeUnderTest, Guard, Role


def conceal(
    modules: Mapping[str, ModuleType], public: Mapping[str, tuple[str, ...]]
) -> dict[str, ModuleType]:
    """A stand-in for each module, with its `public` names alone. Their code objects are then out of reach."""
    namespaces = frozenset(id(vars(module)) for module in modules.values())
    forbid_inspection(namespaces)
    facades = {name: _facade(module, public.get(name, ()), namespaces) for name, module in modules.items()}
    shown = {id(modules[name]): facade for name, facade in facades.items()}
    for name, facade in facades.items():
        scope = vars(facade)
        scope.update({key: shown[id(value)] for key, value in scope.items() if id(value) in shown})
        parent, _, last = name.rpartition(".")
        if name in public and parent in facades:
            vars(facades[parent]).setdefault(last, facade)
    return facades


def _facade(module: ModuleType, public: tuple[str, ...], namespaces: frozenset[int]) -> ModuleType:
    namespace, current_frame, identity = vars(module), sys._getframe, id

    class Facade(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = namespace.get(name)
            own_class = isinstance(value, type) and value.__module__ == module.__name__  # pickle asks by name
            shown = name in public and not isinstance(value, ModuleType)
            # The modules under test import each other inside functions too, and must find all they define.
            if name in namespace and (
                shown or own_class or identity(current_frame(1).f_globals) in namespaces
            ):
                return value
            return super().__getattribute__(name)

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name in public:
                namespace[name] = value

    facade = Facade(module.__name__)
    vars(facade).update({name: namespace[name] for name in (*public, "__path__") if name in namespace})
    vars(facade).update(__all__=list(public), __file__=module.__file__, __spec__=module.__spec__)
    return facade


def _import_all(subject: CodeUnderTest) -> dict[str, ModuleType]:
    """Import the entry and every module that has no file, so that no code is left for a test to find.

    A module that needs a missing library is left out, as it would be if no test imported it.
    """
    if subject.entry is None:
        return {}
    binder = next(finder for finder in sys.meta_path if isinstance(finder, Binder))
    names = [subject.entry, *sorted(set(binder.names) - set(subject.paths))]
    for name in names:
        parent, _, last = name.rpartition(".")
        scope = vars(sys.modules[parent]) if parent in sys.modules else {}
        kept = {last: scope[last]} if last in scope else {}  # a function may have its module's name
        try:
            importlib.import_module(name)
        except ModuleNotFoundError:
            if name == subject.entry:
                raise
        scope.update(kept)
    return {name: sys.modules[name] for name in names if name in sys.modules}


def import_entry(
    subject: CodeUnderTest, guard: Guard | None, session: Session, root: Path, emit: Emit
) -> None:
    """Import the modules under test, and keep student code on either side of them to its rules."""
    if subject.uninstalled:
        sys.meta_path.insert(0, imports.OnlyInTree(subject.uninstalled, root))
    try:
        if subject.banned:
            Ban(subject.banned, session.solution)
    except LookupError as error:
        emit("fatal", reason=str(error))
        raise
    emit("begin", id=ENTRY)
    if guard is None:
        modules = _import_all(subject)
    elif guard.role == Role.TESTS:
        modules = _import_all(subject)
        if not (subject.paths or subject.student_files):  # a student's own implementation is no secret
            modules = conceal(modules, {str(subject.entry): guard.public, **dict(guard.modules)})
        imports.restrict(guard, root, Area(root), emit)
    else:
        own = tuple(name.removeprefix(HELPER) for name in (*subject.paths, *subject.uninstalled))
        hide_modules = imports.restrict(guard, root, session.solution, emit, own)
        detector = tampering.PatchDetector(root, session.solution, emit)
        modules = _import_all(subject)
        detector.undo()
        session.after_collection += [detector.remember, hide_modules]
        session.after_test = detector.check
    sys.modules.update(modules)
    sys.meta_path[:0] = [Pinned(name, module) for name, module in modules.items()]

"""Where there is no fork, carry out run after run in one interpreter, and take back what each has changed.

The judge sends a byte for each run, and gets a line back once the interpreter is fit for the next. Not every
change can be seen, so the judge doubts a failure in any run but the first: see `residents`.
"""

import contextlib
import functools
import gc
import linecache
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import hypothesis
import psutil

from headcheck.engine.child import main
from headcheck.engine.child.observing import SYSTEM_FOLDERS
from headcheck.engine.orders import READY
from headcheck.engine.workspace import Workspace
from headcheck.sandbox.processes import descendants

MAX_RUNS = 200  # each leaves a little memory behind
MAX_HOOKS = 8
MAX_DESCRIPTOR = 128  # a new file gets the lowest that is free
# In these packages the content of lists, sets and dicts is put back too.
_DEEP = ("headcheck", "hypothesis", "sys", "warnings")
# Settings that no attribute shows: the module, and the functions that get and set one.
_MODES = (
    ("sys", "getrecursionlimit", "setrecursionlimit"),
    ("numpy", "geterr", "seterr"),
    ("numpy", "get_printoptions", "set_printoptions"),
    ("torch", "get_default_dtype", "set_default_dtype"),
    ("torch", "is_grad_enabled", "set_grad_enabled"),
    ("torch", "is_anomaly_enabled", "set_anomaly_enabled"),
    ("torch", "get_num_threads", "set_num_threads"),
    ("torch", "are_deterministic_algorithms_enabled", "use_deterministic_algorithms"),
)


class InterpreterState:
    """The state of an interpreter that has run no test."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._scopes: list[tuple[object, dict[str, Any]]] = []  # of modules and of their classes
        self._containers: list[tuple[Any, Any]] = []
        self._modes: list[tuple[Callable[[], Any], Callable[..., Any], Any]] = []
        self._variables = dict(os.environ)
        self._take_in_new_modules()

    def _take_in_new_modules(self) -> None:
        new = {name: module for name, module in sys.modules.items() if name not in self._modules}
        self._modules |= new
        for name, module in new.items():
            values = list(getattr(module, "__dict__", {}).values())
            classes = [
                v
                for v in values
                if issubclass(type(v), type) and str(vars(v).get("__module__")).startswith(name)
            ]
            for owner in (module, *classes) if values else ():
                self._scopes.append((owner, scope := dict(vars(owner))))
                if name.partition(".")[0] in _DEEP:
                    containers = (v for v in scope.values() if type(v) in (list, set, dict))
                    foreign = (sys.modules, vars(sys.modules["builtins"]))
                    self._containers += [(v, v.copy()) for v in containers if id(v) not in map(id, foreign)]
        for name, getter, setter in _MODES:
            if name in new:
                get = getattr(new[name], getter)
                self._modes.append((get, getattr(new[name], setter), get()))
        gc.freeze()

    def restore(self) -> None:
        """Forget the run's own modules, and undo its patches. A library that it has imported stays."""
        dropped = set()
        for name in sys.modules.keys() - self._modules.keys():
            scope = getattr(sys.modules[name], "__dict__", {})
            top = getattr(sys.modules.get(name.partition(".")[0]), "__dict__", {})
            place = scope.get("__file__") or next(iter(scope.get("__path__", ())), top.get("__file__"))
            is_library = str(place).startswith(SYSTEM_FOLDERS) or (place is None and "__spec__" in top)
            if name.startswith("headcheck.") or not is_library:
                dropped.add(name)
        gone = {id(sys.modules.pop(name)) for name in dropped}
        sys.modules.update(self._modules)
        for owner, saved in self._scopes:
            with contextlib.suppress(Exception):  # an array cannot say whether it is equal
                if vars(owner) == saved:
                    continue
            _put_back(owner, saved, gone)
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for get, put, value in self._modes:
            if isinstance(value, dict):
                put(**value)
            elif get() != value:
                put(value)
        os.environ.clear()
        os.environ.update(self._variables)
        hypothesis.settings.load_profile("default")
        linecache.clearcache()
        gc.collect()
        self._take_in_new_modules()


def _put_back(owner: object, saved: dict[str, Any], gone: set[int]) -> None:
    """Private data stays as it is, since a library may have set it up on first use."""
    now = dict(vars(owner))
    for name, value in saved.items():
        if now.get(name, saved) is not value and (callable(value) or not name.startswith("_")):
            setattr(owner, name, value)
    for name in now.keys() - saved.keys():
        is_patch = type(now[name]) is FunctionType or not name.startswith("_")
        if id(now[name]) in gone or (is_patch and not issubclass(type(now[name]), ModuleType)):
            delattr(owner, name)


class _Hooks:
    """An audit hook cannot be removed, so each is called through a `partial`, which adds no frame."""

    def __init__(self) -> None:
        self._relays: list[Any] = [functools.partial(operator.is_) for _ in range(MAX_HOOKS)]
        for relay in self._relays:
            sys.addaudithook(relay)

    @contextlib.contextmanager
    def adding(self) -> Iterator[None]:
        """The hooks that are added meanwhile last until `clear`."""
        add, idle = sys.addaudithook, iter(self._relays)
        sys.addaudithook = lambda hook: next(idle).__setstate__((hook, (), {}, None))
        try:
            yield
        finally:
            sys.addaudithook = add

    def clear(self) -> None:
        for relay in self._relays:
            relay.__setstate__((operator.is_, (), {}, None))


def _holdings() -> tuple[object, ...]:
    """What cannot be taken back: this process, threads, children, and files that Windows will not delete."""
    files = list(filter(os.path.exists, range(MAX_DESCRIPTOR))) if os.name == "nt" else []
    return os.getpid(), threading.active_count(), descendants(psutil.Process()), files


def serve(folder: Path) -> None:
    """Run the slot's orders whenever the judge asks, until it stops or a run leaves something behind."""
    asked, answer = os.dup(0), os.dup(1)
    for stream in (0, 1):
        os.dup2(2, stream)
    hooks, snapshot, before = _Hooks(), InterpreterState(), _holdings()
    for _ in range(MAX_RUNS):
        if not os.read(asked, 1):
            return
        with hooks.adding():
            run_pytest, session, emit = main.set_up(Workspace(folder), None, None)
        session.exits_when_done = False
        main.run_tests(Workspace(folder), run_pytest, session, emit)
        emit.close()
        hooks.clear()
        os.chdir(folder.parent)
        del run_pytest, session, emit
        snapshot.restore()
        if _holdings() != before:
            return
        os.write(answer, b"\n" + READY)

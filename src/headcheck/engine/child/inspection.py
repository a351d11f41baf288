"""Refuse a student's tests the code objects of the modules under test.

An audit hook judges each request for such an object by the frames that made it. A request is granted only if
code that we trust asked for it by name, so a callback that was merely handed to trusted code gets nothing.
Trust goes by code object, since a test can borrow any module's name and globals.
"""

import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from _thread import get_ident
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

_TRUSTED = ("torch", "numpy", "hypothesis", "pluggy", "headcheck")
# Like the standard library, trusted only as far as their caller is. On Windows pytest uses colorama.
_RELAYS = ("_pytest", "pytest", "colorama")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<")  # "<" begins frozen and generated code
_PRYING = frozenset(
    {"gc.get_objects", "gc.get_referrers", "gc.get_referents", "sys.settrace", "sys.setprofile"}
    | {"sys.monitoring.register_callback", "sys._current_frames", "sys.addaudithook"}
)


class InspectionError(AttributeError):
    """The refusal: an AttributeError, so `getattr` with a default goes on as for a built-in function."""


def forbid_inspection(namespaces: frozenset[int]) -> None:
    """Conceal, for the rest of this process, all code whose globals have one of these ids."""
    hidden = namespaces | {id(globals())}  # the hook's own frames lead to its state
    _blank_signatures(namespaces)
    _blank_tracebacks(hidden)
    sys.addaudithook(_hook(namespaces, hidden))


def _blank_signatures(namespaces: frozenset[int]) -> None:
    """Let `inspect.signature` read a function with the same parameters and no body."""
    original, blank = vars(inspect)["_signature_from_function"], (lambda: None).__code__

    def signature_of(cls: type, func: Any, *rest: Any, **options: Any) -> Any:
        if type(func) is FunctionType and id(func.__globals__) in namespaces:
            starred = func.__code__.co_flags & 0b1100  # CO_VARARGS and CO_VARKEYWORDS
            count = func.__code__.co_argcount + func.__code__.co_kwonlyargcount + starred.bit_count()
            code = blank.replace(
                co_argcount=func.__code__.co_argcount,
                co_posonlyargcount=func.__code__.co_posonlyargcount,
                co_kwonlyargcount=func.__code__.co_kwonlyargcount,
                co_flags=starred,
                co_varnames=func.__code__.co_varnames[:count],
                co_nlocals=count,
            )
            stub = FunctionType(code, dict(func.__globals__), func.__name__, func.__defaults__)
            stub.__kwdefaults__, stub.__annotations__ = func.__kwdefaults__, func.__annotations__
            func = stub
        return original(cls, func, *rest, **options)

    vars(inspect)["_signature_from_function"] = signature_of


def _blank_tracebacks(hidden: frozenset[int]) -> None:
    """Let `traceback` format, for each hidden frame, an empty one with the same file and name."""
    walk = vars(traceback)["_walk_tb_with_full_positions"]
    extract = vars(traceback.StackSummary)["_extract_from_extended_frame_gen"].__func__
    blank = (lambda: (yield)).__code__

    def shown(frame: FrameType) -> Any:
        if id(frame.f_globals) not in hidden:
            return frame
        code = blank.replace(co_filename=frame.f_code.co_filename, co_name=frame.f_code.co_name)
        return FunctionType(code, {})().gi_frame

    def walk_shown(entry: TracebackType | None) -> Iterable[Any]:
        while entry is not None:
            if (frame := shown(entry.tb_frame)) is entry.tb_frame:
                yield next(walk(entry))
            else:
                yield frame, (entry.tb_lineno, None, None, None)
            entry = entry.tb_next

    def extract_shown(cls: type, /, frames: Iterable[Any], **options: Any) -> Any:
        return extract(cls, ((shown(frame), place) for frame, place in frames), **options)

    vars(traceback)["_walk_tb_with_full_positions"] = walk_shown
    traceback.StackSummary._extract_from_extended_frame_gen = classmethod(extract_shown)  # type: ignore[attr-defined]


def _folders(packages: Iterable[str]) -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, packages))
    return tuple(f"{folder}{os.sep}" for spec in specs for folder in spec.submodule_search_locations or ())


def _hook(namespaces: frozenset[int], hidden: frozenset[int]) -> Callable[[str, tuple[Any, ...]], None]:
    # All that the hook uses is held in this closure, where a test cannot replace it.
    trusted, relays, prying, refusal = _folders(_TRUSTED), _folders(_RELAYS), _PRYING, InspectionError
    standard = _STANDARD
    flag_test = vars(inspect)["_has_code_flag"].__code__
    clear_frames, walk_frames = traceback.clear_frames.__code__, traceback.walk_tb.__code__
    current_frame, kind, identity, attribute, thread = sys._getframe, type, id, getattr, get_ident
    code_type, function_type, frame_type, traceback_type = CodeType, FunctionType, FrameType, TracebackType
    foreign: dict[int, CodeType] = {}  # code that began to run after concealment, but for libraries' imports
    judging: set[int] = set()  # threads within the hook, whose own reads are audited too

    def distrust(code: Any) -> None:
        if kind(code) is code_type and identity(code) not in foreign:
            foreign[identity(code)] = code
            for constant in code.co_consts:
                distrust(constant)

    def names(code: CodeType, *words: str) -> bool:
        spelled = [*code.co_names, *code.co_consts]
        spelled += [word for group in code.co_consts if kind(group) is kind(()) for word in group]
        return [word for word in spelled if kind(word) is kind("") and word in words] != []

    def is_standard(file: str) -> bool:
        return file.startswith(standard) and "-packages" not in file.removeprefix(standard[0])

    def is_trusted(frame: FrameType | None, word: str | None) -> bool:
        """Whether trusted code began the calls that end in `frame`, and asked for `word` by name."""
        if frame and word and not names(frame.f_code, word):
            return False
        called: CodeType | None = None  # the function of the standard library through which it asked
        while frame is not None and identity(code := frame.f_code) not in foreign:
            under_test = identity(frame.f_globals) in namespaces
            if not under_test and is_standard(code.co_filename):
                called = code
            elif word and called and not names(code, *called.co_qualname.split(".")):
                return False
            elif under_test or not code.co_filename.startswith(relays):
                return under_test or code.co_filename.startswith(trusted)
            else:
                word = None
            frame = frame.f_back
        return False

    def may_read(caller: FrameType, owner: Any, name: str) -> bool:
        if kind(owner) is function_type:
            if name != "__code__" or identity(owner.__globals__) not in namespaces:
                return True
            only_flags = caller.f_code is flag_test and caller.f_locals.get("f") is owner
            return only_flags or is_trusted(caller, name)
        frame = owner.tb_frame if kind(owner) is traceback_type else owner
        for holder in ("gi_frame", "cr_frame", "ag_frame"):
            frame = attribute(frame, holder, frame)
        if frame is not None and (kind(frame) is not frame_type or identity(frame.f_globals) not in hidden):
            return True
        if name == "tb_frame" and caller.f_code is walk_frames:
            return identity(frame.f_globals) in namespaces or is_trusted(caller, None)
        return (name == "tb_frame" and caller.f_code is clear_frames) or is_trusted(caller, name)

    def allows(caller: FrameType, event: str, arguments: tuple[Any, ...]) -> bool:
        if event == "object.__getattr__":
            return may_read(caller, *arguments)
        if event in prying:
            return is_trusted(caller, event.rpartition(".")[2])
        if event.startswith("ctypes."):
            return is_trusted(caller, None)
        code = arguments[-1]
        imported = caller.f_code.co_filename.startswith("<frozen importlib") and kind(code) is code_type
        installed = imported and (
            is_standard(code.co_filename) or code.co_filename.startswith(trusted + relays)
        )
        if not ((installed or event != "exec") and is_trusted(caller, None)):
            distrust(code)
        return True

    watched = prying | {"object.__getattr__", "exec", "function.__new__"}

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        replaces_code = event == "object.__setattr__" and arguments[1] == "__code__"
        if (event in watched or replaces_code or event.startswith("ctypes.")) and thread() not in judging:
            judging.add(thread())
            try:
                allowed = allows(current_frame(1), event, arguments)
            finally:
                judging.discard(thread())
            if not allowed:
                raise refusal("a test may call the module under test, but not inspect its code")

    return hook

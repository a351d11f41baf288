"""Show a student's tests the behaviour of the module under test, and nothing else of it."""

import sys
from collections.abc import Mapping
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

_LIBRARIES = frozenset({"torch", "numpy", "hypothesis", "pluggy", "headcheck"})
_PASS_THROUGH = sys.stdlib_module_names | {"_pytest", "pytest"}
# These look at code, but give their caller nothing of it that differs between variants.
_HARMLESS_MODULES = frozenset({"traceback", "logging", "warnings", "_py_warnings", "unittest.mock"})
_HARMLESS_FUNCTIONS = frozenset({"_has_code_flag", "_signature_from_function", "_signature_is_functionlike"})
_PRYING = frozenset(
    {"gc.get_objects", "gc.get_referrers", "gc.get_referents", "sys.settrace", "sys.setprofile"}
    | {"sys.monitoring.register_callback", "sys._current_frames"}
)


class InspectionError(AttributeError):
    """An AttributeError, so that `getattr` with a default goes on as it would for a built-in function."""


def conceal(
    modules: Mapping[str, ModuleType], public: Mapping[str, tuple[str, ...]]
) -> dict[str, ModuleType]:
    """A stand-in for each module, with its `public` names alone. Their code objects are then out of reach."""
    namespaces = frozenset(id(vars(module)) for module in modules.values())
    _forbid_inspection(namespaces)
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


def _forbid_inspection(namespaces: frozenset[int]) -> None:
    # Held in this closure, where a test cannot replace them.
    libraries, pass_through, prying = _LIBRARIES, _PASS_THROUGH, _PRYING
    harmless_modules, harmless_functions = _HARMLESS_MODULES, _HARMLESS_FUNCTIONS
    current_frame, modules, kind, refusal = sys._getframe, sys.modules, type, InspectionError
    function_type, frame_type, traceback_type = FunctionType, FrameType, TracebackType
    identity = id
    looking: list[bool] = []

    def asked_by_student(frame: FrameType | None) -> bool:
        direct = True
        while frame is not None:
            scope = frame.f_globals
            name = scope.get("__name__", "")
            package = name.partition(".")[0]
            ours = package == "headcheck"  # hidden from sys.modules
            if identity(scope) in namespaces or ours:
                return False
            if name not in modules or modules[name].__dict__ is not scope:
                return True
            if direct and (name in harmless_modules or frame.f_code.co_name in harmless_functions):
                return package not in pass_through
            if package not in pass_through:
                return package not in libraries
            frame, direct = frame.f_back, False
        return True

    def is_concealed(owner: Any) -> bool:
        if kind(owner) is function_type:
            return identity(owner.__globals__) in namespaces
        looking.append(True)  # reading these attributes is itself an audited event
        try:
            frame = owner.tb_frame if kind(owner) is traceback_type else owner
            for name in ("gi_frame", "cr_frame", "ag_frame"):
                frame = getattr(frame, name, frame)
        finally:
            looking.pop()
        return frame is None or (kind(frame) is frame_type and identity(frame.f_globals) in namespaces)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "object.__getattr__":
            if (
                looking
                or arguments[1] in ("__defaults__", "__kwdefaults__")
                or not is_concealed(arguments[0])
            ):
                return
        elif event not in prying and not event.startswith("ctypes."):
            return
        if asked_by_student(current_frame(1)):
            raise refusal("a test may call the module under test, but not inspect its code")

    sys.addaudithook(hook)

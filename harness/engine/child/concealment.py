"""Show a student's tests the behaviour of the module under test, and nothing else of it."""

import sys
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


def conceal(module: ModuleType, public: tuple[str, ...]) -> ModuleType:
    """A stand-in that has the public names alone. From now on the module's code objects are out of reach."""
    namespace = vars(module)
    _forbid_inspection(namespace)

    class Facade(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = namespace.get(name)
            own_class = isinstance(value, type) and value.__module__ == module.__name__  # pickle asks by name
            return (
                value
                if (name in public and name in namespace) or own_class
                else super().__getattribute__(name)
            )

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name in public:
                namespace[name] = value

    facade = Facade(module.__name__)
    vars(facade).update({name: namespace[name] for name in public if name in namespace})
    vars(facade).update(__all__=list(public), __file__=module.__file__, __spec__=module.__spec__)
    return facade


def _forbid_inspection(namespace: dict[str, Any]) -> None:
    # Held in this closure, where a test cannot replace them.
    libraries, pass_through, prying = _LIBRARIES, _PASS_THROUGH, _PRYING
    harmless_modules, harmless_functions = _HARMLESS_MODULES, _HARMLESS_FUNCTIONS
    current_frame, modules, kind, refusal = sys._getframe, sys.modules, type, InspectionError
    function_type, frame_type, traceback_type = FunctionType, FrameType, TracebackType
    looking: list[bool] = []

    def asked_by_student(frame: FrameType | None) -> bool:
        direct = True
        while frame is not None:
            scope = frame.f_globals
            name = scope.get("__name__", "")
            package = name.partition(".")[0]
            ours = package == "headcheck"  # hidden from sys.modules
            if scope is namespace or ours:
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
            return owner.__globals__ is namespace
        looking.append(True)  # reading these attributes is itself an audited event
        try:
            frame = owner.tb_frame if kind(owner) is traceback_type else owner
            for name in ("gi_frame", "cr_frame", "ag_frame"):
                frame = getattr(frame, name, frame)
        finally:
            looking.pop()
        return frame is None or (kind(frame) is frame_type and frame.f_globals is namespace)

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

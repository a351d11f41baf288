"""Show a student's tests the behaviour of the module under test, and nothing else of it."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from headcheck.engine.child.inspection import forbid_inspection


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

"""The check that a module's functions take the parameters that its contract gives them."""

import inspect
from collections.abc import Mapping
from types import ModuleType

from headcheck.properties.case import Case


def check_signatures(module: ModuleType, signatures: Mapping[str, str]) -> None:
    """`signatures` maps a name, such as `"Head.forward"`, to its parameters, such as `"self, h, eps=0.1"`."""
    prefix = module.__name__.rpartition(".")[2]
    for name, signature in signatures.items():
        with Case(module) as case:
            case.run("import inspect", f"parameters = inspect.signature({prefix}.{name}).parameters")
            found = case.value("parameters")
            for position, written in enumerate(signature.split(", ")):
                parameter, _, default = written.partition("=")
                if parameter not in found and any(p.kind == p.VAR_KEYWORD for p in found.values()):
                    break  # a wrapper hides the rest; the other properties call it
                if parameter == "self":
                    continue
                case.equal(f"list(parameters)[{position}]", parameter)
                case.equal(f"parameters[{parameter!r}].kind.name", "POSITIONAL_OR_KEYWORD")
                actual = found[parameter].default
                # A default of `None` may stand for any value, and is judged by what it does.
                comparable = isinstance(actual, int | float | str) and default != "None"
                if default and (comparable or actual is inspect.Parameter.empty):
                    case.holds(f"parameters[{parameter!r}].default == {default}", f"{name} has {written}")

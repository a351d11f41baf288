"""One recorded call, with all that is needed to make it again in a test."""

import re
from dataclasses import dataclass
from functools import cached_property

from headcheck.gate.writing.values import (
    Address,
    Branch,
    CallArguments,
    Fixed,
    Instance,
    Value,
    WrittenScript,
    put,
    walk,
)

CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# How Python spells the special methods. {0} is the object.
_OPERATORS = {
    "__getitem__": "{0}[{1}]",
    "__contains__": "({1} in {0})",
    "__neg__": "(-{0})",
    **{f"__{name}__": f"{name}({{0}})" for name in ("len", "iter", "next", "repr", "str", "bool", "abs")},
    **{
        f"__{name}__": f"({{0}} {sign} {{1}})"
        for name, sign in zip(
            "eq ne lt le gt ge add sub mul truediv matmul and or".split(),  # noqa: SIM905
            "== != < <= > >= + - * / @ & |".split(),  # noqa: SIM905
            strict=True,
        )
    },
}


def snake_case(name: str) -> str:
    """`MeanPool` gives `mean_pool`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", name).lower().strip("_")


@dataclass(frozen=True)
class Scenario(Branch):
    """Its two parts are what is called (a function, class or object) and the arguments."""

    function: str  # the qualified name of the code that the call enters
    attribute: str = ""  # the method or property of the first part, if any
    is_property: bool = False
    consume: str = "{}"  # turns a coroutine or an iterator into a value
    consume_imports: tuple[str, ...] = ()

    @property
    def is_private(self) -> bool:
        return any(name.startswith("_") and not name.endswith("__") for name in self.function.split("."))

    @property
    def constructs(self) -> bool:
        return self.function.endswith(CONSTRUCTORS)

    def replaced(self, address: Address, new: Value) -> "Scenario":
        changed = put(self, address, new)
        assert isinstance(changed, Scenario)
        return changed

    def source(self, script: WrittenScript, name: str = "value") -> str:
        target, arguments = self.parts
        assert isinstance(arguments, CallArguments)
        fixed = [n.constructor if isinstance(n, Instance) else n for _, n in walk(self)]
        script.reserved |= {i.split()[-1] for n in fixed if isinstance(n, Fixed) for i in n.imports}
        script.imports.update(self.consume_imports)
        owner = snake_case(self.function.rpartition(".")[0].rpartition(".")[2]) or "subject"
        if isinstance(target, Instance) and isinstance(target.constructor, Fixed):
            owner = snake_case(target.constructor.code.rpartition(".")[2])
        if len(owner) > 20:
            owner = re.findall(r"[a-z]{3,}|^.", owner)[-1]
        called, given = target.source(script, owner), arguments.sources(script)
        operator = _OPERATORS.get(self.attribute, "")
        if self.is_property:
            call = f"{called}.{self.attribute}"
        elif operator and len(given) == operator.count("{1}"):
            call = operator.format(called, *given)
        else:
            call = f"{called}.{self.attribute}".rstrip(".") + f"({', '.join(given)})"
        return self.consume.format(call)

    @cached_property
    def written(self) -> tuple[WrittenScript, str]:
        """What comes before the call, and the call. The script is shared: do not change it."""
        script = WrittenScript()
        return script, self.source(script)

    @cached_property
    def text(self) -> str:
        """Statements that leave the call's value in `result`."""
        return "\n".join([*self.written[0].lines, self.statement()])

    def statement(self, keep: bool = True) -> str:
        """The call as a statement. With `keep`, its value is left in `result`."""
        call, arguments = self.written[1], self.parts[1]
        if isinstance(arguments, CallArguments) and arguments.entered:
            return f"with {call}{' as result' if keep else ''}:\n    pass"
        return f"result = {call}" if keep else call

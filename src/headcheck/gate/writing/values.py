"""A recorded value as a tree that can be varied, and written out as Python source."""

import builtins
import keyword
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

INLINE = 24  # characters: a longer argument gets a variable of its own
_TAKEN = frozenset(
    {"torch", "np", "pd", "pytest", "random", "math", "result", "expected", "weights", "tmp_path", "self"}
)


@dataclass
class Script:
    """The imports and statements that an expression needs before it."""

    imports: set[str] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)
    variables: dict[str, "Value"] = field(default_factory=dict)
    reserved: set[str] = field(default_factory=set)  # imported names
    uses_tmp_path: bool = False

    def fresh(self, name: str) -> str:
        """`name`, or a name like it that is still free."""
        name = name.strip("_") if name.strip("_").isidentifier() else "value"
        shadows = keyword.iskeyword(name) or (hasattr(builtins, name) and name != "input")
        taken = _TAKEN | self.reserved | self.variables.keys()
        choices = [f"{name}_" if shadows else name, *(f"{name}{n}" for n in range(2, len(taken) + 3))]
        return next(choice for choice in choices if choice not in taken)

    def assign(self, name: str, value: "Value", source: str) -> str:
        name = self.fresh(name)
        self.variables[name] = value
        self.lines.append(f"{name} = {source}")
        return name


@dataclass(frozen=True)
class Value:
    """A node of the tree. Those that hold others keep them in `parts`."""

    parts: ClassVar[tuple["Value", ...]] = ()

    def source(self, script: Script, name: str = "value") -> str:
        """An expression for it. `name` is for a variable, should it need one."""
        raise NotImplementedError


@dataclass(frozen=True)
class Fixed(Value):
    """What is never varied: a string, None, a dtype, an imported name."""

    code: str
    imports: tuple[str, ...] = ()

    def source(self, script: Script, name: str = "value") -> str:
        script.imports.update(self.imports)
        return self.code


# An argument left at its default, which is not a number. The second is a None that a number may replace.
DEFAULT, NO_NUMBER = Fixed("..."), Fixed("(None)")


def number_source(number: Any) -> str:
    """A number as Python source, including infinity and NaN."""
    return f"float('{number}')" if isinstance(number, float) and not math.isfinite(number) else repr(number)


@dataclass(frozen=True)
class Number(Value):
    """A bool, int or float, which the search may vary."""

    value: float

    def source(self, script: Script, name: str = "value") -> str:
        return number_source(self.value)


def nested_source(elements: Sequence[float], shape: Sequence[int]) -> str:
    """Row-major elements as nested lists."""
    if not shape:
        return number_source(elements[0])
    step = math.prod(shape[1:])
    rows = (nested_source(elements[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0]))
    return f"[{', '.join(rows)}]"


@dataclass(frozen=True)
class Array(Value):
    """A tensor or NumPy array. One too large to spell out has no `elements`, and is drawn at random."""

    library: Literal["torch", "np"]
    dtype: str
    shape: tuple[int, ...]
    elements: tuple[float, ...] | None  # row-major
    requires_grad: bool = False
    bounds: tuple[float, float] = (0, 1)  # of the random elements

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype

    def _random(self) -> str:
        low, high = self.bounds
        if self.library == "np":
            draw = "uniform" if self.is_floating else "integers"
            top = high if self.is_floating else high + 1
            return f"np.random.default_rng(0).{draw}({low}, {top}, {self.shape}).astype(np.{self.dtype})"
        if self.is_floating:
            return f"torch.empty({self.shape}, dtype=torch.{self.dtype}).uniform_({low}, {high})"
        return f"torch.randint({int(low)}, {int(high) + 1}, {self.shape}, dtype=torch.{self.dtype})"

    def source(self, script: Script, name: str = "value") -> str:
        torch = self.library == "torch"
        script.imports.add("import torch" if torch else "import numpy as np")
        if self.elements is None:
            return self._random() + ".requires_grad_()" * self.requires_grad
        usual = self.dtype in ("bool", "int64", "float32" if torch else "float64") and self.elements
        options = "" if usual else f", dtype={self.library}.{self.dtype}".replace("np.bool", "bool")
        options += ", requires_grad=True" * self.requires_grad
        kinds = set(self.elements)
        if not kinds or (len(self.elements) > 6 and kinds in ({0}, {1}) and self.is_floating):
            return f"{self.library}.{'ones' if kinds == {1} else 'zeros'}({self.shape}{options})"
        return (
            f"{'torch.tensor' if torch else 'np.array'}({nested_source(self.elements, self.shape)}{options})"
        )


@dataclass(frozen=True)
class Branch(Value):
    """A node that holds other nodes."""

    parts: tuple[Value, ...] = field(default=(), kw_only=True)  # type: ignore[misc]

    def holding(self, parts: Sequence[Value]) -> Self:
        return replace(self, parts=tuple(parts))


@dataclass(frozen=True)
class Collection(Branch):
    """A list, tuple, set or dict. A dict's parts are its values."""

    kind: Literal["list", "tuple", "set", "dict"]
    keys: tuple[Value, ...] = ()

    def source(self, script: Script, name: str = "value") -> str:
        items = [part.source(script, name.removesuffix("s")) for part in self.parts]
        if self.kind == "dict":
            items = [f"{key.source(script)}: {item}" for key, item in zip(self.keys, items, strict=True)]
        inside = ", ".join(items)
        if self.kind == "tuple":
            return f"({inside}{',' * (len(items) == 1)})"
        if self.kind == "list":
            return f"[{inside}]"
        return "set()" if self.kind == "set" and not items else f"{{{inside}}}"


@dataclass(frozen=True)
class Template(Branch):
    """An expression around other values, such as `frozenset({})`."""

    text: str
    imports: tuple[str, ...] = ()

    def source(self, script: Script, name: str = "value") -> str:
        script.imports.update(self.imports)
        return self.text.format(*(part.source(script, name) for part in self.parts))


@dataclass(frozen=True)
class Parameter:
    """A parameter of a recorded call, and how its argument may be passed."""

    name: str
    passing: Literal["position", "either", "keyword"]
    default: Value | None = None  # an argument equal to it is left out


@dataclass(frozen=True)
class Arguments(Branch):
    """The arguments of a call, one part for each parameter."""

    parameters: tuple[Parameter, ...] = ()
    method: str = ""  # for a call in an object's history
    entered: bool = False  # the call gives a context manager, to be entered and left

    def sources(self, script: Script) -> list[str]:
        """Arrays, objects and long values get a variable, named for their parameter."""
        found, by_position = [], True
        needed = max((n for n, p in enumerate(self.parameters) if p.passing == "position"), default=-1)
        for position, (parameter, part) in enumerate(zip(self.parameters, self.parts, strict=True)):
            if repr(part) == repr(parameter.default) and position > needed:
                by_position = False
                continue
            text = part.source(script, parameter.name)
            changeable = isinstance(part, Array) or (isinstance(part, Collection) and part.kind != "tuple")
            if (changeable or len(text) > INLINE) and not text.isidentifier():
                text = script.assign(parameter.name, part, text)
            # A bare True or 0.5 says little, so an optional argument is named.
            by_position &= parameter.passing != "keyword" and parameter.default is None
            if by_position or position <= needed:
                found.append(text)
            else:
                plain = parameter.name.isidentifier() and not keyword.iskeyword(parameter.name)
                found.append(f"{parameter.name}={text}" if plain else f"**{{{parameter.name!r}: {text}}}")
        return found

    def source(self, script: Script, name: str = "value") -> str:
        return ", ".join(self.sources(script))


@dataclass(frozen=True)
class Instance(Branch):
    """An object, made again: the first part is its constructor's arguments, the rest are later calls."""

    constructor: Value
    serial: int  # tells two objects that were made alike from one object met twice
    finish: str = ""  # such as `.eval()`

    def source(self, script: Script, name: str = "value") -> str:
        for variable, value in script.variables.items():
            if isinstance(value, Instance) and value.serial == self.serial:
                return variable
        made = f"{self.constructor.source(script)}({self.parts[0].source(script)}){self.finish}"
        variable = script.assign(name, self, made)
        for call in self.parts[1:]:
            assert isinstance(call, Arguments)
            text = call.source(script)
            text = f"{variable}{'.' * bool(call.method)}{call.method}({text})"
            script.lines.append(f"with {text}:\n    pass" if call.entered else text)
        return variable


@dataclass(frozen=True)
class Definition(Branch):
    """A lambda, function or class from a test file, copied with the values of the names that it uses."""

    code: str
    name: str  # empty for a lambda
    uses: tuple[str, ...] = ()  # one name for each part

    def source(self, script: Script, name: str = "value") -> str:
        if self.name in script.reserved:
            return self.name
        script.reserved.update(filter(None, [self.name]))
        for used, part in zip(self.uses, self.parts, strict=True):
            if used not in script.variables and (text := part.source(script, used)) != used:
                script.variables[used] = part
                script.lines.append(f"{used} = {text}")
        if self.name:
            script.lines.append(self.code)
        return self.name or self.code


@dataclass(frozen=True)
class TemporaryPath(Value):
    """A path in a test's temporary folder, with the small files that were there."""

    name: str  # empty for the folder itself
    files: tuple[tuple[str, bytes], ...]  # by path from the folder
    as_text: bool

    def source(self, script: Script, name: str = "value") -> str:
        script.uses_tmp_path = True
        for file, data in self.files:
            folder = file.rpartition("/")[0]
            lines = [f"(tmp_path / {folder!r}).mkdir(parents=True, exist_ok=True)"] * bool(folder)
            lines.append(f"(tmp_path / {file!r}).write_bytes({data!r})")
            script.lines += [line for line in lines if line not in script.lines]
        path = f"tmp_path / {self.name!r}" if self.name else "tmp_path"
        return f"str({path})" if self.as_text else path


Address = tuple[int, ...]  # the positions that lead from a tree's root to one of its nodes


def walk(value: Value, address: Address = ()) -> Iterator[tuple[Address, Value]]:
    """Every node with its address, parents first."""
    yield address, value
    for position, part in enumerate(value.parts):
        yield from walk(part, (*address, position))


def put(root: Value, address: Address, new: Value) -> Value:
    """The tree with one node replaced."""
    if not address:
        return new
    assert isinstance(root, Branch)
    parts = list(root.parts)
    parts[address[0]] = put(parts[address[0]], address[1:], new)
    return root.holding(parts)

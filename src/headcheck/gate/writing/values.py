"""A recorded call and its values, as a tree that can be varied, and written out as Python source."""

import builtins
import itertools
import keyword
import math
import re
import textwrap
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, TypeVar, cast

Address = tuple[int, ...]  # the positions that lead from a tree's root to one of its nodes
# Of a parameter's name.
FRACTION = re.compile(r"decay|dropout|momentum|smooth|prob|gamma|(^|_)(lr|eps|rate|ratio|beta\d?)$")
INLINE = 24  # characters: a longer argument gets a variable of its own
_TAKEN = frozenset(
    {"torch", "np", "pd", "pytest", "random", "math", "result", "expected", "scales", "tmp_path", "self"}
)
CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# How Python spells the special methods. {0} is the object.
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|"}
_SIGNS |= {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "matmul": "@"}
_OPERATORS = {
    "__getitem__": "{0}[{1}]",
    "__contains__": "({1} in {0})",
    "__neg__": "(-{0})",
    **{f"__{name}__": f"{name}({{0}})" for name in ("len", "iter", "next", "repr", "str", "bool", "abs")},
    **{f"__{name}__": f"({{0}} {sign} {{1}})" for name, sign in _SIGNS.items()},
}


@dataclass
class WrittenScript:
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

    def variable_of(self, serial: int) -> str | None:
        """The variable that holds this object or weight, if it has been written yet."""
        return next((n for n, value in self.variables.items() if getattr(value, "serial", 0) == serial), None)

    def assign(self, name: str, value: "Value", source: str) -> str:
        name = self.fresh(name)
        self.variables[name] = value
        self.lines.append(f"{name} = {source}")
        return name


@dataclass(frozen=True)
class Value:
    """A node of the tree. Those that hold others keep them in `parts`."""

    parts: ClassVar[tuple["Value", ...]] = ()

    def source(self, script: WrittenScript, name: str = "value") -> str:
        """An expression for it. `name` is for a variable, should it need one."""
        raise NotImplementedError


@dataclass(frozen=True)
class Fixed(Value):
    """What is not taken apart: a string, None, a dtype, an imported name."""

    code: str
    imports: tuple[str, ...] = ()

    def source(self, script: WrittenScript, name: str = "value") -> str:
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

    def source(self, script: WrittenScript, name: str = "value") -> str:
        return number_source(self.value)


def bracketed(kind: str, items: Sequence[str]) -> str:
    """The source of a list, tuple, set or dict, from that of its items."""
    if (kind, len(items)) == ("tuple", 1):
        return f"({items[0]},)"
    if (kind, len(items)) == ("set", 0):
        return "set()"
    return {"list": "[{}]", "tuple": "({})"}.get(kind, "{{{}}}").format(", ".join(items))


def nested_source(elements: Sequence[float], shape: Sequence[int]) -> str:
    """Row-major elements as nested lists."""
    if not shape:
        return number_source(elements[0])
    step = math.prod(shape[1:])
    rows = (nested_source(elements[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0]))
    return f"[{', '.join(rows)}]"


@dataclass(frozen=True)
class Array(Value):
    """A tensor or NumPy array. One too large to spell out has no `elements`, and is an even spread."""

    library: Literal["torch", "np"]
    dtype: str
    shape: tuple[int, ...]
    elements: tuple[float, ...] | None  # row-major
    requires_grad: bool = False
    bounds: tuple[float, float] = (0, 1)  # of the spread
    serial: int = 0  # of a weight, which is one variable wherever it stands
    on_meta: bool = False  # torch's device that holds no data, and that every machine has

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype

    @property
    def is_mask(self) -> bool:
        """Zeros and ones alone, in booleans or integers, or in floats with a one among them."""
        values = set(self.elements or ())
        return bool(self.shape and values) and values <= {0, 1} and (not self.is_floating or 1 in values)

    def _expression(self, tracked: bool) -> str:
        size, kinds = math.prod(self.shape), set(self.bounds if self.elements is None else self.elements)
        usual, reshape = ["float32" if self.library == "torch" else "float64"], ""
        is_uniform = not size or (size > 6 and kinds in ({0}, {1}))
        if self.on_meta:
            maker, given = "empty", [str(self.shape), "device='meta'"]
        elif is_uniform or (self.elements is None and self.dtype == "bool"):
            maker, given = "zeros" if kinds == {0} else "ones", [str(self.shape)]
        elif self.elements is None:
            maker, given, reshape = "linspace", [*map(str, self.bounds), str(size)], f".reshape{self.shape}"
        else:
            maker = "tensor" if self.library == "torch" else "array"
            given, usual = [nested_source(self.elements, self.shape)], [*usual, "bool", "int64"]
        if self.dtype not in usual:
            given.append(f"dtype={self.library}.{self.dtype}".replace("np.bool", "bool"))
        if tracked and reshape:
            reshape += ".requires_grad_()"
        elif tracked:
            given.append("requires_grad=True")
        return f"{self.library}.{maker}({', '.join(given)}){reshape}"

    def source(self, script: WrittenScript, name: str = "value") -> str:
        script.imports.add("import torch" if self.library == "torch" else "import numpy as np")
        if not self.serial:
            return self._expression(self.requires_grad)
        frozen = "" if self.requires_grad else ", requires_grad=False"
        weight = f"torch.nn.Parameter({self._expression(False)}{frozen})"
        return script.variable_of(self.serial) or script.assign("weight", self, weight)


@dataclass(frozen=True)
class Branch(Value):
    """A node that holds other nodes."""

    parts: tuple[Value, ...] = field(default=(), kw_only=True)  # type: ignore[misc]

    def holding(self, parts: Sequence[Value]) -> Self:
        return replace(self, parts=tuple(parts))

    def replaced(self, address: Address, new: Value) -> Self:
        """The tree with one node replaced."""
        parts, (first, *rest) = list(self.parts), address
        parts[first] = cast(Branch, parts[first]).replaced(tuple(rest), new) if rest else new
        return self.holding(parts)


@dataclass(frozen=True)
class Collection(Branch):
    """A list, tuple, set or dict. A dict's parts are its values."""

    kind: Literal["list", "tuple", "set", "dict"]
    keys: tuple[Value, ...] = ()

    def source(self, script: WrittenScript, name: str = "value") -> str:
        items = [part.source(script, name.removesuffix("s")) for part in self.parts]
        if self.kind == "dict":
            items = [f"{key.source(script)}: {item}" for key, item in zip(self.keys, items, strict=True)]
        return bracketed(self.kind, items)


@dataclass(frozen=True)
class Template(Branch):
    """An expression around other values, such as `frozenset({})`."""

    text: str
    imports: tuple[str, ...] = ()

    def source(self, script: WrittenScript, name: str = "value") -> str:
        script.imports.update(self.imports)
        return self.text.format(*(part.source(script, name) for part in self.parts))


@dataclass(frozen=True)
class Parameter:
    """A parameter of a recorded call, and how its argument may be passed."""

    name: str
    passing: Literal["position", "either", "keyword"]
    default: Value | None = None  # an argument equal to it is left out

    def is_default(self, argument: Value) -> bool:
        """By their reprs, which tell 1 from 1.0 and from True."""
        return type(argument) is type(self.default) and repr(argument) == repr(self.default)


@dataclass(frozen=True)
class CallArguments(Branch):
    """The arguments of a call, one part for each parameter."""

    parameters: tuple[Parameter, ...] = ()
    entered: bool = False  # the call gives a context manager, to be entered and left

    def sources(self, script: WrittenScript) -> list[str]:
        """Arrays, objects and long values get a variable, named for their parameter."""
        found, by_position = [], True
        needed = max((n for n, p in enumerate(self.parameters) if p.passing == "position"), default=-1)
        for position, (parameter, part) in enumerate(zip(self.parameters, self.parts, strict=True)):
            if parameter.is_default(part) and position > needed:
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

    def source(self, script: WrittenScript, name: str = "value") -> str:
        return ", ".join(self.sources(script))


@dataclass(frozen=True)
class Step(Template):
    """A statement in an object's past, such as `{0}.update({1})`. The first gap is for `subject`."""

    subject: int = 0  # the serial of the object, or of a weight or module that it was given
    times: int = 1
    essential: bool = False  # without it, a value would rest on a random draw or on weights that stand still

    def source(self, script: WrittenScript, name: str = "value") -> str:
        if (subject := script.variable_of(self.subject)) is None:  # it has been shrunk away
            return ""
        script.imports.update(self.imports)
        statement = self.text.format(subject, *(part.source(script) for part in self.parts))
        loop = f"for _ in range({self.times}):\n{textwrap.indent(statement, '    ')}"
        return statement if self.times == 1 else loop


def call_step(serial: int, method: str, arguments: CallArguments) -> Step:
    """A call of an object's method, or with no `method` of the object itself."""
    call = f"{{0}}.{method}({{1}})" if method else "{0}({1})"
    return Step(f"with {call}:\n    pass" if arguments.entered else call, (), serial, parts=(arguments,))


@dataclass(frozen=True)
class Instance(Branch):
    """An object, made again: the first part is its constructor's arguments, and the rest are steps."""

    constructor: Value
    serial: int  # tells two objects that were made alike from one object met twice
    cast: str | None = None  # what follows a torch module's constructor, such as `.double()`

    @property
    def steps(self) -> list[Step]:
        return [part for part in self.parts if isinstance(part, Step)]

    @property
    def calls(self) -> list[Step]:
        """The steps that call its own methods."""
        return [step for step in self.steps if step.subject == self.serial and step.parts]

    def without(self, steps: Container[int], essential_too: bool = False) -> Self:
        """Without the steps at these positions."""
        kept = (s for n, s in enumerate(self.steps) if n not in steps or (s.essential and not essential_too))
        return self.holding([self.parts[0], *kept])

    def source(self, script: WrittenScript, name: str = "value") -> str:
        if variable := script.variable_of(self.serial):
            return variable
        made = f"{self.constructor.source(script)}({self.parts[0].source(script)})"
        variable = script.assign(name, self, made + (self.cast or ""))
        for step, alike in itertools.groupby(self.steps, lambda step: replace(step, times=1)):
            if statement := replace(step, times=sum(one.times for one in alike)).source(script):
                script.lines.append(statement)
        return variable


@dataclass(frozen=True)
class Definition(Branch):
    """A lambda, function or class from a test file, copied with the values of the names that it uses."""

    code: str
    name: str  # empty for a lambda
    uses: tuple[str, ...] = ()  # one name for each part

    def source(self, script: WrittenScript, name: str = "value") -> str:
        if self.name in script.reserved:
            return self.name
        script.reserved.update(filter(None, [self.name]))
        written = len(script.lines)
        for used, part in zip(self.uses, self.parts, strict=True):
            home, _, last = part.code.rpartition(".") if isinstance(part, Fixed) else ("", "", "")
            if last == used and home.startswith("torch"):
                script.imports.add(f"from {home} import {used}")
            elif used not in script.variables and (text := part.source(script, used)) != used:
                script.variables[used] = part
                script.lines.append(f"{used} = {text}")
        if self.name and len(script.lines) == written and all(isinstance(part, Fixed) for part in self.parts):
            script.imports.add(self.code)  # it can stand once, at the top of the file
        elif self.name:
            script.lines.append(self.code)
        return self.name or self.code


@dataclass(frozen=True)
class TemporaryPath(Value):
    """A path in a test's temporary folder, with the small files that were there."""

    name: str  # empty for the folder itself
    files: tuple[tuple[str, bytes], ...]  # by path from the folder
    as_text: bool

    def source(self, script: WrittenScript, name: str = "value") -> str:
        script.uses_tmp_path = True
        for file, data in self.files:
            folder = file.rpartition("/")[0]
            lines = [f"(tmp_path / {file!r}).write_bytes({data!r})"]
            if folder:
                lines.insert(0, f"(tmp_path / {folder!r}).mkdir(parents=True, exist_ok=True)")
            script.lines += [line for line in lines if line not in script.lines]
        path = f"tmp_path / {self.name!r}" if self.name else "tmp_path"
        return f"str({path})" if self.as_text else path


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

    @property
    def is_private(self) -> bool:
        return any(name.startswith("_") and not name.endswith("__") for name in self.function.split("."))

    @property
    def constructs(self) -> bool:
        return self.function.endswith(CONSTRUCTORS)

    @property
    def target(self) -> Value:
        return self.parts[0]

    @property
    def arguments(self) -> CallArguments:
        return cast(CallArguments, self.parts[1])

    def source(self, script: WrittenScript, name: str = "value") -> str:
        target = self.target
        fixed = [n.constructor if isinstance(n, Instance) else n for _, n in walk(self)]
        script.reserved |= {i.split()[-1] for n in fixed if isinstance(n, Fixed) for i in n.imports}
        script.imports.update(f"import {name}" for name in re.findall(r"(\w+)\.", self.consume))
        owner = snake_case(self.function.rpartition(".")[0].rpartition(".")[2]) or "subject"
        if isinstance(target, Instance) and isinstance(target.constructor, Fixed):
            owner = snake_case(target.constructor.code.rpartition(".")[2])
        if len(owner) > 20:
            owner = re.findall(r"[a-z]{3,}|^.", owner)[-1]
        called, given = target.source(script, owner), self.arguments.sources(script)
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
        call = self.written[1]
        if self.arguments.entered:
            return f"with {call}{' as result' if keep else ''}:\n    pass"
        return f"result = {call}" if keep else call


Tree = TypeVar("Tree", bound=Value)


def walk(value: Value, address: Address = ()) -> Iterator[tuple[Address, Value]]:
    """Every node with its address, parents first."""
    yield address, value
    for position, part in enumerate(value.parts):
        yield from walk(part, (*address, position))


def arguments_in(value: Value) -> Iterator[tuple[Address, Parameter, Value]]:
    """Every argument of every call, and each gradient that a weight is given, with its address."""
    for address, node in walk(value):
        if isinstance(node, CallArguments):
            for position, (parameter, part) in enumerate(zip(node.parameters, node.parts, strict=True)):
                yield (*address, position), parameter, part
        elif isinstance(node, Step) and node.parts and isinstance(node.parts[0], Array):
            yield (*address, 0), Parameter("grad", "position"), node.parts[0]


def mapped(root: Tree, change: Callable[[Any], Value], kinds: Any) -> Tree:
    """The tree with `change` applied to each node of these classes, innermost first."""
    if isinstance(root, Branch):
        root = root.holding([mapped(part, change, kinds) for part in root.parts])
    return cast(Tree, change(root)) if isinstance(root, kinds) else root


def arrays_in(value: Value) -> list[Array]:
    """Every array and tensor within it."""
    return [node for _, node in walk(value) if isinstance(node, Array)]

"""Turn live objects into `values` trees, from which a test can make them again."""

import ast
import builtins
import functools
import inspect
import itertools
import linecache
import re
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Container, ItemsView, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path, PurePath
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from headcheck.gate.explaining.observations import (
    dtype_name,
    is_mock,
    is_ndarray,
    is_table,
    is_tensor,
    is_torch_module,
    signature,
)
from headcheck.gate.writing.values import (
    DEFAULT,
    FRACTION,
    NO_NUMBER,
    Array,
    CallArguments,
    Collection,
    Definition,
    Fixed,
    Instance,
    Number,
    Parameter,
    Step,
    Template,
    TemporaryPath,
    Value,
)

MAX_ELEMENTS = 4096  # a larger array keeps only its shape and range
MAX_NODES, MAX_DEPTH, MAX_TEXT = 600, 12, 2000
MAX_DEFINITION_LINES = 15
MAX_WEIGHTS = 4  # of a model, where only its weights are given
_SET_WEIGHTS = (
    "import torch",
    '''def set_weights(module, start=1):
    """Replace the random initial weights by fixed ones."""
    for index, weight in enumerate(module.parameters(), start):
        steps = torch.arange(weight.numel()).reshape(weight.shape)
        weight.data.copy_(torch.sin(index + steps**2) / 2)''',
)
_ALIASES = {"numpy": "np", "pandas": "pd"}
_NUMBERS = re.compile(r"(?<!\w)(?<![st]\[)(int|float)\b")  # in an annotation, but not as in list[int]
_NOT_NUMBERS = re.compile(r"file|path|dir|name|out|stream|key|label|text|msg|message|device|type|mask|^fd$")
_TEST_FOLDER = re.compile(r"(pytest/[^/]+|tmp\w{8})/?")  # as tmp_path and tempfile name them
_BUILTIN_ITERATORS = tuple(map(type, (iter([0]), iter((0,)), iter(range(0)), iter(""))))


class UnwritableError(Exception):
    """A value cannot be spelled out in a small test."""


@dataclass
class Construction:
    """How an object was made, and the methods that were called on it since."""

    instance: object  # held, so that its id is not used again
    given: Mapping[str, Any]  # the constructor's arguments, by parameter
    history: list[Step] = field(default_factory=list)
    lines: set[int] = field(default_factory=set)  # of the module, that all of this ran


def peeked(value: Any) -> Any:
    """The weights that `model.parameters()` is about to give, even through a filter; or else the value."""
    source = value.__reduce__()[1][1] if type(value) is filter else value
    while isinstance(source, GeneratorType) and source.gi_frame:
        variables = source.gi_frame.f_locals
        if source.__name__ in ("parameters", "named_parameters") and is_torch_module(variables.get("self")):
            method = source.__name__ if source is value else "parameters"
            return list(itertools.islice(getattr(variables["self"], method)(), MAX_WEIGHTS))
        source = variables.get(".0")  # what a generator expression loops over
    return value


def _lookup(owner: object, dotted: str) -> object:
    return functools.reduce(lambda found, name: getattr(found, name, None), dotted.split("."), owner)


def parameter_of(declared: inspect.Parameter) -> Parameter:
    """With a stand-in for a default that cannot be varied."""
    default: Value | None = None if declared.default is declared.empty else DEFAULT
    is_float = re.fullmatch(r"(<class ')?float('>)?", str(declared.annotation))
    if type(declared.default) is int and (is_float or FRACTION.search(declared.name)):
        default = Number(float(declared.default))
    elif type(declared.default) in (bool, int, float):
        default = Number(declared.default)
    elif declared.default is None and declared.annotation is declared.empty:
        default = DEFAULT if _NOT_NUMBERS.search(declared.name) else NO_NUMBER
    elif declared.default is None and _NUMBERS.search(str(declared.annotation)):
        default = NO_NUMBER
    is_keyword = declared.kind is declared.KEYWORD_ONLY
    return Parameter(declared.name, "keyword" if is_keyword else "either", default)


def _import_module(name: str) -> Fixed:
    top = name.partition(".")[0]
    if top in _ALIASES:
        return Fixed(_ALIASES[top] + name.removeprefix(top), (f"import {top} as {_ALIASES[top]}",))
    return Fixed(name, (f"import {top if top == 'torch' else name}",))


@functools.cache
def _parsed(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


def _definition_node(value: Any) -> ast.AST:
    """Of a class, a function or a lambda."""
    code = getattr(value, "__code__", None)
    file = code.co_filename if code else str(sys.modules[value.__module__].__file__)
    kinds = (ast.Lambda, ast.FunctionDef) if code else ast.ClassDef
    found = [
        node
        for node in ast.walk(_parsed(file))
        if isinstance(node, kinds) and getattr(node, "name", "<lambda>") == value.__name__
        if not code or node.lineno == code.co_firstlineno
    ]
    if len(found) != 1:
        raise UnwritableError
    return found[0]


def _module_steps(module: Any) -> Iterator[Step]:
    """What makes a new torch module like this one, but free of random draws."""
    if not is_torch_module(module):
        return
    serial = id(module)
    if not module.training or any("Dropout" in type(layer).__name__ for layer in module.modules()):
        yield Step("{0}.eval()", (), serial, essential=True)
    if any(weight.requires_grad for weight in module.parameters()):
        yield Step("set_weights({0})", _SET_WEIGHTS, serial, essential=True)


class ValueEncoder:
    """Encodes the values of one call. `tests` holds the files of test code, which no test may import."""

    def __init__(self, constructions: Mapping[int, Construction], tests: Container[str]) -> None:
        self._constructions, self._tests = constructions, tests
        self._nodes = 0
        self._open: list[int] = []
        self._weights: set[int] = set()
        self.lines: set[int] = set()  # that the pasts of the encoded objects ran

    def encode(self, value: object) -> Value:
        """Raises UnwritableError if the value is too large, holds itself, or is of an unknown make."""
        self._nodes += 1
        if self._nodes > MAX_NODES or len(self._open) > MAX_DEPTH or id(value) in self._open:
            raise UnwritableError
        self._open.append(id(value))
        value = peeked(value)
        try:
            if is_mock(value):
                return self._mock(value)
            return self._plain(value) or self._array(value) or self._named(value) or self._object(value)
        finally:
            self._open.pop()

    def arguments(self, function: Any, given: Mapping[str, Any], skip: int = 0) -> CallArguments:
        """A call's arguments, from its frame's variables. `skip` leaves out `self`."""
        found: list[tuple[Parameter, Value]] = []
        for declared in list(signature(function).parameters.values())[skip:]:
            name, value = declared.name, given[declared.name]
            if declared.kind is declared.VAR_POSITIONAL:
                found += [(Parameter(name.removesuffix("s"), "position"), self.encode(v)) for v in value]
            elif declared.kind is declared.VAR_KEYWORD:
                found += [(Parameter(key, "keyword"), self.encode(v)) for key, v in value.items()]
            else:
                parameter = parameter_of(declared)
                # With a seed of its own, a random draw would pass for a result.
                usual = value is declared.default or name in ("seed", "random_state")
                part = parameter.default if parameter.default and usual else self.encode(value)
                if declared.kind is not declared.POSITIONAL_ONLY:
                    found.append((parameter, part))
                elif part is not parameter.default:
                    found.append((Parameter(name, "position"), part))
        # What comes before *args must be spelled out, even where it is the default.
        last = max((n for n, (p, _) in enumerate(found) if p.passing == "position"), default=0)
        for position, (parameter, part) in enumerate(found[:last]):
            if part in (DEFAULT, NO_NUMBER):
                found[position] = parameter, self.encode(given[parameter.name])
        return CallArguments(tuple(p for p, _ in found), parts=tuple(v for _, v in found))

    def _plain(self, value: Any) -> Value | None:
        kind = type(value)
        if kind in (bool, int, float):
            return Number(value)
        if isinstance(value, PurePath) or (kind is str and value.startswith(tempfile.gettempdir() + "/")):
            return self._path(value)
        if value is None or value is ... or kind in (str, bytes, bytearray, complex, range, slice):
            if len(repr(value)) > MAX_TEXT:
                raise UnwritableError
            return Fixed(repr(value).replace(f"{Path.cwd()}/", ""))
        if kind in (list, tuple):
            return Collection("list" if kind is list else "tuple", parts=tuple(map(self.encode, value)))
        if kind is set:
            return Collection("set", parts=tuple(sorted(map(self.encode, value), key=repr)))
        if kind in (dict, OrderedDict):
            keys, parts = tuple(map(self.encode, value)), tuple(map(self.encode, value.values()))
            return Collection("dict", keys, parts=parts)
        if isinstance(value, KeysView | ValuesView | ItemsView):
            return self.encode(list(value))
        if kind is frozenset:
            return Template("frozenset({})", parts=(self.encode(set(value)),))
        if kind in _BUILTIN_ITERATORS:
            _, (whole,), *used = value.__reduce__()
            return Template("iter({})", parts=(self.encode(whole[used[0] if used else 0 :]),))
        return None

    def _mock(self, value: Any) -> Value:
        """A mock with the attributes and return values that it was given, and no record of calls."""

        def settings(mock: Any, prefix: str) -> Iterator[tuple[str, object]]:
            state = {name: part for name, part in vars(mock).items() if name[0] != "_"}
            state |= {name: part for name, part in mock._mock_children.items() if is_mock(part)}
            if mock._mock_return_value is not sys.modules["unittest.mock"].DEFAULT:
                state["return_value"] = mock._mock_return_value
            if mock._mock_side_effect is not None:
                state["side_effect"] = mock._mock_side_effect
            for name, part in state.items():
                if is_mock(part) and prefix.count(".") < 3:
                    yield from settings(part, f"{prefix}{name}.")
                elif not (is_mock(part) or name == "method_calls" or name[0] == "_"):
                    yield prefix + name, part

        given = dict(settings(value, ""))
        parameters = tuple(Parameter(name, "keyword") for name in given)
        kind = type(value).__name__
        made = CallArguments(parameters, parts=tuple(map(self.encode, given.values())))
        return Instance(Fixed(kind, (f"from unittest.mock import {kind}",)), id(value), parts=(made,))

    def _path(self, value: PurePath | str) -> Value:
        path, temporary = Path(value), Path(tempfile.gettempdir())
        if not path.is_relative_to(temporary):
            near = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else value
            kind = "Path" if isinstance(value, Path) else type(value).__name__
            return Fixed(f"{kind}({str(near)!r})", (f"from pathlib import {kind}",))
        inside = path.relative_to(temporary).as_posix()
        name = _TEST_FOLDER.sub("", inside, count=1) or ("file" if path.is_file() else "")
        files = [file for file in [path, *sorted(path.rglob("*"))] if file.is_file()]
        if len(files) > 4 or sum(file.stat().st_size for file in files) > MAX_TEXT:
            raise UnwritableError
        held = tuple(((name / file.relative_to(path)).as_posix(), file.read_bytes()) for file in files)
        return TemporaryPath(name, held, isinstance(value, str))

    def _made_by(self, maker: str, *arguments: object) -> Value:
        """A call of a library's function, such as `numpy.array`."""
        library, _, name = maker.rpartition(".")
        module, gaps = _import_module(library), ", ".join("{}" for _ in arguments)
        parts = tuple(map(self.encode, arguments))
        return Template(f"{module.code}.{name}({gaps})", module.imports, parts=parts)

    def _array(self, value: Any) -> Value | None:
        if is_table(value):
            data = value.to_dict("list") if value.ndim == 2 else value.tolist()
            index = [] if value.index.tolist() == list(range(len(value))) else [value.index.tolist()]
            return self._made_by(f"pandas.{type(value).__name__}", data, *index)
        if not (is_tensor(value) or is_ndarray(value)):
            return None
        torch, dtype, shape = is_tensor(value), dtype_name(value), tuple(value.shape)
        if not re.fullmatch(r"bool|u?int\d+|b?float\d+", dtype):
            if torch:
                return self._made_by("torch.tensor", value.tolist())
            return self._made_by("numpy.array", value.tolist(), dtype)
        if not torch and not isinstance(value, sys.modules["numpy"].ndarray):
            return self._made_by(f"numpy.{type(value).__name__}", value.item())
        flat = (value.detach() if torch else sys.modules["numpy"].asarray(value)).reshape(-1)
        array = Array("torch" if torch else "np", dtype, shape, None, bool(torch and value.requires_grad))
        if torch and (id(value) in self._weights or isinstance(value, sys.modules["torch"].nn.Parameter)):
            array = replace(array, serial=id(value))
        if len(flat) > MAX_ELEMENTS:
            return replace(array, bounds=(round(flat.min().item(), 2), round(flat.max().item(), 2)))
        elements = flat.tolist()
        if "float" in dtype and dtype != "float64":  # 0.1, and not 0.10000000149011612
            elements = [float(f"{element:.7g}") for element in elements]
        return replace(array, elements=tuple(elements))

    def _is_test_code(self, module: str) -> bool:
        return module == "__main__" or getattr(sys.modules.get(module), "__file__", None) in self._tests

    def _named(self, value: Any) -> Value | None:
        """What can be imported, by its shortest name."""
        if isinstance(value, ModuleType):
            if self._is_test_code(value.__name__):
                raise UnwritableError
            return _import_module(value.__name__)
        if isinstance(value, Enum) and value.name in type(value).__members__:
            return Template(f"{{}}.{value.name}", parts=(self.encode(type(value)),))
        if isinstance(value, MethodType):
            return Template(f"{{}}.{value.__name__}", parts=(self.encode(value.__self__),))
        if not (callable(value) and isinstance(getattr(value, "__name__", None), str)):
            return None
        home = getattr(value, "__module__", None) or type(value).__module__
        if self._is_test_code(home) and isinstance(value, FunctionType | type):
            return self._definition(value)
        packages = list(itertools.accumulate(home.split("."), lambda above, name: f"{above}.{name}"))
        for module, name in itertools.product(
            [home.lstrip("_"), *packages] if home.startswith("_") else packages,
            [value.__name__, getattr(value, "__qualname__", value.__name__)],
        ):
            if module in sys.modules and _lookup(sys.modules[module], name) is value:
                if module == "builtins":
                    return Fixed(name)
                if module.partition(".")[0] in ("torch", "math", "operator", *_ALIASES):
                    public = module.partition(".modules")[0]
                    return Fixed(f"{_import_module(public).code}.{name}", _import_module(public).imports)
                return Fixed(name, (f"from {module} import {name.partition('.')[0]}",))
        return None

    def _definition(self, value: Any) -> Value:
        node = _definition_node(value)
        code = ast.unparse(node)
        if code.count("\n") >= MAX_DEFINITION_LINES:
            raise UnwritableError
        own = {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)} | {value.__name__}
        names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
        own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
        scope = dict(vars(sys.modules[value.__module__]))
        if isinstance(value, FunctionType):
            scope |= inspect.getclosurevars(value).nonlocals
        uses = sorted({name.id for name in names} - own - (vars(builtins).keys() - scope.keys()))
        if not scope.keys() >= set(uses):
            raise UnwritableError
        parts = tuple(self.encode(scope[name]) for name in uses)
        return Definition(code, getattr(node, "name", ""), tuple(uses), parts=parts)

    def _trained(self, value: Any, depth: int = 4) -> Iterator[Any]:
        """The weights and modules that an object was given, as an optimizer or an average is."""
        if is_torch_module(value) or (is_tensor(value) and value.is_leaf and value.requires_grad):
            yield value
        elif depth and isinstance(value, dict | list | tuple):
            for part in list(value.values() if isinstance(value, dict) else value)[:MAX_NODES]:
                yield from self._trained(part, depth - 1)
        elif depth and id(value) in self._constructions:
            yield from self._trained(self._constructions[id(value)].given, depth - 1)

    def training_steps(self, construction: Construction, last: bool = False) -> Iterator[Step]:
        """What training does to those between two calls: it moves them, and gives them gradients."""
        # An object that is given weights may well average them, unless an optimizer is at work.
        objects = (construction.instance, *construction.given.values())
        averaged = last and not any(hasattr(one, "param_groups") for one in objects)
        trained = {id(one): one for one in self._trained(construction.given)}
        trained.pop(id(construction.instance), None)
        for serial, one in list(trained.items())[:MAX_WEIGHTS]:
            if is_tensor(one):
                yield Step("{0}.data += 0.5", (), serial, essential=averaged)
                if one.grad is not None and not one.grad.is_sparse:
                    yield Step("{0}.grad = {1}", (), serial, parts=(self.encode(one.grad),))
            elif weights := list(one.parameters()):
                moved = f"set_weights({{0}}, start={2 + len(construction.history)})"
                yield Step(moved, _SET_WEIGHTS, serial)
                if any(weight.grad is not None for weight in weights):
                    yield Step("for p in {0}.parameters():\n    p.grad = p.detach().cos()", (), serial)

    def _object(self, value: Any) -> Value:
        kind = type(value)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            text = "{}(" + ", ".join(f"{name}={{}}" for name in kind._fields) + ")"
            return Template(text, parts=(self.encode(kind), *map(self.encode, value)))
        if construction := self._constructions.get(id(value)):
            self.lines |= construction.lines
            self._weights.update(map(id, self._trained(construction.given)))
            made = self.arguments(kind.__init__, construction.given, skip=1)
            steps = [*_module_steps(value), *construction.history, *self.training_steps(construction, True)]
            cast = None
            if is_torch_module(value):
                cast = ".double()" if "float64" in map(dtype_name, value.parameters()) else ""
            return Instance(self.encode(kind), id(value), cast, parts=(made, *steps))
        if kind.__module__.startswith("numpy") and isinstance(value, sys.modules["numpy"].dtype):
            return self._made_by("numpy.dtype", str(value))
        if kind.__module__.startswith("numpy") and kind.__name__ in ("Generator", "RandomState"):
            return self._made_by(f"numpy.random.{kind.__name__.replace('Generator', 'default_rng')}")
        if kind.__module__ == "torch._C" and kind.__name__ == "Generator":
            return Fixed("torch.default_generator", ("import torch",))
        if kind.__init__ is object.__init__ and getattr(value, "__dict__", None) == {}:
            return Instance(self.encode(kind), id(value), parts=(CallArguments(),))
        return self._from_repr(value)

    def _from_repr(self, value: object) -> Value:
        """For dates, decimals, dtypes and their like. The search drops a repr that does not run."""
        kind, text = type(value), repr(value)
        top = kind.__module__.partition(".")[0]
        try:
            names = {node.id for node in ast.walk(ast.parse(text, mode="eval")) if isinstance(node, ast.Name)}
        except (SyntaxError, ValueError):
            raise UnwritableError from None
        if len(text) > MAX_TEXT or not names or not names <= {top, kind.__name__}:
            raise UnwritableError
        if kind.__name__ not in names or text.startswith(f"{top}."):
            return Fixed(text, (f"import {top}",))
        named = self.encode(kind)
        if not isinstance(named, Fixed):
            raise UnwritableError
        return Fixed(text.replace(kind.__name__, named.code, 1), named.imports)

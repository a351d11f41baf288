"""The shapes line: a call's arguments in Python, among them tensors such as `float[B T 8]`, and outputs."""

import ast
import difflib
import functools
import keyword
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from string import Template
from typing import Any, NamedTuple, NoReturn

import torch

KINDS = ("float", "prob", "mask", "pads", "lengths", "ids", "labels")
FLOATS, MASKS, INTEGERS = KINDS[:2], KINDS[2:5], KINDS[5:]
NAMES = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan, "dict": dict, "len": len}
# A tensor is not given a name that the checks' code has a use for.
_TAKEN = re.compile(
    r"model|result|real|total|wave|grad|gradients|slope|before|again|strided|changed|alone|unpadded|long|loss|"
    r"abs|any|sum|float|row\d*|other(_.*)?|oracle(_\d+)?|in_float32.*"
)
MAX_LENGTH, MAX_SIZE = 2000, 2**20
_TENSOR = re.compile(
    rf"(?<![\w.])({'|'.join(KINDS)})\[(?![^]]*(?:None|:|\.\.\.\s*,))([^][]*)\]"
    r"(?:\s*<\s*(\w+(?:(?:[-+*]|//)\w+)*))?(?:\s+as\s+([^\W\d]\w*))?"
)
_OUTPUT = re.compile(rf"(?:\b(?:{'|'.join(KINDS)}))?\[([^][]*)\]")
_AXIS = re.compile(r"((?:[\w()+-]|(?<=[\w)])(?:\*|//)(?=[\w(]))+)(?:>=(\d+))?(?:<=(\d+))?")
Axes = tuple[str, ...]
Path = tuple[int | str, ...]  # of an output, within the tuples and dicts of a result


class LineError(ValueError):
    """A line cannot be read. The message points into it."""


class Drawn(NamedTuple):
    """A tensor of the line."""

    kind: str
    axes: Axes
    bound: str  # what follows `<`
    start: int  # in the line


@functools.lru_cache(maxsize=4096)
def compiled(source: str, mode: str = "eval") -> Any:
    """Source that is run many times."""
    return compile(source, "<shapes>", mode)


def size_of(axis: str, sizes: Mapping[str, int]) -> int:
    """The size of an axis such as "T", "8" or "T-1"."""
    return sizes[axis] if axis in sizes else int(eval(compiled(axis), {}, sizes))


def letters_in(*axes: str) -> list[str]:
    """The sizes that some axes name."""
    return list(dict.fromkeys(name for name in re.findall(r"[^\W\d]\w*", " ".join(axes)) if name != "_"))


def _mentions(node: ast.AST, names: Any) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in names]


class Line:
    """A line that has been read. `parameters` are the function's, after which its tensors are named."""

    def __init__(self, text: str, parameters: Sequence[str] = ()) -> None:
        self.text = re.sub(r"\s", " ", text[:MAX_LENGTH])
        if len(text) > MAX_LENGTH:
            raise LineError(f"the line is longer than {MAX_LENGTH} characters")
        self.least: dict[str, int] = {}
        self.most: dict[str, int] = {}
        self.tensors: dict[str, Drawn] = {}
        self.passed: dict[str, str] = {}  # by name, the template of each tensor that the function is given
        self.outputs: dict[Path, Axes] = {}
        self.padded: dict[str, str] = {}  # each padded axis, and that of its rows or ""
        inputs, arrow, _ = self.text.partition("->")
        self._read_call(inputs, parameters)
        if arrow:
            self._read_outputs(len(inputs) + 2)
        self._find_padding()
        for axis in self.axes:  # so that `T-1` is not 0
            for letter in letters_in(axis):
                while size_of(axis, self.least) < 1 and len(letters_in(axis)) == 1:
                    self.least[letter] += 1
                    if self.least[letter] > self.most.get(letter, 1000):
                        self.fail(self.text.find(axis), "this size is never above 0")

    def fail(self, at: int, why: str) -> NoReturn:
        """Raise an error that points at a character."""
        raise LineError(f"{why}\n    {self.text}\n    {' ' * max(0, at)}^")

    def source(self, changes: Mapping[str, str] = {}, given: Mapping[str, str] = {}) -> str:
        """The call of `model`. `changes` replace tensors and sizes, and `given` whole arguments."""
        return self._call.safe_substitute(self.arguments(changes) | dict(given))

    def arguments(self, changes: Mapping[str, str] = {}) -> dict[str, str]:
        """The source of each tensor, size and argument, by name."""
        names = {name: changes.get(name, name) for name in (*self.tensors, *self.least)}
        return names | {name: Template(text).safe_substitute(names) for name, text in self.passed.items()}

    @functools.cached_property
    def axes(self) -> list[str]:
        """Every axis and bound of the line."""
        lists = [*((*one.axes, one.bound) for one in self.tensors.values()), *self.outputs.values()]
        return [axis for axis in dict.fromkeys(axis for axes in lists for axis in axes) if axis.strip("_")]

    def named(self, *kinds: str) -> list[str]:
        """The tensors of these kinds."""
        return [name for name, one in self.tensors.items() if one.kind in kinds]

    def _read_axes(self, text: str, at: int) -> Axes:
        axes = []
        for word in re.sub(r"\s*(>=|<=|//|[-+*])\s*", r"\1", text).replace(",", " ").split():
            where = max(at, self.text.find(word, at))
            match = _AXIS.fullmatch(word)
            try:
                size = match and size_of(match[1], dict.fromkeys(["_", *letters_in(word)], 1000))
            except (SyntaxError, TypeError, ZeroDivisionError):
                match = None
            if not match or ((match[2] or match[3]) and not match[1].isidentifier()):
                self.fail(where, "an axis is a letter, a number, a sum such as T-1, or a range such as T>=3")
            axis, least, most = match[1], int(match[2] or 1), int(match[3] or MAX_SIZE)
            if not least <= most <= MAX_SIZE or not (letters_in(axis) or 0 < int(size or 0) <= MAX_SIZE):
                self.fail(where, f"a size is from 1 to {MAX_SIZE:,}, and its least comes before its most")
            for letter in letters_in(axis):
                self.least[letter] = max(self.least.get(letter, 1), least)
                self.most[letter] = min(self.most.get(letter, MAX_SIZE), most)
            axes.append(axis)
        return tuple(axes)

    def _parse(self, text: str, at: int) -> Any:
        """The text as the arguments of a call, with each node's column that of the line."""
        try:
            tree = ast.parse(f"model(\n{' ' * at}{text}\n)", mode="eval").body
        except (SyntaxError, ValueError) as error:
            column = error.offset if isinstance(error, SyntaxError) and error.lineno == 2 else None
            where = (column or at + len(text.rstrip()) + 1) - 1
            why = "this cannot be read: a line is like float[B T 8], mask[B T] -> [B 8]"
            if kind := re.search(r"(\w+)\[[^]]*$", self.text[: where + 1]):
                where, why = kind.start(), f"expected a kind ({', '.join(KINDS)}) and its axes in brackets"
            self.fail(where, why)
        if not isinstance(tree, ast.Call) or not isinstance(tree.func, ast.Name):
            self.fail(at + text.find(")"), "this bracket closes nothing")
        return tree

    def _read_tensor(self, match: re.Match[str]) -> Drawn:
        kind, axes, bound = match[1], self._read_axes(match[2], match.start(2)), match[3] or ""
        if bool(bound) != (kind in (*INTEGERS, "lengths")):
            example = "their axis, as in lengths[B]<T" if kind == "lengths" else f"a bound: {kind}[B T]<50"
            why = f"{kind} takes no bound" if bound else f"{kind} need {example}"
            self.fail(match.end(2) + 1, why)
        if "_" in axes or (kind in MASKS and not bound and set(axes) <= {"1"}):
            self.fail(match.start(2), "name the axes of an argument, as in mask[B T]")
        self._read_axes(bound, match.end(2))
        return Drawn(kind, axes, bound, match.start())

    def _read_call(self, text: str, parameters: Sequence[str]) -> None:
        """Python parses the arguments, with a name in place of each tensor."""
        matches = {f"_{i:03}": match for i, match in enumerate(_TENSOR.finditer(text))}
        found = {key: self._read_tensor(match) for key, match in matches.items()}
        keys = iter(matches)
        tree = self._parse(_TENSOR.sub(lambda match: next(keys).ljust(len(match[0])), text), 0)
        if tree.args and _mentions(tree.args[0], ["model"]) and len(tree.args) + len(tree.keywords) == 1:
            tree, parameters = tree.args[0], ()  # the line is the whole call
        calls = [
            one for one in ast.walk(tree) if isinstance(one, ast.Call) and _mentions(one.func, ["model"])
        ]
        values = [one for call in calls for one in _values(call, "", parameters)]

        names = {key: match[4] for key, match in matches.items() if match[4]}
        for key, one in found.items():
            hints = (hint for hint, value in values if min(_mentions(value, found), default="") == key)
            name = names.get(key) or next(hints, "") or ("x" if one.kind in FLOATS else one.kind)
            name = f"the_{name}" if _TAKEN.fullmatch(name) or keyword.iskeyword(name) else name
            while name in (*self.tensors, *self.least, *NAMES):
                name += "_"
            names[key], self.tensors[name] = name, one
        known = {one.kind: name for name, one in reversed(self.tensors.items()) if one.kind != "float"}
        known |= {name.removeprefix("the_"): name for name in self.tensors} | names
        variables = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        own = [node.id for node in variables if isinstance(node.ctx, ast.Store)]
        for node in variables:
            if node.id not in (*NAMES, *own, "model"):
                if node.id not in known and (node.id in self.least or re.fullmatch(r"[A-Z]\w?", node.id)):
                    known[node.id] = self._read_axes(node.id, 0)[0]
                if node.id not in known:
                    close = difflib.get_close_matches(node.id, [*KINDS, *self.tensors], n=1)
                    hint = f"did you mean {close[0]}[...]?" if close else f"the kinds are {', '.join(KINDS)}"
                    self.fail(node.col_offset, f"{node.id} is no tensor or size of the line: {hint}")
                node.id = f"${{{known[node.id]}}}"
        call = ast.unparse(tree)
        self.callee = next((ast.unparse(one.func) for one in calls if "${" in ast.unparse(one)), "model")
        for template in sorted((ast.unparse(value) for _, value in values), key=len, reverse=True):
            if inside := [name for name in self.tensors if f"${{{name}}}" in template]:
                name = inside[0] if template == f"${{{inside[0]}}}" else f"{inside[0]}_{len(self.passed) + 1}"
                self.passed[name], call = template, call.replace(template, f"${{{name}}}")
        self._call = Template(call)

    def _read_outputs(self, at: int) -> None:
        known = set(self.least)
        shapes = {}
        for match in _OUTPUT.finditer(self.text, at):
            shapes[match.start()] = self._read_axes(match[1], match.start(1))
            if new := [letter for letter in self.least if letter not in known]:
                why = f"no argument has the size {new[0]}: give its number, or _ for any size"
                self.fail(self.text.find(new[0], match.start()), why)

        def read(node: Any, path: Path) -> None:
            if node.col_offset in shapes and isinstance(node, ast.Name):
                self.outputs[path] = shapes[node.col_offset]
            elif parts := list(_parts(node)):
                for key, part in parts:
                    read(part, (*path, key))
            elif ast.unparse(node) != "_":
                self.fail(node.col_offset, "an output is like [B T 8] or logits=[B C], or _ to leave it out")

        tree = self._parse(_OUTPUT.sub(lambda match: "o".ljust(len(match[0])), self.text[at:]), at)
        if len(tree.args) == 1 and not tree.keywords:
            read(tree.args[0], ())
        else:
            for key, part in _parts(tree):
                read(part, (key,))
        if not self.outputs:
            self.fail(len(self.text), "give an output's shape, such as [B T 8], or [] for a scalar")

    def _find_padding(self) -> None:
        masks = [self.tensors[name] for name in self.named(*MASKS)]
        labels = [one for one in self.tensors.values() if one.kind == "labels" and len(one.axes) == 2]
        for one in masks or labels:
            axes = [axis for axis in one.axes if axis != "1"]
            axis = one.bound if one.kind == "lengths" else ([a for a in axes if a != "B"] or ["B"])[-1]
            others = [other for other in axes if other != axis]
            self.padded.setdefault(axis, "B" if "B" in others else next(iter(others), ""))


def _parts(node: Any) -> Iterator[tuple[int | str, Any]]:
    """The entries of a tuple, a list, a dict or a call, by position or name."""
    if isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            yield getattr(key, "value", ""), value
    elif isinstance(node, ast.Tuple | ast.List):
        yield from enumerate(node.elts)
    elif isinstance(node, ast.Call) and _mentions(node.func, ["dict", "model"]):
        yield from enumerate(node.args)
        yield from ((one.arg or "", one.value) for one in node.keywords)


def _values(node: Any, name: str, parameters: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    """What a call is given, inside any tuples and dicts, each with the name that suits it."""
    for key, part in _parts(node):
        hint = key if isinstance(key, str) else next(iter(parameters[key:]), name)
        hint = hint if hint.isidentifier() and hint.isascii() else ""
        yield from list(_values(part, hint)) or [(hint, part)]

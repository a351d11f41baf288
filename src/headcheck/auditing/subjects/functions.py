"""A function or a module as a subject, called as a shapes line says.

A check writes its calls as source. The subject runs that and keeps it, so the code that a finding hands
over is the code that failed.
"""

import contextlib
import functools
import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headcheck.auditing.check import Finding, ModelError, Outcome, Skip
from headcheck.auditing.comparison import HALF, SMALLEST_SHARE, Comparison, epsilon, magnitude
from headcheck.auditing.options import AuditOptions
from headcheck.auditing.standalone.calling import FunctionModule, cast, without_fast_path
from headcheck.auditing.standalone.preserving import preserved
from headcheck.auditing.subjects.anatomy import Head
from headcheck.auditing.subjects.arguments import parameters
from headcheck.auditing.subjects.checkpoints import Loaded
from headcheck.auditing.subjects.meter import Measured, hand_draws
from headcheck.properties.literals import literal
from headcheck.properties.strategies import normal
from headcheck.properties.strategies.lines import FLOATS, NAMES, Axes, Line, LineError, compiled, letters_in
from headcheck.properties.strategies.shapes import SIDES, SPREAD, Draw, corners, draws
from headcheck.support.errors import UsageError
from headcheck.support.invariances import ArrayCall, Positions, Relation, unchanged

Values = dict[str, Any]  # tensors and sizes, by their names in the line
Test = Callable[[Draw], Comparison | None]
LENGTH = 7  # of the rows by which a pool is told
LONG = (9, 35, 131)  # past the usual windows and chunks
SLOW = 0.1  # CPU seconds: after a longer test, no longer axis is tried
MAX_WIDENED = 10**8  # weights that are copied to float64


@functools.cache
def read_line(text: str, names: tuple[str, ...] = ()) -> Line:
    """The line of a function that has these parameters."""
    try:
        line = Line(text, names)
        if not line.outputs:
            line.fail(len(text), "say what it returns, as in -> [B T 8], or -> [] for a scalar")
    except LineError as error:
        raise UsageError(f"shapes: {error}") from None
    return line


@functools.cache
def _pinned_and_drawn(line: Line, side: str, batching: str | None, seed: int, count: int) -> list[Draw]:
    plain = Draw(line, line.least, batching=batching)
    if not (pinned := [draw for draw in corners(plain, SIDES[side]) if draw.is_possible]):
        raise UsageError(f"shapes: these tensors are too large, or a size is below 1\n    {line.text}")
    hand_draws(draws(plain, SIDES[side]), pinned.append, count, seed)
    return list({repr(draw): draw for draw in pinned}.values())


def numbers(value: Any) -> Tensor:
    """An output as float64."""
    tensor = torch.as_tensor(value).detach().cpu().to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def difference(got: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of a value above 1. An expected NaN allows anything."""
    if got.shape != expected.shape:
        return math.inf
    if torch.equal(got, expected):
        return 0.0
    errors = (got - expected).abs() / (1 + expected.abs())
    is_masked = expected.isinf() & (got * expected.sign() >= 1e4)  # as -1e9 stands for -inf
    return float(errors.masked_fill(expected.isnan() | is_masked, 0).nan_to_num(math.inf, math.inf).max())


class Function(Measured):
    """What a shapes line describes. `line` is its text."""

    kind = "function"
    oracle: Callable[..., Any] | None = None

    def __init__(self, loaded: Loaded, options: AuditOptions, line: str = "") -> None:
        super().__init__(loaded, options)
        self.side, self.own_dtype = options.padding_side or "right", self.dtype
        self.working = "float32" if self.dtype in HALF else self.dtype  # half precision would hide leaks
        self.target = self.model.function if isinstance(self.model, FunctionModule) else self.model
        owner = getattr(self.target, "__self__", self.target)
        self.was_training = self.model.training and owner is self.model
        if isinstance(owner, nn.Module):
            owner.eval()
        try:
            with self.computing_in(self.working):
                self.use(line)
        except UsageError as error:
            self.working = "float64"  # its constants may be
            try:
                with self.computing_in(self.working):
                    self.use(line)
            except UsageError:
                raise error from error.__cause__

    def use(self, text: str) -> None:
        """Call the function by this line from now on, if it runs on some input."""
        names = (p.name for p in parameters(self.model) if p.kind is not p.VAR_POSITIONAL)
        self.line = line = read_line(text, tuple(names))
        if (causal := self.options.causal) and causal not in line.least:
            raise UsageError(f"causal: {causal!r} is no axis of the line: it has {', '.join(line.least)}")
        options = self.options
        self.draws = _pinned_and_drawn(line, self.side, options.batching, options.seed, options.examples)
        self.edits = False  # then each call gets copies
        self.sample, values, result = self._first_result()
        axes = line.outputs.get((), ())
        is_ragged = len(axes) == 2 and axes[1] in line.padded and isinstance(result, list)
        if is_ragged and "for row in" not in text:
            inputs, _, shapes = text.partition("->")  # a CRF's best paths are lists of the rows' own lengths
            rows = inputs if line.callee in inputs else f"model({inputs})"
            return self.use(f"[[*row, *[0] * ({axes[1]} - len(row))] for row in {rows}] ->{shapes}")
        self.outputs = {self._path(result, path): axes for path, axes in line.outputs.items()}
        outputs = self.run({"result": result}, [], *(output.format("result") for output in self.outputs))
        self.dtypes = {source: output.dtype for source, output in zip(self.outputs, outputs, strict=True)}
        self.scale = max(magnitude(numbers(output)) for output in outputs)
        self.edits = self.changed_argument(values) is not None

    def _first_result(self) -> tuple[Draw, Values, Any]:
        usual, errors = self.draws[0], []
        for draw in (usual, self.enlarged(usual), replace(usual, pads=(0,)), *self.draws):
            try:
                values = self.values(draw)
                return draw, values, self.run(values, [], self.source())[0]
            except ModelError as error:
                errors.append(error)
        given = ", ".join(f"{name} {list(usual.shape(one.axes))}" for name, one in self.line.tensors.items())
        message = f"{self.name}: {self.source()} raises on every input. With {given}: {errors[0]}"
        raise UsageError(message) from errors[0].__cause__

    def _path(self, result: Any, path: Sequence[int | str]) -> str:
        """The source of an output, with {} for the result."""
        source = "{}"
        if not path and isinstance(result, tuple) and result:
            self.unchecked += ["The outputs after the first: the line gives no shape."] * (len(result) > 1)
            path = [0]
        try:
            for key in path:
                if isinstance(result, Tensor):
                    raise TypeError
                is_item = isinstance(key, int) or isinstance(result, Mapping)
                source += f"[{key!r}]" if is_item else f".{key}"
                result = result[key] if is_item else getattr(result, str(key))
            torch.as_tensor(result)
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            what = f"a {type(result).__name__}"
            if isinstance(result, Mapping) and result:
                what += f" of {', '.join(map(str, result))}: choose one, as in -> {next(iter(result))}=[B 8]"
            raise UsageError(f"{self.name}: the outputs are not those of the line: it gives {what}") from None
        return source if isinstance(result, Tensor) else f"torch.as_tensor({source})"

    def describe(self) -> dict[str, Any]:
        about = super().describe() | {"kind": self.kind, "device": self.device}
        return about | {"calls": [self.line.source()], "outputs": [o.format("result") for o in self.outputs]}

    def attempt(self, function: Callable[[Any], Outcome]) -> list[Finding | str]:
        with self.computing_in(self.working):
            return super().attempt(function)

    @contextlib.contextmanager
    def computing_in(self, dtype: str) -> Iterator[None]:
        """Cast the weights and the inputs for a while. What the function caches meanwhile is dropped."""
        was = self.dtype
        with contextlib.ExitStack() as stack:
            if dtype != was:
                stack.enter_context(preserved(self.model, weights=False))
                stack.enter_context(cast(self.model, getattr(torch, dtype)))
                stack.callback(setattr, self, "dtype", was)
            self.dtype = dtype
            yield

    @functools.cached_property
    def widest(self) -> str:
        """float64, if the function runs in it."""
        if sum(p.numel() for p in self.model.parameters()) <= MAX_WIDENED:
            with self.computing_in("float64"):
                if self.runs(self.sample):
                    return "float64"
        return self.working

    @property
    def usual(self) -> list[Draw]:
        """The sample, with each pattern of padding."""
        return [self.sample, *(draw for draw in self.draws if draw.sizes == self.sample.sizes)]

    def values(self, draw: Draw) -> Values:
        """The tensors and sizes of a draw."""
        return draw.tensors(getattr(torch, self.dtype), self.device)

    def source(self, changes: Mapping[str, str] = {}) -> str:
        """The call, with other source in place of some tensors."""
        if self.edits:
            copies = {name: f"{changes.get(name, name)}.clone()" for name in self.line.tensors}
            changes = {**changes, **copies}
        return self.line.source(changes)

    def run(self, values: Values, lines: Sequence[str], *expressions: str) -> list[Any]:
        """Run statements on copies of some values, and then evaluate expressions."""
        names = {"model": self.model, **NAMES}
        names |= {name: v.clone() if isinstance(v, Tensor) else v for name, v in values.items()}
        try:
            with without_fast_path():
                exec(compiled("\n".join(lines), "exec"), names)
                return [eval(compiled(expression), names) for expression in expressions]
        except (Exception, SystemExit) as error:
            raise ModelError(error) from error

    def tensors(self, values: Values, lines: Sequence[str], *expressions: str) -> list[Tensor]:
        """`run`, with each expression's value in float64."""
        found = self.run(values, lines, *expressions)
        try:
            return list(map(numbers, found))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ModelError(error) from error

    def first_output(self, result: str) -> str:
        """The source of the first output in a result."""
        return next(iter(self.outputs)).format(result)

    def runs(self, draw: Draw) -> bool:
        """Whether the function takes a draw without raising."""
        with contextlib.suppress(ModelError):
            self.run(self.values(draw), [self.source()])
            return True
        return False

    def enlarged(self, draw: Draw) -> Draw:
        """The draw with every size 8 larger, and so every row 8 tokens longer."""
        return draw.resized(**{letter: size + 8 for letter, size in draw.sizes.items()})

    def follows(self, axes: Axes, *letters: str) -> bool:
        """Whether we know where the rows and positions of these letters are, as we do not in `B*T`."""
        named = [(axis, letters_in(axis)) for axis in axes if axis not in letters]
        return not any(set(own) & set(letters) and (len(own) > 1 or own == ["B"]) for _, own in named)

    def positions(self, draw: Draw, real: Mapping[str, Any]) -> dict[str, Positions]:
        """The positions at which masks `[rows, size]` are true, along their axes and those that follow."""
        found = {}
        for axis in self.line.axes:
            if along := draw.real_along(axis, real):
                each = [np.flatnonzero(row).tolist() for row in along[1]]
                found[axis] = Positions(self.line.padded.get(along[0], ""), each)
        return found

    def call(self, draw: Draw, keep: Callable[[Axes], bool] = lambda axes: True) -> ArrayCall:
        """The call on a draw, with the outputs to `keep` of those whose real positions are known."""
        known = {one: axes for one, axes in self.outputs.items() if self.follows(axes, *self.line.padded)}
        sizes = dict(zip(self.line.axes, draw.shape(tuple(self.line.axes)), strict=True))
        return ArrayCall(
            self.source,
            {name: one.axes for name, one in self.line.tensors.items()},
            {output: axes for output, axes in known.items() if keep(axes)},
            sizes | {"_": 1, "": 1},
            self.positions(draw, draw.real),
            pads={name: name for name in self.line.named("pads")}
            | {name: f"~{name}" for name in self.line.named("mask")},
        )

    def shown(self, found: Comparison, values: Values, lines: Sequence[str]) -> Comparison:
        """The comparison, and if it is wrong, its input and the code that fails on it."""
        found.dtype = self.dtype
        if found.wrong:
            used = set(re.findall(r"\w+", "\n".join(lines)))
            given = {name: value for name, value in values.items() if name in used}
            moved = "" if self.device == "cpu" else f".to({self.device!r})"
            code = [f"{k} = {literal(v)}{moved if isinstance(v, Tensor) else ''}" for k, v in given.items()]
            found.code = re.sub(r"(?<![\w.'])(?:np\.)?(nan|inf)\b", r"torch.\1", "\n".join([*code, *lines]))
            found.code = re.sub(r"(?<![\w.])F\.", "torch.nn.functional.", found.code)
            found.arguments = {name: _listed(value) for name, value in given.items()}
        return found

    def to_paste(self, found: Comparison) -> str:
        """A comparison's code, with the function under its own name."""
        name = getattr(self.target, "__qualname__", "")
        if isinstance(self.target, nn.Module):
            return f"model = model.eval().to(torch.{found.dtype})\n{found.code}"
        if name.isidentifier() and not re.search(rf"\b{name}\b|model\.", found.code):
            return re.sub(r"\bmodel\(", f"{name}(", found.code)
        return found.code

    def sides(self, values: Values, relation: Relation) -> list[Tensor]:
        """What each pair of a relation got, and what it expected. The function's own result is `result`."""
        expressions = itertools.chain.from_iterable(relation.pairs)
        return self.tensors(values, self.statements(relation), *expressions)

    def statements(self, relation: Relation) -> list[str]:
        """A relation's lines, with the plain call if it is used."""
        is_made = any(line.startswith("result =") for line in relation.lines)
        if is_made or not re.search(r"\bresult\b", repr(relation)):
            return relation.lines
        return [*relation.lines, f"result = {self.source()}"]

    def compare(
        self,
        given: Draw | Values,
        relation: Relation,
        share: float = SMALLEST_SHARE,
        measures_noise: bool = True,
        **more: Tensor,
    ) -> Comparison | None:
        """A relation's worst pair against the noise; None if the function does not take the input."""
        if not relation.pairs:
            return None
        draw, values = (given, self.values(given) | more) if isinstance(given, Draw) else (None, given | more)
        try:
            sides = self.sides(values, relation)
        except ModelError:
            return None
        pairs = zip(sides[::2], sides[1::2], relation.pairs, strict=True)
        errors = [(difference(a, b), a, b, pair) for a, b, pair in pairs if a.shape == b.shape and a.numel()]
        if not errors:
            return None
        error, got, expected, pair = max(errors, key=lambda one: one[0])
        scale = min(1.0, max(self.scale, magnitude(expected)))
        found = Comparison(error, self.dtype, got=got, expected=expected, draw=draw).allow(0.0, scale, share)
        if found.wrong and measures_noise and math.isfinite(error):
            tied = draw is not None and draw.values != "ordinary values"
            found.allow(self.noise(values, Relation(relation.lines, [pair]), tied), scale, share)
        close = f"rtol={found.tolerance:.2g}, atol={found.tolerance:.2g}, equal_nan=True, check_dtype=False"
        assertion = f"torch.testing.assert_close({pair[0]}, {pair[1]}, {close})"
        return self.shown(found, values, [*self.statements(relation), assertion])

    def noise(self, values: Values, relation: Relation, tied: bool = False, dtype: str = "") -> float:
        """How far a relation's sides move in float64, or as the floats move by `dtype`'s last places.

        If they are `tied`, equal values move alike.
        """
        steps, base = 4 if dtype in HALF else 16, self.sides(values, relation)
        floats = {name: values[name] for name in self.line.named(*FLOATS)}
        moves: list[float] = []

        def move(changes: Values, share: float) -> None:
            with contextlib.suppress(ModelError):
                moved = self.sides(values | changes, relation)
                moves.extend(share * difference(*pair) for pair in zip(moved, base, strict=True))

        for seed, sign in itertools.product((1, 2), (1, -1)):
            size, changes = sign * steps * epsilon(dtype or self.dtype), {}
            for place, (name, x) in enumerate(floats.items()):
                pattern = (997 * seed * x).cos() if tied else x.new_tensor(normal(seed + 9 * place, *x.shape))
                changes[name] = x * (1 + size * pattern)
            move(changes, 1 / steps)
        if not dtype and self.widest != self.dtype:
            with self.computing_in(self.widest):
                move({name: x.double() for name, x in floats.items()}, 1.0)
        return max(filter(math.isfinite, moves), default=0.0)

    def changed_argument(self, values: Values) -> Comparison | None:
        """The first argument that a call changes."""
        sources = self.line.arguments()
        made = [f"{name} = {sources[name]}" for name in self.line.passed if sources[name] != name]
        call = self.line.source(given={name: name for name in self.line.passed})
        for name in self.line.passed:
            saving, assertion = unchanged(name, "before")
            lines = [*made, saving, call]
            with contextlib.suppress(ModelError):
                got, before = self.tensors(values, lines, name, "before")
                if error := difference(got, before):
                    found = Comparison(error, got=got, expected=before)
                    return self.shown(found, values, [*lines, assertion])
        return None

    def find(
        self,
        test: Test,
        among: Iterable[Draw] | None = None,
        adapt: Callable[[Draw], Draw] = lambda draw: draw,
        may_skip: bool = True,
        shrink: bool = True,
    ) -> Comparison | None:
        """The smallest input that `test` finds wrong. It tries the corners and the draws, or those given."""
        tried: dict[str, Comparison | None] = {}
        for draw in map(adapt, self.draws if among is None else among):
            if repr(draw) not in tried:
                found = tried[repr(draw)] = test(draw)
                if found and found.wrong:
                    return self._shrunk(found, draw, test, adapt) if shrink else found
        if may_skip and not any(tried.values()):
            raise Skip("the function takes none of the inputs that this needs")
        return None

    def _shrunk(self, found: Comparison, draw: Draw, test: Test, adapt: Callable[[Draw], Draw]) -> Comparison:
        """Hypothesis looks for a smaller input with values of the same kind; or else a corner may do."""
        alike = [replace(one, values=draw.values, scale=draw.scale, labels=draw.labels) for one in self.draws]
        alike.sort(key=lambda one: math.prod(one.sizes.values()))
        smaller = self.search(draws(draw, SIDES[self.side]).map(adapt), test, [*map(adapt, alike), draw])
        return min(smaller or found, found, key=lambda one: len(one.code))

    def and_longer(self, sizes: Sequence[int] = LONG) -> Iterator[Draw]:
        """The draws, and then one long axis at a time. A slow test ends an axis: it may be exponential."""
        yield from self.draws
        few = {letter: min(size, self.line.least[letter] + 2) for letter, size in self.sample.sizes.items()}
        for letter, least in self.line.least.items():
            for size in sizes[:2] if letter == "B" else sizes:
                draw = replace(self.sample.resized(**few | {letter: size}), seed=size)
                started = time.process_time()
                if draw.sizes[letter] >= least + SPREAD and draw.is_possible:
                    yield replace(draw, pads=(size // 3, 0, size - 2))
                if time.process_time() - started > SLOW:
                    self.result.unchecked.append(f"{letter} above {size}: a call takes too long.")
                    break

    def head(self) -> Head | None:
        """The function as a head, if it makes a row of `[B, T, d]` and a mask into one vector."""
        line, axes = self.line, next(iter(self.outputs.values()))
        floats, masks = line.named("float"), line.named("mask")
        if len(floats) != 1 or len(masks) != 1 or len(line.tensors) != 2:
            return None
        states, mask = line.tensors[floats[0]].axes, line.tensors[masks[0]].axes
        if len(states) != 3 or states[:2] != mask or mask[0] != "B" or mask[1] in axes:
            return None

        def apply(h: Tensor, real: list[int]) -> Tensor:
            values: Values = self.values(self.sample) | {"B": 1, mask[1]: len(real)}
            values |= {floats[0]: h.to(values[floats[0]]), masks[0]: values[masks[0]].new_tensor([real])}
            return self.tensors(values, [], self.first_output(self.source()))[0]

        width = self.sample.shape(states)[2]
        return Head(apply, lambda n, seed: torch.tensor(normal(seed, 1, n, width)), LENGTH, self.dtype)


def _listed(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.int().tolist() if value.dtype == torch.bool else np.round(value.tolist(), 6).tolist()

"""Compare a function with its oracle: the same mathematics in NumPy, or another torch function."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, check, once
from headcheck.auditing.checks.function_numerics import LARGE, OVERFLOW, described, mostly, scaled, special
from headcheck.auditing.checks.functions import FUNCTIONS, unpadded
from headcheck.auditing.comparison import SMALLEST_SHARE, Comparison
from headcheck.auditing.subjects.functions import Function, Values, difference
from headcheck.properties.strategies import normal
from headcheck.properties.strategies.lines import FLOATS, MASKS
from headcheck.properties.strategies.shapes import Draw
from headcheck.support.errors import UsageError
from headcheck.support.files import read_bytes, write_atomic
from headcheck.support.invariances import Relation

ORACLE_DIFFERS = Fault(
    "oracle-differs",
    "The function and its oracle compute different things.",
    "Work the input through both. If the oracle is the one that is wrong, mend that.",
)
LADDER = (7, 9, 12, 16, 21, 27, 35, 45, 67)  # small steps, as an oracle may try every path
SCALES = (3.0, 0.01)
OFF_SCALE = 0.02  # the error that counts at other scales, where an epsilon in one of the two shows


class Recording(dict[str, Tensor]):
    """A function's outputs by a digest of their input. It stands for a reference that may not be shown."""

    function: Callable[[Values], list[Tensor]] | None = None  # while it is recorded

    def __call__(self, values: Values) -> list[Tensor]:
        inputs = [(name, torch.as_tensor(value).double().tolist()) for name, value in sorted(values.items())]
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        if self.function:
            self.update({f"{key} {i}": answer.clone() for i, answer in enumerate(self.function(values))})
        if f"{key} 0" not in self:
            raise ModelError(LookupError("its outputs were recorded for another line: record them again"))
        return [self[f"{key} {i}"] for i in range(100) if f"{key} {i}" in self]

    @classmethod
    def read(cls, path: Path) -> Self:
        """The recording in a file."""
        if not path.exists():
            raise UsageError(f"{path.name} is missing: run pytest --headcheck-record on the reference")
        with contextlib.suppress(safetensors.SafetensorError):
            recording = cls(safetensors.torch.load(read_bytes(path)))
            if all(re.fullmatch(r"[0-9a-f]{16} \d+", key) for key in recording):
                return recording
        raise UsageError(f"{path.name} is no recording of outputs: remove it, or name another file")

    def write(self, path: Path) -> None:
        """Keep the recording in a file. It replaces only another recording, and never a model's weights."""
        if path.exists():
            self.read(path)
        write_atomic(path, safetensors.torch.save({key: value.contiguous() for key, value in self.items()}))


def _as_numpy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return (value.double() if value.is_floating_point() else value).detach().cpu().numpy().copy()
    if isinstance(value, dict):
        return {key: _as_numpy(item) for key, item in value.items()}
    return type(value)(map(_as_numpy, value)) if type(value) in (list, tuple) else value


def _answers(s: Function, oracle: Callable[..., Any], values: Values, dtype: torch.dtype) -> list[Tensor]:
    """The oracle's outputs. It may return them as the function does, or only those that the line names."""
    floats = {name: values[name].to(dtype) for name in s.line.named(*FLOATS)}
    call = s.line.source({name: f"{name}.clone()" for name in s.line.tensors})
    call = call if isinstance(oracle, nn.Module) else call.replace(s.line.callee, "model", 1)
    [result] = s.run(values | floats | {"model": oracle}, [], call)
    sources = [output.format("result") for output in s.outputs]
    if isinstance(result, np.ndarray | np.generic | Tensor | float | int | list) and len(sources) == 1:
        sources = ["result"]
    elif isinstance(result, tuple) and len(result) == len(sources):
        sources = [f"result[{i}]" for i in range(len(sources))]
    return s.tensors({"result": result}, [], *sources)


@once
def _oracle(s: Function) -> Callable[[Values], list[Tensor]]:
    """The oracle as a function of a draw's values. One that takes no arrays is given tensors."""
    oracle: Any = s.oracle

    def on_arrays(*args: Any, **kwargs: Any) -> Any:
        return oracle(*_as_numpy(args), **_as_numpy(kwargs))

    def given(function: Any, dtype: torch.dtype) -> Callable[[Values], list[Tensor]]:
        return lambda values: _answers(s, function, values, dtype)

    ways = [given(on_arrays, torch.float64), given(oracle, torch.float64), given(oracle, torch.float32)]
    if isinstance(oracle, Recording):
        ways = [oracle]
    errors = []
    for way in ways[1 if isinstance(oracle, nn.Module) else 0 :]:
        try:
            way(s.sample.tensors(getattr(torch, s.working), s.device))
            return way
        except ModelError as error:
            errors.append(error)
    raise UsageError(f"the oracle of {s.name} cannot be called as the function is: {errors[0]}")


def _breaks_ties(s: Function, draw: Draw) -> bool:
    """Whether the oracle's own answer is just one way to break a tie, as that of argmax or a sort is."""
    values, oracle = draw.tensors(getattr(torch, s.working), s.device), _oracle(s)

    def nudged(pattern: Callable[[Tensor], Tensor]) -> Tensor:
        floats = {name: values[name].double() for name in s.line.named(*FLOATS)}
        moved = {name: x + 1e-6 * pattern(x) for name, x in floats.items()}
        return torch.cat([answer.flatten() for answer in oracle(values | moved)])

    def ramp(x: Tensor) -> Tensor:
        return torch.linspace(-1, 1, x.numel()).reshape(x.shape).to(x)

    here = nudged(torch.zeros_like)
    shifts = (torch.ones_like, lambda x: -torch.ones_like(x))
    if any(difference(nudged(shift), here) > 1e-3 for shift in shifts):
        return False  # it is a threshold
    patterns: list[Any] = [ramp, lambda x: -ramp(x)]
    patterns += [lambda x, seed=seed: x.new_tensor(normal(seed, *x.shape)) for seed in range(8)]
    same = torch.stack([(nudged(pattern) - here).abs() <= 1e-3 for pattern in patterns])
    is_discrete = not any(dtype.is_floating_point for dtype in s.dtypes.values())
    return not same.all() and (is_discrete or bool(same.any(0).all()))


def _against_oracle(s: Function, draw: Draw, share: float, everywhere: bool = False) -> Comparison | None:
    values, call = s.values(draw), s.call(draw)
    try:
        with np.errstate(all="raise" if draw.scale == LARGE else "ignore", under="ignore"):
            answers = _oracle(s)(values)
    except ModelError:
        return None
    pairs: list[tuple[str, str]] = []
    named: Values = {}
    for (output, axes), answer in zip(s.outputs.items(), answers, strict=True):
        if draw.scale == LARGE and answer.nan_to_num(0, 1e30, 0).abs().max() >= 1e30:
            return None
        name = f"oracle_{len(named)}" if len(answers) > 1 else "oracle"
        if "_" in axes:
            pairs.append((f"torch.tensor({output.format('result')}.shape)", f"torch.tensor({name}.shape)"))
        elif answer.squeeze().shape == tuple(size for size in draw.shape(axes) if size != 1):
            answer = answer.reshape(draw.shape(axes))
        elif draw == s.sample:
            shapes = f"{list(answer.shape)}, where the line has {list(draw.shape(axes))}"
            raise UsageError(f"the oracle of {s.name} gives the shape {shapes}")
        named[name] = answer.float().to(s.device)
        # What makes a mask, or is made of masks alone, has its meaning in the padding too.
        is_whole = everywhere or s.dtypes[output] == torch.bool
        is_whole |= s.dtypes[output].is_floating_point and s.line.named(*MASKS) == list(s.line.tensors)
        if is_whole or output in call.outputs:
            own = {output: axes}
            got = replace(call, outputs=own).parts("result", {} if is_whole else None)
            wanted = replace(call, outputs={"{}": axes}).parts(name, {} if is_whole else None)
            pairs += zip(got, wanted, strict=True)
    found = s.compare(draw, Relation([], pairs), share, True, **named)
    if found and found.wrong and draw.values != "ordinary values" and found.got.isfinite().all():
        with contextlib.suppress(ModelError):
            return None if _breaks_ties(s, draw) else found
    return found


def _how(s: Function, found: Comparison) -> str:
    """What the difference is like, if it is of a simple kind."""
    whole = _against_oracle(s, unpadded(s.sample), SMALLEST_SHARE)
    if whole and not whole.wrong:
        padded = _against_oracle(s, s.sample, SMALLEST_SHARE)
        return " Without padding they agree." if padded and padded.wrong else " On ordinary input they agree."
    both = [(one.got, one.expected) for one in (found, whole or found)]
    got, expected = (torch.cat([one.flatten() for one in side]) for side in zip(*both, strict=True))
    factor, offset = float(got @ expected / (expected @ expected)), float((got - expected).mean())
    if difference(got, factor * expected) <= SMALLEST_SHARE:
        return f" The result is {factor:.4g} times the oracle's."
    if difference(got, expected + offset) <= SMALLEST_SHARE:
        return f" The result is the oracle's plus {offset:.4g}."
    return ""


def record(s: Function) -> Recording:
    """The function's own outputs for all that the check will ask of an oracle."""
    s.oracle = recording = Recording()
    with s.computing_in(s.widest):
        recording.function = functools.partial(_answers, s, s.model, dtype=getattr(torch, s.dtype))
        large = [replace(draw, salt=salt) for draw in scaled(s, LARGE) for salt in range(3)]
        for draw in itertools.chain(s.and_longer(LADDER), special(s), scaled(s, *SCALES), large):
            with contextlib.suppress(ModelError):
                recording(draw.tensors(getattr(torch, s.working), s.device))
                if draw.values != "ordinary values":
                    _breaks_ties(s, draw)
    recording.function = None
    return recording


@check("oracle", on=FUNCTIONS, faults=[ORACLE_DIFFERS, OVERFLOW])
def oracle(s: Function) -> Outcome:
    """The real outputs are the oracle's: on long axes, zeros, ties, and small and large values too."""
    if s.oracle is None:
        raise Inapplicable("no oracle is given")
    exact = functools.partial(_against_oracle, s, share=SMALLEST_SHARE)
    roughly = functools.partial(_against_oracle, s, share=OFF_SCALE)
    if found := (
        s.find(exact, s.and_longer(LADDER))
        or s.find(exact, special(s), may_skip=False)
        or s.find(roughly, scaled(s, *SCALES), may_skip=False)
    ):
        message = f"With {described(found.draw)}, the result is not the oracle's.{_how(s, found)}"
        return Finding(ORACLE_DIFFERS, message, found)
    if found := s.find(mostly(roughly), scaled(s, LARGE), may_skip=False):
        if not found.got.isfinite().all():
            message = f"With {described(found.draw)}, the result is not finite, and the oracle's is."
            return Finding(OVERFLOW, message, found)
        message = f"With {described(found.draw)}, the result is not the oracle's."
        return Finding(ORACLE_DIFFERS, message, found, fails=False)
    if (found := _against_oracle(s, s.sample, SMALLEST_SHARE, everywhere=True)) and found.wrong:
        message = "At padded positions the result is not the oracle's. Require this check if they count."
        return Finding(ORACLE_DIFFERS, message, found, fails=False, usual=True)
    return ""

"""What a measurement got and expected, and the one rule that tells an error from rounding."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

Measurement = Callable[..., tuple[Any, Any]]
HALF = ("float16", "bfloat16")
SMALLEST_SHARE = 1e-4  # of a gradient, or of the outputs of a copy, that can count as an error


def dtype_name(dtype: torch.dtype) -> str:
    """Such as "float32"."""
    return str(dtype).removeprefix("torch.")


def epsilon(dtype: str) -> float:
    """The dtype's precision, but never finer than float32's: float64 models drop to float32 inside."""
    return max(torch.finfo(getattr(torch, dtype)).eps, torch.finfo(torch.float32).eps)


def magnitude(value: Any) -> float:
    """The largest finite absolute value."""
    if isinstance(value, list) or not torch.as_tensor(value).numel():
        return 0.0
    return float(torch.as_tensor(value).double().nan_to_num(0.0, 0.0, 0.0).abs().max())


def gap(got: Any, expected: Any) -> float:
    """The largest difference; infinite for a NaN or another shape. Lists of names differ by a count."""
    if isinstance(got, list):
        return float(len(set(got) ^ set(expected)))
    got, expected = (torch.as_tensor(value, dtype=torch.float64, device="cpu") for value in (got, expected))
    if got.shape != expected.shape:
        return math.inf
    error = float((got - expected).abs().max()) if got.numel() else 0.0
    return math.inf if math.isnan(error) else error


def relative_gap(got: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`: infinite for other shapes, or a NaN."""
    if got.shape != expected.shape:
        return math.inf
    distance = float(torch.linalg.vector_norm(got - expected, dtype=torch.float64))
    if distance == 0:
        return 0.0
    size = float(torch.linalg.vector_norm(expected, dtype=torch.float64))
    return distance / size if size > 0 and not math.isnan(distance) else math.inf


def gap_from_span(target: Tensor, parts: list[Tensor]) -> float:
    """How far `target` is from every weighted sum of `parts`, relative to its norm."""
    inner = torch.tensor([[(a * b).sum(dtype=torch.float64) for b in (*parts, target)] for a in parts])
    weights = torch.linalg.pinv(inner[:, :-1], rtol=1e-6) @ inner[:, -1]
    nearest = sum((float(w) * part for w, part in zip(weights, parts, strict=True)), 0 * target)
    return relative_gap(nearest, target)


@dataclass
class Comparison:
    """The size of an error, against the noise. A count has no noise and no tolerance."""

    error: float
    dtype: str = "float32"
    noise: float = 0.0
    tolerance: float = 0.0
    got: Any = None  # a number, a tensor or a list of names
    expected: Any = None
    raised: str | None = None
    should_differ: bool = False
    # A script makes `measurement(model, call, **arguments)` again. With none, it runs the whole check.
    measurement: Measurement | None = None
    call: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    # For a function there is no measurement, but code that fails on `model`, and the draw that it is from.
    code: str = ""
    draw: Any = None

    @classmethod
    def of(cls, got: Any, expected: Any, **fields: Any) -> Self:
        """Two values, with their `gap` as the error."""
        return cls(gap(got, expected), got=got, expected=expected, **fields)

    @property
    def wrong(self) -> bool:
        """Whether the error is on the wrong side of the tolerance."""
        return self.error <= self.tolerance if self.should_differ else self.error > self.tolerance

    def near_error(self, count: int = 4) -> tuple[list[float], list[float]]:
        """A few of the values that it got and expected, around the largest error."""
        got, expected = (torch.as_tensor(v).double().flatten() for v in (self.got, self.expected))
        comparable = got.shape == expected.shape and len(got)
        worst = (got - expected).abs().nan_to_num(math.inf).argmax() if comparable else 0
        start = int(worst) // count * count
        return got[start:][:count].tolist(), expected[start:][:count].tolist()

    def allow(self, noise: float, scale: float = 1.0, share: float = 0.0) -> Self:
        """An error counts when it is over many times the noise, and last places and a `share` of `scale`."""
        times_noise, last_places = (8, 4) if self.dtype in HALF else (40, 100)
        self.noise = max(noise, epsilon(self.dtype) * scale)
        self.tolerance = max(times_noise * noise, last_places * epsilon(self.dtype) * scale, share * scale)
        return self


def shown_input(found: Comparison) -> dict[str, Any]:
    """A measurement's input as a counterexample, with a batch's parts under a tokenizer's names."""
    shown: dict[str, Any] = {}
    names = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
    for prefix, key in (("", "batch"), ("other_", "other"), ("", "pairs")):
        shown |= {prefix + names.get(role, role): rows for role, rows in found.arguments.get(key, {}).items()}
    return shown or {key: value for key, value in found.arguments.items() if key not in ("expected", "dtype")}

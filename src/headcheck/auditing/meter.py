"""Make measurements on a model, and tell an error from rounding.

Noise is measured, not assumed: the model runs again with every layer's output disturbed by one unit in the
last place. So a deep model with wide weights gets the slack that it needs, and a quiet one hides nothing.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headcheck.auditing.findings import Evidence, Measurement, ModelError
from headcheck.auditing.portable.calling import Batch, Call, cast, changing, gap
from headcheck.auditing.portable.measurements import twice

HALF = ("float16", "bfloat16")
TRIALS = 3
# An error counts when it is this many times the noise, and this many units in the last place of the output.
TIMES_NOISE, LAST_PLACES = {False: 40, True: 8}, {False: 100, True: 4}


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


class Meter:
    """Measures one model, called in one way."""

    def __init__(self, model: nn.Module, call: Call, dtype: str, sample: Batch | None = None) -> None:
        self.model, self.call, self.dtype, self.sample = model, call, dtype, sample
        self._usual: dict[str, tuple[float, float]] = {}

    @contextlib.contextmanager
    def computing_in(self, dtype: str, keep: bool = True) -> Iterator[None]:
        """Cast the model for a while, and judge errors by that dtype."""
        before = self.dtype
        with (
            cast(self.model, getattr(torch, dtype), keep=keep)
            if dtype != before
            else contextlib.nullcontext()
        ):
            self.dtype = dtype
            try:
                yield
            finally:
                self.dtype = before

    def run(self, measurement: Any, call: Call | None = None, /, **arguments: Any) -> Any:
        """The result of a function of `portable`. What it raises is put down to the model."""
        try:
            with torch.no_grad():
                return measurement(self.model, call or self.call, **arguments)
        except (Exception, SystemExit) as error:
            raise ModelError(error) from error

    def exact(
        self, measurement: Measurement, tolerance: float = 0.0, call: Call | None = None, **arguments: Any
    ) -> Evidence:
        """Make a measurement whose tolerance does not depend on rounding."""
        got, expected = self.run(measurement, call, **arguments)
        error = gap(got, expected)
        return Evidence(
            measurement,
            dict(call or self.call),
            arguments,
            dtype=self.dtype,
            got=got,
            expected=expected,
            error=error,
            tolerance=tolerance,
        )

    def raising(self, measurement: Measurement, error: ModelError, **arguments: Any) -> Evidence:
        """The evidence of a measurement in which the model raised."""
        return Evidence(
            measurement, dict(self.call), arguments, dtype=self.dtype, error=math.inf, raised=str(error)
        )

    def measure(
        self,
        measurement: Measurement,
        call: Call | None = None,
        scale: float = 0.0,
        again: bool = True,
        **arguments: Any,
    ) -> Evidence:
        """Measure against the usual noise, and if that is exceeded, `again` against this input's own."""
        found = self.exact(measurement, call=call, **arguments)
        usual_noise, usual_scale = self.usual()
        scale = max(scale, usual_scale, magnitude(found.expected))
        found.noise = max(usual_noise, epsilon(self.dtype) * scale)
        found.tolerance = self.tolerance(usual_noise, scale)
        if found.wrong and again and math.isfinite(found.error):
            found.noise = max(found.noise, self._noise(measurement, call, arguments, found.expected))
            found.tolerance = max(found.tolerance, self.tolerance(found.noise, 0.0))
        return found

    def tolerance(self, noise: float, scale: float) -> float:
        """The largest error that counts as rounding, for outputs of that size."""
        half = self.dtype in HALF
        return max(TIMES_NOISE[half] * noise, LAST_PLACES[half] * epsilon(self.dtype) * scale)

    def usual(self) -> tuple[float, float]:
        """The noise and the size of the output for an ordinary input."""
        if self.sample is None:
            return 0.0, 0.0
        if self.dtype not in self._usual:
            out = self.run(twice, batch=self.sample)[1]
            self._usual[self.dtype] = self._noise(twice, None, {"batch": self.sample}, out), magnitude(out)
        return self._usual[self.dtype]

    def _noise(
        self, measurement: Measurement, call: Call | None, arguments: dict[str, Any], expected: Any
    ) -> float:
        generator = functools.cache(lambda device: torch.Generator(device).manual_seed(0))

        def disturb(h: Tensor) -> Tensor:
            draws = torch.randn(h.shape, generator=generator(h.device), device=h.device)
            return h * (1 + epsilon(dtype_name(h.dtype)) * draws)

        layers = [
            m
            for m in self.model.modules()
            if list(m.parameters(recurse=False)) and not isinstance(m, torch.jit.ScriptModule)
        ]
        if not layers:  # nothing to disturb, so allow for a few dozen roundings
            return 32 * epsilon(self.dtype) * magnitude(expected) / (16 if self.dtype in HALF else 1)
        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(changing(layer, disturb))
            gaps = [gap(self.run(measurement, call, **arguments)[1], expected) for _ in range(TRIALS)]
        return max((size for size in gaps if math.isfinite(size)), default=0.0)

"""Make measurements on a model or a function, and search for the smallest input that shows a fault.

Noise is measured, not assumed: the model runs again with every layer's output disturbed by one unit in the
last place. So a deep model with wide weights gets the slack that it needs, and a quiet one hides nothing.
"""

import contextlib
import functools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar
from unittest import mock

import torch
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample, Unsatisfiable
from torch import Tensor, nn

from headcheck.auditing.check import ModelError, Skip, Subject
from headcheck.auditing.comparison import HALF, Comparison, Measurement, dtype_name, epsilon, gap, magnitude
from headcheck.auditing.options import AuditOptions
from headcheck.auditing.standalone.calling import Batch, Call, cast, changing
from headcheck.auditing.standalone.measurements import twice
from headcheck.auditing.subjects.checkpoints import Loaded
from headcheck.engine.child.hypothesis_internals import without_local_constants

T = TypeVar("T")
TRIALS = 3  # of the noise
SHRINKS = 25  # model runs that a search may spend once it has found a fault


class ModelMeter:
    """Measures one model, called in one way."""

    def __init__(self, model: nn.Module, call: Call, dtype: str, sample: Batch | None = None) -> None:
        self.model, self.call, self.dtype, self.sample = model, call, dtype, sample
        self._usual: dict[str, tuple[float, float]] = {}

    @contextlib.contextmanager
    def computing_in(self, dtype: str, keep: bool = True) -> Iterator[None]:
        """Cast the model for a while, and judge errors by that dtype."""
        wanted = None if dtype == self.dtype else getattr(torch, dtype)
        with cast(self.model, wanted, keep=keep), mock.patch.object(self, "dtype", dtype):
            yield

    def run(self, measurement: Any, call: Call | None = None, /, **arguments: Any) -> Any:
        """What a function of the model and its call gives. What it raises is put down to the model."""
        try:
            with torch.no_grad():
                return measurement(self.model, call or self.call, **arguments)
        except Skip:
            raise
        except (Exception, SystemExit) as error:
            raise ModelError(error) from error

    def known(self, measurement: Measurement, got: Any, expected: Any, /, **arguments: Any) -> Comparison:
        """The comparison of a measurement whose values are already known."""
        made = {"measurement": measurement, "call": dict(self.call), "arguments": arguments}
        return Comparison.of(got, expected, dtype=self.dtype, **made)

    def exact(
        self, measurement: Measurement, tolerance: float = 0.0, call: Call | None = None, **arguments: Any
    ) -> Comparison:
        """Make a measurement whose tolerance does not depend on rounding."""
        got, expected = self.run(measurement, call, **arguments)
        found = self.known(measurement, got, expected, **arguments)
        return replace(found, tolerance=tolerance, call=dict(call or self.call))

    def raising(self, measurement: Measurement, error: ModelError, **arguments: Any) -> Comparison:
        """The comparison of a measurement in which the model raised."""
        found = Comparison(math.inf, self.dtype, raised=str(error))
        return replace(found, measurement=measurement, call=dict(self.call), arguments=arguments)

    def measure(
        self,
        measurement: Measurement,
        call: Call | None = None,
        scale: float = 0.0,
        again: bool = True,
        **arguments: Any,
    ) -> Comparison:
        """Measure against the usual noise, and if that is exceeded, `again` against this input's own."""
        found = self.exact(measurement, call=call, **arguments)
        usual_noise, usual_scale = self.usual()
        scale = max(scale, usual_scale, magnitude(found.expected))
        if found.allow(usual_noise, scale).wrong and again and math.isfinite(found.error):
            found.allow(max(found.noise, self._noise(measurement, call, arguments, found.expected)), scale)
        return found

    def again(self, found: Comparison, call: Call | None = None) -> Comparison:
        """Make a comparison's measurement again, perhaps with another call."""
        assert found.measurement is not None
        return self.measure(found.measurement, call or found.call, **found.arguments)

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

        plain = [m for m in self.model.modules() if not isinstance(m, torch.jit.ScriptModule)]
        layers = [m for m in plain if list(m.parameters(recurse=False))]
        if not layers:  # nothing to disturb, so allow for a few dozen roundings
            return 32 * epsilon(self.dtype) * magnitude(expected) / (16 if self.dtype in HALF else 1)
        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(changing(layer, disturb))
            gaps = [gap(self.run(measurement, call, **arguments)[1], expected) for _ in range(TRIALS)]
        return max((size for size in gaps if math.isfinite(size)), default=0.0)


def hand_draws(strategy: st.SearchStrategy[T], fails: Callable[[T], object], count: int, seed: int) -> None:
    """Have Hypothesis give `fails` its draws, and then shrink the first for which that is true."""
    limits = settings(
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    with contextlib.suppress(NoSuchExample, Unsatisfiable), without_local_constants():
        find(strategy, lambda value: bool(fails(value)), settings=limits, random=random.Random(seed))


def _size(evidence: Comparison) -> tuple[int, int]:
    if evidence.code:
        return 0, len(evidence.code)
    mask = evidence.arguments.get("batch", evidence.arguments).get("mask") or [[]]
    return len(mask) * len(mask[0]), len(repr(evidence.arguments))


def main_dtype(model: nn.Module) -> str | None:
    """The dtype of most of the weights; adapters and norms may be wider."""
    sizes: Counter[str] = Counter()
    for p in model.parameters():
        if p.is_floating_point() and p.element_size() > 1:
            sizes[dtype_name(p.dtype)] += p.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


class Measured(Subject):
    """What a model and a plain function have in common."""

    side = "right"

    def __init__(self, loaded: Loaded, options: AuditOptions) -> None:
        super().__init__(loaded.name)
        self.loaded, self.options = loaded, options
        self.model, self.recipe, self.notes = loaded.model, loaded.recipe, loaded.notes
        self.dtype = main_dtype(self.model) or options.dtype or "float32"
        self.device = next((str(p.device) for p in self.model.parameters()), options.device or "cpu")

    def describe(self) -> dict[str, Any]:
        return {"class": type(self.model).__name__.replace("FunctionModule", "Function"), "dtype": self.dtype}

    @property
    def other_side(self) -> str:
        """The side on which the model is not padded."""
        return "left" if self.side == "right" else "right"

    @property
    def padding_leaks(self) -> bool:
        """Whether padding on the model's own side changes its output. The check must need `padding`."""
        return bool(self.earlier["padding"].findings)

    def search(
        self,
        strategy: st.SearchStrategy[T],
        test: Callable[[T], Comparison | None],
        corners: Iterable[T] = (),
    ) -> Comparison | None:
        """The smallest input, drawn or a corner, that `test` finds wrong.

        For an input that the model does not take, `test` gives None or raises `ModelError`.
        """
        seen: dict[str, Comparison | None] = {}
        wrong: list[Comparison] = []
        errors: list[Exception] = []
        spent = 0

        def fails(value: T) -> bool:
            nonlocal spent
            if (key := repr(value)) not in seen:
                if errors or spent >= SHRINKS:
                    return False
                if wrong:
                    spent += 1
                try:
                    seen[key] = found = test(value)
                except ModelError:
                    seen[key] = found = None
                except Exception as error:  # Hypothesis would shrink it, at the price of many runs
                    errors.append(error)
                    return False
                if found and found.wrong:
                    wrong.append(found)
            return bool((found := seen[key]) and found.wrong)

        hand_draws(strategy, fails, self.options.examples, self.options.seed)
        if wrong or any(map(fails, corners)):
            return min(wrong, key=_size)
        if errors:
            raise errors[0]
        if not any(seen.values()):
            raise Skip("the model takes none of the inputs that were tried")
        return None

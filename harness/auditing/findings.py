"""What checks hand back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headcheck.support.errors import one_line

Probe = Callable[..., tuple[Any, Any]]


class Skip(Exception):
    """The check cannot apply. The message says why."""


class ModelError(Exception):
    """The audited code raised."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(one_line(error))


@dataclass(frozen=True)
class Recipe:
    """How a script gets the model: a function of `portable` and its literal arguments."""

    loader: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class Evidence:
    """One run of a probe: enough to print it and to run it again."""

    probe: Probe
    call: dict[str, Any]
    arguments: dict[str, Any]
    dtype: str
    got: Any = None
    expected: Any = None
    error: float = 0.0
    noise: float = 0.0
    tolerance: float = 0.0
    raised: str | None = None
    should_differ: bool = False
    recipe: Recipe | None = None  # if what was probed is not the model

    @property
    def wrong(self) -> bool:
        return self.error <= self.tolerance if self.should_differ else self.error > self.tolerance


@dataclass
class Finding:
    fault: str  # a key of `faults.FAULTS`
    message: str
    evidence: Evidence
    counterexample: dict[str, Any]
    fails: bool = True  # otherwise a warning
    in_own_dtype: Evidence | None = (
        None  # the same input again, if a half-precision model was judged in float32
    )


# A check's findings, or a few words on what it saw when it passed.
Outcome = Finding | list[Finding] | str

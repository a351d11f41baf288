"""What checks hand back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headcheck.auditing.results import Measure
from headcheck.support.errors import one_line

Measurement = Callable[..., tuple[Any, Any]]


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
class Evidence(Measure):
    """One measurement with its input: enough to print it and to make it again."""

    measurement: Measurement
    call: dict[str, Any]
    arguments: dict[str, Any]
    recipe: Recipe | None = None  # if what was measured is not the model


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

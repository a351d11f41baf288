"""What the checks of a model hand back: findings with their evidence, or the reason for a skip."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headcheck.auditing.results import Measure, Severity
from headcheck.support.errors import one_line

Measurement = Callable[..., tuple[Any, Any]]


class Skip(Exception):
    """The check could not be made, so the report lists it as not checked. The message says why."""


class Inapplicable(Skip):
    """There is nothing for the check to look at in a model of this kind."""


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
    """A fault, with the measurement that shows it."""

    fault: str  # a key of `faults.FAULTS`
    message: str
    evidence: Evidence
    counterexample: dict[str, Any]
    severity: Severity = Severity.FAILURE
    in_own_dtype: Evidence | None = None  # the same input, if a half-precision model was judged in float32


# A check's findings, or a few words on what it saw when it passed.
Outcome = Finding | list[Finding] | str

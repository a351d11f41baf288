"""What an audit found, as typed values. Models and training runs both report through these."""

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


class Severity(enum.Enum):
    """What a finding does to the verdict. `--require` turns the last two into the first."""

    FAILURE = "findings"
    WARNING = "warnings"
    REMARK = "remarks"  # true of most correct models: it warns only if `--only` names its check


@dataclass(kw_only=True)
class Measure:
    """The size of an error, against the rounding noise. `got` and `expected` are numbers or tensors."""

    dtype: str
    error: float = 0.0
    noise: float = 0.0
    tolerance: float = 0.0
    got: Any = None
    expected: Any = None
    raised: str | None = None
    should_differ: bool = False

    @property
    def wrong(self) -> bool:
        """Whether the error is on the wrong side of the tolerance."""
        return self.error <= self.tolerance if self.should_differ else self.error > self.tolerance


@dataclass
class Entry:
    """A finding as the report gives it, with the script that reproduces it."""

    fault: str  # a key of `catalog.FAULTS`
    message: str
    counterexample: dict[str, Any]
    measure: Measure
    script: str
    severity: Severity = Severity.FAILURE
    in_own_dtype: Measure | None = None


@dataclass
class Result:
    """How one check ended: with entries, with a few words on a pass, or skipped for a reason."""

    entries: list[Entry] = field(default_factory=list)
    detail: str = ""
    skipped: str | None = None
    applies: bool = True  # a skipped check that applies is listed as not checked


@dataclass(frozen=True)
class About:
    """What was audited, and how it was called."""

    name: str
    class_name: str
    kind: str
    dtype: str
    device: str
    tokenizer: str | None = None
    causal: bool | None = None
    pool: str | None = None
    calls: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parameters:
    """Counts of parameters, and the memory that training them takes."""

    total: int = 0
    trainable: int = 0
    frozen: int = 0
    bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0

    @classmethod
    def of(cls, model: "nn.Module") -> "Parameters":
        """Count a model's. AdamW keeps two tensors like each trainable one, and the gradient is a third."""
        every = list(model.parameters())
        training = [p for p in every if p.requires_grad]
        total, trainable = (sum(p.numel() for p in some) for some in (every, training))
        size, gradients = (sum(p.nbytes for p in some) for some in (every, training))
        return cls(total, trainable, total - trainable, size, gradients, 2 * gradients)


class Safety(enum.StrEnum):
    """Whether a row padded on one side gives the output that it gives alone."""

    SAFE = "safe"
    UNSAFE = "unsafe"
    REFUSED = "refused"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Padding:
    """The side on which the model is padded, and what padding does on each side."""

    side: str = "right"
    right: Safety = Safety.UNKNOWN
    left: Safety = Safety.UNKNOWN


@dataclass(frozen=True)
class Scores:
    """How the model does on `--data`. Preference pairs have no loss."""

    examples: int
    accuracy: float
    chance: float
    loss: float | None = None
    ln_c: float | None = None


@dataclass
class Audit:
    """Everything that was observed, before waivers and `--require` decide the verdict."""

    model: About
    parameters: Parameters
    results: dict[str, Result]  # every check of this kind of audit, in the report's order
    padding: Padding = Padding()
    data: Scores | None = None
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # sentences on what no check covered

"""What an audit can be asked. Importing this is instant."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headcheck.auditing.calls.stated import checked
from headcheck.auditing.catalog import CHECKS, known_checks
from headcheck.support.choices import SEEDS, Range, require_choice, require_numbers
from headcheck.support.progress import Progress

__all__ = ["CHECKS", "DTYPES", "EXAMPLES", "KINDS", "MAX_EXAMPLES", "POOLS", "SIDES", "Options"]

KINDS = (
    *("sequence-classifier", "token-classifier", "multi-label", "regression", "question-answering"),
    *("reward", "cross-encoder", "embedding", "causal-lm", "masked-lm", "seq2seq-lm"),
)
DTYPES = ("float32", "bfloat16", "float16", "float64")
SIDES = ("right", "left")
POOLS = ("cls", "mean", "last")
EXAMPLES, MAX_EXAMPLES = 16, 10_000


@dataclass
class Options:
    """The validated keywords of `headcheck.api.audit`, which documents them."""

    pooling: bool = False
    kind: str | None = None
    device: str | None = None
    dtype: Any = None
    padding_side: str | None = None
    expect_pool: str | None = None
    loss: Any = None
    data: str | Path | list[dict[str, Any]] | None = None
    fresh: bool = False
    shrink: bool = False
    trust_remote_code: bool = False
    require: Iterable[str] = ()
    only: Iterable[str] = ()
    config: str | Path | None = None
    seed: int = 0
    examples: int = EXAMPLES
    call: Iterable[str] = ()
    revision: str | None = None
    subfolder: str | None = None
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        self.dtype = self.dtype and str(self.dtype).removeprefix("torch.")
        self.device = None if self.device is None else str(self.device)
        for name, choices in {
            "kind": KINDS,
            "dtype": DTYPES,
            "padding_side": SIDES,
            "expect_pool": POOLS,
        }.items():
            require_choice(name, getattr(self, name), choices)
        require_numbers({"examples": Range(int, 1, MAX_EXAMPLES), "seed": SEEDS}, vars(self))
        self.call = checked(self.call)
        self.require, self.only = known_checks(self.require, "--require"), known_checks(self.only, "--only")

    def wants(self, check: str) -> bool:
        """Whether `--only` leaves this check in."""
        return not self.only or check in (*self.only, *self.require)

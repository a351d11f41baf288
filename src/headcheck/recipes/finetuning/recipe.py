"""What to train and how: the settings of one run."""

import math
import re
from dataclasses import dataclass

from headcheck.support.choices import Range, require_numbers
from headcheck.support.errors import UsageError

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
# The more of the pretrained weights a regime moves, the more gently it must move them.
LEARNING_RATES = {"lora": 2e-3, "head": 1e-2, "tail": 5e-4, "gradual": 3e-4, "full": 1e-4}
FREEZES = ("head", "tail", "full", "gradual")
EPOCHS, MIN_STEPS, MAX_LENGTH = 3, 100, 256


@dataclass(frozen=True)
class Lora:
    """The rank, scale and initialisation of the adapters."""

    r: int = 8
    alpha: float = 16.0
    init: str = "default"


def parse_lora(text: str) -> Lora:
    """Read `r=8,alpha=16,init=pissa`. A number alone is the rank, and alpha is twice the rank by default."""
    given: dict[str, str] = {}
    for part in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text.lower()).strip(", ")):
        key, value = part.split("=", 1) if "=" in part else ("r", part)
        if key not in ("r", "alpha", "init") or key in given:
            raise UsageError(f"--lora: {part!r}: give r, alpha and init once each, as in r=8,alpha=16")
        given[key] = value
    if (init := given.get("init", "default")) not in ("default", "pissa"):
        raise UsageError(f"--lora: init is default or pissa, not {init!r}")
    try:
        r = int(given.get("r", Lora.r))
        alpha = float(given.get("alpha", 2 * r))
    except (ValueError, OverflowError):
        raise UsageError(
            f"--lora: {text!r}: r is a whole number and alpha a number, as in r=8,alpha=16"
        ) from None
    ranges = {"lora r": Range(int, 1, 1024), "lora alpha": Range(float, 0.001, 65536)}
    require_numbers(ranges, {"lora r": r, "lora alpha": alpha})
    return Lora(r, alpha, init)


@dataclass(frozen=True)
class Recipe:
    """The settings of one training run."""

    backbone: str
    regime: str  # "lora", or one of FREEZES
    lora: Lora | None
    blocks: int  # of a tail
    pool: str | None
    lr: float
    batch_size: int
    epochs: float | None
    steps: int | None
    max_length: int | None
    seed: int

    def count_steps(self, rows: int) -> int:
        """The number of steps. By default a small file gets more epochs, as a few steps teach nothing."""
        steps = math.ceil((self.epochs or EPOCHS) * math.ceil(rows / self.batch_size))
        return self.steps or (steps if self.epochs else max(steps, MIN_STEPS))

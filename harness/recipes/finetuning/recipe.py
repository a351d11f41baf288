"""What to train and how: the settings of one run, and their defaults."""

import math
from dataclasses import dataclass

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
# The more of the pretrained weights a regime moves, the more gently it must move them.
LEARNING_RATES = {"lora": 2e-3, "head": 1e-2, "tail": 5e-4, "gradual": 3e-4, "full": 1e-4}
FREEZES = ("head", "tail", "full", "gradual")
EPOCHS, MIN_STEPS, MAX_LENGTH = 3, 100, 256


@dataclass(frozen=True)
class Lora:
    r: int = 8
    alpha: float = 16.0
    init: str = "default"


@dataclass(frozen=True)
class Recipe:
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
        """By default a small file is passed over more often, since a few steps teach nothing."""
        steps = math.ceil((self.epochs or EPOCHS) * math.ceil(rows / self.batch_size))
        return self.steps or (steps if self.epochs else max(steps, MIN_STEPS))

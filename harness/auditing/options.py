"""What an audit can be asked, and the checks that it knows. Importing this is instant."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress

KINDS = ("sequence-classifier", "token-classifier", "reward", "cross-encoder", "embedding")
DTYPES = ("float32", "bfloat16", "float16", "float64")
SIDES = ("right", "left")
POOLS = ("cls", "mean", "last")
EXAMPLES, MAX_EXAMPLES = 16, 10_000

CHECKS = {
    "determinism": "eval mode gives the same output twice",
    "outputs": "outputs are finite, depend on the input and have one entry for each row",
    "pad-id": "there is a usable pad id",
    "padding": "a row gives the same output alone and padded on the tokenizer's side",
    "padding-other-side": "the same, padded on the other side",
    "batch-company": "a row gives the same output in other company",
    "masked-ids": "the ids under the mask have no effect",
    "pooling": "the head reads the positions that it should",
    "pad-eos": "a real end-of-text token is not taken for padding",
    "loss-padding": "the loss ignores padding and -100",
    "loss-mean": "a batch's loss is the mean of its rows' or pairs' losses",
    "nan-padding": "NaN at padded positions does not leak",
    "half-overflow": "the mean survives half precision",
    "reward-shape": "rewards are one number for each row",
    "frozen-head": "the head trains if anything does",
    "gradients": "gradients reach the adapters, the head and the backbone",
    "sgd-step": "one step of SGD changes exactly the trainable parameters",
    "checkpoint": "two loads under different seeds agree",
    "round-trip": "saving and loading changes no output",
    "merge": "merging the adapters changes no output",
    "fresh-head": "a fresh head starts near ln C loss and 1/C accuracy",
    "preference": "a trained reward model prefers the chosen answers",
}


def known_checks(names: Iterable[str] | str, where: str) -> tuple[str, ...]:
    """The names, which may be joined by commas, if they are all checks."""
    found = tuple(
        part.strip() for name in ([names] if isinstance(names, str) else names) for part in name.split(",")
    )
    for name in found:
        if name not in CHECKS:
            close = difflib.get_close_matches(name, CHECKS, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the checks are {', '.join(CHECKS)}"
            raise UsageError(f"{where}: there is no check {name!r}: {advice}")
    return found


@dataclass
class Options:
    """The keywords of `headcheck.audit`, which are the command's flags."""

    pooling: bool = False
    kind: str | None = None
    device: str | None = None
    dtype: Any = None
    padding_side: str | None = None
    expect_pool: str | None = None
    loss: Any = None
    data: str | Path | list[dict[str, Any]] | None = None
    fresh: bool = False
    trust_remote_code: bool = False
    require: Iterable[str] = ()
    only: Iterable[str] = ()
    config: str | Path | None = None
    seed: int = 0
    examples: int = EXAMPLES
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
            if getattr(self, name) not in (None, *choices):
                raise UsageError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if not 1 <= self.examples <= MAX_EXAMPLES:
            raise UsageError(f"examples must be from 1 to {MAX_EXAMPLES}, not {self.examples}")
        self.require, self.only = known_checks(self.require, "--require"), known_checks(self.only, "--only")

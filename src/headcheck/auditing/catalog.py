"""The names of every check and fault, which `--only`, `--require` and waivers may use."""

import difflib
from collections.abc import Iterable

from headcheck.auditing import faults
from headcheck.auditing.training import catalog as training
from headcheck.support.errors import UsageError

MODEL_CHECKS = {
    "determinism": "eval mode gives the same output twice",
    "outputs": "outputs are finite, depend on the input and have one entry for each row",
    "pad-id": "there is a usable pad id",
    "padding": "a row gives the same output alone and padded on the tokenizer's side",
    "padding-other-side": "the same, padded on the other side",
    "batch-company": "a row gives the same output in other company",
    "masked-ids": "the ids under the mask have no effect",
    "pooling": "the head reads the positions that it should",
    "pad-eos": "a real end-of-text token is not taken for padding",
    "causality": "a causal language model does not see later tokens, and a masked one does",
    "encode": "a sentence model's encode gives the same embedding in company, under each prompt",
    "loss-padding": "the loss ignores padding and -100",
    "loss-mean": "the loss is its oracle's, and a mean over rows, tokens or pairs",
    "nan-padding": "NaN at padded positions does not leak",
    "half-overflow": "the mean survives half precision",
    "reward-shape": "rewards are one number for each row",
    "frozen-head": "the head trains if anything does",
    "gradients": "gradients reach the adapters, the head and the backbone",
    "sgd-step": "one step of SGD changes exactly the trainable parameters",
    "optimizer": "the optimizer holds every weight that gets a gradient",
    "checkpoint": "two loads under different seeds agree",
    "round-trip": "saving and loading changes no output",
    "merge": "merging the adapters changes no output",
    "fresh-head": "a fresh head starts near ln C loss and 1/C accuracy",
    "preference": "a trained reward model prefers the chosen answers",
}
# These pass on almost anything that runs, so alone they do not make an audit.
PRELIMINARY = ("determinism", "outputs", "pad-id")

CHECKS = {**MODEL_CHECKS, **training.CHECKS}
FAULTS = {**training.FAULTS, **faults.FAULTS}


def known_checks(names: Iterable[str] | str, where: str) -> tuple[str, ...]:
    """Split names that may be joined by commas, and refuse any that is not a check."""
    found = tuple(
        part.strip() for name in ([names] if isinstance(names, str) else names) for part in name.split(",")
    )
    for name in found:
        if name not in CHECKS:
            close = difflib.get_close_matches(name, CHECKS, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the checks are {', '.join(CHECKS)}"
            raise UsageError(f"{where}: there is no check {name!r}: {advice}")
    return found

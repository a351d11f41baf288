"""The `surgery` contract by names, closed-form counts and one token at a time."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headcheck.oracles import losses
from headcheck.oracles.arrays import Floats, floats, linear, real_mask
from headcheck.oracles.pooling import pool
from headcheck.oracles.transformer import Weights, gpt_hidden


def class_logits(weights: Weights, ids: ArrayLike, attn_mask: ArrayLike | None, *, n_heads: int) -> Floats:
    """`[B, C]` from a classifier's state dict. Each row is cut to its real tokens and run alone."""
    backbone = {name.removeprefix("backbone."): value for name, value in weights.items()}
    rows = zip(np.asarray(ids), real_mask(attn_mask, np.shape(ids)), strict=True)
    last = [pool(gpt_hidden(backbone, [row[real]], n_heads=n_heads), None, "last")[0] for row, real in rows]
    return linear(last, weights["classifier.weight"], weights["classifier.bias"])


def trainable_names(names: Iterable[str], n_layers: int, regime: str, n_blocks: int, stage: int) -> list[str]:
    """Each parameter thaws at a stage of its own, and each regime is one of the stages."""
    reached = {"head": 0, "tail": n_blocks, "full": math.inf, "gradual": stage}[regime]

    def thaws_at(name: str) -> int:
        match name.split("."):
            case ["classifier", *_]:
                return 0
            case ["backbone", "final_norm", *_]:
                return 1
            case ["backbone", "layers", index, *_]:
                return n_layers - int(index)
        return n_layers + 1

    return sorted(name for name in names if thaws_at(name) <= reached)


def gpt_counts(
    vocab: int, n_ctx: int, d_model: int, n_layers: int, d_ff: int, n_classes: int, n_blocks: int = 1
) -> dict[str, int]:
    """A classifier's trainable numbers in each regime. The tied vocabulary head has none of its own."""
    norm = 2 * d_model
    attention = 4 * (d_model + 1) * d_model
    block = attention + 2 * norm + (d_model + 1) * d_ff + (d_ff + 1) * d_model
    head = (d_model + 1) * n_classes
    return {
        "head": head,
        "tail": head + norm + n_blocks * block,
        "full": head + norm + n_layers * block + (vocab + n_ctx) * d_model,
    }


def audit(total: int, trainable: int, bytes_each: int) -> dict[str, int]:
    """For a model of one dtype."""
    return {
        "total": total,
        "trainable": trainable,
        "frozen": total - trainable,
        "gradient_bytes": trainable * bytes_each,
        "optimizer_bytes": trainable * bytes_each * 2,
    }


def step_zero(logits: ArrayLike, labels: ArrayLike) -> dict[str, float]:
    """The four figures of the step-0 check."""
    rows, truth = floats(logits).tolist(), np.asarray(labels).tolist()
    guesses = [row.index(max(row)) for row in rows]
    guessed, labelled = Counter(guesses), Counter(truth)
    n = len(rows)
    return {
        "loss": losses.cross_entropy(rows, truth),
        "expected_loss": -math.log(1 / len(rows[0])),
        "accuracy": sum(guess == label for guess, label in zip(guesses, truth, strict=True)) / n,
        "chance": math.fsum(guessed[c] / n * labelled[c] / n for c in guessed),
    }


def response_mask(ids: ArrayLike, lengths: ArrayLike, attn_mask: ArrayLike | None) -> NDArray[np.bool_]:
    """The real tokens, with each row's prompt struck out."""
    mask = real_mask(attn_mask, np.shape(ids)).copy()
    for row, length in zip(mask, np.asarray(lengths), strict=True):
        row[:length] = False
    return mask


def next_token_labels(ids: ArrayLike, lengths: ArrayLike, attn_mask: ArrayLike | None) -> NDArray[np.int64]:
    """What each position must predict, or -100: with these, instruction tuning is token classification."""
    tokens = np.asarray(ids)
    labels = np.full(tokens.shape, losses.IGNORE, dtype=np.int64)
    for b, t in np.argwhere(response_mask(ids, lengths, attn_mask)):
        labels[b, t - 1] = tokens[b, t]
    return labels

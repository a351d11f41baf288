"""The pre-LN encoder and its heads, from a dict of arrays under the contract's names.

Each row is run alone with its padding removed, and each head alone on its own slice of the fused projection.
There is no mask and no reshape, so a fault in either cannot be shared with the code under test.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats, linear, real_mask, softmax
from headcheck.oracles.transformer import Weights, dense, embed, gelu_erf, layers, norm


class Encoded(NamedTuple):
    """Zero wherever a padded position is concerned."""

    hidden: Floats  # [B, T, d]
    attention: Floats  # [B, H, T, T], of the last layer


class Outcomes(NamedTuple):
    """Every result that dropout can lead to."""

    values: Floats  # [n, d]
    chances: Floats  # [n]


def _embedded(weights: Weights, tokens: ArrayLike, places: ArrayLike, eps: float) -> Floats:
    summed = embed(weights, "tok_emb", tokens) + embed(weights, "pos_emb", places)
    return norm(weights, "emb_norm", summed, eps)


def _qkv(weights: Weights, layer: str, x: Floats, eps: float) -> list[Floats]:
    return np.hsplit(dense(weights, f"{layer}.qkv", norm(weights, f"{layer}.attn_norm", x, eps)), 3)


def _feed_forward(weights: Weights, layer: str, x: Floats, eps: float) -> Floats:
    inner = dense(weights, f"{layer}.ff_in", norm(weights, f"{layer}.ff_norm", x, eps))
    return dense(weights, f"{layer}.ff_out", gelu_erf(inner))


def encoder_weights(weights: Weights) -> Weights:
    """The encoder's share of the weights of a model with a head; a bare encoder's are returned whole."""
    return {name.removeprefix("encoder."): value for name, value in weights.items()}


def encode(
    weights: Weights, ids: ArrayLike, attn_mask: ArrayLike | None = None, *, n_heads: int, eps: float
) -> Encoded:
    """An encoder in eval mode."""
    weights, tokens = encoder_weights(weights), np.asarray(ids)
    rows, length = tokens.shape
    hidden = np.zeros((rows, length, np.shape(weights["tok_emb.weight"])[1]))
    attention = np.zeros((rows, n_heads, length, length))
    for b, real in enumerate(real_mask(attn_mask, tokens.shape)):
        places = np.flatnonzero(real)
        x = _embedded(weights, tokens[b, places], places, eps)
        for layer in layers(weights):
            queries, keys, values = (np.hsplit(part, n_heads) for part in _qkv(weights, layer, x, eps))
            mixed = []
            for head, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
                probabilities = softmax(q @ k.T / math.sqrt(q.shape[1]))
                attention[b, head][np.ix_(places, places)] = probabilities
                mixed.append(probabilities @ v)
            x = x + dense(weights, f"{layer}.attn_out", np.hstack(mixed))
            x = x + _feed_forward(weights, layer, x, eps)
        hidden[b, places] = norm(weights, "final_norm", x, eps)
    return Encoded(hidden, attention)


def mlm_logits(weights: Weights, hidden: Floats, *, tied: bool, eps: float) -> Floats:
    """`[..., V]` from states `[..., d]`."""
    h = norm(weights, "transform_norm", gelu_erf(dense(weights, "transform", hidden)), eps)
    return linear(h, weights["encoder.tok_emb.weight" if tied else "decoder.weight"], weights["vocab_bias"])


def class_logits(weights: Weights, hidden: Floats, attn_mask: ArrayLike | None = None) -> Floats:
    """`[B, C]` from states `[B, T, d]`, in eval mode."""
    first = [row[real][0] for row, real in zip(hidden, real_mask(attn_mask, hidden.shape[:2]), strict=True)]
    return dense(weights, "output", np.tanh(dense(weights, "pooler", floats(first))))


def _drop(values: Floats, chances: Floats, rate: float, draws: int) -> Outcomes:
    """Split each outcome in `2 ** draws`: one draw for each of its values, or a single one for them all."""
    kept = floats(list(product((0, 1), repeat=draws)))
    split = values[:, None, :] * kept / (1 - rate)
    return Outcomes(np.vstack(list(split)), np.kron(chances, np.where(kept, 1 - rate, rate).prod(axis=1)))


def hidden_outcomes(weights: Weights, token: int, *, rate: float, attn_rate: float, eps: float) -> Outcomes:
    """The state of a lone token in training, for one head: its only attention probability is 1."""
    x = _embedded(weights, [token], [0], eps)
    d = x.shape[1]
    x, chances = _drop(x, np.ones(1), rate, d)
    for layer in layers(weights):
        mixed, chances = _drop(_qkv(weights, layer, x, eps)[2], chances, attn_rate, 1)
        branch, chances = _drop(dense(weights, f"{layer}.attn_out", mixed), chances, rate, d)
        x = x.repeat(2 * 2**d, axis=0) + branch
        branch, chances = _drop(_feed_forward(weights, layer, x, eps), chances, rate, d)
        x = x.repeat(2**d, axis=0) + branch
    return Outcomes(norm(weights, "final_norm", x, eps), chances)


def class_outcomes(weights: Weights, state: Floats, *, rate: float) -> Outcomes:
    """The logits in training, for a first token whose state is `[d]`."""
    x, chances = _drop(state[None], np.ones(1), rate, len(state))
    x, chances = _drop(np.tanh(dense(weights, "pooler", x)), chances, rate, len(state))
    return Outcomes(dense(weights, "output", x), chances)


def parameter_counts(
    head: str | None, *, vocab: int, max_len: int, d_model: int, n_layers: int, d_ff: int, n_classes: int = 2
) -> dict[str, int]:
    """By formula. `head` is "tied", "untied", "classifier" or None."""
    d = d_model
    heads = {
        None: 0,
        "tied": d * d + 3 * d + vocab,
        "untied": d * d + 3 * d + vocab + vocab * d,
        "classifier": (d + 1) * (d + n_classes),
    }
    parts = {
        "embeddings": (vocab + max_len + 2) * d,
        "layers": n_layers * (4 * d * d + 2 * d * d_ff + 9 * d + d_ff),
        "final_norm": 2 * d,
        "head": heads[head],
    }
    return {**parts, "total": sum(parts.values())}

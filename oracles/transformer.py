"""BERT's and GPT-2's forward passes from a dict of arrays under the backbones' state-dict names.

Each row is run alone, and attention takes one query at a time over the keys that it may see. No mask
is ever added to a score, so a masking fault in the code under test cannot be shared.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats, linear, real_mask, softmax

Weights = Mapping[str, ArrayLike]
BERT_EPS = 1e-12
GPT_EPS = 1e-5


def gelu_erf(x: Floats) -> Floats:
    """`x Φ(x)`, as BERT has it."""
    cdf = [math.erfc(-value / math.sqrt(2.0)) / 2.0 for value in x.ravel().tolist()]
    return x * floats(cdf).reshape(x.shape)


def gelu_tanh(x: Floats) -> Floats:
    """GPT-2's approximation."""
    return floats(x * (1.0 + np.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3))) / 2.0)


def dense(weights: Weights, name: str, x: Floats) -> Floats:
    return linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def embed(weights: Weights, name: str, indices: ArrayLike) -> Floats:
    return floats(np.asarray(weights[f"{name}.weight"])[np.asarray(indices, dtype=np.int64)])


def norm(weights: Weights, name: str, x: Floats, eps: float) -> Floats:
    centred = x - x.mean(axis=-1, keepdims=True)
    standard = centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + eps)
    return floats(standard * floats(weights[f"{name}.weight"]) + floats(weights[f"{name}.bias"]))


def _attend(weights: Weights, name: str, x: Floats, visible: Sequence[list[int]], n_heads: int) -> Floats:
    """Self-attention over one row `[T, d]`, where query `t` sees the keys `visible[t]`."""
    q, k, v = (dense(weights, f"{name}.{part}_proj", x).reshape(len(x), n_heads, -1) for part in "qkv")
    mixed = np.zeros_like(q)  # [T, heads, d / heads]
    for t, keys in enumerate(visible):
        scores = np.einsum("hc,shc->hs", q[t], k[keys]) / math.sqrt(q.shape[-1])
        mixed[t] = np.einsum("hs,shc->hc", softmax(scores), v[keys])
    return dense(weights, f"{name}.out_proj", mixed.reshape(x.shape))


def layers(weights: Weights) -> list[str]:
    count = len({name.split(".")[1] for name in weights if name.startswith("layers.")})
    return [f"layers.{i}" for i in range(count)]


def bert_hidden(
    weights: Weights,
    ids: ArrayLike,
    token_type_ids: ArrayLike | None = None,
    attn_mask: ArrayLike | None = None,
    *,
    n_heads: int,
) -> Floats:
    """`[B, T, d]` in eval mode. Every position, padding included, attends to the row's real tokens."""
    tokens = np.asarray(ids)
    types = np.zeros_like(tokens) if token_type_ids is None else np.asarray(token_type_ids)
    rows = []
    for row, row_types, row_mask in zip(tokens, types, real_mask(attn_mask, tokens.shape), strict=True):
        visible = [np.flatnonzero(row_mask).tolist()] * len(row)
        x = embed(weights, "tok_emb", row) + embed(weights, "pos_emb", range(len(row)))
        x = norm(weights, "emb_norm", x + embed(weights, "type_emb", row_types), BERT_EPS)
        for layer in layers(weights):
            x = x + _attend(weights, f"{layer}.attn", x, visible, n_heads)
            x = norm(weights, f"{layer}.attn_norm", x, BERT_EPS)
            x = x + dense(weights, f"{layer}.ff_out", gelu_erf(dense(weights, f"{layer}.ff_in", x)))
            x = norm(weights, f"{layer}.ff_norm", x, BERT_EPS)
        rows.append(x)
    return floats(rows)


def gpt_layers(weights: Weights, x: Floats, visible: Sequence[list[int]], n_heads: int) -> Floats:
    """The pre-LN layers and the final norm, on one embedded row `[T, d]`."""
    for layer in layers(weights):
        normed = norm(weights, f"{layer}.attn_norm", x, GPT_EPS)
        x = x + _attend(weights, f"{layer}.attn", normed, visible, n_heads)
        normed = norm(weights, f"{layer}.ff_norm", x, GPT_EPS)
        x = x + dense(weights, f"{layer}.ff_out", gelu_tanh(dense(weights, f"{layer}.ff_in", normed)))
    return norm(weights, "final_norm", x, GPT_EPS)


def gpt_hidden(weights: Weights, ids: ArrayLike, *, n_heads: int) -> Floats:
    """`[B, T, d]` after the final norm. Position `t` attends to positions 0 to `t`."""
    rows = []
    for row in np.asarray(ids):
        visible = [list(range(t + 1)) for t in range(len(row))]
        x = embed(weights, "tok_emb", row) + embed(weights, "pos_emb", range(len(row)))
        rows.append(gpt_layers(weights, x, visible, n_heads))
    return floats(rows)


def gpt_logits(weights: Weights, ids: ArrayLike, *, n_heads: int) -> Floats:
    """Next-token logits `[B, T, vocab]` through the tied embedding."""
    return linear(gpt_hidden(weights, ids, n_heads=n_heads), weights["tok_emb.weight"])

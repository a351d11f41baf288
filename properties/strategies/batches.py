"""Masks, and the batches of hidden states, ids, labels and rewards that go with them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from numpy.typing import ArrayLike
from torch import Tensor

from headcheck.properties.strategies.values import Bools, Ints, normal, seeds

LAYOUTS = ("right", "left", "gaps")
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
FILLS = (None, 6e4, math.nan, math.inf, -math.inf)  # 6e4 is huge, and finite even in float16


class HiddenBatch(NamedTuple):
    h: Tensor  # [B, T, d]
    mask: Any  # [B, T], of booleans: a tensor or an array


class LabelledBatch(NamedTuple):
    h: Tensor  # [B, T, d]
    mask: Any  # [B, T]
    labels: Any  # [B], or [B, T]
    n_classes: int


class TokenBatch(NamedTuple):
    ids: Ints  # [B, T]
    token_type_ids: Ints
    mask: Bools


class RewardPairs(NamedTuple):
    chosen: Tensor  # [B]
    rejected: Tensor


@st.composite
def masks(draw: st.DrawFn, layouts: Sequence[str] = LAYOUTS, max_rows: int = 4, max_len: int = 6) -> Bools:
    """`[B, T]`, each row with one to `T` real tokens, padded on the right, on the left or anywhere."""
    if not layouts or not set(layouts) <= set(LAYOUTS):
        raise ValueError(f"layouts must be some of {LAYOUTS}, not {layouts!r}")
    layout = draw(st.sampled_from(layouts))
    length = draw(st.integers(1, max_len))
    rows = st.integers(1, 2**length - 1 if layout == "gaps" else length)
    drawn = draw(st.lists(rows, min_size=1, max_size=max_rows))
    if layout == "gaps":
        return np.array([[bits >> t & 1 for t in range(length)] for bits in drawn], dtype=np.bool_)
    mask = np.arange(length) < np.array(drawn)[:, None]
    return mask if layout == "right" else mask[:, ::-1].copy()


def hidden_batch(
    mask: ArrayLike,
    dtype: torch.dtype = torch.float32,
    fill: float | None = None,
    d_model: int = 2,
    seed: int = 0,
) -> HiddenBatch:
    """Seeded states for one mask, with `fill` in the padding; `None` leaves ordinary values there."""
    real = np.array(mask, dtype=np.bool_)
    h = normal(seed, *real.shape, d_model)
    if fill is not None:
        h[~real] = fill
    return HiddenBatch(torch.tensor(h, dtype=dtype), real)


def hidden_batches(
    layouts: Sequence[str] = LAYOUTS,
    dtypes: Sequence[torch.dtype] = DTYPES,
    fills: Sequence[float | None] = FILLS,
    width: int | None = None,
    tensors: bool = True,
) -> st.SearchStrategy[HiddenBatch]:
    """Hidden states in any of `dtypes`, with any of `fills` in the padding. `width` is 1 to 4 unless given.

    The mask is a tensor, or without `tensors` a NumPy array.
    """
    widths = st.integers(1, 4) if width is None else st.just(width)
    choices = st.sampled_from(dtypes), st.sampled_from(fills), widths, seeds()
    batches = st.builds(hidden_batch, masks(layouts), *choices)
    return batches.map(lambda batch: batch._replace(mask=torch.tensor(batch.mask))) if tensors else batches


@st.composite
def labelled_batches(
    draw: st.DrawFn,
    layouts: Sequence[str] = LAYOUTS,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64),
    per_token: bool = False,
    width: int | None = None,
    tensors: bool = True,
) -> LabelledBatch:
    """Finite states and labels of two to five classes. Per token, some are -100, and padding has labels."""
    h, mask = draw(hidden_batches(layouts, dtypes, [None], width, tensors=False))
    n_classes = draw(st.integers(2, 5))
    rng = np.random.default_rng(draw(seeds()))
    labels = rng.integers(n_classes, size=mask.shape if per_token else mask.shape[:1])
    if per_token:
        labels[rng.random(mask.shape) < draw(st.sampled_from([0.0, 0.3, 0.6, 1.0]))] = -100
    if tensors:
        return LabelledBatch(h, torch.tensor(mask), torch.tensor(labels), n_classes)
    return LabelledBatch(h, mask, labels, n_classes)


@st.composite
def token_batches(
    draw: st.DrawFn, vocab: int = 11, layouts: Sequence[str] = ("right",), max_len: int = 6
) -> TokenBatch:
    """Ids and two token types. Any id of the vocabulary may pad, and 0 may be real."""
    mask = draw(masks(layouts, max_len=max_len))
    rng = np.random.default_rng(draw(seeds()))
    return TokenBatch(rng.integers(vocab, size=mask.shape), rng.integers(2, size=mask.shape), mask)


@st.composite
def reward_pairs(
    draw: st.DrawFn,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64),
    scales: Sequence[float] = (1.0, 30.0, 1e4),
) -> RewardPairs:
    """One to six pairs of normal rewards times one of `scales`, so that margins pass ±1e4."""
    rewards = normal(draw(seeds()), 2, draw(st.integers(1, 6))) * draw(st.sampled_from(scales))
    chosen, rejected = torch.tensor(rewards.round(2), dtype=draw(st.sampled_from(dtypes)))
    return RewardPairs(chosen, rejected)


def batch_splits(max_rows: int = 9) -> st.SearchStrategy[tuple[int, int]]:
    """A row count and a batch size: even splits, short last batches, and batches larger than the data."""
    return st.tuples(st.integers(1, max_rows), st.integers(1, max_rows + 1))

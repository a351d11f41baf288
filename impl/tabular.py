"""Prediction heads for in-context learning on tables: hidden states in, a distribution or a point out.

Shapes: B tasks, each with Nc labelled context rows and Nq query rows; d hidden units, C classes. `[...]` is
any leading shape, such as `[B, Nq]`. Input tensors are never changed. `context_mask` is bool or
0/1, `[B, Nc]`, and true for a real row; `None` means all real. `rng` is a `PCG32`, an int seed for one, or
`None` for a fixed default; equal seeds give equal initial weights. "Refuses" means raises `ValueError`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcheck.impl import (
    PCG32,
    InContextConfig,
    InContextEncoder,
    Tasks,
    ece,
    sample_classification,
    sample_regression,
)
from headcheck.impl.arrays import as_bool, as_int64, as_tensor
from headcheck.impl.layers import new_linear
from headcheck.impl.rng import Rng, as_rng

__all__ = [
    "MAX_BUCKETS",
    "MAX_CLASSES",
    "MIN_PROB",
    "PCG32",
    "TEMPERATURES",
    "BarHead",
    "InContextConfig",
    "InContextEncoder",
    "LinearClassificationHead",
    "Normalized",
    "QuantileHead",
    "Readout",
    "RetrievalClassificationHead",
    "ScalarHead",
    "Tasks",
    "class_nll",
    "coverage",
    "crossing_rate",
    "ece",
    "fit_temperature",
    "interval_width",
    "normalize_targets",
    "pinball_loss",
    "sample_classification",
    "sample_regression",
]

MAX_CLASSES = 160
MAX_BUCKETS = 5000
MIN_PROB = 1e-6
TEMPERATURES = (0.05, 20.0)


def _positive(**sizes: int) -> None:
    if min(sizes.values()) < 1:
        raise ValueError(f"sizes must be at least 1, not {sizes}")


def _from_two_to(most: int, name: str, count: int) -> None:
    if not 2 <= count <= most:
        raise ValueError(f"{name} must be from 2 to {most}, not {count}")


def _has_shape(shape: torch.Size, name: str, values: Tensor) -> None:
    """Broadcasting would pair `[n]` with `[n, 1]` in n² ways, and say nothing."""
    if values.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, not {list(values.shape)}")


def _real_rows(context_mask: Tensor | None, context_y: Tensor) -> Tensor:
    """The mask as bool `[B, Nc]`."""
    real = as_bool(torch.ones_like(context_y) if context_mask is None else context_mask)
    _has_shape(context_y.shape, "context_mask", real)
    if not real.any(dim=1).all():
        raise ValueError("every task needs at least one real context row")
    return real


# Classification


def _class_ids(labels: Tensor, n_classes: int) -> Tensor:
    if labels.min() < 0 or labels.max() >= n_classes:
        raise ValueError(f"labels must be from 0 to {n_classes - 1}")
    return as_int64(labels)


class Readout(NamedTuple):
    """What retrieval gives: `logits` and `probs`, `[B, Nq, C]`, and `read_weights`, `[B, Nq, Nc]`."""

    logits: Tensor
    probs: Tensor
    read_weights: Tensor


class RetrievalClassificationHead(nn.Module):
    """Each query attends to its task's context rows, and reads their labels.

    Attributes: `n_heads`, `head_dim`, and `q_proj` and `k_proj`, each a `Linear(d_model, n_heads * head_dim)`
    without bias, whose outputs are the heads one after another. `n_heads=1` is the single-head form, a
    simplification. Neither size limits the number of classes. Refuses a size below 1.
    """

    def __init__(self, d_model: int, n_heads: int = 6, head_dim: int = 64, rng: Rng = None) -> None:
        super().__init__()
        _positive(d_model=d_model, n_heads=n_heads, head_dim=head_dim)
        rng = as_rng(rng)
        self.n_heads = n_heads
        self.head_dim = head_dim
        self.q_proj = new_linear(d_model, n_heads * head_dim, rng, bias=False)
        self.k_proj = new_linear(d_model, n_heads * head_dim, rng, bias=False)

    def forward(
        self,
        query_hidden: Tensor,
        context_hidden: Tensor,
        context_labels: Tensor,
        n_classes: int,
        context_mask: Tensor | None = None,
    ) -> Readout:
        """Classify queries `[B, Nq, d]` from a context `[B, Nc, d]` with labels `[B, Nc]`.

        `read_weights` is the heads' mean scaled dot-product attention to the real context rows. `probs` is
        the weight on each class's rows, and `logits` its log, once clipped to `[MIN_PROB, 1]`. Whatever
        stands in a masked row, NaN or a label of no class included, has no effect on a result or a gradient.

        Refuses `n_classes` outside 2 to `MAX_CLASSES`, a real row's label outside the classes, labels or a
        mask of another shape, and a task with no real row.
        """
        _from_two_to(MAX_CLASSES, "n_classes", n_classes)
        if query_hidden.ndim != 3 or context_hidden.ndim != 3 or len(query_hidden) != len(context_hidden):
            raise ValueError("query_hidden and context_hidden must be [B, Nq, d] and [B, Nc, d]")
        _has_shape(context_hidden.shape[:2], "context_labels", context_labels)
        real = _real_rows(context_mask, context_labels)
        # Select, don't multiply, and before the projection: NaN * 0 is NaN, in a gradient too.
        context = torch.where(real[:, :, None], context_hidden, 0)
        labels = _class_ids(context_labels.masked_fill(~real, 0), n_classes)

        q = self.q_proj(query_hidden).unflatten(2, (self.n_heads, self.head_dim))  # [B, Nq, H, Dh]
        k = self.k_proj(context).unflatten(2, (self.n_heads, self.head_dim))  # [B, Nc, H, Dh]
        scores = torch.einsum("bqhd,bnhd->hqbn", q, k) / math.sqrt(self.head_dim)  # [H, Nq, B, Nc]
        attention = scores.masked_fill(~real, -math.inf).softmax(dim=3)
        read_weights = attention.mean(dim=0).transpose(0, 1)  # [B, Nq, Nc]
        probs = read_weights @ F.one_hot(labels, n_classes).to(read_weights.dtype)  # [B, Nq, C]
        return Readout(probs.clamp(MIN_PROB, 1).log(), probs, read_weights)


class LinearClassificationHead(nn.Module):
    """The control, which ties each class to a fixed output and reads no context.

    Attribute: `classifier`, a `Linear(d_model, MAX_CLASSES)` with bias. Refuses `d_model < 1`.
    """

    def __init__(self, d_model: int, rng: Rng = None) -> None:
        super().__init__()
        _positive(d_model=d_model)
        self.classifier = new_linear(d_model, MAX_CLASSES, as_rng(rng))

    def forward(self, query_hidden: Tensor, n_classes: int) -> Tensor:
        """The first `n_classes` outputs, as logits `[..., C]`. Refuses a count outside 2 to `MAX_CLASSES`."""
        _from_two_to(MAX_CLASSES, "n_classes", n_classes)
        logits: Tensor = self.classifier(query_hidden)
        return logits[..., :n_classes]


def _at_label(values: Tensor, labels: Tensor) -> Tensor:
    """Of each row of `values`, `[..., C]`, the entry that its label names: `[..., 1]`."""
    _has_shape(values.shape[:-1], "labels", labels)
    return values.gather(-1, _class_ids(labels, values.shape[-1])[..., None])


def class_nll(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy of logits `[..., C]` against labels `[...]`.

    Refuses labels of another shape, or outside the classes.
    """
    return -_at_label(logits.log_softmax(dim=-1), labels).mean()


def fit_temperature(held_out: Sequence[tuple[Tensor, Tensor]]) -> float:
    """The `T` within `TEMPERATURES` that gives `logits / T` the least mean cross-entropy over all queries.

    `held_out` has finite logits `[..., C]` and labels `[...]` for each calibration task; their sizes may
    differ. Refuses an empty list, and what `class_nll` refuses.
    """
    if not held_out or not all(logits.isfinite().all() for logits, _ in held_out):
        raise ValueError("need at least one held-out task, and finite logits")
    tasks = [logits.double() - _at_label(logits, y) for logits, y in held_out]

    # The loss is convex in 1 / T, and its slope there is the expected lead over the true class's logit.
    low, high = TEMPERATURES
    while (middle := (low + high) / 2) not in (low, high):
        slope = sum(((lead / middle).softmax(dim=-1) * lead).sum() for lead in tasks)
        low, high = (middle, high) if slope > 0 else (low, middle)
    return middle


# Regression


class Normalized(NamedTuple):
    """Targets as `(y - mean) / std`: `context`, `[B, Nc]`, and `query`, `[B, Nq]`. The rest are `[B, 1]`."""

    context: Tensor
    query: Tensor
    mean: Tensor
    std: Tensor


def normalize_targets(context_y: Tensor, query_y: Tensor, context_mask: Tensor | None = None) -> Normalized:
    """Standardise each task by the mean and population deviation of its real context targets alone.

    Where those are all equal, `std` is 1. A masked target has no effect, and comes back as 0.
    Refuses a mask of another shape, and a task with no real row.
    """
    if context_y.ndim != 2 or query_y.shape[:-1] != (len(context_y),):
        raise ValueError("context_y and query_y must be [B, Nc] and [B, Nq]")
    real = _real_rows(context_mask, context_y)
    if not context_y[real].isfinite().all():
        raise ValueError("real context targets must be finite")

    def average(x: Tensor) -> Tensor:
        return x.masked_fill(~real, math.nan).nanmean(dim=1, keepdim=True)

    # Measured from one of them, equal targets have exactly their own value as mean, and no deviation.
    origin = context_y.masked_fill(~real, -math.inf).amax(dim=1, keepdim=True)
    mean = origin + average(context_y - origin)
    variance = average((context_y - mean) ** 2)
    std = variance.masked_fill(variance == 0, 1).sqrt()  # the root of 0 has no gradient
    return Normalized(((context_y - mean) / std).masked_fill(~real, 0), (query_y - mean) / std, mean, std)


def _mlp(d_model: int, outputs: int, rng: Rng) -> nn.Sequential:
    _positive(d_model=d_model)
    rng = as_rng(rng)
    return nn.Sequential(
        new_linear(d_model, 2 * d_model, rng), nn.GELU(), new_linear(2 * d_model, outputs, rng)
    )


def _check_levels(levels: Sequence[float]) -> None:
    if not len(levels) or not all(0 < level < 1 for level in levels):
        raise ValueError(f"need one or more levels, each strictly between 0 and 1, not {levels}")


class ScalarHead(nn.Module):
    """One number for each query.

    Attribute: `mlp`, a `Sequential` of `Linear(d_model, 2 * d_model)`, `GELU` and `Linear(2 * d_model, 1)`.
    Refuses `d_model < 1`.
    """

    def __init__(self, d_model: int, rng: Rng = None) -> None:
        super().__init__()
        self.mlp = _mlp(d_model, 1, rng)

    def forward(self, query_hidden: Tensor) -> Tensor:
        """Predictions `[...]` from hidden states `[..., d]`."""
        outputs: Tensor = self.mlp(query_hidden)
        return outputs.squeeze(-1)

    def loss(self, predictions: Tensor, y: Tensor) -> Tensor:
        """The mean squared error. Refuses `y` of another shape."""
        _has_shape(predictions.shape, "y", y)
        return F.mse_loss(predictions, y)


class BarHead(nn.Module):
    """A histogram for each query: a mass for each of K buckets, spread evenly between its borders.

    Attributes: `mlp`, as `ScalarHead`'s with K outputs, and `borders`, `[K + 1]`, a buffer that is saved in
    the state dict and changes only when one is loaded. Refuses `d_model < 1`, borders that are not finite and
    strictly increasing, and K outside 2 to `MAX_BUCKETS`.
    """

    borders: Tensor

    def __init__(self, d_model: int, borders: Tensor | Sequence[float], rng: Rng = None) -> None:
        super().__init__()
        borders = as_tensor(borders).detach().float().clone()
        if borders.ndim != 1 or not borders.isfinite().all() or (borders.diff() <= 0).any():
            raise ValueError("borders must be [K + 1], finite, and strictly increasing in float32")
        _from_two_to(MAX_BUCKETS, "the number of buckets", len(borders) - 1)
        self.mlp = _mlp(d_model, len(borders) - 1, rng)
        self.register_buffer("borders", borders)

    def forward(self, query_hidden: Tensor) -> Tensor:
        """Logits `[..., K]`, whose softmax is the buckets' masses, from hidden states `[..., d]`."""
        logits: Tensor = self.mlp(query_hidden)
        return logits

    def bucket(self, y: Tensor) -> Tensor:
        """The bucket of each target, as int64. A bucket holds its left border, and not its right one.

        A target beyond either end, or on the last border, goes to the bucket at that end. Refuses NaN.
        """
        if y.isnan().any():
            raise ValueError("a target of NaN is in no bucket")
        return torch.bucketize(y.contiguous(), self.borders[1:-1], right=True)

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """The mean of minus the log of the mass in the target's bucket. Refuses `y` that is not `[...]`."""
        return class_nll(logits, self.bucket(y))

    def mean(self, logits: Tensor) -> Tensor:
        """The mean of each distribution, `[...]`."""
        return logits.softmax(dim=-1) @ (self.borders[:-1] + self.borders[1:]) / 2

    def quantiles(self, logits: Tensor, levels: Sequence[float]) -> Tensor:
        """For each level, in the order given, the least value at which the CDF reaches it: `[..., L]`.

        Refuses no levels, and a level that is not strictly between 0 and 1.
        """
        _check_levels(levels)
        running = F.pad(logits.double().softmax(dim=-1).cumsum(dim=-1), (1, 0))  # at each border
        cdf = running / running[..., -1:]  # ends at exactly 1, so every level is reached
        taus = cdf.new_tensor(levels).repeat(*cdf.shape[:-1], 1)  # [..., L]
        right = torch.searchsorted(cdf, taus)  # the first border at which it is
        below, above = cdf.gather(-1, right - 1), cdf.gather(-1, right)
        share = (taus - below) / (above - below)
        return torch.lerp(self.borders[right - 1], self.borders[right], share.to(logits.dtype))


def pinball_loss(quantiles: Tensor, y: Tensor, levels: Sequence[float]) -> Tensor:
    """The mean, over queries and levels, of the pinball loss of quantiles `[..., L]` against `y`, `[...]`.

    At level τ, a target costs τ for each unit above the quantile and 1 - τ for each unit below it.
    Refuses shapes that do not match, no levels, and a level that is not strictly between 0 and 1.
    """
    _check_levels(levels)
    taus = quantiles.new_tensor(levels)
    _has_shape(y.shape + taus.shape, "quantiles", quantiles)
    excess = y[..., None] - quantiles
    return (taus * excess.relu() + (1 - taus) * (-excess).relu()).mean()


class QuantileHead(nn.Module):
    """One output for each level. Nothing orders the outputs, so they can cross.

    Attributes: `levels`, a tuple, and `mlp`, as `ScalarHead`'s with L outputs. Refuses `d_model < 1`, no
    levels, and levels that are not strictly increasing and strictly between 0 and 1.
    """

    def __init__(self, d_model: int, levels: Sequence[float] = (0.05, 0.5, 0.95), rng: Rng = None) -> None:
        super().__init__()
        _check_levels(levels)
        if list(levels) != sorted(set(levels)):
            raise ValueError(f"levels must be strictly increasing, not {levels}")
        self.levels = tuple(levels)
        self.mlp = _mlp(d_model, len(levels), rng)

    def forward(self, query_hidden: Tensor) -> Tensor:
        """Quantiles `[..., L]`, not sorted, from hidden states `[..., d]`."""
        quantiles: Tensor = self.mlp(query_hidden)
        return quantiles

    def loss(self, quantiles: Tensor, y: Tensor) -> Tensor:
        """The pinball loss at this head's levels."""
        return pinball_loss(quantiles, y, self.levels)


# Intervals


def crossing_rate(quantiles: Tensor) -> float:
    """The share of queries whose quantiles, `[..., L]` by rising level, fall anywhere. A tie is no fall."""
    return (quantiles.diff() < 0).any(dim=-1).double().mean().item()


def coverage(lower: Tensor, upper: Tensor, y: Tensor) -> float:
    """The share of targets from `lower` to `upper`, both ends included. Refuses unequal shapes."""
    _has_shape(y.shape, "lower", lower)
    _has_shape(y.shape, "upper", upper)
    return ((lower <= y) & (y <= upper)).double().mean().item()


def interval_width(lower: Tensor, upper: Tensor) -> float:
    """The mean width. A crossed interval is empty, and has width 0. Refuses unequal shapes."""
    _has_shape(lower.shape, "upper", upper)
    return (upper - lower).relu().mean().item()

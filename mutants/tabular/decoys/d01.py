"""A correct `tabular` that loops where the reference broadcasts.

How it differs: normal weights and biases from a torch generator, and a passed generator is not advanced;
masked rows are dropped, task by task; the temperature comes from a grid, and is 1 where any would do; the
pinball loss has another slope at a tie; `QuantileHead` saves a buffer; the measures are float32 means; errors
are bare `ValueError`s, and what the contract does not refuse is not checked.
"""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headcheck.impl import PCG32

MAX_CLASSES, MAX_BUCKETS = 160, 5000
MIN_PROB, TEMPERATURES = 1e-6, (0.05, 20.0)

Seed = PCG32 | int | None
Module = TypeVar("Module", bound=nn.Module)


class Readout(NamedTuple):
    logits: Tensor
    probs: Tensor
    read_weights: Tensor


class Normalized(NamedTuple):
    context: Tensor
    query: Tensor
    mean: Tensor
    std: Tensor


def need(*conditions: object) -> None:
    if not all(conditions):
        raise ValueError


def seeded(module: Module, rng: Seed) -> Module:
    source = copy.copy(rng) if isinstance(rng, PCG32) else PCG32(2024 if rng is None else rng)
    generator = torch.Generator().manual_seed(source.next_u32())
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.05, generator=generator)
    return module


def kept(mask: Tensor | None, shape: torch.Size) -> list[Tensor]:
    """Each task's real row numbers."""
    mask = torch.ones(shape) if mask is None else mask
    need(mask.shape == shape)
    numbers = [row.nonzero()[:, 0] for row in mask]
    need(*map(len, numbers))
    return numbers


class RetrievalClassificationHead(nn.Module):
    def __init__(self, d_model: int, n_heads: int = 6, head_dim: int = 64, rng: Seed = None) -> None:
        need(d_model > 0, n_heads > 0, head_dim > 0)
        super().__init__()
        self.k_proj, self.q_proj = (nn.Linear(d_model, head_dim * n_heads, bias=False) for _ in "kq")
        self.head_dim, self.n_heads = head_dim, n_heads
        seeded(self, rng)

    def forward(
        self,
        query_hidden: Tensor,
        context_hidden: Tensor,
        context_labels: Tensor,
        n_classes: int,
        context_mask: Tensor | None = None,
    ) -> Readout:
        need(1 < n_classes <= MAX_CLASSES, context_labels.shape == context_hidden.shape[:-1])
        votes, reads = [], []
        for task, real in enumerate(kept(context_mask, context_labels.shape)):
            labels = context_labels[task, real]
            need(set(labels.tolist()) <= set(range(n_classes)))
            queries = self.q_proj(query_hidden[task]).chunk(self.n_heads, 1)
            keys = self.k_proj(context_hidden[task, real]).chunk(self.n_heads, 1)
            heads = [F.softmax(q * self.head_dim**-0.5 @ k.T, 1) for q, k in zip(queries, keys, strict=True)]
            share = torch.stack(heads).sum(0) / self.n_heads
            votes.append(share.new_zeros(len(share), n_classes).index_add(1, labels, share))
            reads.append(share.new_zeros(len(share), context_labels.shape[1]).index_add(1, real, share))
        probs = torch.stack(votes)
        return Readout(torch.log(torch.clip(probs, MIN_PROB, 1.0)), probs, torch.stack(reads))


class LinearClassificationHead(nn.Module):
    def __init__(self, d_model: int, rng: Seed = None) -> None:
        need(d_model > 0)
        super().__init__()
        self.classifier = seeded(nn.Linear(d_model, MAX_CLASSES), rng)

    def forward(self, query_hidden: Tensor, n_classes: int) -> Tensor:
        need(1 < n_classes <= MAX_CLASSES)
        return F.linear(query_hidden, self.classifier.weight[:n_classes], self.classifier.bias[:n_classes])


def class_nll(logits: Tensor, labels: Tensor) -> Tensor:
    need(labels.shape == logits.shape[:-1], (labels >= 0).all(), (labels < logits.size(-1)).all())
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


@torch.no_grad()
def fit_temperature(held_out: Sequence[tuple[Tensor, Tensor]]) -> float:
    need(held_out)

    def total(t: float) -> float:
        return sum(class_nll(logits.double() / t, y).item() * y.numel() for logits, y in held_out)

    best = 1.0
    for level in range(12):
        grid = [best * 20 ** (step / 3 ** (level + 1)) for step in (0, -1, 1, -2, 2, -3, 3)]
        best = min((min(max(t, TEMPERATURES[0]), TEMPERATURES[1]) for t in grid), key=total)
    return best


def normalize_targets(context_y: Tensor, query_y: Tensor, context_mask: Tensor | None = None) -> Normalized:
    context, mean, std = torch.zeros_like(context_y), *context_y.new_ones(2, len(context_y), 1)
    for task, real in enumerate(kept(context_mask, context_y.shape)):
        y = context_y[task, real]
        mean[task] = y.mean()
        if y.min() < y.max():
            std[task] = y.std(correction=0)
        context[task, real] = (y - mean[task]) / std[task]
    return Normalized(context, query_y.sub(mean).div(std), mean, std)


class Regressor(nn.Module):
    def __init__(self, d_model: int, outputs: int, rng: Seed) -> None:
        need(d_model > 0)
        super().__init__()
        layers = nn.Linear(d_model, d_model * 2), nn.GELU(), nn.Linear(d_model * 2, outputs)
        self.mlp = seeded(nn.Sequential(*layers), rng)

    def forward(self, query_hidden: Tensor) -> Tensor:
        return torch.as_tensor(self.mlp(query_hidden))


class ScalarHead(Regressor):
    def __init__(self, d_model: int, rng: Seed = None) -> None:
        super().__init__(d_model, 1, rng)

    def forward(self, query_hidden: Tensor) -> Tensor:
        return super().forward(query_hidden)[..., 0]

    def loss(self, predictions: Tensor, y: Tensor) -> Tensor:
        need(y.shape == predictions.shape)
        return (y - predictions).square().sum() / y.numel()


class BarHead(Regressor):
    borders: Tensor

    def __init__(self, d_model: int, borders: Tensor | Sequence[float], rng: Seed = None) -> None:
        edges = borders.tolist() if isinstance(borders, Tensor) else borders
        need(2 < len(edges) <= MAX_BUCKETS + 1, *(a < b for a, b in pairwise([-math.inf, *edges, math.inf])))
        super().__init__(d_model, len(edges) - 1, rng)
        self.register_buffer("borders", torch.tensor(edges))

    def bucket(self, y: Tensor) -> Tensor:
        need((y == y).all())
        return ((y.unsqueeze(-1) >= self.borders).sum(-1) - 1).clamp(0, len(self.borders) - 2)

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return class_nll(logits=logits, labels=self.bucket(y))

    def mean(self, logits: Tensor) -> Tensor:
        return (F.softmax(logits, -1) * (self.borders[1:] - self.borders.diff() / 2)).sum(-1)

    @torch.no_grad()
    def quantiles(self, logits: Tensor, levels: Sequence[float]) -> Tensor:
        need(levels, *(0 < level < 1 for level in levels))
        mass = F.log_softmax(logits, -1).exp()
        before = F.pad(mass.cumsum(-1), (1, -1))
        # A quantile is the first border, plus the part of each bucket that lies below it.
        parts = [((level - before) / mass).nan_to_num(0).clamp(0, 1) for level in levels]
        return self.borders[0] + torch.stack(parts, -2) @ self.borders.diff()


def pinball_loss(quantiles: Tensor, y: Tensor, levels: Sequence[float]) -> Tensor:
    need(levels, quantiles.shape == (*y.shape, len(levels)), *(0 < level < 1 for level in levels))
    errors = zip(levels, (y - q for q in quantiles.unbind(-1)), strict=True)
    return torch.stack([torch.maximum(level * e, (level - 1) * e).mean() for level, e in errors]).mean()


class QuantileHead(Regressor):
    def __init__(self, d_model: int, levels: Sequence[float] = (0.05, 0.5, 0.95), rng: Seed = None) -> None:
        need(levels, *(a < b for a, b in pairwise([0, *levels, 1])))
        super().__init__(d_model, len(levels), rng)
        self.levels = (*levels,)
        self.register_buffer("trained_for", torch.tensor(self.levels))

    def loss(self, quantiles: Tensor, y: Tensor) -> Tensor:
        return pinball_loss(quantiles, y, levels=self.levels)


def crossing_rate(quantiles: Tensor) -> float:
    return float((quantiles != quantiles.cummax(-1).values).any(-1).float().mean())


def coverage(lower: Tensor, upper: Tensor, y: Tensor) -> float:
    need(lower.shape == upper.shape == y.shape)
    return 1 - float(((y < lower) | (y > upper)).float().mean())


def interval_width(lower: Tensor, upper: Tensor) -> float:
    need(lower.shape == upper.shape)
    return (torch.maximum(lower, upper) - lower).float().mean().item()

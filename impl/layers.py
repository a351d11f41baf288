"""Layers whose initial weights come from a PCG32, and never from torch's global generator."""

import torch
from torch import Tensor, nn

from headcheck.impl.rng import PCG32

EMBEDDING_BOUND = 0.035  # a standard deviation of 0.02, as in BERT and GPT-2


def _uniform(rows: int, columns: int, bound: float, rng: PCG32) -> Tensor:
    generator = torch.Generator().manual_seed(rng.next_u32())
    return torch.empty(rows, columns).uniform_(-bound, bound, generator=generator)


def new_linear(d_in: int, d_out: int, rng: PCG32, bias: bool = True) -> nn.Linear:
    """Weights uniform within `1 / sqrt(d_in)`, and a zero bias."""
    layer = nn.Linear(d_in, d_out, bias=False, device="meta")  # no storage, so torch draws nothing
    layer.weight = nn.Parameter(_uniform(d_out, d_in, d_in**-0.5, rng))
    if bias:
        layer.bias = nn.Parameter(torch.zeros(d_out))
    return layer


def new_embedding(count: int, d: int, rng: PCG32) -> nn.Embedding:
    """`count` small vectors. No row is reserved for padding."""
    return nn.Embedding(count, d, _weight=_uniform(count, d, EMBEDDING_BOUND, rng))

"""Multi-head self-attention, shared by the encoder and the decoder."""

import torch.nn.functional as F
from torch import Tensor, nn

from headcheck.impl.layers import new_linear
from headcheck.impl.rng import PCG32


class SelfAttention(nn.Module):
    """The four projections are separate Linears, so that LoRA can pick them by name."""

    def __init__(self, d_model: int, n_heads: int, rng: PCG32, dropout: float = 0.0) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.dropout = dropout
        self.q_proj = new_linear(d_model, d_model, rng)
        self.k_proj = new_linear(d_model, d_model, rng)
        self.v_proj = new_linear(d_model, d_model, rng)
        self.out_proj = new_linear(d_model, d_model, rng)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        """`visible` is true where a query may read a key, and broadcasts to `[B, heads, T, T]`."""
        q, k, v = (
            proj(x).unflatten(2, (self.n_heads, -1)).transpose(1, 2)  # [B, heads, T, d / heads]
            for proj in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, visible, self.dropout if self.training else 0.0)
        out: Tensor = self.out_proj(mixed.transpose(1, 2).flatten(2))  # [B, T, d]
        return out

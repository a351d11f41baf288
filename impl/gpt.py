"""GPT-2: pre-LN layers, tanh GELU, learned positions and an output tied to the token embedding."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcheck.impl.arrays import Array
from headcheck.impl.attention import SelfAttention
from headcheck.impl.layers import new_embedding, new_linear
from headcheck.impl.rng import PCG32, Rng, as_rng
from headcheck.impl.sizes import check_sizes, checked_ids


@dataclass
class GPTConfig:
    vocab: int
    n_ctx: int
    d_model: int
    n_heads: int
    n_layers: int
    d_ff: int

    def __post_init__(self) -> None:
        check_sizes(**vars(self))


class GPTLayer(nn.Module):
    def __init__(self, config: GPTConfig, rng: PCG32) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm(config.d_model)  # torch's eps, 1e-5, is GPT-2's
        self.attn = SelfAttention(config.d_model, config.n_heads, rng)
        self.ff_norm = nn.LayerNorm(config.d_model)
        self.ff_in = new_linear(config.d_model, config.d_ff, rng)
        self.ff_out = new_linear(config.d_ff, config.d_model, rng)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x), visible)
        out: Tensor = x + self.ff_out(F.gelu(self.ff_in(self.ff_norm(x)), approximate="tanh"))
        return out


class GPT(nn.Module):
    """Position `t` attends to positions 0 to `t`, so right padding needs no mask."""

    def __init__(self, config: GPTConfig, rng: Rng = None) -> None:
        super().__init__()
        rng = as_rng(rng)
        self.config = config
        self.tok_emb = new_embedding(config.vocab, config.d_model, rng)
        self.pos_emb = new_embedding(config.n_ctx, config.d_model, rng)
        self.layers = nn.ModuleList(GPTLayer(config, rng) for _ in range(config.n_layers))
        self.final_norm = nn.LayerNorm(config.d_model)

    def hidden(self, ids: Array) -> Tensor:
        """Hidden states `[B, T, d]`, after the final norm."""
        ids = checked_ids("ids", ids, self.config.vocab, self.config.n_ctx)
        T = ids.shape[1]
        causal = ids.new_ones(T, T, dtype=torch.bool).tril()
        x = self.tok_emb(ids) + self.pos_emb.weight[:T]
        for layer in self.layers:
            x = layer(x, causal)
        h: Tensor = self.final_norm(x)
        return h

    def forward(self, ids: Array) -> Tensor:
        """Next-token logits `[B, T, vocab]`."""
        return F.linear(self.hidden(ids), self.tok_emb.weight)

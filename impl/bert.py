"""BERT without its pooler: post-LN layers, erf GELU, learned positions and two token types."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcheck.impl.arrays import Array, as_bool
from headcheck.impl.attention import SelfAttention
from headcheck.impl.layers import new_embedding, new_linear
from headcheck.impl.rng import PCG32, Rng, as_rng
from headcheck.impl.sizes import check_sizes, checked_ids

EPS = 1e-12
TOKEN_TYPES = 2


@dataclass
class BertConfig:
    vocab: int
    max_len: int
    d_model: int
    n_heads: int
    n_layers: int
    d_ff: int
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_sizes(**{name: size for name, size in vars(self).items() if name != "dropout"})


class BertLayer(nn.Module):
    def __init__(self, config: BertConfig, rng: PCG32) -> None:
        super().__init__()
        self.attn = SelfAttention(config.d_model, config.n_heads, rng, config.dropout)
        self.attn_norm = nn.LayerNorm(config.d_model, EPS)
        self.ff_in = new_linear(config.d_model, config.d_ff, rng)
        self.ff_out = new_linear(config.d_ff, config.d_model, rng)
        self.ff_norm = nn.LayerNorm(config.d_model, EPS)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        x = self.attn_norm(x + self.dropout(self.attn(x, visible)))
        out: Tensor = self.ff_norm(x + self.dropout(self.ff_out(F.gelu(self.ff_in(x)))))
        return out


class BertEncoder(nn.Module):
    """Every position attends to the real tokens of its row."""

    def __init__(self, config: BertConfig, rng: Rng = None) -> None:
        super().__init__()
        rng = as_rng(rng)
        self.config = config
        self.tok_emb = new_embedding(config.vocab, config.d_model, rng)
        self.pos_emb = new_embedding(config.max_len, config.d_model, rng)
        self.type_emb = new_embedding(TOKEN_TYPES, config.d_model, rng)
        self.emb_norm = nn.LayerNorm(config.d_model, EPS)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(BertLayer(config, rng) for _ in range(config.n_layers))

    def forward(
        self, ids: Array, token_type_ids: Array | None = None, attn_mask: Array | None = None
    ) -> Tensor:
        """Hidden states `[B, T, d]`. By default every token is real and of type 0."""
        ids = checked_ids("ids", ids, self.config.vocab, self.config.max_len)
        types = torch.zeros_like(ids) if token_type_ids is None else token_type_ids
        types = checked_ids("token_type_ids", types, TOKEN_TYPES, self.config.max_len)
        mask = as_bool(torch.ones_like(ids) if attn_mask is None else attn_mask)
        if not ids.shape == types.shape == mask.shape:
            raise ValueError(f"token_type_ids and attn_mask must have the shape of ids, {list(ids.shape)}")

        embedded = self.tok_emb(ids) + self.pos_emb.weight[: ids.shape[1]] + self.type_emb(types)
        x: Tensor = self.dropout(self.emb_norm(embedded))
        for layer in self.layers:
            x = layer(x, mask[:, None, None, :])  # the same keys for every head and query
        return x

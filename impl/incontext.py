"""A small in-context encoder for tables: every row is a token, and reads the labelled rows alone."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcheck.impl.arrays import Array, as_bool, as_int64, as_tensor
from headcheck.impl.gpt import GPTConfig, GPTLayer
from headcheck.impl.layers import new_linear
from headcheck.impl.rng import Rng, as_rng
from headcheck.impl.sizes import check_sizes


@dataclass
class InContextConfig:
    n_features: int
    d_model: int
    n_heads: int
    n_layers: int
    d_ff: int
    n_classes: int | None = None  # the most that a task may have; None for real-valued targets

    def __post_init__(self) -> None:
        check_sizes(**{name: size for name, size in vars(self).items() if size is not None})


class InContextEncoder(nn.Module):
    """Rows have no positions, so their order means nothing. No row reads a query or a masked row."""

    def __init__(self, config: InContextConfig, rng: Rng = None) -> None:
        super().__init__()
        rng = as_rng(rng)
        self.config = config
        self.x_proj = new_linear(config.n_features, config.d_model, rng)
        self.y_proj = new_linear(config.n_classes or 1, config.d_model, rng)
        widths = cast(GPTConfig, config)  # a layer reads only the fields that the two configs share
        self.layers = nn.ModuleList(GPTLayer(widths, rng) for _ in range(config.n_layers))
        self.final_norm = nn.LayerNorm(config.d_model)

    def _targets(self, y: Tensor) -> Tensor:
        """`[B, Nc, n_classes or 1]`."""
        n_classes = self.config.n_classes
        if n_classes and ((y < 0) | (y >= n_classes)).any():
            raise ValueError(f"context_y must be from 0 to {n_classes - 1}")
        return F.one_hot(as_int64(y), n_classes) if n_classes else y[..., None]

    def forward(
        self, context_x: Array, context_y: Array, query_x: Array, context_mask: Array | None = None
    ) -> tuple[Tensor, Tensor]:
        """Hidden states of the context `[B, Nc, d]` and of the queries `[B, Nq, d]`.

        `context_mask` is true for real rows. The others may hold anything, and are taken as zeros.
        """
        context, y, query = map(as_tensor, (context_x, context_y, query_x))
        real = as_bool(torch.ones_like(y) if context_mask is None else context_mask)
        n_features, dtype = self.config.n_features, self.x_proj.weight.dtype
        if any(x.shape[2:] != (n_features,) or len(x) != len(context) for x in (context, query)):
            raise ValueError(f"context_x must be [B, Nc, {n_features}] and query_x [B, Nq, {n_features}]")
        if not context.shape[:2] == y.shape == real.shape or not real.any(1).all():
            raise ValueError("context_y and context_mask must be [B, Nc], with a real row in every task")

        sizes = [context.shape[1], query.shape[1]]
        after = (0, sizes[1])  # the padding that makes room for the queries
        angles = self.x_proj(torch.cat([context.where(real[..., None], 0), query], 1).to(dtype))
        targets = self.y_proj(self._targets(y.where(real, 0)).to(dtype))
        x = angles.sin() + angles.cos() + F.pad(targets, (0, 0, *after))  # near rows start alike
        for layer in self.layers:
            x = layer(x, F.pad(real, after)[:, None, None])
        context_hidden, query_hidden = self.final_norm(x).split(sizes, 1)
        return context_hidden, query_hidden

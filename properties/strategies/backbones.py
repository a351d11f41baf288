"""Backbones with known hidden states, and weights that make a real backbone's faults visible."""

import zlib
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


class Call(NamedTuple):
    """What a backbone was given, and the modes that it ran in."""

    ids: Any
    token_type_ids: Any
    attn_mask: Any
    training: bool
    grad_enabled: bool


class _Fixed(nn.Module):
    def __init__(self, h: Tensor, trainable: bool = False) -> None:
        super().__init__()
        rows, length, width = h.shape
        self.states = nn.Parameter(h.detach().reshape(-1, width).clone(), requires_grad=trainable)
        self.ids = torch.arange(rows * length).reshape(rows, length)
        self.calls: list[Call] = []

    def _look_up(self, ids: Tensor, token_type_ids: Tensor | None, attn_mask: Tensor | None) -> Tensor:
        given = [x.clone() if isinstance(x, Tensor) else x for x in (ids, token_type_ids, attn_mask)]
        self.calls.append(Call(given[0], given[1], given[2], self.training, torch.is_grad_enabled()))
        return self.states[ids]


class FixedEncoder(_Fixed):
    """An encoder that gives `h` `[B, T, d]` for its own `.ids`, and those rows of `h` for some rows of them.

    `h` is kept as the parameter `.states` `[B * T, d]`, and each call is recorded in `.calls`.
    """

    def forward(
        self, ids: Tensor, token_type_ids: Tensor | None = None, attn_mask: Tensor | None = None
    ) -> Tensor:
        return self._look_up(ids, token_type_ids, attn_mask)


class FixedDecoder(_Fixed):
    """As `FixedEncoder`, through `hidden(ids)`. Like a language model's, its `forward` gives other values."""

    def hidden(self, ids: Tensor) -> Tensor:
        return self._look_up(ids, None, None)

    def forward(self, ids: Tensor, *ignored: object) -> Tensor:
        return 1.0 - self.states[ids]


def widen(model: Model, seed: int = 0, scale: float = 1.0) -> Model:
    """Give every parameter wide seeded values, in place, and return the model.

    At the usual initialisation attention is nearly uniform and the pad embedding may be zero, so a padding
    leak can hide under rounding error. Here embeddings are N(0, 1), the pad's too, matrices N(0, 1 / fan-in),
    biases N(0, 0.3²), all times `scale`, and LayerNorm gains lie around 1. A parameter's values follow
    from the seed and its name alone, whatever the model's own initialisation, order and other parts.
    """
    owned = [
        (f"{prefix}.{name}", module, parameter)
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
    ]
    for name, module, parameter in owned:
        if isinstance(module, _Fixed):
            continue  # its states are the test's input
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = scale * rng.normal(size=tuple(parameter.shape))
        if isinstance(module, nn.LayerNorm) and name.endswith(".weight"):
            values = 1.0 + 0.2 * values
        elif parameter.ndim < 2:
            values = 0.3 * values
        elif not isinstance(module, nn.Embedding):
            values = values / parameter.shape[-1] ** 0.5
        with torch.no_grad():
            parameter.copy_(torch.as_tensor(values))
    return model

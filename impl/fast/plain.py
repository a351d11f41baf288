"""The pools in plain torch, for every device, dtype and transform. Nothing here waits for a GPU."""

import torch
from torch import Tensor

BLOCKS = 8


def position(real: Tensor, how: str) -> Tensor:
    """Where "cls" or "last" reads, `[B]`. argmax finds the first of equal maxima."""
    rising = real.int() if how == "cls" else real.cumsum(dim=1)
    return rising.argmax(dim=1)


def _sum(h: Tensor, real: Tensor) -> Tensor:
    return torch.where(real[:, :, None], h, 0).sum(dim=1, dtype=torch.promote_types(h.dtype, torch.float32))


def pool(h: Tensor, real: Tensor, how: str) -> Tensor:
    if how != "mean":
        return h.gather(1, position(real, how)[:, None, None].expand(-1, 1, h.shape[2]))[:, 0]

    # Selecting copies, so take a few positions at a time. A compiler fuses the copy away by itself.
    blocks = 1 if torch.compiler.is_compiling() else BLOCKS
    total = sum(map(_sum, h.chunk(blocks, dim=1), real.chunk(blocks, dim=1)))
    return (total / real.sum(dim=1, keepdim=True)).to(h.dtype)


def gradient(upstream: Tensor, real: Tensor, how: str) -> Tensor:
    """The gradient of the states, from the result's as `[B, 1, d]`. It has a gradient of its own."""
    read = real if how == "mean" else torch.arange(real.shape[1]) == position(real, how)[:, None]
    read = read[:, :, None]
    count = read.sum(dim=1, keepdim=True, dtype=torch.promote_types(upstream.dtype, torch.float32))
    return torch.where(read, (upstream / count).to(upstream.dtype), 0)

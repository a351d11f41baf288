"""The pools in plain torch, for every device, dtype and transform. Nothing here waits for a GPU."""

import torch
from torch import Tensor


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def position(real: Tensor, how: str) -> Tensor:
    """Where "cls" or "last" reads, `[B]`. argmax finds the first of equal maxima."""
    rising = real.int() if how == "cls" else real.cumsum(dim=1)
    return rising.argmax(dim=1)


def pool(h: Tensor, real: Tensor, how: str) -> Tensor:
    if how != "mean":
        return h.gather(1, position(real, how)[:, None, None].expand(-1, 1, h.shape[2])).squeeze(1)
    total = torch.where(real[:, :, None], h, 0).sum(dim=1, dtype=_wide(h))
    return (total / real.sum(dim=1, keepdim=True)).to(h.dtype)


def gradient(upstream: Tensor, real: Tensor, how: str) -> Tensor:
    """The gradient of the states, from the result's. It has a gradient of its own."""
    if how != "mean":
        real = torch.arange(real.shape[1], device=real.device) == position(real, how)[:, None]
    share = upstream / real.sum(dim=1, keepdim=True, dtype=_wide(upstream))
    return torch.where(real[:, :, None], share.to(upstream.dtype)[:, None], 0)


def pool_packed(h: Tensor, offsets: Tensor, how: str) -> Tensor:
    if how != "mean":
        return h.index_select(0, offsets[:-1] if how == "cls" else offsets[1:] - 1)
    counts = offsets.diff()
    rows = torch.repeat_interleave(counts.long(), output_size=h.shape[0])
    total = h.new_zeros(counts.shape[0], h.shape[1], dtype=_wide(h)).index_add(0, rows, h.to(_wide(h)))
    return (total / counts[:, None]).to(h.dtype)


def packed_gradient(upstream: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """The gradient of the packed states, from their means'."""
    counts = offsets.diff()
    share = upstream.to(_wide(upstream)) / counts[:, None]
    return share.to(upstream.dtype).repeat_interleave(counts, dim=0, output_size=tokens)

"""What a mask and offsets may be, and the refusals that every path shares."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

NOT_BINARY = "attn_mask must be bool or 0/1"
EMPTY_ROW = "every row needs at least one real token"


def _as_tensor(values: Tensor | ArrayLike) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def beside(h: Tensor, attn_mask: Tensor | ArrayLike | None) -> Tensor:
    """The mask as a `[B, T]` tensor on `h`'s device. Its values are not looked at."""
    rows, length, _ = h.shape
    shape = rows, length
    if attn_mask is None:
        return h.new_ones(shape, dtype=torch.bool)
    mask = _as_tensor(attn_mask)
    if mask.shape != shape:
        raise ValueError(f"attn_mask must have shape {list(shape)}, not {list(mask.shape)}")
    return mask.to(h.device)


def as_bool(mask: Tensor, check: bool) -> Tensor:
    """The checks read values, so on a GPU they wait for it."""
    real = mask.bool()
    if check and real is not mask and (real != mask).any():
        raise ValueError(NOT_BINARY)
    if check and not real.any(dim=1).all():
        raise ValueError(EMPTY_ROW)
    return real


def offsets_beside(h: Tensor, offsets: Tensor | ArrayLike, check: bool) -> Tensor:
    """The offsets as a `[B + 1]` tensor on `h`'s device."""
    bounds = _as_tensor(offsets)
    if bounds.dtype not in (torch.int32, torch.int64) or bounds.ndim != 1 or not bounds.numel():
        raise ValueError(f"offsets must be int32 or int64, [B + 1], not {bounds.dtype} {list(bounds.shape)}")
    if check:
        values = bounds.tolist()
        if values[0] != 0 or values[-1] != h.shape[0] or values != sorted(values):
            raise ValueError(f"offsets must rise from 0 to the number of tokens, {h.shape[0]}")
        if len(set(values)) < len(values):
            raise ValueError(EMPTY_ROW)
    return bounds.to(h.device)

"""What a mask may be, and the refusals that every path shares."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

NOT_BINARY = "attn_mask must be bool or 0/1"
EMPTY_ROW = "every row needs at least one real token"


def beside(h: Tensor, attn_mask: Tensor | ArrayLike | None) -> Tensor:
    """The mask as a `[B, T]` tensor on `h`'s device. Its values are not looked at."""
    rows, length, _ = h.shape
    shape = rows, length
    if attn_mask is None:
        return h.new_ones(shape, dtype=torch.bool)
    mask = attn_mask if isinstance(attn_mask, Tensor) else torch.from_numpy(np.array(attn_mask))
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

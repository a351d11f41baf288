"""Check the arguments, and choose a path."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from . import cpu, masks, plain


def pool(
    h: Tensor, attn_mask: Tensor | ArrayLike | None, how: str, *, check: bool = True, triton: bool = False
) -> Tensor:
    """One vector for each row of `h`, `[B, T, d]` to `[B, d]`, in `h`'s dtype.

    "cls" is the first real position, "last" the last and "mean" the mean over real positions. `attn_mask` is
    bool or 0/1, `[B, T]`, in any layout; `None` means all real. Padding may hold anything, and gets a zero
    gradient. Half precision is summed in float32. Raises `ValueError` for an unknown `how`, a mask of another
    shape or with other values, and a row with no real token.

    `check=False` trusts the mask's values, so that nothing waits for a GPU or breaks a compiled graph. A row
    with no real token then has a NaN mean, and any position for "cls" and "last".
    `triton=True` takes the mean with the fused GPU kernel.
    """
    if how not in cpu.POOLS:
        raise ValueError(f"how must be one of {cpu.POOLS}, not {how!r}")
    if h.ndim != 3:
        raise ValueError(f"h must be [B, T, d], not {list(h.shape)}")
    mask = masks.beside(h, attn_mask)
    if triton and how == "mean":
        from .op import masked_mean

        as_it_is = mask.dtype == torch.int64 and not check  # converting would cost a launch
        return masked_mean(h, mask if as_it_is else masks.as_bool(mask, check))
    if cpu.takes(h, mask):
        return cpu.pool(h, mask, how, check)
    return plain.pool(h, masks.as_bool(mask, check), how)

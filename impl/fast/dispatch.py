"""Check the arguments, choose a kernel or plain torch, and give the kernels their gradients."""

from functools import cache
from types import ModuleType
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from . import masks, plain, torch_internals

POOLS = ("cls", "mean", "last")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@cache
def _cpu() -> ModuleType | None:
    try:
        from . import cpu
    except ImportError:  # Numba is optional
        return None
    return cpu


def _is_plain_memory(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_neg() and x.numel() > 0


def _kernel(h: Tensor, rows: Tensor, triton: bool) -> ModuleType | None:
    """The module that can pool these. No compiler or transform may be watching: none sees into a kernel."""
    if torch.compiler.is_compiling() or torch_internals.is_transformed():
        return None
    if not (h.dtype in DTYPES and _is_plain_memory(h) and _is_plain_memory(rows)):
        return None
    if triton:
        from . import gpu

        return gpu
    if h.is_cpu and (cpu := _cpu()) and cpu.takes(h):
        return cpu
    return None


def _is_watched(upstream: Tensor) -> bool:
    """Whether a backward pass must be left to plain torch, as for a second derivative."""
    if torch.is_grad_enabled() or torch_internals.is_transformed():
        return True
    return torch_internals.is_batched(upstream) or not _is_plain_memory(upstream)


class _Pool(torch.autograd.Function):
    """Keeps a copy of the mask, and never the states."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, mask: Tensor, how: str, check: bool, kernel: ModuleType) -> Any:
        pooled, ctx.kept = kernel.POOLS[how](h, mask, check)
        ctx.real, ctx.how, ctx.kernel = mask != 0, how, kernel
        return pooled

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        if _is_watched(upstream):
            gradient = plain.gradient(upstream, ctx.real, ctx.how)
        else:
            gradient = ctx.kernel.gradient(upstream, ctx.real, ctx.kept)
        return gradient, None, None, None, None


class _PackedMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, offsets: Tensor, kernel: ModuleType) -> Any:
        mean = kernel.packed_mean(h, offsets)
        ctx.offsets, ctx.tokens, ctx.kernel = offsets.to(torch.int64, copy=True), len(h), kernel
        return mean

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        path = plain if _is_watched(upstream) else ctx.kernel
        return path.packed_gradient(upstream, ctx.offsets, ctx.tokens), None, None


def _require(how: str, h: Tensor, *axes: str) -> None:
    if how not in POOLS:
        raise ValueError(f"how must be one of {POOLS}, not {how!r}")
    if h.ndim != len(axes):
        raise ValueError(f"h must be [{', '.join(axes)}], not {list(h.shape)}")


def pool(
    h: Tensor,
    attn_mask: Tensor | ArrayLike | None,
    how: str,
    *,
    check: bool = True,
    triton: bool = False,
) -> Tensor:
    """One vector for each row of `h`, `[B, T, d]` to `[B, d]`, in `h`'s dtype.

    "cls" is the first real position, "last" the last and "mean" the mean over real positions. `attn_mask` is
    bool or 0/1, `[B, T]`, in any layout; `None` means all real. Padding may hold anything, and gets a zero
    gradient. Half precision is summed in float32. Raises `ValueError` for an unknown `how`, a mask of another
    shape or with other values, and a row with no real token.

    `check=False` trusts the mask's values, so that nothing waits for a GPU or breaks a compiled graph. A row
    with no real token then has a NaN mean, and any position for "cls" and "last".
    `triton=True` takes the mean with the GPU kernel, under `torch.compile` too.
    """
    _require(how, h, "B", "T", "d")
    mask = masks.beside(h, attn_mask)
    triton = triton and how == "mean"
    pooled: Tensor
    if triton and torch.compiler.is_compiling() and not torch_internals.is_differentiated_forward():
        from .op import masked_mean

        pooled = masked_mean(h, masks.as_bool(mask, check))
    elif not (kernel := _kernel(h, mask, triton)):
        pooled = plain.pool(h, masks.as_bool(mask, check), how)
    elif h.requires_grad:
        pooled = _Pool.apply(h, mask, how, check, kernel)  # type: ignore[no-untyped-call]
    else:
        pooled, _ = kernel.POOLS[how](h, mask, check)
    return pooled


def pool_packed(
    h: Tensor, offsets: Tensor | ArrayLike, how: str, *, check: bool = True, triton: bool = False
) -> Tensor:
    """As `pool`, for rows laid end to end with no padding: `[N, d]` to `[B, d]`.

    Row `b` is `h[offsets[b]:offsets[b + 1]]`, as with FlashAttention's `cu_seqlens`. Raises `ValueError`
    unless the `B + 1` offsets rise from 0 to `N` with a token in each row. `check=False` trusts that they do.
    """
    _require(how, h, "N", "d")
    bounds = masks.offsets_beside(h, offsets, check)
    pooled: Tensor
    if how != "mean" or not (kernel := _kernel(h, bounds, triton)):
        pooled = plain.pool_packed(h, bounds, how)
    elif h.requires_grad:
        pooled = _PackedMean.apply(h, bounds, kernel)  # type: ignore[no-untyped-call]
    else:
        pooled = kernel.packed_mean(h, bounds)
    return pooled

"""The pools of an ordinary CPU tensor: `pool.c` where it can be compiled, and their gradients."""

import ctypes
import struct
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import masks, native, plain, torch_internals

# As pool.c's enums, and its `struct call`: to convert thirteen arguments takes longer than a tiny batch.
POOLS = ("cls", "mean", "last")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
CALL = struct.Struct("3P10q")
THREAD_BYTES = 131072  # less than this is read before another thread has started


@cache
def kernel() -> ctypes.CDLL | None:
    """pool.c, compiled on the first call; `None`, after one warning, if that fails."""
    try:
        return native.load(Path(__file__).with_name("pool.c"))
    except OSError as error:
        warnings.warn(f"pooling is slower without a C compiler (set CC to name one): {error}")  # noqa: B028
        return None


def takes(h: Tensor, mask: Tensor) -> bool:
    """Whether both are plain memory, and no compiler or transform is watching: none can see into C."""
    return (
        not torch.compiler.is_compiling()
        and type(h) in (Tensor, torch.nn.Parameter)
        and type(mask) is Tensor
        and h.is_cpu
        and h.dtype in DTYPES
        and 0 not in h.shape
        and h.stride(2) == 1
        and not h.is_neg()
        and not torch_internals.is_transformed()
    )


def _without_compiler(h: Tensor, real: Tensor, how: str) -> Tensor:
    # embedding_bag rounds a half-precision sum before it divides, and float16's overflows.
    if how == "mean" and h.dtype in (torch.float32, torch.float64) and h.is_contiguous():
        count = real.sum(dim=1)
        tokens = real.flatten().nonzero().flatten()
        return F.embedding_bag(tokens, h.flatten(0, 1), count.cumsum(0) - count, mode="sum") / count[:, None]
    return plain.pool(h, real, how)


def _call(source: Tensor, mask: Tensor, out: Tensor, how: str) -> bytes:
    memory = source.data_ptr(), mask.data_ptr(), out.data_ptr()
    layout = DTYPES.index(source.dtype), *mask.shape, source.shape[2], *source.stride()[:2], mask.itemsize
    return CALL.pack(*memory, POOLS.index(how), *layout, torch.get_num_threads(), THREAD_BYTES)


def _forward(h: Tensor, mask: Tensor, how: str, check: bool) -> Tensor:
    if not (library := kernel()):
        return _without_compiler(h, masks.as_bool(mask, check), how)
    # What tokenizers give is read and checked as it is.
    mask = (mask if mask.dtype in (torch.int64, torch.bool) else masks.as_bool(mask, check)).contiguous()
    rows, _, width = h.shape
    out = h.new_empty(rows, width)
    faults = library.pool(_call(h, mask, out, how))
    if check and faults:
        raise ValueError(masks.NOT_BINARY if faults & 1 else masks.EMPTY_ROW)
    return out


def _backward(upstream: Tensor, real: Tensor, how: str) -> Tensor:
    """`upstream` is `[B, 1, d]`."""
    watched = torch.is_grad_enabled() or torch_internals.is_batched(upstream)
    if watched or not (library := kernel()) or not takes(upstream := upstream.contiguous(), real):
        return plain.gradient(upstream, real, how)
    out = upstream.new_empty(*real.shape, upstream.shape[2])
    library.spread(_call(upstream, real, out, how))
    return out


class _Pool(torch.autograd.Function):
    """Keeps only the mask."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, mask: Tensor, how: str, check: bool) -> Tensor:
        ctx.real, ctx.how = (mask != 0).contiguous(), how
        return _forward(h, mask, how, check).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return _backward(upstream.unsqueeze(1), ctx.real, ctx.how), None, None, None


def pool(h: Tensor, mask: Tensor, how: str, check: bool) -> Tensor:
    run: Callable[..., Tensor] = _Pool.apply if h.requires_grad else _forward
    return run(h, mask, how, check)

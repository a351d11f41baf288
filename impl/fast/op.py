"""The masked mean as a custom op on the Triton kernels. Importing this imports Triton."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import kernels

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The geometry is reasoned for an H100. It is the same on every card, and so is the order of each sum.
MULTIPROCESSORS = 132
WARPS = 8
REGISTERS = 80  # three programs fit a multiprocessor; with no figure, ptxas issues the loads two at a time
TILE_BYTES = 2**15  # eight loads of 16 bytes in flight for each thread
TILE_TOKENS = (16, 128)  # the fewest and the most; the most leaves 256 adjacent bytes of each token
LONG_SPAN = 512  # one long row among short ones must not keep the card waiting


class Geometry(NamedTuple):
    block_t: int  # the tokens of a tile
    block_d: int  # its columns
    strips: int  # tiles across the width
    span: int  # the tokens that one program adds up


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def geometry(batch: int, length: int, width: int, itemsize: int) -> Geometry:
    """Short rows get wide tiles, and a batch that would leave multiprocessors idle gets a program a tile."""
    fewest, most = TILE_TOKENS
    block_t = min(max(1 << (length - 1).bit_length(), fewest), most)
    block_d = TILE_BYTES // itemsize // block_t
    strips = _cdiv(width, block_d)
    fills_the_card = batch * strips * _cdiv(length, LONG_SPAN) >= MULTIPROCESSORS
    return Geometry(block_t, block_d, strips, LONG_SPAN if fills_the_card else block_t)


def _add_up(h: Tensor, weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Means `[B, d]` and counts `[B]`. A row in several parts leaves sums, which the next launch adds up."""
    batch, length, width = h.shape
    block_t, block_d, strips, span = geometry(batch, length, width, h.itemsize)
    if last := length <= span:
        parts, out = 1, h.new_empty(batch, width, dtype=dtype)
    else:
        parts = _cdiv(length, span)
        out = h.new_empty(batch, parts, width, dtype=torch.promote_types(dtype, torch.float32))
    counts = h.new_empty(out.shape[:-1], dtype=torch.int32)
    sizes = *h.stride(), *weights.stride(), length, width, parts
    launch = kernels.add_up[(batch * parts * strips,)]
    launch(h, weights, out, counts, *sizes, span, block_t, block_d, last, num_warps=WARPS, maxnreg=REGISTERS)
    return (out, counts) if last else _add_up(out, counts, dtype)


@torch.library.custom_op("headcheck::masked_mean", mutates_args=())
def forward(h: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    if not (h.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError(f"the Triton kernel needs h on a CUDA device, not {h.device}, or TRITON_INTERPRET=1")
    with torch.cuda.device_of(h):  # type: ignore[no-untyped-call]
        return _add_up(h, mask, h.dtype)


@torch.library.custom_op("headcheck::masked_mean_backward", mutates_args=())
def backward(grad: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
    (batch, length), width = mask.shape, grad.shape[1]
    out = grad.new_empty(batch, length, width)
    block_t, block_d, strips, _ = geometry(batch, length, width, grad.itemsize)
    parts = _cdiv(length, block_t)
    sizes = *grad.stride(), *mask.stride(), length, width, parts
    with torch.cuda.device_of(grad):  # type: ignore[no-untyped-call]
        launch = kernels.share_out[(batch * parts * strips,)]
        launch(grad, mask, counts, out, *sizes, block_t, block_d, num_warps=WARPS)
    return out


@forward.register_fake
def _results_like(h: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    batch, _, width = h.shape
    return h.new_empty(batch, width), h.new_empty(batch, dtype=torch.int32)


@backward.register_fake
def _gradient_like(grad: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
    return grad.new_empty(*mask.shape, grad.shape[1])


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[1], output[1])  # the mask and the counts, and never `h`


def _keep_mask(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[1])


# Both are linear, and each is the other's transpose.
forward.register_autograd(
    lambda ctx, grad, _: (backward(grad, *ctx.saved_tensors), None), setup_context=_keep
)
backward.register_autograd(
    lambda ctx, grad: (masked_mean(grad, *ctx.saved_tensors), None, None), setup_context=_keep_mask
)


def masked_mean(h: Tensor, mask: Tensor) -> Tensor:
    """The mean `[B, d]` of `h` `[B, T, d]` where `mask` `[B, T]`, bool or int64, is 1, for any strides.

    The host never waits for the card, so it cannot check the mask's values: they must be 0 or 1. A row with
    no real token has a NaN mean and a zero gradient.
    """
    if h.ndim != 3 or h.dtype not in DTYPES or h.shape[1] >= 2**31:
        raise ValueError(
            f"h must be floats of [B, T, d] with T under 2**31, not {h.dtype} of {list(h.shape)}"
        )
    if mask.dtype not in (torch.bool, torch.int64) or mask.shape != h.shape[:2] or mask.device != h.device:
        raise ValueError(f"mask must be bool or int64, of {list(h.shape[:2])} on {h.device}")
    mean: Tensor = forward(h, mask)[0]
    return mean

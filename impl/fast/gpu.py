"""Launch the Triton kernels. Importing this imports Triton."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from . import kernels, masks

# These are reasoned for an H100, and not measured. Every card gets them, and so the same order of each sum.
WARPS = 8
REGISTERS = 80  # three programs fit a multiprocessor; with no figure, ptxas issues the loads two at a time
TILE_BYTES = 2**15  # eight loads of 16 bytes in flight for each thread
TILE_TOKENS = (16, 128)  # the fewest and the most; the most leaves 256 adjacent bytes of each token
SPAN = 512  # the tokens that one program adds up, so that no long row keeps the card waiting


class Tile(NamedTuple):
    tokens: int
    columns: int


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def tile(length: int, itemsize: int) -> Tile:
    """Short rows get wide tiles."""
    fewest, most = TILE_TOKENS
    tokens = min(max(1 << (length - 1).bit_length(), fewest), most)
    return Tile(tokens, TILE_BYTES // itemsize // tokens)


def _launch(kernel: triton.JITFunction, programs: int, first: Tensor, *rest: object, **options: int) -> None:
    if not (first.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError(
            f"the Triton kernel needs h on a CUDA device, not {first.device}, or TRITON_INTERPRET=1"
        )
    with torch.cuda.device_of(first):  # type: ignore[no-untyped-call]
        kernel[(programs,)](first, *rest, **options)


def mean(h: Tensor, rows: Tensor, kind: str, usual: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Means `[B, d]` and counts `[B]`. Rows in several parts leave sums, which the next launch adds up.

    `kind` says what `rows` holds, as in `kernels.add_up`, and `usual` is a row's usual length.
    """
    batch, length, width = h.shape
    if length >= 2**31:
        raise ValueError(f"the Triton kernel needs under 2**31 positions, not {length}")
    if last := usual <= SPAN:
        parts, out = 1, h.new_empty(batch, width, dtype=dtype)
    else:
        parts = _cdiv(usual, SPAN)
        out = h.new_empty(batch, parts, width, dtype=torch.promote_types(dtype, torch.float32))
    counts = h.new_empty(out.shape[:-1], dtype=torch.int32)
    tokens, columns = tile(usual, h.itemsize)
    programs = batch * parts * _cdiv(width, columns)
    sizes = *h.stride(), *rows.stride(), length, width, parts, SPAN, tokens, columns
    _launch(
        kernels.add_up, programs, h, rows, out, counts, *sizes, kind, last, num_warps=WARPS, maxnreg=REGISTERS
    )
    return (out, counts) if last else mean(out, counts, "counts", parts, dtype)


def masked_mean(h: Tensor, mask: Tensor, check: bool) -> tuple[Tensor, Tensor]:
    """The means, and the counts that `gradient` needs. The kernel checks the mask as it reads it."""
    out, counts = mean(h, mask, "checked" if check else "trusted", h.shape[1], h.dtype)
    if check and (fewest := min(counts.tolist())) < 1:
        raise ValueError(masks.NOT_BINARY if fewest else masks.EMPTY_ROW)
    return out, counts


POOLS = {"mean": masked_mean}


def packed_mean(h: Tensor, offsets: Tensor) -> Tensor:
    batch = len(offsets) - 1
    return mean(h.expand(batch, -1, -1), offsets[:, None], "offsets", len(h) // batch, h.dtype)[0]


def gradient(upstream: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
    (batch, length), width = mask.shape, upstream.shape[1]
    out = upstream.new_empty(batch, length, width)
    tokens, columns = tile(length, upstream.itemsize)
    parts = _cdiv(length, tokens)
    programs = batch * parts * _cdiv(width, columns)
    sizes = *upstream.stride(), *mask.stride(), length, width, parts, tokens, columns
    _launch(kernels.share_out, programs, upstream, mask, counts, out, *sizes, num_warps=WARPS)
    return out


def packed_gradient(upstream: Tensor, offsets: Tensor, length: int) -> Tensor:
    batch, width = upstream.shape
    out = upstream.new_empty(length, width)
    tokens, columns = tile(length // batch, upstream.itemsize)
    parts = _cdiv(length, batch * tokens)
    programs = batch * parts * _cdiv(width, columns)
    sizes = *upstream.stride(), length, width, parts, tokens, columns
    _launch(kernels.share_out_packed, programs, upstream, offsets, out, *sizes, num_warps=WARPS)
    return out

"""The Triton kernels of the masked mean.

A program owns one strip of columns in one part of one row. Neighbouring programs own neighbouring strips,
so together they read whole tokens. Nothing is added atomically, so results repeat bit for bit.
"""

import triton
import triton.language as tl

# No size or stride is annotated `int`. Triton would cut it to 32 bits, and not vectorise over a stride of 1.


@triton.jit
def _place(parts: tl.tensor, width: tl.tensor, span: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tuple:
    """This program's row, first token and columns, in 64 bits, and so every offset made from them."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK_D)
    part, columns = program // strips, program % strips * BLOCK_D + tl.arange(0, BLOCK_D)
    return part // parts, part % parts * span, columns


@triton.jit
def _weights(row: tl.tensor, stride: tl.tensor, tokens: tl.tensor, end: tl.tensor) -> tl.tensor:
    """These positions of a row of the mask, with 0 from `end` on."""
    return tl.load(row + tokens * stride, mask=tokens < end, other=0)


@triton.jit
def _divide(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Correctly rounded, which a card's `/` is only in float64."""
    return x / count if x.dtype == tl.float64 else tl.div_rn(x.to(tl.float32), count.to(tl.float32))


@triton.jit(do_not_specialize=["weights_b", "length", "parts"])  # they vary by batch: compile once
def add_up(
    h: tl.tensor,  # [B, T, d]
    weights: tl.tensor,  # [B, T]: how many real tokens each position holds the sum of
    out: tl.tensor,  # [B, parts, d], contiguous
    counts: tl.tensor,  # [B, parts], contiguous
    h_b: tl.tensor,
    h_t: tl.tensor,
    h_d: tl.tensor,
    weights_b: tl.tensor,
    weights_t: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    SPAN: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """The sum, or the mean, and the number of the real tokens in each part of `SPAN` positions."""
    row, start, columns = _place(parts, width, SPAN, BLOCK_D)
    slot = row * parts + start // SPAN
    inside = columns < width
    h += row * h_b + columns[None, :] * h_d
    weights += row * weights_b

    # One look at the part's mask finds the stretch to walk, and leaves the mask in the nearest cache.
    offsets = tl.arange(0, SPAN)
    weight = _weights(weights, weights_t, start + offsets, length)
    count = tl.sum(weight.to(tl.int32))
    end = start + tl.max((offsets + 1) * (weight != 0))
    start += tl.min(tl.where(weight != 0, offsets, SPAN))

    total = tl.zeros([BLOCK_D], tl.float64 if h.dtype.element_ty == tl.float64 else tl.float32)
    while start < end:
        tokens = start + tl.arange(0, BLOCK_T)
        real = _weights(weights, weights_t, tokens, end) != 0
        # A load that is masked out asks nothing of memory, so padding costs no bandwidth and cannot leak.
        tile = tl.load(h + tokens[:, None] * h_t, mask=real[:, None] & inside[None, :], other=0)
        total += tl.sum(tile.to(total.dtype), axis=0)
        start += BLOCK_T

    tl.store(out + slot * width + columns, _divide(total, count) if MEAN else total, mask=inside)
    tl.store(counts + slot, count, mask=tl.program_id(0) % tl.cdiv(width, BLOCK_D) == 0)  # the first strip


@triton.jit(do_not_specialize=["mask_b", "length", "parts"])
def share_out(
    grad: tl.tensor,  # [B, d]
    mask: tl.tensor,  # [B, T]
    counts: tl.tensor,  # [B], contiguous
    out: tl.tensor,  # [B, T, d], contiguous
    grad_b: tl.tensor,
    grad_d: tl.tensor,
    mask_b: tl.tensor,
    mask_t: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Give each real token its share of the row's gradient, and padding zero: one tile for each program."""
    row, start, columns = _place(parts, width, BLOCK_T, BLOCK_D)
    tokens = start + tl.arange(0, BLOCK_T)
    real = _weights(mask + row * mask_b, mask_t, tokens, length)[:, None] != 0
    tokens, inside = tokens[:, None], columns[None, :] < width
    incoming = tl.load(grad + row * grad_b + columns[None, :] * grad_d, mask=inside)
    tile = tl.where(real, _divide(incoming, tl.load(counts + row)), 0)
    tl.store(out + (row * length + tokens) * width + columns[None, :], tile, mask=(tokens < length) & inside)

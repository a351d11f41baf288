"""The Triton kernels of the pools.

A program owns one strip of columns in one part of one row. Neighbouring programs own neighbouring strips,
so together they read whole tokens. Nothing is added atomically, so results repeat bit for bit.
"""

import triton
import triton.language as tl

# No size or stride is annotated `int`. Triton would cut it to 32 bits, and not vectorise over a stride of 1.


@triton.jit
def _place(parts: tl.tensor, width: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tuple:
    """This program's row, part and columns, in 64 bits, and so every offset made from them."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK_D)
    slot, columns = program // strips, program % strips * BLOCK_D + tl.arange(0, BLOCK_D)
    return slot // parts, slot % parts, columns


@triton.jit
def _weights(row: tl.tensor, stride: tl.tensor, tokens: tl.tensor, end: tl.tensor) -> tl.tensor:
    """These positions of a row of the mask, with 0 from `end` on."""
    return tl.load(row + tokens * stride, mask=tokens < end, other=0)


@triton.jit
def _divide(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Correctly rounded, which a card's `/` is only in float64."""
    return x / count if x.dtype == tl.float64 else tl.div_rn(x.to(tl.float32), count.to(tl.float32))


@triton.jit
def _masked_stretch(
    row: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    SPAN: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tuple:
    """One look at a part's mask finds its count and the stretch to walk, and leaves the mask in the cache."""
    offsets = tl.arange(0, SPAN)
    weight = _weights(row, stride, start + offsets, length)
    if KIND == "counts":
        count = tl.where(tl.min(weight) < 0, -1, tl.sum(weight))
    else:
        count = tl.sum((weight != 0).to(tl.int32))
    if KIND == "checked":
        stray = (weight != 0) & (weight != 1)
        count = tl.where(tl.max(stray.to(tl.int32)) != 0, -1, count)
    first, end = tl.min(tl.where(weight != 0, offsets, SPAN)), tl.max((offsets + 1) * (weight != 0))
    return count, start + first, start + end


@triton.jit
def _packed_stretch(
    row: tl.tensor, stride: tl.tensor, part: tl.tensor, parts: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """An equal share of the row, which lies inside `h` whatever the offsets say."""
    first = tl.maximum(tl.load(row), 0).to(tl.int64)
    tokens = tl.minimum(tl.load(row + stride), length) - first
    start, end = first + tokens * part // parts, first + tokens * (part + 1) // parts
    return end - start, start, end


@triton.jit(do_not_specialize=["rows_b", "length", "parts"])  # they vary by batch: compile once
def add_up(
    h: tl.tensor,  # [B, T, d]
    rows: tl.tensor,  # [B, T], or [B + 1, 1] for offsets
    out: tl.tensor,  # [B, parts, d], contiguous
    counts: tl.tensor,  # [B, parts], contiguous
    h_b: tl.tensor,
    h_t: tl.tensor,
    h_d: tl.tensor,
    rows_b: tl.tensor,
    rows_t: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    SPAN: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    KIND: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """The sum, or the mean, and the number of the real tokens in each part of a row.

    By `KIND`, `rows` holds a "trusted" mask; a "checked" one, where a value other than 0 and 1 makes the
    count -1; the "counts" of an earlier launch, whose sums are `h`; or the "offsets" of packed rows.
    """
    row, part, columns = _place(parts, width, BLOCK_D)
    inside = columns < width
    h += row * h_b + columns[None, :] * h_d
    rows += row * rows_b
    if KIND == "offsets":
        count, start, end = _packed_stretch(rows, rows_b, part, parts, length)
    else:
        count, start, end = _masked_stretch(rows, rows_t, part * SPAN, length, SPAN, KIND)

    total = tl.zeros([BLOCK_D], tl.float64 if h.dtype.element_ty == tl.float64 else tl.float32)
    while start < end:
        tokens = start + tl.arange(0, BLOCK_T)
        real = tokens < end if KIND == "offsets" else _weights(rows, rows_t, tokens, end) != 0
        # A load that is masked out asks nothing of memory, so padding costs no bandwidth and cannot leak.
        tile = tl.load(h + tokens[:, None] * h_t, mask=real[:, None] & inside[None, :], other=0)
        total += tl.sum(tile.to(total.dtype), axis=0)
        start += BLOCK_T

    slot = row * parts + part
    tl.store(out + slot * width + columns, _divide(total, count) if MEAN else total, mask=inside)
    # Every strip of a part finds its count, and the first stores it.
    tl.store(counts + slot, count, mask=tl.program_id(0) % tl.cdiv(width, BLOCK_D) == 0)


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
    row, part, columns = _place(parts, width, BLOCK_D)
    tokens = part * BLOCK_T + tl.arange(0, BLOCK_T)
    real = _weights(mask + row * mask_b, mask_t, tokens, length)[:, None] != 0
    tokens, inside = tokens[:, None], columns[None, :] < width
    incoming = tl.load(grad + row * grad_b + columns[None, :] * grad_d, mask=inside)
    tile = tl.where(real, _divide(incoming, tl.load(counts + row)), 0)
    tl.store(out + (row * length + tokens) * width + columns[None, :], tile, mask=(tokens < length) & inside)


@triton.jit(do_not_specialize=["length", "parts"])
def share_out_packed(
    grad: tl.tensor,  # [B, d]
    offsets: tl.tensor,  # [B + 1], contiguous
    out: tl.tensor,  # [N, d], contiguous
    grad_b: tl.tensor,
    grad_d: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Give each token its share of its row's gradient."""
    row, part, columns = _place(parts, width, BLOCK_D)
    _, start, end = _packed_stretch(offsets + row, 1, part, parts, length)
    inside = columns[None, :] < width
    incoming = tl.load(grad + row * grad_b + columns[None, :] * grad_d, mask=inside)
    share = _divide(incoming, tl.load(offsets + row + 1) - tl.load(offsets + row))
    while start < end:
        tokens = start + tl.arange(0, BLOCK_T)[:, None]
        tl.store(out + tokens * width + columns[None, :], share, mask=(tokens < end) & inside)
        start += BLOCK_T

"""`hidden_states` and `pool`."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch

import heads
from headcheck.oracles import heads as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import EVERY_ROW, MIXED, POOLS, RIGHT, TOKEN_MASKS, TOKENS
from headcheck.properties.strategies import (
    DTYPES,
    FILLS,
    HiddenBatch,
    TokenBatch,
    as_array,
    forms,
    hidden_batch,
    hidden_batches,
    mask_forms,
    normal,
    token_batches,
)
from headcheck.properties.tolerances import EXACT, Tolerance, largest, mean_of

# Small rows for a readable failure, then batches of only one layout, then every row in every dtype.
LAYOUT_CORNERS = [
    *(hidden_batch([row]) for row in ([1], [1, 1, 0], [0, 1, 1], [1, 0, 1], [0, 1, 0], [1, 1, 1])),
    hidden_batch(RIGHT, d_model=1),
    hidden_batch([row[::-1] for row in RIGHT], d_model=3),
    *(hidden_batch(EVERY_ROW, dtype) for dtype in DTYPES),
]
FILL_CORNERS = [
    *(hidden_batch([[0, 1, 0]], fill=fill) for fill in FILLS),
    *(hidden_batch(MIXED, dtype, fill) for dtype in DTYPES for fill in (math.nan, math.inf)),
    hidden_batch(MIXED, torch.float64, 1e308),
]
STATES = torch.tensor(normal(0, 3, 4, 2), dtype=torch.float32)  # for the twelve ids of `TOKENS`


def check_pool(batch: HiddenBatch, how: str, given_mask: object = ...) -> None:
    h, mask = batch
    states = as_array(h)
    tolerance = mean_of(h.dtype, h.shape[1], largest(states[mask])) if how == "mean" else EXACT
    with Case(heads, h=h, mask=mask if given_mask is ... else given_mask) as case:
        case.close(f"heads.pool(h, mask, {how!r})", oracle.pool(states, mask, how), tolerance)


def test_pool_worked_example() -> None:
    """`cls` is the first real position, `last` the last real one, `mean` the mean over real positions."""
    h = torch.tensor([[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]])
    with Case(heads, h=h, mask=torch.tensor([[True, True, False]])) as case:
        case.close("heads.pool(h, mask, 'cls')", [[1, 2]])
        case.close("heads.pool(h, mask, 'mean')", [[2, 3]], mean_of(h.dtype, 3, 4))
        case.close("heads.pool(h, mask, 'last')", [[3, 4]])


@for_all(hidden_batches(fills=[None], tensors=False), *LAYOUT_CORNERS)
def test_pool_cls_is_the_first_real_position(batch: HiddenBatch) -> None:
    """`cls` is the first real position, for any mask: right padding, left padding, gaps."""
    check_pool(batch, "cls")


@for_all(hidden_batches(fills=[None], tensors=False), *LAYOUT_CORNERS)
def test_pool_last_is_the_last_real_position(batch: HiddenBatch) -> None:
    """`last` is the last real position, for any mask: right padding, left padding, gaps."""
    check_pool(batch, "last")


@for_all(hidden_batches(fills=[None], tensors=False), *LAYOUT_CORNERS)
def test_pool_mean_is_over_real_positions(batch: HiddenBatch) -> None:
    """`mean` is the mean over real positions, for any mask: right padding, left padding, gaps."""
    check_pool(batch, "mean")


@for_all(hidden_batches(tensors=False), *FILL_CORNERS)
def test_pool_ignores_what_stands_in_padding(batch: HiddenBatch) -> None:
    """Whatever stands in padded positions, NaN and infinity included, has no effect."""
    for how in POOLS:
        check_pool(batch, how)


def test_pool_reads_real_positions_whatever_they_hold() -> None:
    """`cls` is the first real position, `last` the last real one, `mean` the mean over real positions."""
    for value, how in product([0.0, 1e30, -1e30, 1e-30, math.nan, math.inf], POOLS):
        if how == "mean" and math.isinf(value):
            continue  # such a sum does not fit
        h = torch.tensor([[[7.0], [0.0], [0.0], [0.0], [7.0]]])
        h[0, 3 if how == "last" else 1] = value
        with Case(heads, h=h, mask=[[0, 1, 1, 1, 0]]) as case:
            expected = value / 3 if how == "mean" else value
            case.close(f"heads.pool(h, mask, {how!r})", [[expected]], Tolerance(rtol=1e-6))


def test_pool_counts_the_positions_of_long_rows() -> None:
    """`cls` is the first real position, `last` the last real one, `mean` the mean over real positions."""
    for dtype in DTYPES:  # positions and counts past 256 and 2048 are inexact in half precision
        with Case(heads, dtype=dtype) as case:
            case.run(
                "h = (torch.arange(4400) % 7).reshape(1, 4400, 1).to(dtype)",
                "mask = torch.zeros(1, 4400, dtype=torch.uint8)",
                "mask[0, 2051:4358] = 1",
            )
            real = np.arange(2051, 4358) % 7
            case.close("heads.pool(h, mask, 'cls')", [[real[0]]])
            case.close("heads.pool(h, mask, 'last')", [[real[-1]]])
            case.close("heads.pool(h, mask, 'mean')", [[real.mean()]], mean_of(dtype, len(real), 6))


def test_pool_without_a_mask_takes_every_position_as_real() -> None:
    """A mask of `None` means all real."""
    for dtype, how in product(DTYPES, POOLS):
        batch = hidden_batch(np.ones((2, 3)), dtype)
        batch.h[1, ::2] = 0  # zero states are not padding
        check_pool(batch, how, given_mask=None)


def test_pool_takes_masks_in_every_form() -> None:
    """`attn_mask` is bool or 0/1, and may be a tensor, a NumPy array or a list."""
    for mask, how in product(mask_forms(MIXED), POOLS):
        check_pool(hidden_batch(MIXED), how, given_mask=mask)


def test_pool_takes_states_in_any_memory_layout() -> None:
    """`pool(h, attn_mask, how)` gives `[B, d]`, for any tensor `h` of `[B, T, d]`."""
    h, mask = hidden_batch(MIXED)
    for how in POOLS:
        with Case(heads, h=h, mask=mask) as case:
            case.run("strided = h.transpose(0, 1).contiguous().transpose(0, 1)")
            expected = oracle.pool(as_array(h), mask, how)
            case.close(f"heads.pool(strided, mask, {how!r})", expected, mean_of(h.dtype, 4, largest(h)))


def test_pool_keeps_the_dtype() -> None:
    """The result has `h`'s dtype."""
    for dtype, how, mask in product(DTYPES, POOLS, [[[1, 1, 0]], np.array([[1.0, 1.0, 1.0]]), None]):
        with Case(heads, h=torch.ones(1, 3, 2, dtype=dtype), mask=mask) as case:
            case.equal(f"heads.pool(h, mask, {how!r}).dtype", dtype)


def test_pool_mean_of_float16_is_finite() -> None:
    """A mean of finite float16 values is finite, even when their sum is not."""
    for value, mask in product([6e4, -65504.0], [[[1, 1, 0]], [[1, 1, 1]], None]):
        with Case(heads, h=torch.full((1, 3, 1), value, dtype=torch.float16), mask=mask) as case:
            case.close("heads.pool(h, mask, 'mean')", [[value]], mean_of(torch.float16, 3, abs(value)))


def test_pool_sums_half_precision_in_float32() -> None:
    """Half precision is summed in at least float32."""
    for dtype in (torch.float16, torch.bfloat16):
        # A running sum loses the ones, and a sum or a share rounded to `dtype` misses the nearest value.
        absorbed = torch.tensor([[[4096.0], [1.0], [1.0], [-4096.0], [1.0]]], dtype=dtype)
        tiny = torch.full((1, 5, 1), 2.0**-23, dtype=dtype)
        many = torch.tensor(1.1 + normal(0, 1, 7, 48) / 8, dtype=dtype)
        for h in (absorbed, many, tiny):
            batch = HiddenBatch(h, np.ones(h.shape[:2], dtype=np.bool_))
            check_pool(batch, "mean")
            check_pool(batch, "mean", given_mask=None)


@for_all(hidden_batches(tensors=False), hidden_batch([[1, 1, 0]]), *FILL_CORNERS[2:], share=0.6)
def test_pool_gradients_reach_only_what_was_read(batch: HiddenBatch) -> None:
    """Gradients flow to the positions that were read, and are zero elsewhere."""
    h, mask = batch
    upstream = torch.tensor(normal(1, h.shape[0], h.shape[2]), dtype=h.dtype)
    for how in POOLS:
        expected = oracle.pool_grad(as_array(h), mask, how, as_array(upstream))
        with Case(heads, h=h, mask=None if mask.all() else mask, upstream=upstream) as case:
            case.run(f"heads.pool(h.requires_grad_(), mask, {how!r}).backward(upstream)")
            case.close("h.grad", expected, Tolerance(rtol=4 * torch.finfo(h.dtype).eps))


def test_pool_refuses_an_unknown_how() -> None:
    """`pool` refuses an unknown `how`."""
    for how, mask in product(["max", "", "CLS", "Mean", "first", "las", "mean "], [[[1, 1]], None]):
        for length in (2, 1):
            with Case(heads, h=torch.ones(1, length, 2), mask=mask and [[1] * length]) as case:
                case.refuses(f"heads.pool(h, mask, {how!r})", valid="heads.pool(h, mask, 'cls')")


def test_pool_refuses_a_mask_of_another_shape() -> None:
    """`pool` refuses a mask of another shape."""
    shapes = [
        (2, 2),
        (2, 4),
        (3, 3),
        (1, 3),
        (2, 1),
        (3, 2),
        (3,),
        (2,),
        (6,),
        (2, 3, 1),
        (1, 2, 3),
        (2, 3, 4),
    ]
    for shape, how in product(shapes, POOLS):
        with Case(heads) as case:
            case.refuses(f"heads.pool(torch.ones(2, 3, 4), torch.ones({shape}, dtype=torch.bool), {how!r})")


def test_pool_refuses_a_row_without_a_real_token() -> None:
    """`pool` refuses a batch in which any row has no real token."""
    empty = [[[0, 0]], [[0]], [[0, 0], [1, 1]], [[1, 1], [0, 0]], [[1, 0], [0, 0], [0, 1]]]
    for mask, how in product(empty, POOLS):
        with Case(heads, h=torch.ones(len(mask), len(mask[0]), 2), mask=mask) as case:
            case.refuses(f"heads.pool(h, mask, {how!r})")


def test_pool_leaves_its_inputs_alone() -> None:
    """No function changes the arrays it is given."""
    for dtype, how, mask in product(DTYPES, POOLS, forms(np.array(MIXED, dtype=np.bool_))[1:]):
        with Case(heads, h=hidden_batch(MIXED, dtype, math.nan).h, mask=mask) as case:
            case.run(f"heads.pool(h, mask, {how!r})")
            case.unchanged("h", "mask")
    for how, mask in product(POOLS, mask_forms(MIXED)):
        with Case(heads, h=hidden_batch(MIXED).h, mask=mask) as case:
            case.run(f"heads.pool(h, mask, {how!r})")
            case.unchanged("h", "mask")


def looked_up(ids: Any) -> Any:
    return as_array(STATES).reshape(12, 2)[np.asarray(ids)]


def check_passed_on(case: Case, batch: TokenBatch) -> None:
    case.run("encoder = FixedEncoder(h)", "states = heads.hidden_states(encoder, ids, token_type_ids, mask)")
    case.close("states", looked_up(batch.ids))
    for name, expected in zip(("ids", "token_type_ids", "attn_mask"), batch, strict=True):
        case.holds(f"torch.is_tensor(encoder.calls[-1].{name})", f"the encoder gets {name} as a tensor")
        case.close(f"encoder.calls[-1].{name}", expected)


@for_all(
    token_batches(layouts=["right", "left", "gaps"]),
    TOKENS,
    *(TOKENS._replace(mask=mask) for mask in TOKEN_MASKS),
    share=0.4,
)
def test_hidden_states_passes_all_three_to_an_encoder(batch: TokenBatch) -> None:
    """An encoder is called as `backbone(ids, token_type_ids, attn_mask)`, with tensors of equal value."""
    with Case(heads, h=STATES, **batch._asdict()) as case:
        check_passed_on(case, batch)


def test_hidden_states_takes_every_form() -> None:
    """Ids and masks may be tensors, NumPy arrays or lists, and are passed on as tensors of equal value."""
    given = zip(forms(TOKENS.ids) * 2, forms(TOKENS.token_type_ids) * 2, mask_forms(TOKENS.mask), strict=True)
    for ids, types, mask in given:
        with Case(heads, h=STATES, ids=ids, token_type_ids=types, mask=mask) as case:
            check_passed_on(case, TOKENS)
            case.run("decoder = FixedDecoder(h)")
            case.close("heads.hidden_states(decoder, ids, None, mask)", looked_up(TOKENS.ids))
            case.holds("torch.is_tensor(decoder.calls[-1].ids)", "the decoder gets ids as a tensor")
            case.unchanged("ids", "token_type_ids", "mask")


def test_hidden_states_invents_no_padding_and_no_token_types() -> None:
    """The encoder gets what was given; a `None` mask may become an all-real one."""
    for options in ("", ", token_type_ids=types", ", attn_mask=mask"):
        with Case(heads, h=STATES, ids=TOKENS.ids, types=TOKENS.token_type_ids, mask=TOKENS.mask) as case:
            case.run("encoder = FixedEncoder(h)", f"states = heads.hidden_states(encoder, ids{options})")
            case.close("states", looked_up(TOKENS.ids))
            case.run("call = encoder.calls[-1]")
            types = TOKENS.token_type_ids if "types" in options else np.zeros((3, 4))
            mask = TOKENS.mask if "mask" in options else np.ones((3, 4))
            case.close("np.zeros((3, 4)) if call.token_type_ids is None else call.token_type_ids", types)
            case.close("np.ones((3, 4)) if call.attn_mask is None else call.attn_mask", mask)


def test_hidden_states_returns_what_calling_the_encoder_gives() -> None:
    """A backbone without a `hidden` method is called as `backbone(ids, token_type_ids, attn_mask)`."""
    with Case(heads, h=STATES.double() / 3) as case:
        case.run(
            "encoder = FixedEncoder(h, trainable=True)",
            "encoder.register_forward_hook(lambda module, args, out: 2 * out)",
            "states = heads.hidden_states(encoder, encoder.ids)",
        )
        case.agree("states", "2 * h")
        case.equal("states.requires_grad", True)


def test_hidden_states_calls_an_encoder_by_position() -> None:
    """Any other backbone is called as `backbone(ids, token_type_ids, attn_mask)`, whatever it names them."""
    with Case(heads, h=STATES, **TOKENS._asdict()) as case:
        case.run(
            "class Encoder(FixedEncoder):\n"
            "    def forward(self, input_ids, segments=None, attention_mask=None):\n"
            "        return super().forward(input_ids, segments, attention_mask)"
        )
        case.close("heads.hidden_states(Encoder(h), ids, token_type_ids, mask)", looked_up(TOKENS.ids))


@for_all(token_batches(), TOKENS, TOKENS._replace(mask=np.ones((3, 4), dtype=np.bool_)), share=0.4)
def test_hidden_states_reads_a_decoder_through_hidden(batch: TokenBatch) -> None:
    """A backbone with a `hidden` method is a decoder: `backbone.hidden(ids)`."""
    with Case(heads, h=STATES, **batch._asdict()) as case:
        case.run("decoder = FixedDecoder(h, trainable=True)")
        case.close("heads.hidden_states(decoder, ids)", looked_up(batch.ids))
        case.close("heads.hidden_states(decoder, ids, None, mask)", looked_up(batch.ids))
        case.equal("heads.hidden_states(decoder, ids).requires_grad", True)
        if case.accepts("states = heads.hidden_states(decoder, ids, token_type_ids, mask)"):
            case.close("states", looked_up(batch.ids))


def test_hidden_states_refuses_a_decoder_all_but_right_padding() -> None:
    """A decoder cannot see the mask, so anything but right padding is refused."""
    full = [1, 1, 1, 1]
    wrong = [list(row) for row in EVERY_ROW if list(row) != sorted(row, reverse=True)]
    batches = [[row] for row in wrong] + [[row, full] for row in wrong] + [[full, full, row] for row in wrong]
    for mask in [*batches, *mask_forms([full, [1, 0, 1, 0]]), *mask_forms([[0, 1, 1, 1]])]:
        with Case(heads, mask=mask) as case:
            case.run(f"decoder = FixedDecoder(torch.ones({len(mask)}, 4, 2))")
            call = "heads.hidden_states(decoder, decoder.ids{})"
            case.refuses(call.format(", None, mask"), valid=call.format(""))

"""`response_mask` and `instruction_loss`."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

import surgery
from headcheck.oracles import losses
from headcheck.oracles import surgery as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import TOKENS
from headcheck.properties.strategies import as_array, forms, mask_forms, normal, token_batches
from headcheck.properties.surgery.inputs import MISSHAPEN_MASKS, NOT_RIGHT_PADDED, VOCAB
from headcheck.properties.tolerances import largest, rounding


class Dialogues(NamedTuple):
    ids: Any
    lengths: Any
    mask: Any


@st.composite
def dialogues(draw: st.DrawFn) -> Dialogues:
    ids, _, mask = draw(token_batches(VOCAB))
    return Dialogues(ids, [draw(st.integers(1, len(row) + 1)) for row in ids], mask)


# Responses of two tokens, one and none.
UNEVEN = Dialogues(TOKENS.ids, [2, 1, 1], TOKENS.mask)
CORNERS = [
    Dialogues([[3, 5]], [1], None),
    Dialogues([[3, 0, 5]], [2], None),
    Dialogues([[3, 0, 5]], [1], [[1, 1, 0]]),
    UNEVEN,
    Dialogues(TOKENS.ids, [9, 1, 3], None),
    Dialogues([[3, 5], [1, 2]], [1, 1], [[0, 0], [1, 1]]),
]
NO_RESPONSE = [Dialogues([[3]], [1], None), UNEVEN._replace(lengths=[4, 2, 9])]


def logits_for(batch: Dialogues, dtype: torch.dtype = torch.float64, scale: float = 1.0) -> torch.Tensor:
    return torch.tensor(normal(0, *np.shape(batch.ids), VOCAB) * scale, dtype=dtype)


def check_loss(batch: Dialogues, logits: torch.Tensor, fill: float | None = None) -> None:
    labels = oracle.next_token_labels(*batch)
    clean, tolerance = as_array(logits), rounding(logits.dtype, VOCAB + labels.size, largest(logits))
    if fill is not None:
        logits[torch.tensor(labels == losses.IGNORE)] = fill
    with Case(surgery, logits=logits, **batch._asdict()) as case:
        mask = "" if batch.mask is None else ", mask"
        case.run(f"loss = surgery.instruction_loss(logits.requires_grad_(), ids, lengths{mask})")
        case.close("loss", losses.token_loss(clean, labels), tolerance)
        case.run("loss.backward()")
        case.close("logits.grad", losses.token_loss_grad(clean, labels), tolerance)
        case.unchanged("logits", *batch._fields)


def check_mask(batch: Dialogues) -> None:
    with Case(surgery, **batch._asdict()) as case:
        case.run(f"response = surgery.response_mask(ids, lengths{'' if batch.mask is None else ', mask'})")
        case.close("response", oracle.response_mask(*batch))
        case.equal("str(response.dtype)", "torch.bool")
        case.unchanged(*batch._fields)


def in_every_form(batch: Dialogues) -> list[Dialogues]:
    given = itertools.cycle(forms(batch.ids)), itertools.cycle(forms(batch.lengths)), mask_forms(batch.mask)
    return [Dialogues(*inputs) for inputs in zip(*given, strict=False)]


@for_all(dialogues(), *CORNERS, *NO_RESPONSE, *in_every_form(UNEVEN))
def test_response_mask_follows_the_prompt(batch: Dialogues) -> None:
    """`response_mask` is true at the real tokens that follow each row's prompt, which may fill the row."""
    check_mask(batch)


@for_all(dialogues(), *CORNERS, *in_every_form(UNEVEN))
def test_instruction_loss_and_gradient(batch: Dialogues) -> None:
    """The loss is one mean over the batch's response tokens, each scored by the logits just before it."""
    check_loss(batch, logits_for(batch))


def test_instruction_loss_of_large_logits() -> None:
    """The loss does not overflow, in float32 or float64, for logits of ±1e4."""
    for dtype in (torch.float32, torch.float64):
        check_loss(UNEVEN, logits_for(UNEVEN, dtype, scale=3e3))


def test_instruction_loss_ignores_other_logits() -> None:
    """Logits that predict no response token have no effect, even NaN, and get a zero gradient."""
    for fill in (math.nan, math.inf, -math.inf):
        check_loss(UNEVEN, logits_for(UNEVEN), fill)


def test_instruction_loss_without_a_response() -> None:
    """With no response token the loss is 0, and still backpropagates."""
    for batch, fill in itertools.product(NO_RESPONSE, (None, math.nan)):
        check_loss(batch, logits_for(batch), fill)


def check_refusals(call: str) -> None:
    bad = [([1, 1], mask) for mask in NOT_RIGHT_PADDED + MISSHAPEN_MASKS]
    for lengths, mask in bad + [(n, None) for n in ([1], [1, 1, 1], [[1], [1]], [0, 1], [2, 0], [1, -1])]:
        with Case(surgery, ids=TOKENS.ids[:2], lengths=lengths, mask=mask) as case:
            case.refuses(call)


def test_response_mask_refusals() -> None:
    """Refused: lengths not `[B]` or under 1, a mask of another shape, and anything but right padding."""
    check_refusals("surgery.response_mask(ids, lengths, mask)")


def test_instruction_loss_refusals() -> None:
    """`instruction_loss` refuses what `response_mask` does, and logits of another `[B, T]`."""
    check_refusals(f"surgery.instruction_loss(torch.zeros(2, 4, {VOCAB}), ids, lengths, mask)")
    with Case(surgery, ids=TOKENS.ids[:2]) as case:
        for rows, length in [(2, 3), (2, 5), (1, 4), (4, 2)]:
            case.refuses(f"surgery.instruction_loss(torch.zeros({rows}, {length}, {VOCAB}), ids, [1, 1])")

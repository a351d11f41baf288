"""`RewardHead` and `pairwise_reward_loss`."""

import math
from itertools import product

import numpy as np
import torch

import heads
from headcheck.oracles import heads as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import (
    BERT,
    EVERY_ROW,
    FIXED,
    GPT,
    MIXED,
    RIGHT,
    TOKEN_MASKS,
    TOKENS,
    build,
)
from headcheck.properties.strategies import (
    HiddenBatch,
    RewardPairs,
    as_array,
    forms,
    hidden_batch,
    hidden_batches,
    mask_forms,
    reward_pairs,
)
from headcheck.properties.tolerances import Tolerance, largest, rounding, through_layers

LOSS = "heads.pairwise_reward_loss(chosen, rejected)"


def pairs(chosen: list[float], rejected: list[float], dtype: torch.dtype = torch.float64) -> RewardPairs:
    return RewardPairs(torch.tensor(chosen, dtype=dtype), torch.tensor(rejected, dtype=dtype))


def loss_tolerance(given: RewardPairs) -> Tolerance:
    """Rounding, and what torch's own softplus leaves out: from 20 up it returns its argument."""
    gaps = as_array(given.rejected) - as_array(given.chosen)
    dropped = float(np.exp(-gaps[gaps >= 20]).max(initial=0.0))
    return Tolerance(atol=rounding(given.chosen.dtype, len(gaps), largest(*given)).atol + dropped)


def check_loss(given: RewardPairs) -> None:
    with Case(heads, **given._asdict()) as case:
        case.close(LOSS, oracle.pairwise_reward_loss(*map(as_array, given)), loss_tolerance(given))


def check_rewards(case: Case, batch: HiddenBatch, call: str, backbone: str = FIXED) -> None:
    case.run(*build("RewardHead", batch.h, backbone=backbone), f"rewards = {call}")
    last = oracle.pool(as_array(batch.h), batch.mask, "last")
    expected = oracle.linear(last, case.value("as_array(clf.score.weight)"))[:, 0]
    case.close("rewards", expected, rounding(batch.h.dtype, last.shape[1], largest(last)))


@for_all(
    hidden_batches(dtypes=[torch.float32, torch.float64], tensors=False),
    hidden_batch([[1]], d_model=1),
    hidden_batch([[1, 1, 0], [0, 1, 1]]),
    hidden_batch(EVERY_ROW, torch.float64, math.nan),
    HiddenBatch(torch.tensor([[[1e6, 0.0]], [[-1e6, 0.0]]]), np.ones((2, 1), dtype=np.bool_)),
)
def test_RewardHead_scores_the_last_real_token(batch: HiddenBatch) -> None:
    """`forward(ids, attn_mask=None)` gives `[B]`: the score of the last real token."""
    with Case(heads, **batch._asdict()) as case:
        check_rewards(case, batch, "clf(ids, mask)")


def test_RewardHead_without_a_mask() -> None:
    """A mask of `None` means all real."""
    batch = hidden_batch(np.ones((2, 3)), torch.float64)
    for backbone in (FIXED, "FixedDecoder(h)"):
        with Case(heads, h=batch.h) as case:
            check_rewards(case, batch, "clf(ids)", backbone)
            case.equal("rewards.dtype", torch.float64)
            case.agree("clf([[1, 0]])", "clf([[0]])", rounding(torch.float64, 2, largest(batch.h)))


def test_RewardHead_takes_every_form() -> None:
    """Ids and masks may be tensors, NumPy arrays or lists, and are left unchanged."""
    batch = hidden_batch(MIXED)
    for tokens, mask in zip(forms(np.arange(20).reshape(5, 4)) * 2, mask_forms(MIXED), strict=True):
        with Case(heads, h=batch.h, tokens=tokens, mask=mask) as case:
            check_rewards(case, batch, "clf(tokens, attn_mask=mask)")
            case.unchanged("tokens", "mask")


def test_RewardHead_reaches_the_backbone_through_hidden_states() -> None:
    """An encoder gets the mask, and a decoder refuses all but right padding."""
    batch = hidden_batch(RIGHT)
    with Case(heads, **batch._asdict()) as case:
        check_rewards(case, batch, "clf(ids, mask)", "FixedDecoder(h)")
        case.refuses("clf([[1, 2, 3]], [[0, 1, 1]])")
        case.refuses("clf([[1, 2, 3]], [[1, 0, 1]])")
    for mask in TOKEN_MASKS:
        with Case(heads, ids=TOKENS.ids, mask=mask) as case:
            case.run("clf = heads.RewardHead(FixedEncoder(torch.ones(3, 4, 2)), 2)", "clf(ids, mask)")
            case.close("clf.backbone.calls[-1].attn_mask", mask)
    for backbone, hidden in [(BERT, "(ids, None, mask)"), (GPT, ".hidden(ids)")]:
        with Case(heads, ids=torch.tensor(TOKENS.ids), mask=torch.tensor(TOKENS.mask)) as case:
            case.run(f"clf = widen(heads.RewardHead({backbone}, 8).double()).eval()")
            last = f"clf.backbone{hidden}[[0, 1, 2], [3, 1, 0]]"
            case.agree("clf(ids, mask)", f"{last} @ clf.score.weight[0]", through_layers(torch.float64))


def test_RewardHead_score_is_a_linear_without_bias() -> None:
    """`score` is a `Linear(d_model, 1)` without bias."""
    with Case(heads) as case:
        case.run("clf = heads.RewardHead(FixedEncoder(torch.ones(1, 1, 3)), 3)")
        case.holds("isinstance(clf.score, torch.nn.Linear)", "`score` is an nn.Linear")
        case.equal("tuple(clf.score.weight.shape)", (1, 3))
        case.holds("clf.score.bias is None", "`score` has no bias")


def test_RewardHead_learns_to_widen_the_margin() -> None:
    """The reward is the score of the last real token, so a step on the pairwise loss widens the margin."""
    h, mask = hidden_batch([[1, 1], [1, 0]], torch.float64)
    with Case(heads, h=h, mask=mask) as case:
        case.run(
            *build("RewardHead", h, backbone="FixedEncoder(h, trainable=True)"),
            "before = clf(ids, mask)",
            "heads.pairwise_reward_loss(before[:1], before[1:]).backward()",
        )
        case.close("clf.backbone.states.grad.any(dim=1)", [0, 1, 1, 0])
        case.run("clf.score.weight.data -= 0.1 * clf.score.weight.grad", "after = clf(ids, mask)")
        case.holds("after[0] - after[1] > before[0] - before[1]", "the margin grows")


def test_pairwise_reward_loss_worked_example() -> None:
    """The loss is the mean over pairs of `softplus(r_rejected - r_chosen)`."""
    with Case(heads, chosen=torch.tensor([2.0, 5.0]), rejected=torch.tensor([0.0, 3.0])) as case:
        case.close(LOSS, math.log1p(math.exp(-2)), rounding(torch.float32, 2))


@for_all(
    reward_pairs(),
    pairs([0.3], [0.3]),
    pairs([0.3, -1.1], [1.7, -2.2], torch.float32),
    *(pairs([margin], [0.0]) for margin in (0.1, 12.0, -12.0, 25.0, -19.0, -25.0, -120.0)),
    pairs([0.3, -1.1, 2.0, 0.7], [1.7, -2.2, 2.0, 9.0]),
)
def test_pairwise_reward_loss_is_the_mean_softplus(given: RewardPairs) -> None:
    """The loss is the mean over pairs of `softplus(r_rejected - r_chosen)`."""
    check_loss(given)


@for_all(reward_pairs([torch.float64], scales=[1.0]), pairs([0.3, -1.1], [1.7, -2.2]), share=0.4)
def test_pairwise_reward_loss_ignores_a_common_shift(given: RewardPairs) -> None:
    """The loss depends on the margins `r_chosen - r_rejected` alone."""
    with Case(heads, **given._asdict()) as case:
        for shift in (1000, -1000):
            shifted = f"heads.pairwise_reward_loss(chosen + {shift}, rejected + {shift})"
            case.agree(shifted, LOSS, rounding(torch.float64, len(given.chosen), 1000))


def test_pairwise_reward_loss_is_finite_for_huge_margins() -> None:
    """The loss is finite for margins of ±1e4."""
    for dtype, margins in product([torch.float32, torch.float64], [[1e4], [-1e4], [1e4, -1e4, 1.0]]):
        check_loss(pairs(margins, [0.0] * len(margins), dtype))
    for dtype in (torch.float16, torch.bfloat16):  # in float16 the sum of these losses is not finite
        with Case(heads, **pairs([-1e4] * 8 + [1e4], [0.0] * 9, dtype)._asdict()) as case:
            case.close(LOSS, 8e4 / 9, Tolerance(rtol=4 * torch.finfo(dtype).eps))


def test_pairwise_reward_loss_keeps_float64() -> None:
    """For float64 rewards the loss is computed in float64."""
    with Case(heads, **pairs([0.3], [1.7])._asdict()) as case:
        case.equal(f"{LOSS}.dtype", torch.float64)


def test_pairwise_reward_loss_gradient() -> None:
    """The loss is the mean of `softplus(r_rejected - r_chosen)`, as a function of both rewards."""
    given = pairs([0.3, -1.1, 6.0], [1.7, -2.2, 0.5])
    with Case(heads, **given._asdict()) as case:
        case.run("heads.pairwise_reward_loss(chosen.requires_grad_(), rejected.requires_grad_()).backward()")
        for name, grad in zip(
            given._fields, oracle.pairwise_reward_loss_grad(*map(as_array, given)), strict=True
        ):
            case.close(f"{name}.grad", grad, rounding(torch.float64, 3))


def test_pairwise_reward_loss_refuses_other_shapes() -> None:
    """`pairwise_reward_loss` refuses unless both rewards are `[B]`."""
    shapes = [(2,), (3,), (1,), (), (2, 1), (1, 2), (2, 2), (1, 1)]
    with Case(heads) as case:
        for first, second in product(shapes, shapes):
            if first != second or len(first) != 1:
                case.refuses(f"heads.pairwise_reward_loss(torch.ones({first}), torch.ones({second}))")


def test_pairwise_reward_loss_leaves_its_inputs_alone() -> None:
    """No function changes the arrays it is given."""
    for dtype in (torch.float32, torch.float64):
        with Case(heads, **pairs([0.3, -1e4], [1.7, -2.2], dtype)._asdict()) as case:
            case.run(LOSS)
            case.unchanged("chosen", "rejected")

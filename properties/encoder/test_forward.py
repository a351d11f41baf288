"""Hidden states, attention probabilities and both heads' logits, in eval mode."""

import numpy as np
import torch

import encoder
from headcheck.oracles import encoder as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.encoder.inputs import (
    CLOSE,
    CORNERS,
    IDS,
    MASK,
    MODELS,
    SMALL,
    TINY,
    Trial,
    build,
    encoded,
    mlm_logits,
    trials,
    weights,
)
from headcheck.properties.strategies import forms, mask_forms
from headcheck.properties.tolerances import through_layers

REAL = "[torch.tensor(mask)]"
LARGEST_RESULT = """class Watch(torch.overrides.TorchFunctionMode):
    largest = 0
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            Watch.largest = max(Watch.largest, result.numel())
        return result"""


@for_all(trials(), *CORNERS, share=0.6)
def test_Encoder_is_a_pre_ln_transformer(trial: Trial) -> None:
    """The states at real positions follow the contract's formulas, for any padding; `None` is all real."""
    settings, ids, mask = trial
    with Case(encoder, ids=ids, mask=mask) as case:
        build(case, "Encoder", settings)
        case.run("h = model(ids, mask)")
        case.equal("tuple(h.shape), h.dtype", ((*ids.shape, settings["d_model"]), torch.float64))
        case.close(f"h{REAL}", encoded(case, *trial).hidden[mask], CLOSE)
        case.holds("h.isfinite().all()", "states are finite in padding too")
        case.close("model(ids)", encoded(case, settings, ids, None).hidden, CLOSE)


def test_Encoder_ignores_padding_however_high_its_score() -> None:
    """Padding has no effect on real positions: a large negative number is not enough of a mask."""
    with Case(encoder, ids=IDS, mask=MASK) as case:
        build(case, "Encoder", TINY)
        case.run("model.get_parameter('layers.0.qkv.weight').data[:16] *= 1e6")
        expected = encoded(case, TINY, IDS, MASK)
        case.close(f"model(ids, mask){REAL}", expected.hidden[MASK], CLOSE)
        probabilities = f"model(ids, mask, True)[1].transpose(1, 2){REAL}"
        case.close(probabilities, expected.attention.swapaxes(1, 2)[MASK], CLOSE)


@for_all(trials(), *CORNERS, share=0.3)
def test_Encoder_returns_the_last_layers_attention(trial: Trial) -> None:
    """`return_attention` adds the last layer's probabilities, with no gradient and 0 for padded keys."""
    settings, ids, mask = trial
    for kind in ("Encoder", "Classifier"):
        with Case(encoder, ids=ids, mask=mask) as case:
            build(case, kind, settings)
            case.run("result, p = model(ids, attn_mask=mask, return_attention=True)")
            case.agree("result", "model(ids, mask)", CLOSE)
            case.equal("result.requires_grad, p.requires_grad", (True, False))
            expected = encoded(case, *trial).attention
            case.close(f"p.transpose(1, 2){REAL}", expected.swapaxes(1, 2)[mask], CLOSE)
            case.holds("p.isfinite().all()", "probabilities are finite for padded queries too")
            case.holds(
                "not (as_array(p) * (mask[:, None, :, None] & ~mask[:, None, None, :])).any()",
                "a real query gives a padded key exactly 0",
            )
            case.close("model(ids, None, True)[1]", encoded(case, settings, ids, None).attention, CLOSE)


def test_Encoder_attention_is_at_least_float32() -> None:
    """The probabilities are in at least float32, for a model in half precision too."""
    for dtype in ("float", "bfloat16", "half"):
        with Case(encoder, ids=IDS, mask=MASK) as case:
            build(case, "Encoder", TINY, dtype=dtype)
            case.run("p = model(ids, mask, True)[1]")
            case.holds("p.dtype in (torch.float32, torch.float64)", "float32 or float64")
            case.close(f"p.sum(dim=3).transpose(1, 2){REAL}", np.ones((13, 2)), through_layers(torch.float32))


@for_all(trials(), *CORNERS, share=0.4)
def test_MaskedLM_gives_the_logits_of_its_head(trial: Trial) -> None:
    """The logits are `transform_norm(gelu(transform(h))) Wᵀ + vocab_bias`; a tied `W` is the token table."""
    settings, ids, mask = trial
    with Case(encoder, ids=ids, mask=mask) as case:
        build(case, "MaskedLM", settings)
        case.close(f"model(ids, attn_mask=mask){REAL}", mlm_logits(case, *trial)[mask], CLOSE)
        case.holds("model(ids, mask).isfinite().all()", "logits are finite in padding too")
        case.close("model(ids)", mlm_logits(case, settings, ids, None), CLOSE)


@for_all(trials(), *CORNERS, share=0.2)
def test_MaskedLM_gathers_the_masked_positions(trial: Trial) -> None:
    """With `positions`, the result is the `[N, V]` logits of its true places, row by row; N may be 0."""
    settings, ids, mask = trial
    some = mask & (ids % 3 != 1)
    with Case(encoder, ids=ids, mask=mask, some=some) as case:
        build(case, "MaskedLM", settings)
        expected = mlm_logits(case, *trial)
        case.close("model(ids, mask, some)", expected[some], CLOSE)
        case.close("model(ids, mask, positions=mask)", expected[mask], CLOSE)
        case.equal("tuple(model(ids, mask, np.zeros_like(mask)).shape)", (0, 11))
        case.equal("len(model(ids, mask, np.ones_like(mask)))", mask.size)  # a true place may be padding
        case.close("model(ids, positions=some)", mlm_logits(case, settings, ids, None)[some], CLOSE)


def test_MaskedLM_computes_no_other_logits() -> None:
    """With `positions`, the other places' logits are never computed."""
    for tied in (True, False):
        with Case(encoder, ids=IDS, positions=IDS == 9) as case:
            build(case, "MaskedLM", {**TINY, "vocab": 200, "tied": tied})
            case.run(LARGEST_RESULT, "with Watch():\n    model(ids, None, positions)")
            case.holds("Watch.largest < 4 * 5 * 200", "no tensor is as large as [B, T, V]")


@for_all(trials(), *CORNERS, share=0.4)
def test_Classifier_reads_the_first_real_token(trial: Trial) -> None:
    """The logits are `output(tanh(pooler(h)))`, for the state of each row's first real token."""
    settings, ids, mask = trial
    with Case(encoder, ids=ids, mask=mask) as case:
        build(case, "Classifier", settings)
        for call, real in [("model(ids, mask)", mask), ("model(ids)", None)]:
            hidden = encoded(case, settings, ids, real).hidden
            case.close(call, oracle.class_logits(weights(case), hidden, real), CLOSE)


def test_Classifier_needs_two_classes() -> None:
    """`Classifier` keeps `n_classes`, 2 by default, and refuses fewer."""
    with Case(encoder, settings=TINY) as case:
        case.run("config = encoder.EncoderConfig(**settings)")
        case.equal("encoder.Classifier(config).n_classes", 2)
        case.equal("encoder.Classifier(config, n_classes=5).n_classes", 5)
        for n_classes in (1, 0, -1):
            case.refuses(f"encoder.Classifier(config, {n_classes})")


def test_models_take_tensors_arrays_and_lists() -> None:
    """Ids and masks may be tensors, arrays or lists, masks bool or 0/1; none of them is changed."""
    ids, masks = forms(IDS), mask_forms(MASK)
    inputs = {f"ids{i}": x for i, x in enumerate(ids)} | {f"mask{i}": x for i, x in enumerate(masks)}
    for kind in MODELS:
        with Case(encoder, mask=MASK, **inputs) as case:
            build(case, kind, TINY, dtype="float")
            hidden = encoded(case, TINY, IDS, MASK).hidden
            call, expected = f"model(ids=ids{{0}}, attn_mask=mask{{1}}){REAL}", hidden[MASK]
            if kind == "MaskedLM":
                call, expected = "model(ids{0}, mask{1}, mask{1})", mlm_logits(case, TINY, IDS, MASK)[MASK]
            elif kind == "Classifier":
                call, expected = "model(ids{0}, mask{1})", oracle.class_logits(weights(case), hidden, MASK)
            for i in range(len(masks)):
                case.close(call.format(i % len(ids), i), expected, through_layers(torch.float32))
            case.unchanged(*inputs)


def test_models_refuse_a_row_with_no_real_token() -> None:
    """A batch in which any row has no real token is refused."""
    for kind in MODELS:
        with Case(encoder) as case:
            build(case, kind, TINY)
            for mask in ([[0, 0]], [[1, 1], [0, 0]], [[0, 0], [1, 1]], [[1, 0], [0, 0], [0, 1]]):
                case.refuses(f"model(torch.ones({len(mask)}, 2, dtype=torch.int64), torch.tensor({mask}))")


def test_models_refuse_ids_and_masks_that_do_not_fit() -> None:
    """`T > max_len`, an id outside the vocabulary, and a mask or `positions` of another shape are refused."""
    for kind in MODELS:
        with Case(encoder, ids=torch.tensor(IDS)) as case:
            build(case, kind, SMALL)
            for ids in ([[1] * 8], [[1, 11]], [[-1, 1]]):
                case.refuses(f"model(torch.tensor({ids}))")
            for shape in [(1, 5), (4, 1), (4, 4), (5, 4), (5,), (4,), (4, 5, 1)]:
                case.refuses(f"model(ids, torch.ones({shape}, dtype=torch.bool))")
                if kind == "MaskedLM":
                    case.refuses(f"model(ids, None, torch.ones({shape}, dtype=torch.bool))")

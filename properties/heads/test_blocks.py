"""The provided blocks: the generator, the backbones, the logistic fit and the metrics."""

from itertools import product
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import heads
from headcheck.oracles import heads as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import BERT, GPT, MIXED, TOKENS
from headcheck.properties.strategies import (
    LAYOUTS,
    TokenBatch,
    forms,
    mask_forms,
    normal,
    seeds,
    token_batches,
)
from headcheck.properties.tolerances import NEWTON, Tolerance, rounding, through_layers

CLOSE = through_layers(torch.float64)
COUNTED = rounding(torch.float64, 40)
DIFFERENCE = Tolerance(rtol=1e-6, atol=1e-6)  # a central difference in float64
X = normal(3, 12, 2) * 2
Y = np.array([1, 0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 1])
streams = st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 2**63 - 1))
STREAM_CORNERS = [(0, 54), (1, 0), (2**64 - 1, 2**63 - 1)]


def test_PCG32_worked_examples() -> None:
    """Seed 42 starts a15c02b7 7b47f409 ba1d3330 83d2f293, and seed 0 gives the contract's draws."""
    with Case(heads) as case:
        case.run("rng = heads.PCG32(42)")
        case.equal("[rng.next_u32() for _ in range(4)]", [0xA15C02B7, 0x7B47F409, 0xBA1D3330, 0x83D2F293])
        case.run("rng = heads.PCG32(0)")
        case.equal("[rng.below(10) for _ in range(8)]", [1, 3, 4, 2, 5, 7, 2, 6])
        case.equal("heads.PCG32(0).uniform()", 0.2803122753265841)
        case.equal("heads.PCG32(0).substream('init').next_u32()", 2041846293)


@for_all(streams, *STREAM_CORNERS, share=0.4)
def test_PCG32_next_u32_and_uniform(stream: tuple[int, int]) -> None:
    """PCG XSH-RR 64/32; `uniform()` is `((a >> 5) · 2²⁶ + (b >> 6)) / 2⁵³` of two draws."""
    for method, count in [("next_u32", 64), ("uniform", 8)]:
        draw = getattr(oracle.PCG32(*stream), method)
        with Case(heads) as case:
            case.run(f"rng = heads.PCG32{stream}")
            case.equal(f"[rng.{method}() for _ in range({count})]", [draw() for _ in range(count)])


@for_all(streams, *STREAM_CORNERS, share=0.2)
def test_PCG32_below_redraws_low_values(stream: tuple[int, int]) -> None:
    """`below(n)` redraws while `r < (2³² − n) mod n`, then gives `r mod n`."""
    first = oracle.PCG32(*stream).next_u32()
    # With the last two, a first draw under 2³¹ lies exactly on the limit, and just under it.
    for n in (1, 2, 10, 2**31 + 1, 2**32 - 1, 2**32 - first, max(1, 2**32 - first - 1)):
        expected = oracle.PCG32(*stream)
        with Case(heads) as case:
            case.run(f"rng = heads.PCG32{stream}")
            draws = [expected.below(n) for _ in range(12)]
            case.equal(f"[rng.below({n}) for _ in range(12)], rng.next_u32()", (draws, expected.next_u32()))


@for_all(streams, *STREAM_CORNERS, share=0.2)
def test_PCG32_substream_depends_on_the_seed_alone(stream: tuple[int, int]) -> None:
    """`substream(name)` is `PCG32(mix(seed + p · 0x9E3779B97F4A7C15), seq=p)`; its parent is left alone."""
    parent = oracle.PCG32(*stream)
    with Case(heads) as case:
        case.run(f"rng = heads.PCG32{stream}")
        for name in (*oracle.SUBSTREAMS, "init"):
            child = parent.substream(name)
            case.run(
                f"child = rng.substream({name!r})",
                "draws = child.next_u32(), child.next_u32(), rng.next_u32()",
            )
            case.equal("draws", (child.next_u32(), child.next_u32(), parent.next_u32()))


def state(case: Case) -> dict[str, Any]:
    """The backbone's weights for the oracle, which knows them by the provided blocks' names."""
    weights: dict[str, Any] = case.value("{name: as_array(w) for name, w in model.state_dict().items()}")
    if not {"tok_emb.weight", "layers.0.ff_in.weight", "layers.0.attn_norm.weight"} & set(weights):
        pytest.skip("this backbone names its parts in its own way, which the contract allows")
    return weights


# At the small scale, the embeddings' variance is near LayerNorm's eps.
@for_all(
    st.tuples(token_batches(layouts=LAYOUTS, max_len=7), st.just(1.0)),
    (TOKENS, 1.0),
    (TOKENS._replace(mask=np.array(MIXED[1:4], dtype=np.bool_)), 2.0),
    (TOKENS, 1e-6),
    (
        TokenBatch(np.arange(4, 11)[None], np.ones((1, 7), dtype=np.int64), np.ones((1, 7), dtype=np.bool_)),
        1.0,
    ),
    share=0.2,
)
def test_BertEncoder_is_bert(drawn: tuple[TokenBatch, float]) -> None:
    """Exactly BERT without its pooler (post-LN, erf GELU, eps 1e-12), with two token types."""
    batch, scale = drawn
    with Case(heads, **batch._asdict()) as case:
        case.run(f"model = widen({BERT}.double(), scale={scale}).eval()")
        expected = oracle.bert_hidden(state(case), *batch, n_heads=4)
        case.close("model(ids, token_type_ids, mask)[torch.tensor(mask)]", expected[batch.mask], CLOSE)
        case.close("model(ids)", oracle.bert_hidden(state(case), batch.ids, n_heads=4), CLOSE)


@for_all(token_batches(max_len=7).map(lambda batch: batch.ids), TOKENS.ids, np.arange(4, 11)[None], share=0.2)
def test_GPT_is_gpt2(ids: Any) -> None:
    """Exactly GPT-2 (pre-LN, tanh GELU, eps 1e-5); `forward` gives logits by the tied embedding."""
    with Case(heads, ids=ids) as case:
        case.run(f"model = widen({GPT}.double()).eval()")
        case.close("model.hidden(ids)", oracle.gpt_hidden(state(case), ids, n_heads=4), CLOSE)
        case.close("model(ids)", oracle.gpt_logits(state(case), ids, n_heads=4), CLOSE)


def test_BertEncoder_and_GPT_pass_gradients_to_every_weight() -> None:
    """The backbones are exactly BERT and GPT-2, so their gradients are the slopes of their outputs."""
    for model in (BERT, GPT):
        with Case(heads, ids=TOKENS.ids) as case:
            case.run(
                f"model = widen({model}.double()).eval()",
                "model(ids).sin().sum().backward()",
                "start = [(p, p.detach().clone()) for p in model.parameters()]",
                "slope = sum((p.grad * w.cos()).sum() for p, w in start if p.grad is not None)",
                "def moved(step):\n"
                "    for p, w in start:\n"
                "        p.data = w + step * w.cos()\n"
                "    return model(ids).sin().sum()",
            )
            case.agree("slope", "(moved(1e-6) - moved(-1e-6)) / 2e-6", DIFFERENCE)


def test_BertEncoder_and_GPT_have_their_config_and_parts() -> None:
    """`.config` is the config, a dataclass; attention Linears are `layers.{i}.attn.{q,k,v,out}_proj`."""
    layers = 2 * (4 * (8 * 8 + 8) + (8 * 12 + 12) + (12 * 8 + 8) + 2 * 16)
    for model, size in [(BERT, (11 + 7 + 2) * 8 + 16 + layers), (GPT, (11 + 7) * 8 + 16 + layers)]:
        with Case(heads) as case:
            case.run("import dataclasses", f"model = {model}")
            dropout = [0.0] if model == BERT else []
            case.equal("dataclasses.astuple(model.config)", (11, 7, 8, 4, 2, 12, *dropout))
            case.equal("sum(p.numel() for p in model.parameters() if p.requires_grad)", size)
            for i, part in product((0, 1), ("q", "k", "v", "out")):
                name = f"layers.{i}.attn.{part}_proj"
                case.holds(
                    f"isinstance(model.get_submodule({name!r}), torch.nn.Linear)", f"{name} is a Linear"
                )


def test_BertEncoder_dropout_acts_only_in_training() -> None:
    """`BertConfig` has a `dropout`, which draws from torch's global generator in training mode."""
    with Case(heads, ids=TOKENS.ids) as case:
        case.run(
            f"plain = widen({BERT}).train()",
            "model = widen(heads.BertEncoder(heads.BertConfig(11, 7, 8, 4, 2, 12, dropout=0.5))).train()",
            "def draw(seed):\n    torch.manual_seed(seed)\n    return model(ids)",
        )
        case.agree("draw(1)", "draw(1)")
        case.holds("not torch.equal(draw(1), draw(2))", "another global seed drops other features")
        case.agree("model.eval()(ids)", "plain(ids)", through_layers(torch.float32))


def test_BertEncoder_and_GPT_are_seeded() -> None:
    """Equal seeds give equal initial weights, different seeds different ones; `None` is a fixed default."""
    for model in ("BertEncoder(heads.BertConfig", "GPT(heads.GPTConfig"):
        with Case(heads) as case:
            built = f"heads.{model}(3, 2, 2, 1, 1, 2), rng)"
            case.run(f"def weights(rng):\n    return [p.tolist() for p in {built}.parameters()]")
            case.holds("weights(0) == weights(0) == weights(heads.PCG32(0))", "equal seeds, equal weights")
            case.holds("weights(None) == weights(None)", "the default is fixed")
            case.holds("weights(0) != weights(1) != weights(2)", "different seeds, different weights")


def test_BertEncoder_and_GPT_take_every_form() -> None:
    """The blocks take tensors, arrays and lists alike, and leave them unchanged."""
    given = zip(forms(TOKENS.ids) * 2, forms(TOKENS.token_type_ids) * 2, mask_forms(TOKENS.mask), strict=True)
    named: dict[str, Any] = {}
    for k, values in enumerate(given):
        named |= dict(zip((f"ids{k}", f"types{k}", f"mask{k}"), values, strict=True))
    with Case(heads, **named) as case:
        case.run(f"bert = widen({BERT}.double()).eval()", f"gpt = widen({GPT}.double()).eval()")
        case.run("encoded, decoded = bert(ids0, types0, mask0), gpt(ids0)")
        for k in range(1, len(named) // 3):
            case.run(f"results = bert(ids{k}, types{k}, mask{k}), gpt(ids{k})")
            case.agree("results[0]", "encoded", CLOSE)
            case.agree("results[1]", "decoded", CLOSE)
        case.unchanged(*named)


@for_all(
    st.tuples(st.integers(2, 12), st.integers(1, 4), st.sampled_from([1.0, 0.1, 10.0]), seeds()),
    (3, 1, 1.0, 0),
    (12, 2, 0.3, 3),
    (12, 2, 0.0, 3),
    (3, 3, 1e-4, 1),
    share=0.4,
)
def test_logistic_regression_fit_minimises_the_penalised_loss(drawn: tuple[int, int, float, int]) -> None:
    """Minimises the summed log loss plus `l2/2 · ‖w‖²`; the intercept is last and unpenalised."""
    n, d, l2, seed = drawn
    rows = normal(seed, n, d)
    with Case(heads, X=rows, y=Y[:n]) as case:
        expected = oracle.logistic_regression_fit(rows, Y[:n], l2)
        case.close(f"heads.logistic_regression_fit(X, y, {l2})", expected, NEWTON)


def test_logistic_regression_fit_takes_full_newton_steps_from_zero() -> None:
    """At most `iters` full Newton steps from zero."""
    labels = (X[:, 0] > 1).astype(np.int64)
    with Case(heads, X=X, y=labels) as case:
        for iters in (1, 2, 3, 6):
            expected = oracle.logistic_regression_fit(X, labels, 0.01, iters)
            case.close(f"heads.logistic_regression_fit(X, y, 0.01, {iters})", expected, NEWTON)


def test_logistic_regression_fit_stops_by_the_size_of_the_weights() -> None:
    """It takes fewer steps only once a step is under 1e-12 of the weights' size, however small they are."""
    rows, labels = np.array([[-2.0], [-1.0], [1.0], [2.0]]), np.array([0, 1, 0, 1])
    with Case(heads, X=rows * 1e6, y=labels) as case:
        expected = oracle.logistic_regression_fit(rows, labels, 0.0)
        case.close("heads.logistic_regression_fit(X, y, 0.0) * [1e6, 1]", expected, NEWTON)


def test_logistic_regression_fit_refuses_a_singular_system() -> None:
    """`logistic_regression_fit` refuses a singular system."""
    column = np.array([1.0, -1.0, 1.0, -1.0])
    for other in (0 * column, column, np.ones(4)):
        with Case(heads, X=np.column_stack([column, other]), y=[1, 0, 0, 0]) as case:
            case.refuses("heads.logistic_regression_fit(X, y, 0.0)")


@for_all(st.tuples(st.sampled_from([1.0, 1e3]), seeds()), (1.0, 0), (10.0, 0), (1e3, 0), share=0.2)
def test_logistic_predict_proba_is_the_sigmoid(drawn: tuple[float, int]) -> None:
    """`logistic_predict_proba(X, w)` gives `[n]`, the probability of class 1; the intercept is last."""
    scale, seed = drawn
    w = normal(seed, 3) * scale
    with Case(heads, X=X, w=w) as case:
        expected = oracle.logistic_predict_proba(X, w)
        case.close("heads.logistic_predict_proba(X, w)", expected, rounding(torch.float64, 3, scale))


scored = st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 1)), max_size=10)


@for_all(scored, [], [(1, 1)], [(1, 1), (1, 0), (0, 1), (3, 0), (-2, 0), (1, 1)], share=0.6)
def test_roc_auc_counts_ties_half(pairs: list[tuple[int, int]]) -> None:
    """`roc_auc` is the share of rightly ranked pairs, and ties count half."""
    levels, labels = np.array([(0, 0), (1, 1), *pairs]).T
    for scores in (levels * 1.0, 0.5 + levels * 1e-13):
        with Case(heads, scores=scores, labels=labels) as case:
            case.close("heads.roc_auc(scores, labels)", oracle.roc_auc(scores, labels), COUNTED)


def test_roc_auc_refuses_one_class() -> None:
    """`roc_auc` refuses one class alone."""
    with Case(heads) as case:
        for label in (0, 1):
            case.refuses(f"heads.roc_auc([0.2, 0.7], [{label}, {label}])")


@for_all(
    st.tuples(st.integers(1, 40), st.integers(1, 4), st.sampled_from([None, 1, 4, 10]), seeds()),
    (3, 1, None, 0),
    (40, 1, None, 0),
    (40, 1, 4, 1),
    (40, 2, None, 2),
    (40, 4, 10, 3),
    (40, 4, 1, 3),
    (40, 2, 40, 4),
    share=0.6,
)
def test_ece_is_the_top_label_calibration_error(drawn: tuple[int, int, int | None, int]) -> None:
    """Top-label confidence in equal bins; `probs` is `[n]` for class 1, or `[n, C]`."""
    n, columns, bins, seed = drawn
    rng = np.random.default_rng(seed)
    probs = rng.random(n) if columns == 1 else rng.dirichlet(np.ones(columns), n)
    labels = rng.integers(max(2, columns), size=n)
    with Case(heads, probs=probs, labels=labels) as case:
        call = f"heads.ece(probs, labels{f', {bins}' if bins else ''})"
        case.close(call, oracle.ece(probs, labels, bins or 15), COUNTED)


def test_ece_bins_are_closed_on_the_right() -> None:
    """The bins are closed on the right."""
    table = [[0.5, 0.25, 0.25], [0.125, 0.625, 0.25]]
    corners: list[tuple[Any, list[int]]] = [
        ([0.75, 0.875], [1, 0]),
        ([0.25, 0.625], [0, 0]),
        ([1.0, 0.0, 0.875], [0, 0, 1]),
        (table, [0, 2]),
        ([[0.25, *[0.1875] * 4], [0.5, *[0.125] * 4]], [0, 1]),
    ]
    for probs, labels in corners:
        with Case(heads, probs=probs, labels=labels) as case:
            case.close("heads.ece(probs, labels, bins=4)", oracle.ece(probs, labels, 4), COUNTED)


def test_logistic_blocks_roc_auc_and_ece_take_every_form() -> None:
    """The blocks take tensors, arrays and lists alike, and leave them unchanged."""
    w = oracle.logistic_regression_fit(X, Y, 0.5)
    p = oracle.logistic_predict_proba(X, w)
    for k, y in enumerate([*forms(Y), Y.astype(np.float64)]):
        with Case(heads, X=forms(X)[k % 3], w=forms(w)[k % 3], p=forms(p)[k % 3], y=y) as case:
            case.run(
                "fit, proba = heads.logistic_regression_fit(X, y, 0.5), heads.logistic_predict_proba(X, w)",
                "auc, error = heads.roc_auc(p, y), heads.ece(p, y)",
            )
            case.close("fit", w, NEWTON)
            case.close("proba", p, COUNTED)
            case.close("[auc, error]", [oracle.roc_auc(p, Y), oracle.ece(p, Y)], COUNTED)
            case.unchanged("X", "w", "p", "y")

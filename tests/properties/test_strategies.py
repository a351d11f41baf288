"""The strategies reach every corner that they promise, and the test backbones do what they say."""

import math

import numpy as np
import pytest
import torch
from hypothesis import Phase, find, given, settings

from headcheck.impl import heads
from headcheck.oracles import heads as oracle
from headcheck.properties import strategies as hs
from headcheck.properties.strategies import sentiment

SEARCH = settings(max_examples=500, derandomize=True, database=None, phases=[Phase.generate])
QUICK = settings(max_examples=50, derandomize=True, database=None, deadline=None)


def padding(batch):
    return hs.as_array(batch.h)[~batch.mask]


def lengths(rows):
    return [math.hypot(*row) for row in rows]


CORNERS = {
    "one-token row": (hs.masks(), lambda m: m.shape[1] > 1 and (m.sum(axis=1) == 1).any()),
    "full row beside a padded one": (hs.masks(), lambda m: m.all(axis=1).any() and not m.all()),
    "single position": (hs.masks(), lambda m: m.shape == (1, 1)),
    "right padding": (hs.masks(), lambda m: m[:, 0].all() and not m[:, -1].all()),
    "left padding": (hs.masks(), lambda m: m[:, -1].all() and not m[:, 0].all()),
    "gap": (hs.masks(), lambda m: (m[:, :-2] & ~m[:, 1:-1] & m[:, 2:]).any()),
    "NaN in padding": (hs.hidden_batches(tensors=False), lambda b: np.isnan(padding(b)).any()),
    "infinity in padding": (hs.hidden_batches(tensors=False), lambda b: np.isinf(padding(b)).any()),
    "huge padding": (
        hs.hidden_batches(tensors=False),
        lambda b: ((padding(b) > 1e4) & (padding(b) < 1e5)).any(),
    ),
    "float16": (hs.hidden_batches(tensors=False), lambda b: b.h.dtype == torch.float16),
    "bfloat16": (hs.hidden_batches(tensors=False), lambda b: b.h.dtype == torch.bfloat16),
    "float64": (hs.hidden_batches(tensors=False), lambda b: b.h.dtype == torch.float64),
    "non-zero pad id": (hs.token_batches(), lambda b: b.ids[~b.mask].any()),
    "real id 0": (hs.token_batches(), lambda b: not b.ids[b.mask].all()),
    "label past the second class": (hs.labelled_batches(tensors=False), lambda b: b.labels.max() > 1),
    "labelled padding": (
        hs.labelled_batches(per_token=True, tensors=False),
        lambda b: (b.labels[~b.mask] >= 0).any(),
    ),
    "nothing counted": (
        hs.labelled_batches(per_token=True, tensors=False),
        lambda b: (b.labels == -100).all(),
    ),
    "margin over 1e4": (hs.reward_pairs(), lambda p: (p.chosen - p.rejected > 1e4).any()),
    "margin under -1e4": (hs.reward_pairs(), lambda p: (p.chosen - p.rejected < -1e4).any()),
    "short last batch": (hs.batch_splits(), lambda s: s[0] > s[1] and s[0] % s[1]),
    "batch larger than the data": (hs.batch_splits(), lambda s: s[0] < s[1]),
    "zero embedding": (hs.embeddings(3), lambda e: 0 in lengths(e)),
    "tiny embedding": (hs.embeddings(3), lambda e: any(0 < x < 1e-299 for x in lengths(e))),
    "huge embedding": (hs.embeddings(3), lambda e: max(lengths(e)) > 1e299),
    "more than two classes": (hs.linear_heads(), lambda head: len(head["classes"]) > 2),
}


@pytest.mark.parametrize("corner", CORNERS)
def test_corner_is_reached(corner):
    strategy, is_corner = CORNERS[corner]
    assert is_corner(find(strategy, lambda value: bool(is_corner(value)), settings=SEARCH))


@QUICK
@given(hs.hidden_batches(tensors=False))
def test_every_row_has_a_real_token_and_real_states_are_finite(batch):
    assert batch.mask.any(axis=1).all()
    assert np.isfinite(hs.as_array(batch.h)[batch.mask]).all()


@QUICK
@given(hs.masks(["right"]), hs.masks(["left"]))
def test_a_layout_keeps_to_its_side(right, left):
    assert (right[:, :-1] >= right[:, 1:]).all()
    assert (left[:, :-1] <= left[:, 1:]).all()


def test_an_unknown_layout_is_named():
    with pytest.raises(ValueError, match="middle"):
        find(hs.masks(["middle"]), lambda mask: True, settings=SEARCH)


@QUICK
@given(hs.threshold_batches())
def test_threshold_batches_score_exactly_the_threshold(batch):
    assert oracle.head_probs(batch.head, batch.embeddings)[0, -1] == batch.head["threshold"]


@QUICK
@given(hs.policy_batches())
def test_policy_batches_fit_their_head_and_have_both_labels(batch):
    assert batch.embeddings.shape == (len(batch.labels), batch.head["dim"])
    assert batch.head["W"].shape == (len(batch.head["classes"]), batch.head["dim"])
    assert set(batch.labels.tolist()) == {0, 1}


def test_forms_hold_the_same_values_in_every_container():
    for given_forms in (hs.forms([[1, 0]]), hs.mask_forms([[1, 0]])):
        assert {type(form) for form in given_forms} == {list, np.ndarray, torch.Tensor}
        assert all(hs.as_array(form).tolist() == [[1, 0]] for form in given_forms)


def test_fixed_backbones_give_their_states_and_record_calls():
    h = torch.tensor(hs.normal(0, 3, 2, 4))
    encoder, decoder = hs.FixedEncoder(h).eval(), hs.FixedDecoder(h)
    assert torch.equal(encoder(encoder.ids[1:], None, torch.ones(2, 2)), h[1:])
    [call] = encoder.calls
    assert (call.ids.tolist(), call.token_type_ids, call.training) == ([[2, 3], [4, 5]], None, False)
    assert torch.equal(decoder.hidden(decoder.ids), h)
    assert not torch.equal(decoder(decoder.ids), h)
    assert not hasattr(encoder, "hidden")


def test_widen_forgets_the_initial_weights_but_not_fixed_states():
    h = torch.ones(1, 2, 3)
    first, second = (hs.widen(heads.SequenceClassifier(hs.FixedEncoder(h), 3, 2, rng=rng)) for rng in (1, 2))
    assert torch.equal(first.classifier.weight, second.classifier.weight)
    assert torch.equal(first.backbone(first.backbone.ids), h)
    assert not torch.equal(hs.widen(second, seed=1).classifier.weight, first.classifier.weight)


def test_widen_makes_a_padding_leak_plain():
    def leak(model):
        padded = model.eval()([[1, 2, 0, 0]])[:, :2]  # no mask
        return (padded - model([[1, 2]])).abs().max().item()

    model = heads.BertEncoder(heads.BertConfig(11, 7, 8, 4, 2, 12))
    for module in hs.widen(model).modules():  # BERT's published initialisation
        if isinstance(module, torch.nn.Linear):
            torch.nn.init.normal_(module.weight, std=0.02, generator=torch.Generator().manual_seed(0))
    torch.nn.init.zeros_(model.tok_emb.weight[0])
    narrow = leak(model)
    assert leak(hs.widen(model)) > max(0.1, 10 * narrow)
    assert model.tok_emb.weight[0].abs().min() > 0


def test_sentiment_labels_follow_negation_and_contrast():
    pairs = sentiment.sentences()
    assert len(dict(pairs)) == 2000
    assert sum(label for _, label in pairs) == 1000
    for text, label in pairs:
        deciding = text.split(" but ")[-1].split()
        assert label == (deciding[-1] in sentiment.ADJECTIVES[1]) ^ ("not" in deciding)
    assert {(" not " in text, " but " in text) for text, _ in pairs} == {(0, 0), (0, 1), (1, 0), (1, 1)}


def test_sentiment_corpus_spells_the_sentences():
    rows = zip(*sentiment.corpus(), strict=True)
    spelled = [(" ".join(sentiment.WORDS[i] for i in ids[mask][1:]), label) for ids, mask, label in rows]
    assert spelled == sentiment.sentences()


@QUICK
@given(hs.hidden_batches(width=8), hs.labelled_batches(width=5))
def test_batches_take_a_width_and_give_tensors(hidden, labelled):
    assert (hidden.h.shape[2], labelled.h.shape[2]) == (8, 5)
    assert hidden.mask.dtype == labelled.mask.dtype == torch.bool and labelled.labels.dtype == torch.int64


@QUICK
@given(hs.arguments("float[B T>=2 8], pads[B 1 T], labels[T B]<C, n=lengths[B]<T, p=prob[B T-1], size=C"))
def test_a_line_gives_arguments_that_fit_each_other(drawn):
    x, pads, labels, lengths, p, size = drawn
    assert list(drawn.kwargs) == ["n", "p", "size"] and drawn.args == drawn[:3]
    assert x.shape == (drawn.sizes["B"], drawn.sizes["T"], 8) and p.shape == (len(x), x.shape[1] - 1)
    assert torch.equal(pads[:, 0], torch.arange(x.shape[1]) >= lengths[:, None]) and lengths.min() >= 2
    assert torch.equal(labels.T == -100, pads[:, 0]) and labels.max() < size
    assert ((p > 0) & (p < 1)).all()

"""What the reference and its blocks refuse beyond the contract, each with a message that names the cause."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from headcheck import impl
from headcheck.impl import heads

IDS = [[1, 2, 3], [4, 5, 0]]
MASK = [[1, 1, 1], [1, 1, 0]]
HEAD = {"W": [[0.0, 0.0], [1.0, 2.0]], "b": [0.0, -1.0], "threshold": 0.5}


def bert():
    return impl.BertEncoder(impl.BertConfig(7, 4, 4, 2, 1, 8))


def gpt():
    return impl.GPT(impl.GPTConfig(7, 4, 4, 2, 1, 8))


def classifier():
    return heads.SequenceClassifier(bert(), 4, 3)


REFUSALS = [
    ("singular: give labels of both", lambda: impl.logistic_regression_fit([[1.0], [1.0]], [0, 1], 0.0)),
    (r"ids must be \[B, T\], not \[2\]", lambda: heads.hidden_states(bert(), [1, 2])),
    ("whole numbers", lambda: heads.hidden_states(bert(), [[1.5]])),
    (r"h must be \[B, T, d\]", lambda: heads.pool(torch.ones(2, 3), None, "cls")),
    ("bool or 0/1", lambda: heads.pool(torch.ones(1, 2, 3), [[0, -math.inf]], "mean")),
    ("labels must be from 0 to 2", lambda: classifier()(IDS, labels=[0, 3])),
    ("labels must be from 0 to 2", lambda: classifier()(IDS, labels=[0, -1])),
    (r"labels must have shape \[2\]", lambda: classifier()(IDS, labels=[[0], [1]])),
    (
        r"labels must have shape \[2, 3\]",
        lambda: heads.TokenClassifier(bert(), 4, 2)(IDS, labels=[[0, 1, 0]]),
    ),
    (r"attn_mask must have shape \[2, 3\]", lambda: heads.predict(classifier(), IDS, MASK * 2, batch_size=2)),
    (r"b must have shape \[2\]", lambda: heads.head_probs(HEAD | {"b": [0.0]}, [[3, 4]])),
    ("W must be finite", lambda: heads.head_probs(HEAD | {"W": [[0, 0], [math.nan, 0]]}, [[3, 4]])),
    ("embeddings must have 2 dimensions", lambda: heads.head_probs(HEAD, [3, 4])),
    (r"embeddings must have shape \[1, 2\]", lambda: heads.head_probs(HEAD, [[3, 4, 5]])),
    ("embeddings must be finite", lambda: heads.fit_linear_head([[1.0], [math.inf]], [0, 1], "ab", 1.0)),
    ("ids must be from 0 to 6", lambda: bert()([[7]])),
    ("ids must be from 0 to 6", lambda: gpt()([[-1]])),
    ("T from 1 to 4", lambda: bert()([[1] * 5])),
    ("T from 1 to 4", lambda: gpt()([[]])),
    ("T from 1 to 4", lambda: gpt()([1, 2])),
    ("token_type_ids must be from 0 to 1", lambda: bert()([[1]], [[2]])),
    ("the shape of ids", lambda: bert()(IDS, MASK[:1])),
    ("the shape of ids", lambda: bert()(IDS, None, MASK[:1])),
    (r"n_heads \(3\) must divide d_model \(4\)", lambda: impl.BertConfig(7, 4, 4, 3, 1, 8)),
    ("vocab must be a positive integer", lambda: impl.GPTConfig(0, 4, 4, 2, 1, 8)),
    ("d_ff must be a positive integer", lambda: impl.GPTConfig(7, 4, 4, 2, 1, 8.5)),
    ("n_layers must be from 0 to 1024", lambda: impl.GPTConfig(7, 4, 4, 2, 1025, 8)),
    ("n_layers must be from 0 to 1024", lambda: impl.GPTConfig(7, 4, 4, 2, -1, 8)),
    ("n must be from 1", lambda: impl.PCG32(0).below(0)),
    ("n must be from 1", lambda: impl.PCG32.below(None, 2**32 + 1)),  # with a generator it would never end
    ("substream must be one of", lambda: impl.PCG32(0).substream("other")),
    ("r must be at least 1", lambda: heads.lora_classifier(classifier(), 0, 1.0)),
    ("alpha positive and finite", lambda: heads.lora_classifier(classifier(), 1, 0.0)),
    ("alpha positive and finite", lambda: heads.lora_classifier(classifier(), 1, math.inf)),
    ("init must be one of", lambda: heads.lora_classifier(classifier(), 1, 1.0, init="other")),
    ("matches no Linear", lambda: impl.inject_lora(nn.Linear(2, 2), lambda *_: True, 1, 1.0)),
    ("finite matrix", lambda: impl.logistic_regression_fit([1.0, 2.0], [0, 1], 1.0)),
    ("finite matrix", lambda: impl.logistic_predict_proba([[math.nan]], [1.0, 0.0])),
    ("one label for each of 2 rows", lambda: impl.logistic_regression_fit([[1], [2]], [1], 1.0)),
    ("bool or 0/1", lambda: impl.logistic_regression_fit([[1], [2]], [-1, 1], 1.0)),
    ("l2 and iters", lambda: impl.logistic_regression_fit([[1], [2]], [0, 1], -0.5)),
    ("l2 and iters", lambda: impl.logistic_regression_fit([[1], [2]], [0, 1], math.inf)),
    ("l2 and iters", lambda: impl.logistic_regression_fit([[1], [2]], [0, 1], 1.0, -1)),
    (r"w must be \[2\]", lambda: impl.logistic_predict_proba([[1.0]], [1.0])),
    ("no score may be NaN", lambda: impl.roc_auc([0.1, math.nan], [0, 1])),
    (r"both be \[n\]", lambda: impl.roc_auc([0.1, 0.2, 0.3], [0, 1])),
    (r"both be \[n\]", lambda: impl.roc_auc([[0.1, 0.2]], [[0, 1]])),
    ("probs must be", lambda: impl.ece([[0.0, 1.5]], [0])),
    ("probs must be", lambda: impl.ece([[-0.5, 1.0]], [0])),
    ("probs must be", lambda: impl.ece([], [])),
    ("probs must be", lambda: impl.ece(0.5, [0])),
    (r"labels must be \[1\], with values from 0 to 1", lambda: impl.ece([0.5], [2])),
    (r"labels must be \[2\]", lambda: impl.ece([0.5, 0.5], [1])),
    ("bins must be at least 1", lambda: impl.ece([0.5], [1], bins=0)),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS, ids=[message for message, _ in REFUSALS])
def test_bad_input_is_refused_with_its_cause(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_refused_injection_leaves_the_model_trainable():
    clf = classifier()
    with pytest.raises(ValueError, match="matches no Linear"):
        heads.lora_classifier(clf, 1, 1.0, target=lambda *_: False)
    assert impl.trainable_fraction(clf) == 1.0


def test_adapters_do_not_stack():
    clf = classifier()
    heads.lora_classifier(clf, 1, 1.0)
    with pytest.raises(ValueError, match="merge_lora first"):
        heads.lora_classifier(clf, 1, 1.0, target=lambda *_: True)


@pytest.mark.parametrize("init", ["default", "pissa"])
def test_merging_leaves_a_tied_weight_alone_at_any_rank(init):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).double().eval()
    model[1].weight = model[0].weight
    x = torch.eye(2, dtype=torch.float64)
    before = model(x)
    impl.inject_lora(model, lambda name, _: name == "0", 3, 2.0, init)
    assert not model[0].training
    torch.testing.assert_close(model(x), before)
    nn.init.ones_(model[0].lora_B.weight)
    adapted = model(x)
    impl.merge_lora(model)
    torch.testing.assert_close(model(x), adapted)


def test_nan_in_padding_stays_out_of_the_token_heads_gradient():
    class Fixed(nn.Module):
        def forward(self, ids, token_type_ids, attn_mask):
            return torch.tensor([[[1.0], [math.nan]]])

    clf = heads.TokenClassifier(Fixed(), 1, 2)
    clf([[0, 0]], attn_mask=[[1, 0]], labels=[[1, 999]])[1].backward()
    assert clf.classifier.weight.grad.isfinite().all()


@pytest.mark.filterwarnings("error")
def test_reversed_read_only_and_unsigned_arrays_are_taken():
    clf = classifier()
    ids, mask, labels = (np.array(x[::-1], dtype=np.uint16)[::-1] for x in (IDS, MASK, [0, 2]))
    for array in (ids, mask, labels):
        array.flags.writeable = False
    assert clf(ids, mask, mask, labels)[1] == clf(IDS, MASK, MASK, [0, 2])[1]


def test_numpy_integers_seed_like_python_ones():
    assert impl.PCG32(np.int64(3), np.int64(5)).below(np.int32(1000)) == impl.PCG32(3, 5).below(1000)
    first, second = (heads.RewardHead(gpt(), 4, rng=seed).score.weight for seed in (np.int64(3), 3))
    assert torch.equal(first, second)


def test_building_models_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    heads.lora_classifier(heads.RewardHead(gpt(), 4), 1, 1.0)
    heads.TokenClassifier(bert(), 4, 2)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.full
def test_the_blocks_do_not_import_the_reference_nor_the_reference_jsonschema():
    script = (
        "import sys, headcheck.impl; assert 'headcheck.impl.heads' not in sys.modules;"
        "import headcheck.impl.heads; assert 'jsonschema' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

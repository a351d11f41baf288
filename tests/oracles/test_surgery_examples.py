"""The `surgery` oracle against numbers worked by hand."""

import math

import numpy as np
import pytest

from headcheck.oracles import surgery


def test_gpt2_small():
    counts = surgery.gpt_counts(50_257, 1024, 768, 12, 3072, n_classes=2)
    assert counts == {"head": 1_538, "tail": 7_090_946, "full": 124_441_346}
    assert surgery.audit(counts["full"], counts["tail"], 4) == {
        "total": 124_441_346,
        "trainable": 7_090_946,
        "frozen": 117_350_400,
        "gradient_bytes": 28_363_784,
        "optimizer_bytes": 56_727_568,
    }


@pytest.mark.parametrize(
    ("regime", "n_blocks", "stage", "count"),
    [("head", 2, 2, 1), ("tail", 1, 0, 3), ("tail", 2, 0, 4), ("full", 1, 0, 5)]
    + [("gradual", 1, stage, count) for stage, count in enumerate([1, 3, 4, 5, 5])],
)
def test_the_order_of_thawing(regime, n_blocks, stage, count):
    parts = ["final_norm", "layers.1", "layers.0", "tok_emb"]
    names = ["classifier.bias", *(f"backbone.{part}.weight" for part in parts)]
    assert surgery.trainable_names(names, 2, regime, n_blocks, stage) == sorted(names[:count])


def test_class_logits_of_a_backbone_without_blocks():
    weights = {
        "backbone.tok_emb.weight": [[100, -100], [-100, 100]],  # normalised to [1, -1] and [-1, 1]
        "backbone.pos_emb.weight": np.zeros((2, 2)),
        "backbone.final_norm.weight": [1, 1],
        "backbone.final_norm.bias": [0, 0],
        "classifier.weight": [[2, 0], [0, 3]],
        "classifier.bias": [0, 1],
    }
    logits = surgery.class_logits(weights, [[0, 1], [0, 1]], [[1, 0], [1, 1]], n_heads=1)
    np.testing.assert_allclose(logits, [[2, -2], [-2, 4]], atol=1e-8)


def test_step_zero():
    odds = math.log(3)  # 3/4 against 1/4
    figures = surgery.step_zero([[odds, 0], [odds, 0], [0, 0], [0, odds]], [0, 1, 1, 1])
    loss = -math.log(3 / 4 * 1 / 4 * 1 / 2 * 3 / 4) / 4
    assert figures == pytest.approx(
        {"loss": loss, "expected_loss": math.log(2), "accuracy": 0.5, "chance": 3 / 8}
    )


def test_the_prompt_mask_and_its_shift():
    dialogue = [[5, 6, 7, 8, 0]], [2], [[1, 1, 1, 1, 0]]
    assert surgery.response_mask(*dialogue).tolist() == [[False, False, True, True, False]]
    assert surgery.next_token_labels(*dialogue).tolist() == [[-100, 7, 8, -100, -100]]

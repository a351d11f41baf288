"""Judged both ways, on tiny models: faults are told apart, and no sound model fails."""

import math

import pytest
import torch
import zoo

from headcheck import impl
from headcheck.api import HarnessError
from headcheck.impl import heads


def named(entries):
    return [(entry["check"], entry["fault"]) for entry in entries]


def cases(names, quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.full]) for name in names]


@pytest.mark.parametrize(
    "name", cases(zoo.SOUND, ("stock_tagger", "stock_decoder", "peft_lora", "takes_texts"))
)
def test_a_sound_model_passes(name, audit):
    report = audit(f"{zoo.__file__}:{name}")
    assert report, str(report)
    assert not [entry for entry in report.warnings if entry["check"] != "checkpoint"]
    assert not [entry for entry in report.skipped if "raised" in entry["reason"]]


def test_a_script_passes_once_the_fault_is_fixed(audit, reproduces):
    faulty = zoo.Classifier(pool=zoo.mean_with_padding)
    [finding] = audit(faulty, zoo.tokenizer, only="padding").findings
    assert finding["counterexample"]["attention_mask"] == [[1, 1, 1, 0]]  # one word and one pad
    assert reproduces(finding, faulty)
    assert not reproduces(finding, zoo.Classifier())


def test_a_leak_far_below_bfloat16_noise_is_found_in_bfloat16(audit):
    model = zoo.Classifier(pool=lambda h, mask: zoo.mean(h, mask) + 1e-3 * h.mean(1)).bfloat16()
    [finding] = audit(model, zoo.tokenizer, only="padding").findings
    assert finding["measure"]["error"] > 40 * finding["measure"]["noise"]
    assert finding["measure_in_own_dtype"]["dtype"] == "bfloat16"
    assert finding["measure"]["error"] < finding["measure_in_own_dtype"]["noise"]


def test_inputs_that_the_tokenizer_cannot_make_only_warn(audit):
    report = audit(*zoo.decoder(), only="padding,padding-other-side,masked-ids")
    assert report.padding == {"side": "right", "right": "safe", "left": "unsafe"}
    assert named(report.warnings) == [
        ("padding-other-side", "position-shift"),
        ("masked-ids", "reads-ids-under-mask"),
    ]
    assert report


def test_what_is_true_of_most_correct_models_is_only_a_remark(audit):
    report = audit(zoo.bert("ForTokenClassification"), zoo.tokenizer, examples=1)
    assert report and not report.warnings
    assert ("padding-other-side", "position-shift") in named(report.remarks)


def test_only_runs_what_a_check_builds_on(audit):
    model = zoo.Classifier(pool=zoo.mean_by_product, encode=zoo.states_with_nan)
    report = audit(model, zoo.tokenizer, examples=1, only="nan-padding")
    assert named(report.findings) == [("nan-padding", "nan-from-padding")]
    assert "padding ran because another check needs it" in report.notes[0]


@pytest.mark.parametrize(("spoil", "fault"), [(math.nan, "nan-from-padding"), (1.0, "padding-in-half")])
def test_padding_is_tried_in_the_models_own_dtype_at_many_widths(spoil, fault, audit, reproduces):
    def pool(h, mask):
        special = h.dtype == torch.float16 and h.shape[1] == 32 and not mask.all()
        return zoo.mean(h, mask) + (spoil if special else 0)

    model = zoo.Classifier(pool=pool).half()
    [finding] = audit(model, zoo.tokenizer, examples=1, only="padding").findings
    assert finding["fault"] == fault and reproduces(finding, model)


def test_a_patch_that_torch_ignores_stops_the_audit(audit, monkeypatch):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: torch.dropout(x, self.p, self.training))
    with pytest.raises(HarnessError, match="dropout cannot be patched"):
        audit(zoo.mean, pooling=True)


def test_one_fault_does_not_hide_another(audit):
    model = zoo.Classifier(pool=zoo.mean_with_padding, finish=lambda z: torch.nn.functional.dropout(z))
    model.head.requires_grad_(False)
    faults = {entry["fault"] for entry in audit(model, zoo.tokenizer).findings}
    assert faults == {"dropout-in-eval", "padding-in-mean", "frozen-head"}


@pytest.mark.parametrize(
    ("name", "faults", "pool"),
    [
        ("mean", [], "mean"),
        ("last", [], "last"),
        ("first", [], "cls"),
        ("maximum", [], "max"),
        ("last_by_count", [], "last"),
        ("mean_of_boolean_rows", [], "mean"),
        ("AttentionPool", [], "other"),
        ("mean_with_padding", ["padding-in-mean"], "mean"),
        ("mean_over_width", ["divides-by-width"], "mean"),
        ("mean_off_by_one", ["wrong-count"], "miscounted"),
        ("mean_by_product", ["nan-from-padding"], "mean"),
        ("mean_in_own_dtype", ["half-overflow"], "mean"),
        ("mean_detached", ["gradient-cut"], "mean"),
        ("last_position", ["reads-last-position"], "last"),
        ("before_last", ["last-token-skipped"], "5"),
    ],
)
def test_pooling_functions(name, faults, pool, audit, reproduces):
    report = audit(f"{zoo.__file__}:{name}", pooling=True, examples=5)
    assert ([entry["fault"] for entry in report.findings], report.model["pool"]) == (faults, pool)
    assert all(map(reproduces, report.findings + report.warnings))


def test_the_side_that_decides_can_be_chosen(audit):
    report = audit(zoo.last_by_count, pooling=True, padding_side="left")
    assert named(report.findings) == [("padding", "assumes-right-padding")]


@pytest.mark.parametrize(
    ("loss", "faults"),
    [
        (zoo.pair, []),
        (heads.pairwise_reward_loss, []),
        (zoo.pair_flipped, ["margin-sign"]),
        (zoo.pair_summed, ["loss-is-sum"]),
        (zoo.pair_broadcast, ["loss-not-mean"]),
        (zoo.pair_unstable, ["loss-overflow"]),
    ],
)
def test_pairwise_losses(loss, faults, audit, reproduces):
    report = audit(loss, examples=8)
    assert [entry["fault"] for entry in report.findings] == faults
    assert all(reproduces(entry, loss) for entry in report.findings)


def test_a_reward_model_is_audited_with_its_loss(audit, reproduces):
    report = audit(zoo.RewardModel(), zoo.tokenizer, loss=f"{zoo.__file__}:pair_flipped", only="loss-mean")
    assert named(report.findings) == [("loss-mean", "margin-sign")]
    assert reproduces(report.findings[0])


def test_the_reference_heads_pass_and_a_token_loss_that_counts_padding_does_not(audit):
    encoder = impl.BertEncoder(impl.BertConfig(20, 16, 8, 2, 1, 16))
    adapted = heads.SequenceClassifier(impl.GPT(impl.GPTConfig(20, 16, 8, 2, 1, 16)), 8, 3, "last")
    heads.lora_classifier(adapted, 2, 4)
    for model in (heads.TokenClassifier(encoder, 8, 3), heads.RewardHead(encoder, 8), adapted):
        assert (report := audit(model)), str(report)
    assert {"check": "merge", "status": "passed", "detail": "", "required": False} in report.checks

    class CountsPadding(heads.TokenClassifier):
        def forward(self, ids, token_type_ids=None, attn_mask=None, labels=None):
            logits, _ = super().forward(ids, token_type_ids, attn_mask)
            return logits, None if labels is None else zoo.token_loss(logits, labels)

    report = audit(CountsPadding(encoder, 8, 3), only="loss-padding")
    assert named(report.findings) == [("loss-padding", "padding-in-loss")]

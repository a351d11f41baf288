"""Real models from the hub, and the sweep of architectures behind the table in the docs."""

from pathlib import Path

import architectures
import pytest
import real

import headcheck

pytestmark = pytest.mark.full

SOUND = {
    real.MINILM: ("embedding", "mean"),
    "intfloat/e5-small-v2": ("embedding", "mean"),
    real.RERANKER: ("cross-encoder", "cls"),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("sequence-classifier", "cls"),
    real.GPT2: ("causal-lm", None),
    "distilbert/distilbert-base-uncased": ("masked-lm", None),
    "distilbert/distilbert-base-cased-distilled-squad": ("question-answering", None),
    "dslim/bert-base-NER": ("token-classifier", None),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_real_model_passes(name, dtype, audit):
    report = audit(
        name, dtype=dtype, examples=4, require="padding,batch-company,sgd-step,checkpoint,round-trip"
    )
    assert report, str(report)
    assert (report.model["kind"], report.model["pool"], report.model["dtype"]) == (*SOUND[name], dtype)


@pytest.mark.parametrize("name", real.FAULTY)
def test_a_fault_planted_in_a_real_model_is_named(name, audit, reproduces):
    check, fault, _ = real.FAULTY[name]
    [finding] = audit(f"{real.__file__}:{name}", only=check).findings
    assert finding["fault"] == fault
    assert reproduces(finding)


def test_a_checkpoint_without_a_head_is_named():
    name = "distilbert/distilbert-base-uncased"
    [finding] = headcheck.audit(name, kind="sequence-classifier", only="checkpoint", examples=1).findings
    assert "pre_classifier.weight" in finding["counterexample"]["parameters"]


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_the_table_of_architectures_is_true(name, tmp_path):
    report = architectures.audited(name, tmp_path, only="padding,padding-other-side,pooling", examples=4)
    page = (Path(__file__).parents[2] / "docs" / "reference" / "padding.md").read_text()
    assert architectures.table_row(name, report) in page.splitlines()

"""Labelled data: reading it as people save it, and the two checks that need it."""

import json

import pytest
import torch
import zoo
from planted import LABELLED, TEXTS

from headcheck.auditing.subjects.data import read_data
from headcheck.support.errors import UsageError


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"café, bad",0\nfine,1\n'.encode(),
        "Reviews\r\n\r\nLabel;Text\r\n0,0;café, bad\r\n;\r\n1;fine\r\n".encode("utf-8-sig"),
        "sentence\tlabel\ncafé, bad\t0\nfine\t1.0".encode("utf-16"),
        '{"text": "café, bad", "label": false}\n\n{"text": "fine", "label": "1"}'.encode("cp1252"),
        json.dumps([{"text": "café, bad", "label": 0}, {"text": "fine", "label": 1}], indent=2).encode(),
    ],
)
def test_every_form_gives_the_same_rows(content, tmp_path):
    (tmp_path / "data").write_bytes(content)
    assert [(row["text"], row["label"]) for row in read_data(tmp_path / "data", 0).rows] == [
        ("café, bad", 0),
        ("fine", 1),
    ]


def test_how_the_file_was_read_is_told(tmp_path, caplog):
    (tmp_path / "data").write_bytes("Reviews\ntext,label\ncafé,0\nfine,1".encode("cp1252"))
    read_data(tmp_path / "data", 0)
    assert "read as Windows-1252" in caplog.text and "left out as a title" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no examples"),
        ("a,b\n1,2", "needs a header"),
        ("text,label\nx,0\ny,z,1", "line 3: more cells"),
        ("text,label\nx,0.5", "line 2: the label '0.5' is not a class"),
        ("text,label\nx,0\ny,n/a", "'n/a' stands among numbers"),
        ("text,label\nx,7", "does not fit a head of 3"),
        ('{"text": "x"}', "line 1: needs text and label"),
        ('{"text": ', "not valid JSON"),
    ],
)
def test_bad_data_is_refused_with_its_cause(content, cause, tmp_path, audit):
    (tmp_path / "data").write_text(content)
    with pytest.raises(UsageError, match=cause):
        audit(zoo.Classifier(), zoo.tokenizer, data=tmp_path / "data", only="fresh-head")


def test_a_fresh_head_starts_near_ln_c(audit, reproduces):
    model = zoo.Classifier()
    report = audit(model, zoo.tokenizer, data=LABELLED, only="fresh-head", require="fresh-head")
    assert report and report.data["loss"] == pytest.approx(1.0986, abs=0.3)
    model.head.weight.data *= 20
    [finding] = audit(model, zoo.tokenizer, data=LABELLED, only="fresh-head").findings
    assert finding["fault"] == "bad-start" and reproduces(finding, model)


def test_a_trained_head_is_not_held_to_ln_c_unless_called_fresh(audit):
    model = zoo.Classifier(finish=lambda z: 30 * (z - centre), classes=2).eval()
    batch, centre = zoo.tokenizer(TEXTS, return_tensors="pt"), 0
    centre = model(batch["input_ids"], batch["attention_mask"])["logits"].mean(0).detach() / 30
    labels = model(batch["input_ids"], batch["attention_mask"])["logits"].argmax(1).tolist()
    data = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    report = audit(model, zoo.tokenizer, data=data, only="fresh-head")
    assert "is trained" in next(entry["reason"] for entry in report.skipped if entry["check"] == "fresh-head")
    assert (
        audit(model, zoo.tokenizer, data=data, only="fresh-head", fresh=True).findings[0]["fault"]
        == "not-fresh"
    )


def test_tags_are_given_to_words(audit):
    data = [{"tokens": text.split(), "tags": [0, 1, 2]} for text in TEXTS[:10]]
    assert audit(zoo.tagger(), zoo.tokenizer, data=data, only="fresh-head").data["examples"] == 30


def test_a_reward_model_must_prefer_the_chosen_answers(audit, reproduces):
    model, batch = zoo.RewardModel().eval(), zoo.tokenizer(TEXTS, return_tensors="pt")
    ranked = [TEXTS[i] for i in model(batch["input_ids"], batch["attention_mask"]).argsort()]
    data = [{"chosen": ranked[-1 - i], "rejected": ranked[i]} for i in range(20)]
    assert audit(model, zoo.tokenizer, data=data, only="preference").data["accuracy"] == 1
    flipped = zoo.RewardModel(finish=lambda rewards: torch.neg(rewards[:, 0]))
    [finding] = audit(flipped, zoo.tokenizer, data=data, only="preference").findings
    assert finding["fault"] == "prefers-rejected"
    assert reproduces(finding, flipped) and not reproduces(finding, model)

"""Where a model is looked for, what is refused, and what is said when it cannot be had."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
import zoo
from huggingface_hub import errors
from torch import nn

from headcheck.api import UsageError
from headcheck.support.hub import HubUnreachable, NoSuchModel, Place


def failing(cause):
    def download(*_, **__):
        raise errors.LocalEntryNotFoundError("not in the cache") from cause

    return download


def answer(status):
    error = OSError("the hub answered")
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.fixture
def hub(monkeypatch):
    """Sets how the hub's client behaves, and what its cache holds."""

    def behave(download, cached=()):
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", download)
        monkeypatch.setattr(
            huggingface_hub, "try_to_load_from_cache", lambda _, f, **__: f if f in cached else None
        )

    return behave


@pytest.mark.parametrize(
    ("cause", "error", "said"),
    [
        (errors.OfflineModeIsEnabled(), HubUnreachable, "offline or out of reach"),
        (ConnectionError(), HubUnreachable, "offline or out of reach"),
        (answer(503), HubUnreachable, "offline or out of reach"),
        (answer(401), NoSuchModel, "no such model"),
        (answer(404), UsageError, "the hub gives no config.json"),
    ],
)
def test_being_offline_is_told_from_a_missing_model(cause, error, said, hub, audit):
    hub(failing(cause))
    with pytest.raises(error, match=said):
        audit("someone/model")


def test_offline_a_cached_model_needs_no_file_that_it_never_had(hub):
    hub(failing(errors.OfflineModeIsEnabled()), cached=["config.json"])
    assert Place("someone/model").json("modules.json") is None


def test_a_tokenizer_that_is_out_of_reach_is_not_taken_for_none(hub, audit):
    hub(failing(ConnectionError()), cached=["config.json"])
    model = zoo.bert()
    model.name_or_path = "someone/model"
    with pytest.raises(HubUnreachable):
        audit(model)


def test_the_revision_and_the_subfolder_reach_the_hub_and_the_loader(hub, tmp_path, monkeypatch, audit):
    zoo.bert().save_pretrained(tmp_path)
    asked, load = [], transformers.AutoModelForSequenceClassification.from_pretrained

    def download(name, file, **where):
        asked.append(where)
        return tmp_path / file

    def from_pretrained(name, revision, subfolder, **options):
        asked.append({"revision": revision, "subfolder": subfolder})
        return load(tmp_path, **options)

    hub(download)
    monkeypatch.setattr(transformers.AutoModelForSequenceClassification, "from_pretrained", from_pretrained)
    where = {"revision": "v2", "subfolder": "best"}
    report = audit("someone/model", zoo.tokenizer, examples=1, only="checkpoint", **where)
    assert report and report.model["name"] == "someone/model/best@v2"
    assert asked and all(given == where for given in asked)


def test_a_subfolder_uses_the_tokenizer_above_it_and_a_broken_one_is_an_error(tmp_path, audit):
    zoo.bert().save_pretrained(tmp_path / "best")
    zoo.tokenizer.save_pretrained(tmp_path)
    assert audit(tmp_path, subfolder="best", examples=1, only="pad-id").model["tokenizer"]
    (tmp_path / "best" / "spiece.model").write_text("not a model")
    with pytest.raises(UsageError, match="the tokenizer cannot be loaded"):
        audit(tmp_path, subfolder="best")
    for options, cause in (({"subfolder": "worst"}, "no subfolder"), ({"revision": "v2"}, "for a hub name")):
        with pytest.raises(UsageError, match=cause):
            audit(tmp_path, **options)


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("config.json", {"architectures": ["ViTModel"]}, "model of images"),
        (
            "config.json",
            {"architecture": "resnet18", "pretrained_cfg": {"num_classes": 2}},
            "model of images",
        ),
        ("config.json", {"architectures": ["Wav2Vec2ForCTC"], "vocab_size": 32}, "model of audio"),
        ("model.onnx", {}, "ONNX"),
    ],
)
def test_folders_that_are_out_of_scope(file, content, said, tmp_path, audit):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(UsageError, match=said):
        audit(tmp_path)


@pytest.mark.parametrize(
    ("model", "said"),
    [(nn.Sequential(nn.Conv2d(3, 4, 3)), "images"), (lambda waveform: waveform, "audio"), ("a.onnx", "ONNX")],
)
def test_objects_that_are_out_of_scope(model, said, audit):
    with pytest.raises(UsageError, match=said):
        audit(model)


LOADERS = """
import peft, transformers
def standard():
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    return peft.PeftModel.from_pretrained(base, "adapter")
def drawing_again():
    model = standard()
    model.classifier.modules_to_save["default"].reset_parameters()
    return model
"""


def test_the_standard_peft_loader_passes_and_one_that_loses_the_head_does_not(tmp_path, audit, reproduces):
    zoo.bert("Model").save_pretrained("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    zoo.lora(model, task_type="SEQ_CLS", init_lora_weights=False).save_pretrained("adapter")
    (tmp_path / "loaders.py").write_text(LOADERS)
    assert audit("loaders.py:standard", examples=1, only="round-trip", require="checkpoint")
    [finding] = audit("loaders.py:drawing_again", examples=1, only="checkpoint").findings
    assert finding["fault"] == "head-not-restored" and reproduces(finding)

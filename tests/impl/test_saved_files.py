"""Damaged files are refused by name, files as people save them load, and a failed save loses nothing."""

import json
import os
import re
from importlib import resources
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import safetensors.torch
import torch

from headcheck.impl import files, heads

HEAD = {"dim": 2, "classes": ["allow", "refusé"], "W": [[0, 0], [0.1, 2]], "b": [0, -1], "threshold": 0.5}


def classifier(n_classes=2):
    return heads.SequenceClassifier(heads.BertEncoder(heads.BertConfig(7, 4, 4, 2, 1, 8, 0.1)), 4, n_classes)


@pytest.fixture
def model(tmp_path):
    heads.save_classifier(classifier(), tmp_path / "model", "bert")
    return tmp_path / "model"


@pytest.fixture
def head(tmp_path):
    heads.export_linear_head(HEAD, "embedder", tmp_path / "policy" / "head.json")
    return tmp_path / "policy" / "head.json"


def refused(path, cause):
    return pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{cause}")


def edit(path, old, new):
    text = json.dumps(json.loads(path.read_text()))
    assert old in text
    path.write_text(text.replace(old, new))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["linear-head", "classifier"])
def test_the_schemas_are_valid(name):
    text = resources.files("headcheck.impl").joinpath(f"{name}.schema.json").read_text()
    jsonschema.Draft202012Validator.check_schema(json.loads(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_loads_in_any_unicode_encoding_with_crlf(model, head, encoding):
    config = heads.load_classifier(model)[1]
    for path in (head, model / "config.json"):
        path.write_bytes(path.read_text().replace("\\u00e9", "é").replace("\n", "\r\n").encode(encoding))
    assert heads.load_classifier(model)[1] == config
    np.testing.assert_equal(heads.load_linear_head(head), HEAD | {"embedding_model": "embedder"})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not JSON"),
        (b'{"dim": 2, "cla', "cut short"),
        (b"[" * 200_000, "not JSON"),
        (b'{"a": "\xe9"}', "not Unicode text at byte 7"),
        (b"[]", "must be an object"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b'{"a": NaN}', "NaN is not a JSON number"),
    ],
    ids=["empty", "truncated", "nested", "latin-1", "array", "repeated", "nan"],
)
def test_broken_json_is_refused(model, head, data, cause):
    head.write_bytes(data)
    with refused(head, cause):
        heads.load_linear_head(head)
    (model / "config.json").write_bytes(data)
    with refused(model / "config.json", cause):
        heads.load_classifier(model)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"tl_format": 1', '"tl_format": 2', "tl_format is 2.*newer"),
        ('"tl_format": 1', '"model_type": "bert"', "another program"),
        ('"tl_head"', '"head"', "'tl_head' is a required"),
        ('"bert"', '"t5"', "tl_arch must be one of"),
        ('"bert"', '"gpt"', "max_len"),
        ('"cls"', '"max"', "pool must be one of"),
        ('"sequence"', '"token"', "kind"),
        ('["0", "1"]', '["0"]', "need 2 labels, not 1"),
        ('"vocab": 7', '"vocab": "7"', "tl_backbone.vocab"),
        ('"vocab": 7', f'"vocab": {2**62}', "overflow"),
        ('"n_layers": 1', '"n_layers": 1000000000', "n_layers must be"),
    ],
)
def test_a_wrong_config_is_refused(model, old, new, cause):
    edit(model / "config.json", old, new)
    with refused(model / "config.json", cause):
        heads.load_classifier(model)


def test_a_vast_config_is_compared_with_the_weights_and_not_allocated(model):
    edit(model / "config.json", '"vocab": 7', f'"vocab": {10**15}')
    with refused(model / "model.safetensors", "size mismatch for backbone.tok_emb.weight"):
        heads.load_classifier(model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "not fully covered"),
        (lambda data: b"", "header"),
        (lambda data: b"PK\x03\x04" + data, "header"),
        (lambda data: safetensors.torch.save({"other": torch.ones(1)}), "Missing key"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "must be float32"),
    ],
)
def test_damaged_weights_are_refused_in_one_short_line(model, damage, cause):
    path = model / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with refused(path, cause) as caught:
        heads.load_classifier(model)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) <= len(f"{path}: ") + 400


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"dim"', '"version": 2, "dim"', "'version' was unexpected"),
        ('"threshold": 0.5', '"threshold": 1.5', r"\$.threshold"),
        ('"dim": 2', '"dim": 3', "a row of 3 weights for each of 2 classes"),
        ("[0.1, 2.0]", "[0.1]", "a row of 2 weights"),
        ("[0.0, -1.0]", "[0.0]", "b must have shape"),
        ("0.1", '"0.1"', r"\$.W\[1\]\[0\]"),
        ("0.1", "1e999", "W must be finite"),
        ("0.1", "9" * 400, "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_head_is_refused(head, old, new, cause):
    edit(head, old, new)
    with refused(head, cause):
        heads.load_linear_head(head)


def test_a_dim_written_with_a_point_loads_as_an_int(head):
    edit(head, '"dim": 2', '"dim": 2.0')
    assert repr(heads.load_linear_head(head)["dim"]) == "2"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(model, name):
    (model / name).unlink()
    with refused(model / name, "missing"):
        heads.load_classifier(model)


@pytest.mark.parametrize(("name", "limit"), [("config.json", 16 * 2**20), ("model.safetensors", 8 * 2**30)])
def test_an_oversized_file_is_refused_unread(model, name, limit):
    os.truncate(model / name, limit + 1)  # sparse: takes no disk
    with refused(model / name, f"over the limit of {limit:,}"):
        heads.load_classifier(model)
    (model / name).unlink()


@pytest.mark.parametrize(
    ("name", "limit"), [("config.json", "MAX_JSON_BYTES"), ("model.safetensors", "MAX_WEIGHTS_BYTES")]
)
def test_nothing_is_saved_that_is_too_large_to_load(model, monkeypatch, name, limit):
    size = (model / name).stat().st_size
    monkeypatch.setattr(files, limit, size)
    heads.save_classifier(classifier(), model, "bert")
    monkeypatch.setattr(files, limit, size - 1)
    with pytest.raises(ValueError, match="over the limit"):
        heads.save_classifier(classifier(), model, "bert")


def test_nothing_is_saved_that_would_load_as_another_model(tmp_path):
    decoder = heads.GPT(heads.GPTConfig(7, 4, 4, 2, 1, 8))
    for clf, arch, cause in [
        (classifier(), "gpt", "a BertEncoder saved as 'gpt'"),
        (heads.SequenceClassifier(decoder, 4, 2), "bert", "a GPT saved as 'bert'"),
        (heads.RewardHead(decoder, 4), "gpt", "not a RewardHead"),
    ]:
        with pytest.raises(ValueError, match=cause):
            heads.save_classifier(clf, tmp_path, arch)
    assert contents(tmp_path) == {}


def test_numpy_values_and_transposed_doubles_are_saved_and_the_model_is_left_alone(tmp_path):
    clf = classifier(np.int64(2)).double()
    clf.classifier.weight.data = torch.arange(8.0, dtype=torch.float64).reshape(4, 2).T
    heads.save_classifier(clf, tmp_path, "bert", Path("vocab"), np.array([5, 6]))
    loaded, config = heads.load_classifier(tmp_path)
    assert (config["tl_tokenizer"], config["tl_head"]["labels"]) == ("vocab", ["5", "6"])
    assert loaded.classifier.weight.tolist() == clf.classifier.weight.tolist()
    assert clf.classifier.weight.dtype == torch.float64


def test_a_loaded_model_trains_and_outlives_its_file(model):
    loaded, _ = heads.load_classifier(model)
    with (model / "model.safetensors").open("r+b") as file:
        file.write(bytes((model / "model.safetensors").stat().st_size))
    torch.testing.assert_close(loaded.state_dict(), classifier().state_dict(), rtol=0, atol=0)
    assert heads.trainable_fraction(loaded) == 1.0


def test_a_file_is_whole_when_it_is_synced(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    files.write_files(tmp_path, {"small": b"abc"})
    assert sizes == [3]


@pytest.mark.parametrize("existing", [True, False])
@pytest.mark.parametrize("failing_call", [1, 2])
@pytest.mark.parametrize(("owner", "step"), [(os, "fsync"), (Path, "replace")])
def test_a_failed_save_leaves_the_folder_as_it_was(model, monkeypatch, owner, step, failing_call, existing):
    folder = model if existing else model / "new"
    before = contents(folder) if existing else {}
    real, calls = getattr(owner, step), []

    def flaky(*args):
        calls.append(args)
        if len(calls) == failing_call:
            raise OSError("no space left")
        return real(*args)

    monkeypatch.setattr(owner, step, flaky)
    with pytest.raises(OSError, match="no space left"):
        heads.save_classifier(classifier(3), folder, "bert")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("change", "metrics", "cause"),
    [
        ({}, {"auc": np.nan}, "not JSON compliant"),
        ({"threshold": 2}, None, "threshold"),
        ({"classes": ["allow", ""]}, None, "classes"),
    ],
)
def test_a_refused_export_leaves_the_old_head(head, change, metrics, cause):
    before = contents(head.parent)
    with refused(head, cause):
        heads.export_linear_head(HEAD | change, "embedder", head, metrics)
    assert contents(head.parent) == before


def test_scalars_from_numpy_and_torch_are_exported_as_numbers(head):
    scalars = {"dim": np.int64(2), "threshold": torch.tensor(0.25)}
    heads.export_linear_head(HEAD | scalars, "embedder", head, {"auc": torch.tensor(0.5)})
    loaded = heads.load_linear_head(head)
    assert (loaded["dim"], loaded["threshold"], loaded["metrics"]) == (2, 0.25, {"auc": 0.5})

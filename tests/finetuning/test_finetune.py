"""headcheck finetune: train, reload, predict and audit."""

import json
import math
import os
import shutil

import jsonschema
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer

from headcheck.cli import main
from headcheck.impl import heads, surgery
from headcheck.properties.learning import BAR
from headcheck.properties.strategies.sentiment import ADJECTIVES, NOUNS
from headcheck.recipes.finetuning import backbones, batches, recipe, training
from headcheck.support.schema import schema

# Stars, so that a class's name is a number other than its index.
ROWS = [
    (f"the {noun} is {words[i]}", 1 + 4 * good)
    for noun in NOUNS
    for good, words in enumerate(ADJECTIVES)
    for i in (0, 1)
]


def run(*words):
    return main([str(word) for word in words])


def load(path, name):
    report = json.loads(path.read_text())
    jsonschema.validate(report, schema(name))
    return report


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "stars.csv"
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS))
    return path


@pytest.fixture(scope="module")
def trained(data, bert, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    flags = ["--lora", "r=2", "--steps", 40, "--lr", 0.03, "--max-length", 12, "--min-accuracy", 1]
    assert (
        run("finetune", "classify", data, "--backbone", bert, "--out", out, "--json", out / "r.json", *flags)
        == 0
    )
    return out


@pytest.fixture
def classify(data, bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def classify(*flags, data=data, backbone=bert):
        return run(
            "finetune", "classify", data, "--backbone", backbone, "--steps", 4, "--json", "r.json", *flags
        )

    return classify


def changed(folder, backbone):
    """The parts of the saved backbone that are no longer the pretrained ones."""
    before = backbones.load_backbone(str(backbone), "bert").model.state_dict()
    after = heads.load_classifier(folder)[0].backbone.state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_lora_learns_and_moves_only_queries_and_values(trained, bert):
    report = load(trained / "r.json", "finetune")
    assert report["step_zero"]["passed"] and report["losses"][0] == pytest.approx(math.log(2), abs=0.02)
    assert report["classes"] == [{"name": name, "train": 13, "held_out": 3, "right": 3} for name in "15"]
    assert report["parameters"]["trainable"] == 2 * 2 * 2 * (16 + 16) + 2 * 17
    assert changed(trained, bert) == {f"layers.{i}.attn.{p}_proj.weight" for i in (0, 1) for p in "qv"}


def test_the_directory_predicts_with_the_reference_and_its_tokenizer_alone(trained):
    clf, config = heads.load_classifier(trained)
    tokenizer = Tokenizer.from_file(str(trained / config["tl_tokenizer"]))
    found = heads.predict(clf, [tokenizer.encode(text).ids for text, _ in ROWS])
    assert [config["tl_head"]["labels"][i] for i in found] == [str(label) for _, label in ROWS]


def test_predict_takes_texts_or_a_file(trained, data, tmp_path, capsys):
    assert (
        run("finetune", "predict", trained, "the film is dull", "The plot\tis\nmoving", "\x1b[2J " * 20) == 0
    )
    out, err = capsys.readouterr()
    rows = [line.split("\t") for line in out.splitlines()]
    assert [(row[0], row[2]) for row in rows[:2]] == [("1", "the film is dull"), ("5", "The plot is moving")]
    assert "\x1b" not in out and "cut 1 of 3 texts to 12 tokens, the first at text 3" in err
    assert "tokens are unknown" in err
    assert run("finetune", "predict", trained, "--json", tmp_path / "p.json", data) == 0
    found = load(tmp_path / "p.json", "predictions")["predictions"]
    assert [(row["text"], int(row["label"])) for row in found] == ROWS


def test_the_directory_passes_the_audit_which_knows_its_labels(trained, data, tmp_path):
    assert run("audit", trained, "--data", data, "--examples", 3, "--json", tmp_path / "a.json") == 0
    report = load(tmp_path / "a.json", "audit")
    assert report["findings"] == [] and report["data"]["accuracy"] == 1


def test_a_gpt_trains_predicts_and_passes_the_audit(classify, gpt):
    assert classify("--lora", "r=2,alpha=2,init=pissa", backbone=gpt) == 0
    _, config = heads.load_classifier("classifier")
    assert (config["tl_arch"], config["tl_head"]["pool"]) == ("gpt", "last")
    assert run("finetune", "predict", "classifier", "new") == 0
    assert run("audit", "classifier", "--examples", 3) == 0


@pytest.mark.parametrize(
    ("regime", "moved"),
    [("head", ()), ("tail", ("layers.1.",)), ("full", ("",)), ("gradual", ("",))],
)
def test_a_regime_moves_its_parameters_alone(classify, bert, tmp_path, regime, moved):
    assert classify("--freeze", regime) == 0
    state = heads.load_classifier("classifier")[0].backbone.state_dict()
    expected = {name for name in state if name.startswith(moved)}
    # A softmax ignores a key's bias, so only rounding gives that a gradient.
    assert {name for name in changed("classifier", bert) ^ expected if "k_proj.bias" not in name} == set()
    trainable = load(tmp_path / "r.json", "finetune")["parameters"]["trainable"]
    assert trainable == sum(state[name].numel() for name in expected) + 2 * 17


def test_gradual_unfreezing_gives_each_stage_its_share_of_the_steps(classify, monkeypatch):
    seen, backward = [], training.backward

    def watched(clf, *batch):
        parts = (clf.classifier, *reversed(clf.backbone.layers), clf.backbone.tok_emb)
        seen.append([next(part.parameters()).requires_grad for part in parts])
        return backward(clf, *batch)

    monkeypatch.setattr(training, "backward", watched)
    assert classify("--freeze", "gradual", "--steps", 8) == 0
    assert seen == [[i <= step // 2 for i in range(4)] for step in range(8)]
    assert recipe.FREEZES == surgery.REGIMES


def test_a_batch_in_several_passes_has_the_gradient_of_one(trained, monkeypatch):
    monkeypatch.setattr(batches, "MAX_TOKENS", 20)
    clf, labels = heads.load_classifier(trained)[0].double(), torch.tensor([0, 1, 1, 0, 1])
    rows = [torch.arange(n) + n for n in (3, 11, 5, 9, 4)]
    assert batches.passes(rows) == [[1], [3, 2], [4, 0]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    _, loss = clf(ids, attn_mask=ids > 0, labels=labels)
    assert training.backward(clf, rows, labels) == pytest.approx(loss.item())
    expected = torch.autograd.grad(loss, list(clf.parameters()))
    torch.testing.assert_close([p.grad for p in clf.parameters()], list(expected))


def test_the_loaded_backbone_gives_the_hidden_states_of_transformers(bert):
    ids = torch.tensor([[2, 9, 20, 7, 3]])
    expected = transformers.BertModel.from_pretrained(bert)(ids).last_hidden_state
    torch.testing.assert_close(backbones.load_backbone(str(bert), "bert").model(ids), expected)


def test_a_backbone_that_computes_something_else_is_refused(classify, monkeypatch, capsys):
    monkeypatch.setitem(backbones.BERT_NAMES, "attn.q_proj", "attention.self.key")
    assert classify() == 2
    assert "differ from transformers'" in capsys.readouterr().err


def test_cut_texts_repeats_and_a_missed_accuracy_are_said(classify, data, tmp_path, capsys):
    fits, too_long = "the " * 4, "the " * 5
    (tmp_path / "d.csv").write_text(data.read_text() + f"{fits},1\n{too_long},1\nThe film is  DULL,5\n")
    assert classify("--max-length", 6, "--lr", 1e-9, "--min-accuracy", 1, data="d.csv") == 1
    out = capsys.readouterr().out
    assert "cut 1 of 35 texts to 6 tokens, the first at line 35" in out
    assert "different labels: line 2, line 36" in out and "MISSED --min-accuracy" in out
    assert Tokenizer.from_file("classifier/tokenizer.json").encode(too_long).tokens[-2:] == ["the", "[SEP]"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_saving_loses_nothing(classify, trained, tmp_path, monkeypatch, capsys):
    out = shutil.copytree(trained, tmp_path / "classifier")
    before, replace = contents(out), os.replace
    assert classify() == 2 and "--overwrite" in capsys.readouterr().err

    def full_disk(source, target):
        if str(target) == "classifier/model.safetensors":
            raise OSError(28, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full_disk)
        assert classify("--overwrite") == 2 and "No space left" in capsys.readouterr().err
    assert contents(out) == before
    assert classify("--overwrite") == 0
    after = contents(out)
    assert after.keys() == before.keys() and after["r.json"] == before["r.json"] and after != before


def test_one_seed_gives_one_model(classify):
    assert [classify("--out", out, "--seed", seed) for out, seed in [("a", 1), ("b", 1), ("c", 2)]] == [
        0,
        0,
        0,
    ]
    a, b, c = (safetensors.torch.load_file(f"{out}/model.safetensors") for out in "abc")
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    assert not torch.equal(a["classifier.weight"], c["classifier.weight"])


def test_a_run_that_diverges_saves_nothing(classify, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(recipe.LEARNING_RATES, "full", 1e30)
    assert classify("--freeze", "full") == 2
    assert "diverged" in capsys.readouterr().err and not any(tmp_path.iterdir())


def configured(**settings):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))

    return edit


def without_a_tensor(folder):
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del state["bert.encoder.layer.1.output.dense.bias"]
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (configured(model_type="roberta"), "of type 'roberta'; a backbone must be a BERT or a GPT-2"),
        (configured(hidden_act="relu"), "its hidden_act is 'relu'"),
        (configured(hidden_size=32), "its weights cannot be loaded"),
        (without_a_tensor, "lacks encoder.layer.1.output.dense.bias"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "its weights cannot be loaded"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer files"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
    ],
)
def test_a_bad_backbone_is_refused(classify, bert, tmp_path, capsys, damage, cause):
    damage(shutil.copytree(bert, tmp_path / "damaged"))
    assert classify(backbone="damaged") == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--out", "other", "--overwrite"], "its config.json is not a saved classifier's"),
        (["--out", "other/config.json/below"], "Not a directory"),
        (["--out", "other/config.json"], "not a folder"),
        (["--json", "classifier/config.json"], "--json needs"),
        (["--blocks", 2], "--blocks goes with --freeze tail"),
        (["--freeze", "tail", "--blocks", 3], "from 1 to 2 blocks"),
        (["--max-length", 25], "has 24 positions"),
        (["--max-length", 2], "leaves no room"),
        (["--backbone", "./absent"], "no such folder"),
    ],
)
def test_bad_flags_are_refused(classify, tmp_path, capsys, flags, cause):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.json").write_text("{}")
    assert classify(*flags) == 2
    assert cause in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["other"]


def test_a_class_of_one_is_refused_by_its_line(classify, data, tmp_path, capsys):
    (tmp_path / "d.csv").write_text(data.read_text() + "Total,96\n")
    assert classify(data="d.csv") == 2
    assert "d.csv, line 34: too few are labelled '96'" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["r=0"], ["rank=8"], ["r=8,r=4"], ["init=x"], ["8", "--freeze", "head"]])
def test_a_bad_lora_setting_is_a_usage_error(classify, flags):
    with pytest.raises(SystemExit, match="2"):
        classify("--lora", *flags)


@pytest.mark.parametrize(
    ("damaged", "texts", "cause"),
    [
        (None, [], "either the texts"),
        (None, ["a", " "], "text 2: the text is missing"),
        (None, ["absent.csv"], "absent.csv: No such file"),
        ("tokenizer.json", ["a"], "tokenizer.json: not a tokenizer"),
        ("model.safetensors", ["a"], "model.safetensors: "),
    ],
)
def test_predict_refuses_bad_input(trained, tmp_path, capsys, damaged, texts, cause):
    folder = shutil.copytree(trained, tmp_path / "copy")
    if damaged:
        (folder / damaged).write_text("{")
    assert run("finetune", "predict", folder, *texts) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.full
def test_the_default_run_reaches_the_bar_with_under_5_percent_trainable(tmp_path, capsys):
    assert run("finetune", "classify", "--lora", "r=8", "--out", tmp_path, "--json", tmp_path / "r.json") == 0
    report = load(tmp_path / "r.json", "finetune")
    assert report["accuracy"] >= BAR and report["trainable_fraction"] < 0.05 and report["step_zero"]["passed"]
    assert "reached the calibrated bar" in capsys.readouterr().out
    # The generated set has neither adjective, so only pretraining can have told them apart.
    assert run("finetune", "predict", tmp_path, "the film is terrible", "the film is excellent") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["negative", "positive"]
    assert run("audit", tmp_path, "--examples", 5) == 0


def test_threads_are_set_for_the_run_alone(classify, monkeypatch):
    before, during, train = torch.get_num_threads(), [], training.train
    monkeypatch.setattr(
        training, "train", lambda *given: during.append(torch.get_num_threads()) or train(*given)
    )
    assert classify("--threads", str(before + 1), "--steps", "1") == 0
    assert (during, torch.get_num_threads()) == ([before + 1], before)

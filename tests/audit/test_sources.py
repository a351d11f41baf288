"""Each way of naming a model, what is stored, and leaving a caller's model alone."""

import copy
import json
import random
import subprocess
import sys

import pytest
import torch
import transformers
import zoo
from safetensors.torch import load_file, save_file

from headcheck import impl
from headcheck.auditing.standalone.loading import load_directory
from headcheck.impl import heads
from headcheck.support.errors import UsageError


def saved(model, folder):
    model.save_pretrained(folder)
    zoo.tokenizer.save_pretrained(folder)
    return folder


def drop(file, part):
    save_file({k: v.clone() for k, v in load_file(file).items() if part not in k}, file, {"format": "pt"})


def faults(report):
    return [entry["fault"] for entry in report.findings]


@pytest.mark.parametrize("part", ["classifier", "pooler", "classifier.bias"])
def test_weights_missing_from_a_checkpoint(part, tmp_path, audit, reproduces):
    folder = saved(zoo.bert(), tmp_path / "model")
    assert (
        audit(folder, require="checkpoint", only="checkpoint", dtype="bfloat16").model["dtype"] == "bfloat16"
    )
    drop(folder / "model.safetensors", part)
    [finding] = audit(folder, only="checkpoint").findings
    assert finding["fault"] == "missing-weights"
    assert all(part in name for name in finding["counterexample"]["parameters"])
    assert reproduces(finding)
    assert audit(folder, only="checkpoint", fresh=True)
    in_memory = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    [finding] = audit(in_memory, only="checkpoint").findings
    assert reproduces(finding)


def test_adapters_with_and_without_their_head(tmp_path, audit, reproduces):
    base = saved(zoo.bert("Model"), tmp_path / "base")

    def adapter(name, **settings):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
        zoo.lora(model, init_lora_weights=False, **settings).save_pretrained(tmp_path / name)
        return tmp_path / name

    report = audit(sound := adapter("sound", task_type="SEQ_CLS"), require="checkpoint,round-trip,merge")
    assert report, str(report)
    assert "by design" in next(entry["reason"] for entry in report.skipped if entry["check"] == "frozen-head")
    drop(sound / "adapter_model.safetensors", "classifier")
    for folder in (sound, adapter("untyped")):
        report = audit(folder, only="checkpoint")
        assert faults(report) == ["adapter-without-head"]
        assert reproduces(report.findings[0])


def test_sentence_transformers(tmp_path, audit):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    SentenceTransformer(str(saved(zoo.bert("Model"), tmp_path / "base"))).save(
        str(tmp_path / "st"), create_model_card=False
    )
    drop(tmp_path / "st" / "model.safetensors", "pooler")  # it is never used
    report = audit(tmp_path / "st", require="padding,pooling,checkpoint,round-trip,sgd-step")
    assert report, str(report)
    assert (report.model["kind"], report.model["pool"]) == ("embedding", "mean")
    report = audit(
        CrossEncoder(str(saved(zoo.bert(num_labels=1), tmp_path / "ce"))), require="padding,round-trip"
    )
    assert report, str(report)
    assert report.model["kind"] == "cross-encoder"


@pytest.mark.parametrize(
    ("arch", "pool", "found"),
    [("bert", "mean", []), ("gpt", "last", []), ("gpt", "cls", ["first-token-on-causal"])],
)
def test_classifier_directories(arch, pool, found, tmp_path, audit, reproduces):
    sizes = (len(zoo.VOCABULARY), 16, 8, 2, 2, 16)
    backbone = (
        impl.GPT(impl.GPTConfig(*sizes)) if arch == "gpt" else impl.BertEncoder(impl.BertConfig(*sizes))
    )
    model = zoo.widened(heads.SequenceClassifier(backbone, 8, 3, pool))
    heads.save_classifier(model, tmp_path, arch)
    zoo.tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    report = audit(tmp_path)
    assert (faults(report), report.model["pool"], report.model["tokenizer"]) == (found, pool, "Tokenizer")
    assert all(map(reproduces, report.findings + report.warnings))
    ids, mask = torch.tensor([[4, 5, 6], [7, 8, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    torch.testing.assert_close(
        load_directory(tmp_path, None, "cpu")(ids, mask)[0], model(ids, attn_mask=mask)[0]
    )


@pytest.mark.parametrize("file", ["config.json", "modules.json"])
def test_remote_code_runs_only_when_asked_for(file, tmp_path, audit):
    folder, marker = saved(zoo.bert(), tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"},
    }
    (folder / file).write_text(
        json.dumps(config if file == "config.json" else [{"type": "own.Model", "path": ""}])
    )
    with pytest.raises(UsageError, match="--trust-remote-code"):
        audit(folder)
    assert not marker.exists()


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}])
def test_the_model_is_left_exactly_as_it_was(options, tmp_path, audit):
    model, tokenizer = zoo.bert().train(), zoo.make_tokenizer()
    model.bert.embeddings.word_embeddings.max_norm = 0.5  # every forward pass rewrites these weights
    model.dropout = torch.nn.BatchNorm1d(zoo.WIDTH)
    model.bert.pooler.eval().requires_grad_(False)
    model.classifier.weight.grad = grad = torch.ones_like(model.classifier.weight)
    tokenizer.backend_tokenizer.enable_truncation(9)

    def state():
        modules = [(m.training, len(m._forward_hooks), sorted(vars(m))) for m in model.modules()]
        tensors = [(p.data_ptr(), p.dtype, p.requires_grad, p.grad is None) for p in model.parameters()]
        dice = torch.get_rng_state().tolist(), random.getstate()
        return modules, tensors, dice, copy.deepcopy(vars(model.config)), tokenizer.backend_tokenizer.to_str()

    weights, before = copy.deepcopy(model.state_dict()), state()
    with torch.no_grad():
        report = audit(model, tokenizer, **options)
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.classifier.weight.grad is grad and grad.eq(1).all()
    assert "sgd-step" not in [entry["check"] for entry in report.skipped]
    assert not list(tmp_path.iterdir())


def test_parameters_are_counted(audit):
    model = zoo.Classifier()
    model.backbone.requires_grad_(False)
    counts, total = audit(model, only="frozen-head").parameters, sum(p.numel() for p in model.parameters())
    assert (counts["total"], counts["trainable"], counts["frozen"]) == (total, 51, total - 51)
    assert counts["optimizer_bytes"] == 51 * 4 * 2


def test_importing_headcheck_and_asking_for_help_load_no_torch():
    code = (
        "import sys, contextlib, headcheck.cli\nwith contextlib.suppress(SystemExit): "
        "headcheck.cli.main(['audit', '-h'])\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", code + "assert 'torch' not in sys.modules"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "--trust-remote-code" in done.stdout

"""The ways to hand over a run: a file, the small form and a shrunken model; and what is left as it was."""

import json
import os
import queue
import random
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
import setups
import torch
import transformers
from runs import loop, small_form

import headcheck
from headcheck.cli import main
from headcheck.support.errors import UsageError

FILE = """
import setups, transformers

def make():
    plain = setups.language_model()
    args = transformers.TrainingArguments("out", use_cpu=True, push_to_hub=True, report_to=["wandb"])
    collate = lambda rows: (batch := dict(plain.data_collator(rows))) | {"labels": batch["input_ids"]}
    return transformers.Trainer(plain.model, args, collate, plain.train_dataset)
"""


@pytest.fixture
def no_connections(monkeypatch):
    """The attempts to look up or reach a host, each of which fails."""
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    return attempts


def test_the_command_makes_no_folder_and_contacts_no_hub_or_tracker(tmp_path, no_connections, capsys):
    Path("train.py").write_text(FILE)
    flags = ["--only", "labels,seed,optimizer", "--json", "report.json", "--scripts", "repro"]
    assert main(["audit", "train.py:make", *flags]) == 1
    assert "FAILED labels: padding-labelled" in capsys.readouterr().out
    assert json.loads(Path("report.json").read_text())["model"]["kind"] == "training-run"
    assert not no_connections and not Path("out").exists()
    with pytest.raises(AssertionError, match="padding-labelled"):
        exec(Path("repro/repro_labels_padding_labelled.py").read_text(), {"__name__": "__main__"})


def test_an_audited_trainer_trains_as_one_that_was_not(tmp_path, no_connections):
    def trained(audited):
        options = {"accumulation": 4, "num_train_epochs": 1, "save_strategy": "no"}
        trainer = setups.trl_trainer(
            "SFT", "text", parts={"model": setups.model(attention_dropout=0.1)}, **options
        )
        trainer.args.output_dir = str(tmp_path / "out")
        if audited:
            before = (
                dict(os.environ),
                trainer.args.to_dict(),
                random.getstate(),
                np.random.get_state()[1].tolist(),
            )
            assert headcheck.audit(trainer, only=["accumulation", "resume", "company", "optimizer", "labels"])
            assert before == (
                dict(os.environ),
                trainer.args.to_dict(),
                random.getstate(),
                np.random.get_state()[1].tolist(),
            )
            assert not (tmp_path / "out").exists() and trainer.optimizer is None
        trainer.train()
        return trainer.state.log_history[-1]["train_loss"], [p.tolist() for p in trainer.model.parameters()]

    assert trained(audited=True) == trained(audited=False)


def test_a_loss_that_reaches_the_original_model_is_not_run(audit):
    trainer = setups.language_model()
    held = {"weight": trainer.model.lm_head.weight}
    trainer.compute_loss_func = eval(
        "lambda outputs, labels, **more: outputs.logits.sum() + weight.sum()", held
    )
    report = audit(trainer, only=["accumulation"])
    assert "reaches the original model" in report["unchecked"][0]
    assert held["weight"].grad is None


def test_a_run_that_cannot_step_is_an_error_and_no_pass(audit):
    trainer = setups.language_model()
    trainer.compute_loss_func = lambda *args, **kwargs: 1 / 0
    with pytest.raises(UsageError, match=r"no step of this run could be checked.*ZeroDivisionError"):
        audit(trainer)


def test_a_correct_loop_passes(audit):
    report = audit(lambda: small_form())
    passed = {check["check"] for check in report["checks"] if check["status"] == "passed"}
    assert report and passed >= {
        "company",
        "windows",
        "accumulation",
        "last-window",
        "optimizer",
        "seed",
        "padding",
    }
    assert not report.warnings


def test_a_loop_that_does_not_divide(faults):
    assert faults(small_form(loop=loop(divide=False)), "accumulation") == ["accumulation-scale"]


def test_a_collator_alone(audit):
    words = setups.tokenizer()
    rows = setups.language_model().train_dataset

    def copies_ids(rows):
        batch = words.pad(rows, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"]}

    assert audit({"rows": rows, "collate": transformers.DataCollatorForLanguageModeling(words, mlm=False)})
    assert (
        audit({"rows": rows, "collate": copies_ids, "tokenizer": words})["verdict"]
        == "FAILED: padding-labelled"
    )


def test_a_lightning_module_runs_in_lightnings_loop(audit):
    lightning = pytest.importorskip("pytorch_lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = setups.model()

        def training_step(self, batch, index):
            self.log("loss", loss := self.inner(**batch).loss)
            return loss

        def configure_optimizers(self):
            return [torch.optim.AdamW(self.inner.model.parameters())], []

    plain = setups.language_model()
    report = audit(
        {"model": Module(), "rows": plain.train_dataset, "collate": plain.data_collator, "accumulation": 3}
    )
    assert report["verdict"] == "FAILED: accumulation-weighting, not-in-optimizer"


def test_a_model_too_large_to_copy_is_offered_a_shrunken_run(audit, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(UsageError, match="--shrink makes the same run on a small model"):
        audit(setups.language_model())
    assert audit(setups.language_model(), only=["labels"])


def test_shrinking_reads_only_the_config_of_a_checkpoint(audit, tmp_path):
    sizes = {"hidden_size": 512, "num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 80}
    transformers.LlamaConfig(vocab_size=260, **sizes).save_pretrained(tmp_path / "large")

    def make():
        plain = setups.language_model(accumulation=2)
        large = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "large")
        return transformers.Trainer(large, plain.args, plain.data_collator, plain.train_dataset)

    report = audit(make, shrink=True, only=["accumulation", "seed"], require=["accumulation", "seed"])
    assert report and report["parameters"]["total"] < 50_000 and "shrunken" in report["notes"][0]


def test_shrinking_a_trainer_in_memory_copies_its_first_layers(audit):
    trainer, depths = setups.language_model(config={"num_hidden_layers": 6}, accumulation=2), queue.Queue()
    trainer.model.model.register_forward_hook(lambda module, *rest: depths.put(len(module.layers)))
    assert audit(trainer, shrink=True, only=["accumulation"])
    assert set(depths.queue) == {2}
    assert len(trainer.model.model.layers) == trainer.model.config.num_hidden_layers == 6


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ({"rows": [1], "colate": print}, {}, "has no part 'colate'"),
        ({"model": None}, {}, "rows must be a list or a data set"),
        ({"rows": []}, {}, "no rows to train on"),
        ({"rows": [1], "accumulation": 0}, {}, "accumulation must be a whole number above 0"),
        ({"rows": [{"pixel_values": 1}]}, {}, "only training on text"),
        ({"rows": [1]}, {"kind": "reward"}, "--kind is for a model"),
        (torch.nn.Linear(1, 1), {"shrink": True}, "--shrink is for a training run"),
    ],
)
def test_bad_input_is_refused(run, options, message):
    with pytest.raises(UsageError, match=message):
        headcheck.audit(run, **options)


def test_a_file_that_trains_when_it_is_run_is_stopped(audit):
    Path("train.py").write_text("import setups\ntrainer = setups.language_model()\ntrainer.train()\n1 / 0")
    assert audit("train.py:trainer", only="labels")

"""Each invariant finds a fault planted in a Trainer, whatever the installed releases get wrong themselves."""

import queue
from pathlib import Path

import peft
import pytest
import setups
import torch
import transformers
from torch.nn import functional

import headcheck
from headcheck.auditing.catalog import FAULTS
from headcheck.auditing.training import catalog, runs


def with_loss(loss, make=setups.language_model, **options):
    """A trainer with `loss(outputs, labels, num_items_in_batch)`, which it does not divide any further."""
    trainer = make(**options)
    trainer.compute_loss_func = loss
    return trainer


def summed(outputs, labels, shift=1):
    logits = outputs.logits[:, : labels.shape[1] - shift]
    return functional.cross_entropy(logits.flatten(0, 1), labels[:, shift:].flatten(), reduction="sum")


def batch_mean(outputs, labels):
    return summed(outputs, labels) / (labels[:, 1:] != -100).sum()


def with_batches(change, **options):
    """A trainer whose collator's batches pass through `change`."""
    plain = transformers.DataCollatorForLanguageModeling(setups.tokenizer(**options), mlm=False)
    trainer = setups.language_model(collator=lambda rows: change(dict(plain(rows))))
    trainer.processing_class = plain.tokenizer
    return trainer


def flattened(change):
    return setups.language_model(
        collator=lambda rows: change(transformers.DataCollatorWithFlattening()(rows))
    )


def undivided():
    return with_loss(lambda o, y, num_items_in_batch: batch_mean(o, y), accumulation=3)


class DividesByFullWindow(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        return model(**inputs).loss / self.args.gradient_accumulation_steps


def dividing(**options):
    plain = setups.language_model(**options)
    trainer = DividesByFullWindow(plain.model, plain.args, plain.data_collator, plain.train_dataset)
    trainer.compute_loss_func = print  # any function: Trainer then divides by nothing
    return trainer


def undivided_penalty():
    return with_loss(
        lambda o, y, num_items_in_batch: summed(o, y) / num_items_in_batch + o.logits[:, 0].pow(2).mean(),
        accumulation=3,
    )


class BypassesWrapper(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        return self.model(**inputs).loss


def bypassing():
    plain = setups.language_model()
    return BypassesWrapper(plain.model, plain.args, plain.data_collator, plain.train_dataset)


def stale_optimizer():
    trainer = setups.language_model()
    trainer.optimizer = torch.optim.AdamW(trainer.model.model.parameters())
    return trainer


def frozen():
    trainer = setups.language_model()
    trainer.model.requires_grad_(False)
    return trainer


def forgetting(method):
    trainer = setups.language_model(config={"attention_dropout": 0.2}, num_train_epochs=1)
    setattr(trainer, method, lambda *args, **kwargs: None)
    return trainer


def unseeded_head():
    noise = torch.randn(32)
    trainer = setups.language_model()
    trainer.model.model.norm.weight.data += 0.1 * noise
    return trainer


def cut_by_checkpointing():
    trainer = setups.language_model(
        gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True}
    )
    trainer.model.get_input_embeddings().requires_grad_(False)
    trainer.model.enable_input_require_grads = lambda: None
    return trainer


def masked_prompts_relabelled():
    trainer = setups.language_model(
        collator=lambda rows: plain([{"input_ids": r["input_ids"]} for r in rows])
    )
    plain = transformers.DataCollatorForLanguageModeling(setups.tokenizer(), mlm=False)
    for row in trainer.train_dataset:
        row["labels"] = [-100] * 4 + row["input_ids"][4:]
    return trainer


def cut_after_padding(batch):
    return {key: value[:, -30:] for key, value in batch.items()}


def shifted(batch):
    return batch | {"labels": functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


def ones(batch):
    return torch.ones_like(batch["input_ids"])


def leaking():
    """A full causal mask, which no release may take for a sign of packing."""
    return flattened(lambda b: b | {"attention_mask": (ones(b).T @ ones(b)).tril().bool()[None, None]})


def adapter_without_norm():
    trainer = setups.adapted()
    trainer.model.get_base_model().model.norm.requires_grad_()
    return trainer


PLANTED = {
    "accumulation-scale": ("accumulation", undivided),
    "accumulation-weighting": ("accumulation", lambda: dividing(accumulation=3)),
    "accumulation-term-scale": ("accumulation", undivided_penalty),
    "last-window-scale": ("last-window", lambda: dividing(accumulation=4)),
    "ranks-not-synchronised": ("ranks", bypassing),
    "ranks-weighting": ("ranks", lambda: setups.language_model(average_tokens_across_devices=False)),
    "checkpointing-changes-gradient": ("checkpointing", cut_by_checkpointing),
    "not-in-optimizer": ("optimizer", stale_optimizer),
    "nothing-trains": ("optimizer", frozen),
    "resume-weights": ("resume", lambda: forgetting("_load_from_checkpoint")),
    "resume-randomness": ("resume", lambda: forgetting("_load_rng_state")),
    "resume-state": ("resume", lambda: forgetting("_load_optimizer_and_scheduler")),
    "setup-not-seeded": ("seed", unseeded_head),
    "padding-labelled": ("labels", lambda: with_batches(lambda b: b | {"labels": b["input_ids"]})),
    "empty-row": (
        "labels",
        lambda: with_batches(lambda b: b | {"labels": b["labels"].where(ones(b).cumsum(1) > 20, -100)}),
    ),
    "end-of-text-unlabelled": (
        "labels",
        lambda: with_batches(lambda b: b | {"labels": b["labels"].where(b["labels"] != 2, -100)}),
    ),
    "prompt-labelled": ("labels", masked_prompts_relabelled),
    "labels-shifted-twice": ("objective", lambda: with_batches(shifted)),
    "labels-not-shifted": (
        "objective",
        lambda: with_loss(lambda o, y, num_items_in_batch: summed(o, y, 0) / (y != -100).sum()),
    ),
    "documents-attend-across": ("packing", leaking),
    "label-across-documents": ("packing", lambda: flattened(lambda b: b | {"labels": b["input_ids"]})),
    "padding-scored": ("company", lambda: with_batches(lambda b: b | {"labels": b["input_ids"]})),
    "padding-changes-step": (
        "company",
        lambda: with_batches(
            lambda b: {
                "input_ids": b["input_ids"],
                "labels": b["labels"].where(b["attention_mask"].cumsum(1) > 1, -100),
            },
            padding_side="left",
        ),
    ),
    "adapter-changed-by-saving": ("round-trip", adapter_without_norm),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_named(fault, faults):
    check, make = PLANTED[fault]
    assert fault in faults(make, check)


def test_every_check_is_in_the_catalog_and_the_manual():
    assert list(runs.CHECKS) == list(catalog.CHECKS)
    assert set(PLANTED) <= set(FAULTS)
    text = (Path(__file__).parents[3] / "docs/guides/training.md").read_text("utf-8")
    assert [name for name in (*catalog.CHECKS, *catalog.FAULTS) if f"`{name}`" not in text] == []


def test_a_correct_run_passes_every_check_that_applies(audit):
    def make():
        lora = peft.LoraConfig(r=4, lora_dropout=0.1)
        torch.manual_seed(0)
        options = {"accumulation": 4, "num_train_epochs": 1, "bf16": True}
        return setups.trl_trainer("SFT", "completion", parts={"peft_config": lora}, **options)

    report = audit(make)
    assert report and not report["warnings"]
    assert [entry["check"] for entry in report["skipped"]] == ["packing"]


def test_the_size_of_a_wrong_scale_is_reported_against_the_noise(audit):
    entry = audit(undivided, only=["accumulation"])["findings"][0]
    assert entry["measure"]["error"] == pytest.approx(2, rel=0.1)
    assert 0 < entry["measure"]["noise"] < entry["measure"]["tolerance"] <= 1e-3


@pytest.mark.parametrize("fault", ["accumulation-scale", "padding-labelled", "setup-not-seeded"])
def test_a_script_fails_with_the_fault_and_passes_without(fault, audit, fails_on):
    check, make = PLANTED[fault]
    entry = next(e for e in audit(make, only=[check])["findings"] if e["fault"] == fault)
    assert fails_on(entry, make)
    assert not fails_on(entry, lambda: setups.language_model(accumulation=3))


def test_accumulation_that_the_run_does_not_use_only_warns(faults):
    assert faults(dividing(), "accumulation", "warnings") == ["accumulation-weighting"]


def test_randomness_that_cannot_be_switched_off_is_no_finding(audit):
    def noisy(outputs, labels, num_items_in_batch):
        return batch_mean(outputs, labels) * torch.rand(())

    report = audit(with_loss(noisy, accumulation=3), only=["accumulation"])
    assert not report["findings"] and not report
    assert "still differ" in report["unchecked"][0]


def test_in_batch_negatives_only_warn(faults):
    def contrastive(outputs, labels, num_items_in_batch):
        rows = outputs.logits[:, 2]
        return (rows @ rows.T).logsumexp(1).mean()

    def make():
        trainer = dividing(accumulation=3)
        trainer.__class__ = type("Coupled", (transformers.Trainer,), {"compute_loss": loss})
        return trainer

    def loss(self, model, inputs, **options):
        return contrastive(model(**inputs), None, None) / self.args.gradient_accumulation_steps

    assert faults(make, "accumulation", "warnings") == ["accumulation-coupled-loss"]


def test_an_order_that_ignores_the_seed_and_the_epoch(faults):
    order = [3, 1, 4, 0, 5, 9, 2, 6, 8, 7]

    def make():
        trainer = setups.language_model()
        trainer.__class__ = type(
            "OneOrder", (transformers.Trainer,), {"_get_train_sampler": lambda *a: order}
        )
        return trainer

    assert faults(make, "shuffling") == ["seed-ignored", "same-order-each-epoch"]


def test_rows_cut_after_padding(faults):
    assert faults(lambda: with_batches(cut_after_padding), "company") == ["truncated-by-company"]


RAW_CHANGES = {
    "end-of-text-doubled": lambda ids, labels: ([*ids, 2], [*labels, 2]),
    "end-of-text-missing": lambda ids, labels: (ids[:-1], labels[:-1]),
    "start-doubled": lambda ids, labels: ([1, 1, *ids], [-100, -100, *labels]),
    "prompt-labelled": lambda ids, labels: (ids, ids),
    "answer-unlabelled": lambda ids, labels: (ids, [*labels[:-3], -100, *labels[-2:]]),
    "text-lost": lambda ids, labels: (ids[-35:], labels[-35:]),
}


@pytest.mark.parametrize("fault", RAW_CHANGES)
def test_preparation_that_changes_the_raw_text(fault, faults):
    def change(row):
        return dict(
            zip(("input_ids", "labels"), RAW_CHANGES[fault](row["input_ids"], row["labels"]), strict=True)
        )

    def make():
        trainer = setups.trl_trainer("SFT", "completion")
        trainer.train_dataset = trainer.train_dataset.map(change)
        return trainer

    assert faults(make, "raw-data") == [fault]


def test_dpo_is_held_to_its_formula(faults):
    def wrong_beta():
        trainer = setups.trl_trainer("DPO", "chat pairs")
        trainer.beta *= 2
        return trainer

    assert faults(lambda: setups.trl_trainer("DPO", "chat pairs"), "objective") == []
    assert faults(wrong_beta, "objective") == ["loss-differs"]


def test_grpo_runs_on_stand_ins_and_calls_no_reward_function(audit):
    trainer, calls = setups.online(accumulation=2), queue.Queue()  # a list would be put back
    trainer.reward_funcs = [lambda **named: calls.put(named)]
    report = audit(trainer, require=["accumulation", "company"], only=["accumulation", "company"])
    assert report and calls.empty()


@pytest.mark.parametrize(
    ("method", "check", "fault"),
    [("merge", "merge", "merge-changes-output"), ("unmerge", "merge", "unmerge-changes-output")],
)
def test_a_layer_that_merges_wrongly(method, check, fault, faults, monkeypatch):
    right = getattr(peft.tuners.lora.Linear, method)

    def wrong(self, *args, **kwargs):
        right(self, *args, **kwargs)
        self.base_layer.weight.data *= 1.1

    monkeypatch.setattr(peft.tuners.lora.Linear, method, wrong)
    assert fault in faults(setups.adapted(), check)


def test_a_bare_adapter_is_rescaled_too(faults, monkeypatch):
    def forgets_the_root(self, adapter, scale):
        self.scaling[adapter] = scale * self.lora_alpha[adapter] / self.r[adapter]

    assert faults(setups.adapted(use_rslora=True).model, "rescale") == []
    monkeypatch.setattr(peft.tuners.lora.LoraLayer, "set_scale", forgets_the_root)
    assert faults(setups.adapted(use_rslora=True).model, "rescale") == ["rescale-changes-output"]


def test_an_adapter_that_changes_its_base_is_loaded_onto_the_original(faults):
    assert faults(lambda: setups.adapted(init_lora_weights="pissa").model, "round-trip") == []


def test_checks_that_need_the_factory_are_listed_as_not_run():
    report = headcheck.audit(setups.trl_trainer("SFT", "text"), only=["seed", "ranks", "raw-data", "labels"])
    assert report["unchecked"][0].startswith("raw-data, ranks, seed: it needs the function that builds")


def test_packing_is_checked_where_the_head_calls_the_decoder_itself(audit):
    def make():
        collator, sizes = transformers.DataCollatorWithFlattening(), {"ffn_dim": 48}
        return setups.language_model("OPTForCausalLM", collator=collator, config=sizes)

    assert "packing" not in {entry["check"] for entry in audit(make, only=["packing"])["skipped"]}


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_that_trains_tokens_merges_without_a_finding(audit, tied):
    trainer = setups.adapted(config={"tie_word_embeddings": tied}, trainable_token_indices=[5, 6])
    report = audit(trainer, only=["merge", "round-trip"])
    assert report["findings"] == []
    assert not {"merge", "round-trip"} & {entry["check"] for entry in report["skipped"]}

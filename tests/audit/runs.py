"""Training runs with a planted fault, whatever the installed releases get wrong themselves."""

from pathlib import Path

import numpy as np
import peft
import setups
import torch
import transformers
from torch.nn import functional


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


def loop(divide=True, clear=True, flush=True):
    def epoch(model, optimizer, loader, accumulation):
        for i, batch in enumerate(loader):
            size = min(accumulation, len(loader) - i // accumulation * accumulation)
            (model(**batch).loss / (size if divide else 1)).backward()
            if (i + 1) % accumulation == 0 or (flush and i + 1 == len(loader)):
                optimizer.step()
                if clear:
                    optimizer.zero_grad()

    return epoch


def small_form(**changes):
    trainer = setups.classifier()
    parts = {"model": trainer.model, "rows": trainer.train_dataset, "collate": trainer.data_collator}
    optimizer = torch.optim.AdamW(trainer.model.parameters())
    return parts | {"optimizer": optimizer, "loop": loop(), "batch_size": 2, "accumulation": 4} | changes


RAW_CHANGES = {
    "end-of-text-doubled": lambda ids, labels: ([*ids, 2], [*labels, 2]),
    "end-of-text-missing": lambda ids, labels: (ids[:-1], labels[:-1]),
    "start-doubled": lambda ids, labels: ([1, 1, *ids], [-100, -100, *labels]),
    "prompt-labelled": lambda ids, labels: (ids, ids),
    "answer-unlabelled": lambda ids, labels: (ids, [*labels[:-3], -100, *labels[-2:]]),
    "text-lost": lambda ids, labels: (ids[-35:], labels[-35:]),
    "too-long": lambda ids, labels: ([5] * 99 + ids, [-100] * 99 + labels),
}


def changing_raw_text(change):
    def changed(row):
        ids = row["input_ids"]  # TRL 0.29 leaves the labels to its collator
        labels = row.get("labels") or np.where(row["completion_mask"], ids, -100).tolist()
        return dict(zip(("input_ids", "labels"), change(ids, labels), strict=True))

    trainer = setups.trl_trainer("SFT", "completion", max_length=90)
    trainer.train_dataset = trainer.train_dataset.map(changed).select_columns(["input_ids", "labels"])
    return trainer


def overriding(thing, **methods):
    """The object, as one of a subclass with these methods."""
    thing.__class__ = type(type(thing).__name__, (type(thing),), methods)
    return thing


def stepping_each_batch():
    return small_form(loop=lambda model, optimizer, loader, accumulation: loop()(model, optimizer, loader, 1))


def logging_more(when, **options):
    def training_step(self, *args, **kwargs):
        return transformers.Trainer.training_step(self, *args, **kwargs) * (3 if when(self.args) else 1)

    return overriding(setups.language_model(**options), training_step=training_step)


def in_batch_negatives():
    def compute_loss(self, model, inputs, **options):
        rows = model(**inputs).logits[:, 2]
        return (rows @ rows.T).logsumexp(1).mean() / self.args.gradient_accumulation_steps

    return overriding(dividing(accumulation=3), compute_loss=compute_loss)


def scaled_by_ranks():
    def compute_loss(self, *args, **kwargs):
        return transformers.Trainer.compute_loss(self, *args, **kwargs) * self.args.world_size

    return overriding(setups.language_model(), compute_loss=compute_loss)


def unsharded():
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(
            self.train_dataset, self._train_batch_size, collate_fn=self.data_collator
        )

    return overriding(setups.language_model(), get_train_dataloader=get_train_dataloader)


def resuming_with(**settings):
    def train(self, resume_from_checkpoint=None):
        if resume_from_checkpoint:
            vars(self.args).update(settings)
        return transformers.Trainer.train(self, resume_from_checkpoint)

    return overriding(setups.language_model(accumulation=2, num_train_epochs=1), train=train)


def resuming_with_a_short_window():
    def get_batch_samples(self, batches, count, *args):
        short = self.state.global_step and not hasattr(self, "begun")
        self.begun = True
        return transformers.Trainer.get_batch_samples(self, batches, 1 if short else count, *args)

    trainer = setups.language_model(accumulation=2, num_train_epochs=1)
    return overriding(trainer, get_batch_samples=get_batch_samples)


class Drawing(transformers.Trainer):
    __module__ = "trl.planted"  # only a library's constructor is told apart from the set-up

    def __init__(self, model, args, collator, train_dataset):
        model.model.norm.weight.data += 0.1 * torch.randn(32)
        super().__init__(model, args, collator, train_dataset)


def drawing_in_constructor():
    with torch.random.fork_rng():
        model, words = setups.model(), setups.tokenizer()
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    return Drawing(
        model, setups.arguments(), collator, [dict(words(question)) for question, *_ in setups.QUIZ]
    )


def in_one_order():
    return overriding(setups.language_model(), _get_train_sampler=lambda *a: [3, 1, 4, 0, 5, 9, 2, 6, 8, 7])


def without_end_of_text():
    trainer = setups.language_model()
    trainer.train_dataset = [{key: ids[:-1] for key, ids in row.items()} for row in trainer.train_dataset]
    return trainer


def wrong_beta():
    trainer = setups.trl_trainer("DPO", "chat pairs")
    trainer.beta *= 2
    return trainer


def spoiling(method):
    """A LoRA run whose layers also grow their base weight in this method."""

    def wrong(self, *args, **kwargs):
        getattr(peft.tuners.lora.Linear, method)(self, *args, **kwargs)
        self.base_layer.weight.data *= 1.1

    trainer = setups.adapted()
    for layer in trainer.model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            overriding(layer, **{method: wrong})
    return trainer


def with_batch_norm():
    run = small_form()
    run["model"].classifier = torch.nn.Sequential(torch.nn.BatchNorm1d(32), run["model"].classifier)
    return run | {"optimizer": torch.optim.AdamW(run["model"].parameters())}


def with_accuracy(shift=1, ignored=-100):
    def accuracy(found):
        guesses, labels = found.predictions.argmax(-1), found.label_ids[:, shift:]
        return {"accuracy": float((guesses[:, : labels.shape[1]] == labels)[labels != ignored].mean())}

    trainer = setups.language_model()
    trainer.eval_dataset, trainer.compute_metrics = trainer.train_dataset, accuracy
    return trainer


LOOP = str(Path(__file__).with_name("loop.py"))
# By the arguments of that script: the check that must fail or warn, and the fault that it must name.
SLIPS = {
    "clears-each-batch": ("windows", "batches-lost"),
    "off-by-one": ("windows", "windows-uneven"),
    "never-clears": ("optimizer", "gradient-not-cleared"),
    "no-head": ("optimizer", "not-in-optimizer"),
    "rate-of-zero": ("optimizer", "weights-not-updated"),
    "undivided": ("accumulation", "accumulation-scale"),
    "mean-of-batches": ("accumulation", "accumulation-weighting"),
    "short-last-window drops-last-window": ("last-window", "last-window-dropped"),
    "scales never-unscales": ("clipping", "clipped-while-scaled"),
    "scales never-unscales no-clipping steps-bare": ("clipping", "stepped-while-scaled"),
    "clips-each-batch": ("clipping", "clipping-misplaced"),
    "clips-nothing": ("clipping", "clipping-misplaced"),
    "decays-by-name": ("decay", "norms-decayed"),
    "stays-in-eval": ("dropout", "dropout-off-in-training"),
    "evaluates-with-dropout": ("dropout", "evaluates-in-training-mode"),
    "moves-each-batch": ("schedule", "schedule-pace"),
    "moves-first": ("schedule", "schedule-ahead"),
    "never-moves": ("schedule", "schedule-idle"),
    "moves-each-epoch": ("schedule", "schedule-length"),
    "long one-epoch-long": ("schedule", "schedule-length"),
    "counted-in-batches": ("schedule", "schedule-length"),
    "counted-in-epochs": ("schedule", "schedule-length"),
    "labels-padding": ("labels", "padding-labelled"),
    "unshifted": ("targets", "labels-not-shifted"),
    "shifts-twice": ("targets", "labels-shifted-twice"),
    "shifts-back": ("targets", "targets-reach-logits"),
    "sees-next": ("targets", "sees-future"),
    "same-reference": ("real-loss", "reference-is-policy"),
    "softmax": ("real-loss", "double-softmax"),
    "nll-of-logits": ("real-loss", "wrong-activation"),
    "broadcasts": ("real-loss", "loss-broadcasts"),
    "counts-ignored": ("metrics", "metric-counts-ignored"),
    "mean-of-means": ("metrics", "metric-depends-on-batches"),
    "last-batch": ("metrics", "metric-depends-on-batches"),
    "divides-by-rows": ("evaluation", "metric-divisor"),
    "validates-on-test": ("evaluation", "wrong-split"),
    "keeps-worst": ("evaluation", "best-is-worse"),
    "zeroes-dropout": ("evaluation", "evaluation-changes-model"),
    "generates": ("evaluation", "generates-after-padding"),
    "new-optimizer": ("optimizer", "optimizer-rebuilt"),
    "freezes-late": ("optimizer", "frozen-weights-change"),
    "seeds-late": ("seed", "setup-not-seeded"),
    "one-order": ("shuffling", "same-order-each-epoch"),
    "workers-repeat": ("shuffling", "batches-repeated"),
    "saves-part": ("round-trip", "changed-by-saving"),
    "saves-wrapper": ("round-trip", "saved-under-wrapper"),
    "keeps-no-copy": ("round-trip", "snapshot-moves"),
    "loads-under-prefix": ("round-trip", "missing-weights"),
}

# By fault: the check that must name it, and the run.
FAULTY = {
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
    "batch-norm": ("accumulation", with_batch_norm),
    "metric-misaligned": ("metrics", lambda: with_accuracy(shift=0)),
    "accumulation-steps": ("accumulation", stepping_each_batch),
    "accumulation-logged-loss": (
        "accumulation",
        lambda: logging_more(lambda args: args.gradient_accumulation_steps > 1, accumulation=2),
    ),
    "accumulation-coupled-loss": ("accumulation", in_batch_negatives),
    "last-window-dropped": ("last-window", lambda: small_form(loop=loop(flush=False))),
    "gradient-not-cleared": ("optimizer", lambda: small_form(loop=loop(clear=False))),
    "ranks-scale": ("ranks", scaled_by_ranks),
    "ranks-term-scale": ("ranks", undivided_penalty),
    "ranks-logged-loss": ("ranks", lambda: logging_more(lambda args: args.world_size > 1)),
    "ranks-steps": ("ranks", unsharded),
    "resume-steps": ("resume", lambda: resuming_with(num_train_epochs=2)),
    "resume-data": ("resume", lambda: resuming_with(ignore_data_skip=True)),
    "resume-windows": ("resume", resuming_with_a_short_window),
    "trainer-draws-before-seeding": ("seed", drawing_in_constructor),
    "seed-ignored": ("shuffling", in_one_order),
    "same-order-each-epoch": ("shuffling", in_one_order),
    "packed-without-boundaries": (
        "packing",
        lambda: setups.trl_trainer("SFT", "text", packing=True, packing_strategy="wrapped", max_length=64),
    ),
    "truncated-by-company": ("company", lambda: with_batches(cut_after_padding)),
    "no-end-of-text": ("labels", without_end_of_text),
    "loss-differs": ("objective", wrong_beta),
    "merge-changes-output": ("merge", lambda: spoiling("merge")),
    "unmerge-changes-output": ("merge", lambda: spoiling("unmerge")),
    "rescale-changes-output": ("rescale", lambda: spoiling("set_scale")),
    "disabling-changes-output": ("rescale", lambda: spoiling("enable_adapters")),
    "combining-changes-output": ("combine", lambda: spoiling("update_layer")),
    **{
        fault: ("raw-data", lambda fault=fault: changing_raw_text(RAW_CHANGES[fault]))
        for fault in RAW_CHANGES
    },
}

"""pytest-torch's checks, given a trainer's model, batches, loss and optimizer.

Its loop checks drive a step function and cannot drive `Trainer.train()`, so the step is its own
`standard_step` on the trainer's `compute_loss`.
"""

import copy

import pytest_torch
import torch


def checks(make):
    """Each check by name, as a function that raises AssertionError if it finds a fault."""
    trainer, built = make(), {}
    loader = trainer.get_train_dataloader()
    rows = [loader.dataset[i] for i in range(4)]
    whole, halves = loader.collate_fn(rows), [loader.collate_fn(rows[:2]), loader.collate_fn(rows[2:])]
    ids = torch.randint(4, 200, (2, 9), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def setup():
        one = make()
        one.create_optimizer()
        built[one.model] = one
        return pytest_torch.TrainingSetup(one.model, one.optimizer)

    def loss(model, batch):
        one = built[model]
        one.current_gradient_accumulation_steps = 1
        return one.compute_loss(model, one._prepare_inputs(copy.copy(batch)))

    def coverage():
        parts = setup()
        pytest_torch.assert_optimizer_coverage(
            getattr(built[parts.model], "loss", parts.model), parts.optimizers
        )

    def trained():
        model = make().model.eval()
        for p in model.parameters():
            p.data += 0.02 * torch.randn_like(p) * p.requires_grad
        return model

    def merge():
        model = trained()
        merged = copy.deepcopy(model).merge_and_unload()
        pytest_torch.assert_matches_reference(merged, model, inputs, select=lambda out: out.logits)

    return {
        "accumulation": lambda: pytest_torch.assert_accumulation_equivalent(
            setup, [whole], loss_fn=loss, accumulation_steps=2, cycles=1, split=lambda batch, parts: halves
        ),
        "resume": lambda: pytest_torch.assert_resume_equivalent(setup, halves, loss_fn=loss, steps=2),
        "optimizer": coverage,
        "padding": lambda: pytest_torch.assert_padding_invariant(Logits(trainer.model.eval()), inputs),
        "checkpoint": lambda: pytest_torch.assert_checkpoint_roundtrip(
            lambda: Logits(make().model), inputs, model=Logits(trained())
        ),
        "merge": merge,
    }


class Logits(torch.nn.Module):
    """A model without its cache, which is no output."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs).logits


def outcomes(make):
    """For each check, "failed", "passed" or "error" (it does not apply, or the set-up does not fit it)."""
    found = {}
    for name, check in checks(make).items():
        try:
            check()
            found[name] = "passed"
        except Exception as error:
            found[name] = "failed" if isinstance(error, AssertionError) else "error"
    return found

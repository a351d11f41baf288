"""One run, from a backbone's name to a saved classifier and its report."""

import dataclasses
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from headcheck import __version__
from headcheck.impl import heads, surgery
from headcheck.recipes.finetuning import saved, training, view
from headcheck.recipes.finetuning.backbones import load_backbone
from headcheck.recipes.finetuning.batches import encode, logits_of
from headcheck.recipes.finetuning.dataset import Dataset
from headcheck.recipes.finetuning.recipe import MAX_LENGTH, Recipe
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.progress import Progress

STEP_ZERO_ROWS, MERGE_ROWS = 256, 32
MERGE_TOLERANCE = 1e-3  # of the largest logit, or of 1


def classify(
    data: Dataset, recipe: Recipe, arch: str, out: Path, progress: Progress, say: Callable[[str], object]
) -> dict[str, Any]:
    """Train, save and test a classifier. `say` is given what the user should hear before the training."""
    examples, labels = data.examples, torch.tensor(data.examples.labels)
    backbone = load_backbone(recipe.backbone, arch)
    positions = len(backbone.model.pos_emb.weight)
    if (max_length := recipe.max_length or min(MAX_LENGTH, positions)) > positions:
        raise UsageError(f"--max-length {max_length}: {recipe.backbone} has {positions} positions")
    encoded = encode(backbone.tokenizer, examples, max_length)
    train, held_out = ([encoded.rows[i] for i in rows] for rows in (data.train, data.held_out))
    clf = training.prepare(backbone.model, len(examples.classes), recipe)
    say(view.backbone(recipe.backbone, clf.pool, backbone.error))
    for note in encoded.notes:
        say(view.note(note))

    some = random.Random(recipe.seed).sample(data.train, min(len(train), STEP_ZERO_ROWS))
    start = surgery.step_zero(
        logits_of(clf, [encoded.rows[i] for i in some], progress, "Checking step 0"), labels[some]
    )
    say(view.step_zero(start, len(examples.classes)))
    losses = training.train(clf, train, labels[data.train], recipe, progress)
    counts = surgery.audit(clf)  # now, since a gradual run ends with more to train than it began with

    before = logits_of(clf, held_out[:MERGE_ROWS], Progress(), "")
    if not before.isfinite().all():
        raise UsageError("training diverged at its last step, so nothing was saved: lower --lr")
    heads.merge_lora(clf)
    progress.stage("Saving")
    saved.save(clf, backbone.tokenizer, arch, examples.classes, out)
    # The accuracy that is reported is that of the files, as a user will load them.
    logits = logits_of(heads.load_classifier(out)[0], held_out, progress, "Testing the saved model")
    if not (
        moved := (logits[:MERGE_ROWS] - before).abs().max()
    ) <= MERGE_TOLERANCE * before.abs().max().clamp(1):
        raise HarnessError(f"{out}: merging and saving moved a logit by {moved:.1e}; do not use it")

    truth = labels[data.held_out]
    right = logits.argmax(dim=1) == truth
    trained_on, tested_on = labels[data.train].bincount(), truth.bincount()
    right_on = truth[right].bincount(minlength=clf.n_classes)
    return {
        "format": "headcheck.finetune",
        "version": 1,
        "headcheck": __version__,
        "data": examples.name,
        "out": str(out),
        "recipe": dataclasses.asdict(
            dataclasses.replace(recipe, pool=clf.pool, steps=len(losses), max_length=max_length)
        ),
        "backbone_error": backbone.error,
        "truncated": encoded.truncated,
        "notes": examples.notes + encoded.notes,
        "step_zero": start,
        "losses": losses,
        "parameters": counts,
        "trainable_fraction": counts["trainable"] / counts["total"],
        "accuracy": int(right.sum()) / len(truth),
        "majority_accuracy": int(tested_on[trained_on.argmax()]) / len(truth),
        "classes": [
            {"name": name, "train": int(a), "held_out": int(b), "right": int(c)}
            for name, a, b, c in zip(examples.classes, trained_on, tested_on, right_on, strict=True)
        ],
    }

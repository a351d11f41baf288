"""Choose what trains, and train it."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headcheck.impl import GPT, PCG32, BertEncoder, heads, surgery
from headcheck.recipes.finetuning.batches import padded, passes
from headcheck.recipes.finetuning.recipe import Recipe
from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress

WARM_UP, MAX_GRADIENT_NORM = 0.1, 1.0


def prepare(backbone: BertEncoder | GPT, n_classes: int, recipe: Recipe) -> heads.SequenceClassifier:
    """A new head on the backbone, with only the regime's parameters left to train."""
    rng, d_model = PCG32(recipe.seed).substream("init"), backbone.config.d_model
    pool = recipe.pool or ("last" if isinstance(backbone, GPT) else "mean")
    clf = heads.SequenceClassifier(backbone, d_model, n_classes, pool)
    clf.classifier = surgery.new_head(d_model, n_classes, rng)  # narrow, so that the loss starts at ln C
    try:
        if lora := recipe.lora:
            heads.lora_classifier(clf, lora.r, lora.alpha, init=lora.init, rng=rng)
        else:
            surgery.freeze(clf, recipe.regime, recipe.blocks)
    except ValueError as error:
        raise UsageError(f"{recipe.backbone}: {error}") from None
    return clf


def _batches(count: int, size: int, seed: int) -> Iterator[list[int]]:
    """Every row once an epoch, in a new order each time, and in batches of nearly equal size."""
    rng, per_epoch = random.Random(seed), math.ceil(count / size)
    while True:
        order = rng.sample(range(count), count)
        yield from (order[start::per_epoch] for start in range(per_epoch))


def backward(clf: heads.SequenceClassifier, rows: Sequence[Tensor], labels: Tensor) -> float:
    """Add the gradient of the rows' mean loss, in however many passes they need, and give that loss."""
    total = 0.0
    for group in passes(rows):
        ids, mask = padded([rows[i] for i in group])
        loss = clf(ids, attn_mask=mask, labels=labels[group])[1] * len(group) / len(rows)
        loss.backward()
        total += loss.item()
    return total


def train(
    clf: heads.SequenceClassifier, rows: Sequence[Tensor], labels: Tensor, recipe: Recipe, progress: Progress
) -> list[float]:
    """AdamW, with a rate that rises for a tenth of the steps and then falls to zero. Gives each loss."""
    steps = recipe.count_steps(len(rows))
    stages = len(list(clf.get_submodule("backbone.layers").children())) + 2  # the head, each block, the rest
    # State is allocated at a parameter's first gradient, so the frozen ones cost nothing here.
    optimizer = torch.optim.AdamW(clf.parameters(), weight_decay=0.0, fused=True)
    rising, losses = math.ceil(WARM_UP * steps), []

    progress.stage("Training", steps)
    clf.train()
    for step, batch in enumerate(
        itertools.islice(_batches(len(rows), recipe.batch_size, recipe.seed), steps)
    ):
        if recipe.regime == "gradual":
            surgery.freeze(clf, "gradual", stage=step * stages // steps)
        optimizer.param_groups[0]["lr"] = recipe.lr * min(
            (step + 1) / rising, (steps - step) / (steps - rising + 1)
        )
        losses.append(backward(clf, [rows[i] for i in batch], labels[batch]))
        if not torch.nn.utils.clip_grad_norm_(clf.parameters(), MAX_GRADIENT_NORM).isfinite():
            raise UsageError(f"training diverged at step {step + 1}, so nothing was saved: lower --lr")
        optimizer.step()
        optimizer.zero_grad()
        progress.step()
    clf.eval()
    return losses

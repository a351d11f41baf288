"""Find the form of labels for which a model returns a loss, and make labels of that form."""

import contextlib
import enum
import functools
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from headcheck.auditing.calls.stated import LABELS, names_in
from headcheck.auditing.findings import Inapplicable, ModelError, Skip
from headcheck.auditing.portable import objectives
from headcheck.auditing.portable.calling import Batch, Call, alone, loss_in, result_of
from headcheck.auditing.signatures import is_stock
from headcheck.auditing.subject import Subject, once
from headcheck.oracles.losses import IGNORE

TARGETS = 3  # tokens that a decoder is asked to produce
MAX_CLASSES_TRIED = 64


class Form(enum.Enum):
    """What a batch's labels are."""

    CLASSES = "a class for each row"
    NUMBERS = "a number for each row"
    VECTORS = "a number for each output of each row"
    TAGS = "a class for each token"
    SPANS = "a start and an end for each row"
    TARGETS = "the tokens that a decoder should produce"
    INPUTS = "the ids themselves, from which the model makes its labels"


@dataclass(frozen=True)
class Labels:
    """Makes labels for one model."""

    form: Form
    width: int
    ignore: int = IGNORE  # the tag of a position that does not count
    skips_first: bool = False  # nothing comes before a row's first token to predict it
    pad_id: int | None = None  # a loss over the vocabulary may rightly leave this label out

    @functools.cached_property
    def classes(self) -> list[int]:
        """The labels that count."""
        return [c for c in range(max(2, self.width)) if c not in (self.ignore, self.pad_id) or self.width < 3]

    def with_one_ignored(self, batch: Batch) -> Batch:
        """A batch of one row with random tags, of which the middle one is -100."""
        [tags] = self.add(batch)["labels"]
        return batch | {"labels": [[IGNORE if t == len(tags) // 2 else tag for t, tag in enumerate(tags)]]}

    def add(self, batch: Batch, seed: int = 0, one_class: bool = False, graded: bool = False) -> Batch:
        """The batch with random labels. Numbers are 0 or 1 unless they are `graded`."""
        rng, mask = np.random.default_rng(seed), np.array(batch["mask"])
        if self.form is Form.INPUTS:
            return batch
        if self.form is Form.SPANS:
            first, last = np.sort(
                [rng.choice(np.flatnonzero(row), 2, row.sum() < 2) for row in mask]
            ).T.tolist()
            return batch | {"starts": first, "ends": last}
        shape = {
            Form.TAGS: mask.shape,
            Form.TARGETS: (len(mask), TARGETS),
            Form.VECTORS: (len(mask), self.width),
        }
        size, classes = shape.get(self.form, (len(mask),)), self.classes
        if self.form in (Form.NUMBERS, Form.VECTORS):
            numbers = (
                rng.uniform(-2, 5, size).round(2) if graded else rng.integers(2, size=size).astype(float)
            )
            return batch | {"labels": numbers.tolist()}
        labels = np.full(size, classes[seed % len(classes)]) if one_class else rng.choice(classes, size)
        if self.form is Form.TAGS:
            labels = np.where(mask & (mask.cumsum(1) > self.skips_first), labels, self.ignore)
        return batch | {"targets" if self.form is Form.TARGETS else "labels": labels.tolist()}


def span_outputs(s: Subject) -> list[str]:
    """The outputs for the start and the end of a span, if their names say so."""
    names = [name for name, layout in s.convention.layouts.items() if layout.token_axis is not None]
    found = [next((n for n in names if re.search(f"(^|[._]){word}", n)), None) for word in ("start", "end")]
    return [name for name in found if name] if all(found) else []


def _forms(s: Subject, expression: str) -> list[Form]:
    names = names_in(expression)
    if "starts" in names:
        return [Form.SPANS] * s.per_token
    if "labels" not in names:
        return [Form.INPUTS] * (s.per_token and s.predicts_tokens)
    if s.per_token or s.decodes:
        return [Form.TAGS if s.per_token else Form.TARGETS]
    if s.width == 1:
        return [Form.NUMBERS, Form.VECTORS, Form.CLASSES]
    stated = s.options.kind in ("regression", "multi-label")
    if stated or s.problem_type in ("regression", "multi_label_classification"):
        return [Form.VECTORS]
    return [Form.CLASSES, Form.VECTORS]


def _last_layer_output(model: nn.Module, call: Call, batch: Batch, which: str) -> list[Any]:
    """The outputs of the layers that have weights, in the order in which they ran."""
    seen: list[Any] = []

    def note(module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and list(module.parameters(recurse=False)):
            seen.append(output.clone())

    with nn.modules.module.register_module_forward_hook(note):
        result_of(model, call | {"without_dropout": True}, batch, which)
    return seen


def _gives_loss(s: Subject, expression: str, batch: Batch) -> bool:
    call = s.meter.call | {"loss": expression}
    if loss_in(s.meter.run(result_of, call, batch=batch, which="loss")) is None:
        return False
    if not expression.startswith("model.training_step((") or s.options.call:
        return True
    # The order of a tuple is a guess. It is right if the step computes what the forward pass does.
    own, step = (s.meter.run(_last_layer_output, call, batch=batch, which=w) for w in ("forward", "loss"))
    return any(torch.equal(last, other) for last in own[-1:] for other in step)


def _ignored_tag(s: Subject, labels: Labels) -> int:
    """The tag that the model's author gives to padding: -100 unless the loss refuses that."""
    words = s.vocabulary
    padded = words.batch([words.sized(s.length - 2)], width=s.length)
    if s.width > 1:
        with contextlib.suppress(ModelError):
            s.meter.run(objectives.loss_of, batch=labels.with_one_ignored(s.sample))
            return IGNORE
    stated = [m.ignore_index for m in s.model.modules() if isinstance(getattr(m, "ignore_index", None), int)]
    tags = [*stated, -1, words.pad_id, *range(min(s.width, MAX_CLASSES_TRIED))] if s.width > 1 else [0]
    for tag in dict.fromkeys(tags):
        with contextlib.suppress(ModelError):
            batch = replace(labels, ignore=tag).add(padded)
            found = s.meter.measure(
                objectives.two_losses, scale=1.0, again=False, batch=batch, other=alone(batch, 0)
            )
            if not found.wrong or tag < 0:
                return tag
    return 0


@once
def _search(s: Subject) -> Labels | Skip:
    # As many rows as outputs would let labels of the wrong form broadcast.
    batch = s.rows(s.length, (3 if s.width == 2 else 2) if s.convention.batched else 1)
    reason: Skip = Skip("the model takes no labels, so its loss is computed where the audit cannot see it")
    if not s.anatomy.own_head and not s.predicts_tokens and (is_stock(s.model) or s.per_token):
        reason = Inapplicable("the model has no head, and so no loss")
    raised = False
    for expression in s.convention.losses:
        for form in _forms(s, expression):
            labels = Labels(form, s.width, pad_id=s.vocabulary.pad_id if s.predicts_tokens else None)
            try:
                gives = _gives_loss(s, expression, labels.add(batch, 1, one_class=True))
            except ModelError as error:
                reason, raised = reason if raised else Skip(f"{expression} raises {error}"), True
                continue
            if not gives:
                asked = names_in(expression) & LABELS and not raised and not isinstance(reason, Inapplicable)
                reason = Skip("the model returns no loss when given labels") if asked else reason
                continue
            s.meter.call["loss"] = expression
            if form is Form.SPANS:
                layouts = [n for n, layout in s.convention.layouts.items() if layout.token_axis is not None]
                s.meter.call["span_outputs"] = span_outputs(s) or layouts[: 2 if s.width == 1 else 1]
            if form is not Form.TAGS:
                return labels
            ignore = _ignored_tag(s, labels)
            return replace(labels, ignore=ignore, skips_first=s.predicts_tokens and ignore < 0)
    return reason


def labels_of(s: Subject) -> Labels:
    """The labels that make the model return a loss. Raises `Skip` if none do."""
    if isinstance(found := _search(s), Skip):
        raise found
    return found

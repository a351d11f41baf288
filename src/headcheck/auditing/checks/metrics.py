"""An evaluation's metrics belong to its rows, however those are batched and padded."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headcheck.auditing.check import Fault, Finding, Inapplicable, Skip, check
from headcheck.auditing.checks.updates import EVALUATES_IN_TRAINING_MODE
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.calling import head_model
from headcheck.auditing.standalone.documents import pad_among, predicted_tokens
from headcheck.auditing.standalone.stepping import collates_at_random, copy_of_run
from headcheck.auditing.standalone.watching.trace import Trace, tensors_of
from headcheck.auditing.subjects.run import Run, first_part, sample
from headcheck.auditing.subjects.scripts import Script, trace_of_run, watch_again

METRIC_DEPENDS_ON_BATCHES = Fault(
    "metric-depends-on-batches",
    "The metric is a mean of the batches' own values, or leaves some batches out.",
    "Add up sums and counts over all batches, or gather the predictions, and compute it once.",
)
METRIC_COUNTS_IGNORED = Fault(
    "metric-counts-ignored",
    "Positions that are padding, or are labelled -100, count in the metric or in its divisor.",
    "Select labels != -100 before comparing, and divide by their number.",
)
METRIC_MISALIGNED = Fault(
    "metric-misaligned",
    "A causal model's logits at a position are for the next token, and the metric does not shift them.",
    "Compare predictions[:, :-1] with labels[:, 1:].",
)
LOSSES = "loss|ppl|perplex|nll|bpc|entropy|mse|mae"
SCORES = "acc|f1|prec|recall|match|auc|mcc|matthews|pearson|spearman|bleu|rouge|score|metric|err|returned"
NOT_MEANS = "f1|prec|recall|auc|mcc|matthews|pearson|spearman|bleu|ppl|perplex|rmse"
NUMBER = r"""([A-Za-z][\w/@.-]*)['"]?\s*[:=]?\s*(?:[\w.]*[(\[])*(-?\d+\.\d+(?:e[-+]?\d+)?)"""
Metrics = dict[str, float]
Change = Callable[[Any], Any]


def widened(batch: Any) -> Any:
    """The batch with three more columns, like the last of a row that ends in padding."""
    wide = [t for t in tensors_of(batch) if t.ndim == 2 and t.shape[1] > 2 and not t.is_floating_point()]
    masks = [t[:, -1] == 0 for t in wide if t.max() == 1 and t[:, 0].all() and (t.diff() <= 0).all()]
    pads = [t[:, -1] == pad for t in wide[:1] if (pad := pad_among([t])) is not None]
    ignored = [(t[:, -2:] == -100).all(1) for t in wide]
    if not (rows := [int(some.nonzero()[0]) for some in masks or pads + ignored if some.any()]):
        return batch

    def widen(part: Any) -> Any:
        if any(part is t for t in wide) and part.shape == wide[0].shape:
            return F.pad(part, (0, 3), value=part[rows[0], -1].item())
        return part

    if isinstance(batch, Mapping):
        wider: Any = copy.copy(batch)
        wider.update({key: widen(part) for key, part in batch.items()})
        return wider
    return list(map(widen, batch)) if isinstance(batch, list | tuple) else batch


def changed_loader(loader: Any, regroup: bool, widen: bool, repeat: tuple[int, int] | None) -> Any:
    """The same rows in the same order. Regrouped, all batches but one have two rows at most.

    `repeat` names the batch that stands for all but the last, and the one that stands for that.
    """
    groups = list(itertools.islice(loader.batch_sampler, 32))
    if repeat:
        groups = [groups[repeat[0]]] * (len(groups) - 1) + [groups[repeat[1]]]
    if regroup:
        rows, size = [row for group in groups for row in group], 1 if len(groups[0]) < 4 else 2
        groups = [rows[i * size :][:size] for i in range(len(groups) - 1)] + [
            rows[(len(groups) - 1) * size :]
        ]
    collate = (lambda rows: widened(loader.collate_fn(rows))) if widen else loader.collate_fn
    return torch.utils.data.DataLoader(loader.dataset, batch_sampler=groups, collate_fn=collate)


def printed_metrics(text: str) -> Metrics:
    """The last value of each metric in some output. A progress bar's are those of one batch."""
    found = {}
    for line in [line for line in text.splitlines() if not re.search(r"it/s|s/it", line)]:
        for match in re.finditer(NUMBER, line):
            name = " ".join(re.findall(r"[A-Za-z][\w/@-]*", line[: match.start(2)])[-2:])
            if re.search(f"{LOSSES}|{SCORES}", name, re.I) and not re.search(
                "time|sec|train", match[1], re.I
            ):
                found[name] = float(match[2])
    return found


def of_loop(run: Run) -> tuple[Callable[..., Metrics], bool]:
    """What a script or a loop prints of its first evaluation when run again, and if the batches are even."""
    trace = trace_of_run(run)
    used = [one for one in trace.sweeps if not one.trains and any(f.sweep is one for f in trace.forwards)]
    if not (telling := [one for one in used if any(printed_metrics(one.printed).values())]):
        raise Skip("no evaluation over a DataLoader was seen to print a metric")
    sweep, place = telling[0], trace.sweeps.index(telling[0])
    if sweep.size is None or sweep.loader.batch_sampler is None:
        raise Skip("the evaluation's batches cannot be formed anew")

    def is_past(again: Trace) -> bool:
        return len(again.sweeps) > place and bool(again.sweeps[place].printed)

    def evaluate(regroup: bool = False, widen: bool = False, repeat: Any = None) -> Metrics:
        change = {place: lambda loader: changed_loader(loader, regroup, widen, repeat)}
        return printed_metrics(watch_again(run, evaluations=change, enough=is_past).sweeps[place].printed)

    by_row = all(len(one.shape) < 3 for one in trace.forwards if one.sweep is sweep)
    return evaluate, len({shapes[0][0][:1] if by_row else shapes for shapes in sweep.shapes if shapes}) == 1


def answering(causal_shift: int | None = None) -> Any:
    """A hook that makes a model right for two labels in three, or with a shift, for all at that shift."""

    def hook(model: Any, args: Any, kwargs: Any, output: Any) -> None:
        labels, ids, logits = kwargs.get("labels"), kwargs.get("input_ids"), getattr(output, "logits", None)
        if (
            logits is None
            or labels is None
            or labels.is_floating_point()
            or labels.shape != logits.shape[:-1]
        ):
            return
        if ids is not None and ids.shape == labels.shape and predicted_tokens(ids, labels) is not None:
            labels = labels.roll(-1 if causal_shift is None else -causal_shift, 1)
        dice = labels if labels.ndim > 1 or ids is None else ids[:, 1:3].sum(1)
        wrong = (dice % 3 == 1) & (causal_shift is None)
        answers = F.one_hot((labels.clamp(min=0) + wrong) % logits.shape[-1], logits.shape[-1])
        logits.copy_(10 * answers)

    return hook


def of_trainer(run: Run, regroup: bool = False, widen: bool = False, shift: int | None = None) -> Metrics:
    """What a copy of the Trainer gives for a few of its rows for evaluation, in one batch or regrouped."""
    rows = sample(first_part(run.trainer.eval_dataset), 7)
    changes: dict[str, Any] = {
        "per_device_eval_batch_size": 3 if regroup else 8,
        "dataloader_drop_last": False,
    }
    with copy_of_run(run, run.ragged(2), 2, **changes) as (parts, _):
        collate, model = parts["data_collator"], head_model(parts["model"])
        if widen:
            parts["data_collator"] = lambda rows: widened(collate(rows))
        if model is not None and not run.setting("predict_with_generate"):
            outer = parts["model"] if hasattr(parts["model"], "peft_config") else model
            outer.register_forward_hook(answering(shift), with_kwargs=True)
        found = parts["itself"].evaluate(rows)
    timeless = {name: value for name, value in found.items() if not re.search("time|second|epoch|num_", name)}
    return {name: float(value) for name, value in timeless.items() if isinstance(value, float | Tensor)}


def differing(got: Metrics, expected: Metrics) -> list[str]:
    """The metrics that are further apart than rounding, or than the last digit that is printed."""

    def is_close(a: float, b: float) -> bool:
        digits = max(len(repr(value).partition(".")[2]) for value in (a, b))
        return math.isclose(a, b, rel_tol=2e-4, abs_tol=1.5 * 10.0 ** -max(2, digits)) or a != a

    return [name for name in expected if name in got and not is_close(expected[name], got[name])]


def of_last_batch(evaluate: Callable[..., Metrics], plain: Metrics, names: list[str]) -> list[str]:
    """Those of the metrics that follow the last batch, whatever the others are."""
    for repeat in ((-1, -1), (0, -1)):
        moved = differing(evaluate(repeat=repeat), plain) if names else []
        names = [name for name in names if name not in moved]
    moved = differing(evaluate(repeat=(0, 0)), plain) if names else []
    return [name for name in names if name in moved]


@check(
    "metrics",
    on=(Run, Script),
    needs=["dropout"],
    faults=[METRIC_COUNTS_IGNORED, METRIC_DEPENDS_ON_BATCHES, METRIC_MISALIGNED],
)
def metrics(run: Run) -> Iterator[Finding | str]:
    """Metrics depend neither on the evaluation's batches nor on ignored columns."""
    if run.earlier["dropout"].found(EVALUATES_IN_TRAINING_MODE):
        raise Skip("dropout is on in the evaluation")
    if run.trainer is None:
        evaluate, even = of_loop(run)
    elif run.trainer.eval_dataset is None:
        raise Inapplicable("the trainer has no eval_dataset")
    elif run.generates or collates_at_random(run):
        raise Skip("the evaluation draws at random")
    else:
        evaluate, even = lambda **changes: of_trainer(run, **changes), False
    plain = evaluate()

    def differences(got: Metrics, fault: Fault, how: str, names: list[str]) -> Finding:
        value, expected = got[names[0]], plain[names[0]]
        found = Comparison(abs(value - expected), got=value, expected=expected)
        return Finding(
            fault, f"{how}, {names[0]} is {value:.4g} and not {expected:.4g}.", found, {"metrics": names}
        )

    if differing(evaluate(regroup=True, widen=True), plain):
        if differing(evaluate(), plain):
            raise Skip("two evaluations of the same batches differ")
        wide, split = evaluate(widen=True), evaluate(regroup=True)
        if counting := differing(wide, plain):
            yield differences(wide, METRIC_COUNTS_IGNORED, "With three more columns of padding", counting)
        names = [name for name in differing(split, plain) if name not in counting]
        if run.trainer is None and (last := of_last_batch(evaluate, plain, names)):
            yield differences(
                split, METRIC_DEPENDS_ON_BATCHES, "Only the last batch counts. With another", last
            )
        elif names:
            scores = [name for name in names if not re.search(LOSSES, name, re.I)]
            found = differences(
                split, METRIC_DEPENDS_ON_BATCHES, "With the rows in other batches", scores or names
            )
            if run.trainer is None:  # the mean of even batches' means is exact
                usual = even and not re.search(NOT_MEANS, " ".join(names), re.I)
            else:
                usual = not scores or run.trainer.compute_metrics is None
            yield replace(found, fails=bool(scores) and not usual, usual=usual)
    if run.trainer is not None and (scores := [name for name in plain if re.search("acc", name)]):
        right, copying = (of_trainer(run, shift=shift)[scores[0]] for shift in (1, 0))
        if copying > right:
            message = (
                f"Right predictions get {scores[0]} = {right:.3g}, and copies of the input {copying:.3g}."
            )
            yield Finding(METRIC_MISALIGNED, message, Comparison(copying - right), {"metrics": scores})
    yield ", ".join(plain)

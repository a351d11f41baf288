"""An evaluation's metrics belong to its rows however those are batched, and it leaves the model as it was."""

import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from headcheck.auditing.check import Fault, Finding, Inapplicable, Skip, check
from headcheck.auditing.checks.updates import EVALUATES_IN_TRAINING_MODE, finding
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.calling import head_model
from headcheck.auditing.standalone.documents import pad_among, predicted_tokens
from headcheck.auditing.standalone.stepping import collates_at_random, copy_of_run
from headcheck.auditing.standalone.watching.trace import Sweep, Trace, tensors_of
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
METRIC_FAULTS = (METRIC_COUNTS_IGNORED, METRIC_DEPENDS_ON_BATCHES, METRIC_MISALIGNED)
LOSSES = "loss|ppl|perplex|nll|bpc|entropy|mse|mae"
SCORES = "acc|f1|prec|recall|match|auc|mcc|matthews|pearson|spearman|bleu|rouge|score|metric|err|returned"
NOT_MEANS = "f1|prec|recall|auc|mcc|matthews|pearson|spearman|bleu|ppl|perplex|rmse"
NUMBER = r"""([A-Za-z][\w/@.-]*)['"]?\s*[:=]?\s*(?:[\w.]*[(\[])*(-?\d+\.\d+(?:e[-+]?\d+)?)"""
Metrics = dict[str, float]
METRIC_DIVISOR = Fault(
    "metric-divisor",
    "The batches' mean losses are added up, and divided by something other than their number.",
    "Weigh each by its batch's size, and divide by the rows of the loader that was evaluated.",
)
WRONG_SPLIT = Fault(
    "wrong-split",
    "The evaluation is given another loader than the one that its result is named for.",
    "Pass it the loader of that split.",
)
BEST_IS_WORSE = Fault(
    "best-is-worse",
    "The best value so far is never updated, or is compared the wrong way round or with another quantity.",
    "Save only if the metric beats the best so far, and then make it the best.",
)
EVALUATION_CHANGES_MODEL = Fault(
    "evaluation-changes-model",
    "A rate or flag is overwritten for evaluating or generating, and is not put back.",
    "Use a local variable, as in p = self.p if self.training else 0.0, or restore it in a finally block.",
)
GENERATES_AFTER_PADDING = Fault(
    "generates-after-padding",
    "The prompts are padded on the right, so a short one is continued from its padding.",
    'Set tokenizer.padding_side = "left" for generating.',
)
SPLITS = (r"(?<![a-z])(val|dev)", r"(?<![a-z])test")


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
        starts = range(0, len(groups) * size, size)
        groups = [rows[start:end] for start, end in itertools.pairwise([*starts, len(rows)])]
    collate = (lambda rows: widened(loader.collate_fn(rows))) if widen else loader.collate_fn
    return torch.utils.data.DataLoader(loader.dataset, batch_sampler=groups, collate_fn=collate)


def printed_metrics(text: str) -> Metrics:
    """The last value of each metric in some output. A progress bar's are those of one batch."""
    found = {}
    for line in [line for line in text.splitlines() if not re.search(r"it/s|s/it", line)]:
        for match in re.finditer(NUMBER, line):
            name = " ".join(re.findall(r"[A-Za-z][\w/@-]*", line[: match.start(2)])[-2:])
            is_metric = re.search(f"{LOSSES}|{SCORES}", name, re.I)
            if is_metric and not re.search("time|sec|train", match[1], re.I):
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
    changes: dict[str, Any] = {"per_device_eval_batch_size": 3 if regroup else 8}
    with copy_of_run(run, run.ragged(2), 2, dataloader_drop_last=False, **changes) as (parts, _):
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


@check("metrics", on=(Run, Script), needs=["dropout"], faults=METRIC_FAULTS)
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
        evaluate, even = functools.partial(of_trainer, run), False
    plain = evaluate()

    def differences(
        got: Metrics, how: str, names: list[str], fault: Fault = METRIC_DEPENDS_ON_BATCHES
    ) -> Finding:
        value, expected = got[names[0]], plain[names[0]]
        message = f"{how}, {names[0]} is {value:.4g} and not {expected:.4g}."
        return Finding(fault, message, Comparison.of(value, expected), {"metrics": names})

    if differing(evaluate(regroup=True, widen=True), plain):
        if differing(evaluate(), plain):
            raise Skip("two evaluations of the same batches differ")
        wide, split = evaluate(widen=True), evaluate(regroup=True)
        if counting := differing(wide, plain):
            yield differences(wide, "With three more columns of padding", counting, METRIC_COUNTS_IGNORED)
        names = [name for name in differing(split, plain) if name not in counting]
        if run.trainer is None and (last := of_last_batch(evaluate, plain, names)):
            yield differences(split, "Only the last batch counts. With another", last)
        elif names:
            scores = [name for name in names if not re.search(LOSSES, name, re.I)]
            found = differences(split, "With the rows in other batches", scores or names)
            if run.trainer is None:  # the mean of even batches' means is exact
                usual = even and not re.search(NOT_MEANS, " ".join(names), re.I)
            else:
                usual = not scores or run.trainer.compute_metrics is None
            yield replace(found, fails=bool(scores) and not usual, usual=usual)
    if run.trainer is not None and (scores := [name for name in plain if re.search("acc", name)]):
        right, copying = (of_trainer(run, shift=shift)[scores[0]] for shift in (1, 0))
        if copying > right:
            message = f"Right predictions get {scores[0]} = {right:.3g}"
            message += f", and copies of the input {copying:.3g}."
            yield Finding(METRIC_MISALIGNED, message, Comparison(copying - right), {"metrics": scores})
    yield ", ".join(plain)


def held_out_metrics(sweep: Sweep) -> dict[str, float]:
    """What was printed after a sweep, but for what is said to be of training or the best so far."""
    found = printed_metrics(sweep.printed).items()
    return {name: value for name, value in found if not re.search("train|best", name, re.I)}


def wrong_divisor(trace: Trace, sweep: Sweep) -> Finding | None:
    """A printed loss that is the sum of the batches' losses over the length of something else."""
    if len(sweep.losses) != len(sweep.batches) or len(sweep.batches) != sweep.size:
        return None
    printed = [value for name, value in held_out_metrics(sweep).items() if "loss" in name.lower() and value]
    counts: dict[str, float] = {"its rows": len(sweep.loader.dataset)}
    for one in [one for one in trace.sweeps if one.trains and one.size][:1]:
        rows, size = len(one.loader.dataset), sweep.loader.batch_size or 1
        counts |= {"the training batches": len(one.batches), "the training rows": rows / size}
    total, batches = sum(sweep.losses), len(sweep.losses)
    divisors = [total / value for value in printed]
    if any(math.isclose(divisor, batches, rel_tol=0.15) for divisor in divisors):
        return None
    for name, count in counts.items():
        if any(math.isclose(divisor, count, rel_tol=0.005) for divisor in divisors):
            message = f"The losses of {batches} evaluation batches are divided by the number of {name}."
            return finding(METRIC_DIVISOR, message, printed=printed, mean=total / batches)
    return None


def wrong_split(trace: Trace, sweeps: list[Sweep]) -> Finding | None:
    """A metric that is named for a split, while the loader of that name is never read."""
    loaders = {name: one for name, one in trace.variables.items() if isinstance(one, DataLoader)}
    read = {id(sweep.loader.dataset) for sweep in trace.sweeps}
    for split in SPLITS:
        own = [name for name in loaders if re.search(split, name, re.I)]
        if not own or any(id(loaders[name].dataset) in read for name in own):
            continue
        for sweep in sweeps:
            metrics = [name for name in held_out_metrics(sweep) if re.search(split, name, re.I)]
            others = [name for name, loader in loaders.items() if loader is sweep.loader]
            if metrics and others and re.search("|".join(["train", *SPLITS]), others[0], re.I):
                message = f"{metrics[0]!r} is computed on `{others[0]}`, and `{own[0]}` is never read."
                return finding(WRONG_SPLIT, message)
    return None


def worse_best(sweeps: list[Sweep]) -> Finding | None:
    """A file named for the best that is overwritten when every printed metric is worse than it was."""
    kept: dict[str, dict[str, float]] = {}
    for sweep in sweeps:
        now = held_out_metrics(sweep)
        for file in [name for name in sweep.saved if "best" in name.lower()]:
            was, kept[file] = kept.get(file, {}), now
            signs = {name: -1 if re.search(f"{LOSSES}|err", name, re.I) else 1 for name in was if name in now}
            if signs and all(sign * now[name] < sign * was[name] for name, sign in signs.items()):
                name = next(iter(signs))
                message = f"{file} is overwritten when {name} has gone from {was[name]:g} to {now[name]:g}."
                return finding(BEST_IS_WORSE, message)
    return None


def lasting_change(trace: Trace) -> Finding | None:
    """A setting that only calls outside training alter, that stays so, and that changes a step's output."""
    in_training = {(layer, name) for one in trace.forwards if one.learns for layer, name, _ in one.altered}
    for step in [one for one in trace.forwards if one.learns and one.arguments][:1]:
        for one in [one for one in trace.forwards if not one.training and one.module is step.module]:
            for layer, name, was in one.altered:
                now = vars(layer).get(name)
                is_switch = isinstance(was, bool) or not now
                if now == was or not is_switch or (layer, name) in in_training:
                    continue
                output, again, before = step.replayed(), step.replayed(), step.replayed([(layer, name, was)])
                if torch.equal(output, again) and not torch.equal(output, before):
                    act = "Generating" if one.generating else "Evaluating"
                    message = f"{act} sets {type(layer).__name__}.{name} from {was} to {now} for good."
                    message += " A training step then gives other outputs."
                    return finding(EVALUATION_CHANGES_MODEL, message)
    return None


@check(
    "evaluation",
    on=Script,
    faults=[METRIC_DIVISOR, WRONG_SPLIT, BEST_IS_WORSE, EVALUATION_CHANGES_MODEL, GENERATES_AFTER_PADDING],
)
def evaluation(run: Script) -> Iterator[Finding | str]:
    """An evaluation reads its own split, divides by its own count, keeps the best, and changes no layer."""
    trace = trace_of_run(run)
    if not any(one.generating or not (one.learns or one.training) for one in trace.forwards):
        raise Inapplicable("no evaluation was seen")
    sweeps = [one for one in trace.sweeps if one.evaluates and not one.trains]
    divisors = [wrong_divisor(trace, sweep) for sweep in sweeps if sweep.loader is sweeps[0].loader]
    found = [wrong_split(trace, sweeps), worse_best(sweeps), lasting_change(trace)]
    if divisors and all(divisors):
        found.append(divisors[0])
    if any(one.continues_padding for one in trace.forwards):
        message = "The model generates from a prompt that ends in padding."
        found.append(finding(GENERATES_AFTER_PADDING, message))
    yield from filter(None, found)
    yield f"{len(sweeps)} over a DataLoader"

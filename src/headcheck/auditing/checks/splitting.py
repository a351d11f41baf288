"""Splitting a step, over batches or over recomputed layers, leaves its gradient as it is."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.check import UPGRADE, Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.checks.gradients import GRADIENT_NOT_CLEARED
from headcheck.auditing.checks.updates import (
    BATCHES_LOST,
    CLIPPED_WHILE_SCALED,
    STEPPED_WHILE_SCALED,
    WINDOWS_UNEVEN,
    finding,
    updating,
)
from headcheck.auditing.comparison import gap_from_span, relative_gap
from headcheck.auditing.standalone.calling import Pair, head_model
from headcheck.auditing.standalone.copying import batch_norms
from headcheck.auditing.standalone.stepping import Steps, judged, steps
from headcheck.auditing.standalone.watching.trace import Backward
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script, trace_of_run

ONE_DENOMINATOR = (
    "Sum the loss over the items of each batch and divide by the items of the whole step: give Trainer a "
    "compute_loss_func that divides by num_items_in_batch."
)
ACCUMULATION_STEPS = Fault(
    "accumulation-steps",
    "The loop steps after another number of batches than it was asked to.",
    "Step when (i + 1) % accumulation == 0, and after the last batch.",
)
ACCUMULATION_LOGGED_LOSS = Fault(
    "accumulation-logged-loss",
    "The loss is scaled one way for the backward pass, and another for the log.",
    f"Do not compare logged losses across accumulation settings. {UPGRADE}",
)
ACCUMULATION_TERM_SCALE = Fault(
    "accumulation-term-scale",
    "One term of the loss is divided by the items of the whole step and another is not, so that one counts "
    "once for each batch. It is usually the load-balancing loss of a mixture of experts.",
    "Divide that term's coefficient, such as router_aux_loss_coef, by the number of batches in a step.",
)
ACCUMULATION_SCALE = Fault(
    "accumulation-scale",
    "The loss is divided by the number of batches never, or twice. Trainer leaves the division to any model "
    "whose forward takes **kwargs, and many heads and custom losses ignore num_items_in_batch.",
    "If the loss is a mean over its batch, set trainer.model_accepts_loss_kwargs = False. In a loop of your "
    "own, divide each loss by the batches in its window.",
)
ACCUMULATION_WEIGHTING = Fault(
    "accumulation-weighting",
    "Each batch takes the mean over its own tokens, and the step takes the mean of those means. So a token "
    "in a short batch counts for more than one in a long batch.",
    ONE_DENOMINATOR,
)
ACCUMULATION_COUPLED_LOSS = Fault(
    "accumulation-coupled-loss",
    "The loss is not a mean over rows or tokens: it has in-batch negatives, groups that mix rows, or terms "
    "with different denominators. Or padding changes a row, which the company check shows.",
    "Treat the batch size as part of the objective. For in-batch negatives, use a cached loss.",
)
BATCH_NORM = Fault(
    "batch-norm",
    "BatchNorm normalises each batch by its own statistics, so a window is not one large batch.",
    "Use LayerNorm or GroupNorm, or treat the batch size as part of the model.",
)
LAST_WINDOW_SCALE = Fault(
    "last-window-scale",
    "The last window of an epoch has fewer batches, and its loss is divided by the full number.",
    f"Divide by the batches that the window has, or cut the data to whole windows. {UPGRADE}",
)
LAST_WINDOW_DROPPED = Fault(
    "last-window-dropped",
    "The number of steps is rounded down, so the last batches are dropped or join the next epoch.",
    f"Step after the last batch too, or cut the data to whole windows. {UPGRADE}",
)
CHECKPOINTING_CHANGES_GRADIENT = Fault(
    "checkpointing-changes-gradient",
    "Reentrant checkpointing gives no gradient to a layer whose inputs need none, as after frozen "
    "embeddings. Or a layer computes something else the second time.",
    'Pass gradient_checkpointing_kwargs={"use_reentrant": False}.',
)
ACCUMULATION_FAULTS = (
    *(ACCUMULATION_STEPS, ACCUMULATION_LOGGED_LOSS, ACCUMULATION_TERM_SCALE, ACCUMULATION_SCALE),
    *(ACCUMULATION_WEIGHTING, ACCUMULATION_COUPLED_LOSS),
)
SHARE_FAULTS = (ACCUMULATION_STEPS, ACCUMULATION_SCALE, ACCUMULATION_WEIGHTING)
BEFORE_SHARES = ("windows", "optimizer", "clipping")  # the checks that `windows_of_a_script` needs


def multiple_of(got: Tensor, unit: Tensor) -> float:
    """The number that `unit` must be multiplied by to come nearest to `got`."""
    return float((got * unit).sum(dtype=torch.float64) / (unit * unit).sum(dtype=torch.float64))


def compare_split(
    run: Run, how: str, rows: list[int], batch: int, split: Steps, whole: Steps, copies: Callable[[], Pair]
) -> Iterator[Finding]:
    """Why a split step differs from the whole one: its scale, its weighting, or a loss that couples rows.

    `copies` gives the split step on copies of one batch, and what it should be. There every way of averaging
    agrees, so only a wrong scale shows.
    """
    tolerance, example = judged(run).tolerance, {"rows": rows, "rows per batch": batch}

    def differs(fault: Fault, error: float, message: str) -> Finding:
        fails = fault is not ACCUMULATION_COUPLED_LOSS
        return Finding(fault, f"{how}, {message}", judged(run, error), example, fails)

    if (count := len(split.gradients)) != len(whole.gradients):
        made = f"these rows make {count} optimizer steps"
        yield differs(ACCUMULATION_STEPS, 1.0, f"{made}, where the whole batch makes {len(whole.gradients)}.")
        return
    losses, logged = "", 0.0
    if split.loss and whole.loss:
        losses = f" The loss is reported as {split.loss:.4g}, not {whole.loss:.4g}."
        if abs(whole.loss) > 1e-3:  # a loss near zero, as GRPO's is, has no scale to compare
            logged = abs(split.loss / whole.loss - 1)
    got, expected = split.mean, whole.mean
    if relative_gap(got, expected) <= tolerance:
        if logged > 100 * tolerance:
            yield differs(ACCUMULATION_LOGGED_LOSS, logged, f"the gradient is right.{losses}")
        return
    scale = multiple_of(got, expected)
    if relative_gap(got, scale * expected) > tolerance:
        copied, unit = copies()
        scale = multiple_of(copied, unit)
        turned = relative_gap(copied, scale * unit)
        # A trainer that generates also shuffles, so its batches are no exact copies.
        if turned > tolerance and abs(scale - 1) < 0.1 and not run.generates:
            error = relative_gap(copied, unit)
            message = f"copies of one batch give a gradient that is {error:.2%} off that batch's own."
            yield differs(ACCUMULATION_TERM_SCALE, error, message)
            return
        scale = scale if abs(scale - 1) > max(100 * tolerance, 4 * turned) else 1.0
    if scale != 1:
        message = f"the gradient is {scale:.3g} times the whole batch's.{losses}"
        yield differs(ACCUMULATION_SCALE, abs(scale - 1), message)
    if scale and (rest := relative_gap(got, scale * expected)) > tolerance:
        if gap_from_span(expected, steps(run, rows, batch).gradients) <= rest / 20:
            message = f"the rows weigh otherwise than in one batch: the gradient is {rest:.1%} off."
            yield differs(ACCUMULATION_WEIGHTING, rest, message)
        else:
            message = f"the gradient is {rest:.1%} off the whole batch's"
            yield differs(
                ACCUMULATION_COUPLED_LOSS, rest, f"{message}, which is no weighted sum of its parts."
            )


def need_whole_windows(run: Run) -> None:
    """Skip a check whose measurement an earlier fault would only misname. It must need these two."""
    for one in [*run.earlier["windows"].findings, *run.earlier["optimizer"].findings]:
        if one.fault in (BATCHES_LOST, WINDOWS_UNEVEN, GRADIENT_NOT_CLEARED):
            raise Skip(f"the windows are at fault ({one.fault.name})")


@check("accumulation", on=Run, needs=["windows", "optimizer"], faults=[*ACCUMULATION_FAULTS, BATCH_NORM])
def accumulation(run: Run) -> Iterator[Finding | str]:
    """An accumulated step equals the big batch's. It only remarks if the run does not accumulate."""
    need_whole_windows(run)
    batch, window, _ = run.shape()
    used, window = window > 1, max(window, 2)
    count = max(window, (run.setting("steps_per_generation") or 1) * window // run.accumulation)
    rows = run.ragged(batch * count)

    def copies() -> Pair:
        return steps(run, rows[-batch:] * count, batch, window).mean, steps(run, rows[-batch:], batch).mean

    split, whole = steps(run, rows, batch, window), steps(run, rows, batch * window)
    if not used and len(split.gradients) == window * len(whole.gradients):
        raise Inapplicable("the loop does not accumulate")
    how = f"With {window} accumulation steps" + ("" if used else ", which this run does not use")
    is_own = not type(run.trainer).__module__.startswith(("transformers.", "trl.", "sentence_transformers."))
    for found in compare_split(run, how, rows, batch, split, whole, copies):
        yield found if used else replace(found, fails=False, usual=found.fails or not is_own)
    if used and batch > 1 and (norms := batch_norms(run.model)):
        got = steps(run, rows, batch, window, batch_norm=True).mean
        expected = steps(run, rows, batch * window, batch_norm=True).mean
        if (apart := judged(run, relative_gap(got, expected))).wrong:
            message = f"{how}, BatchNorm puts the gradient {apart.error:.1%} off the whole batch's."
            yield Finding(BATCH_NORM, message, apart, {"layers": list(norms)}, fails=False)
    yield f"{window} batches of {batch} against one of {batch * window}"


def shares_of(window: list[Backward]) -> list[float]:
    """What the mean loss of each batch is multiplied by, on its way to the step."""
    if not all(one.terms for one in window) or window[-1].factor is None:
        raise Skip("the loss is not made of torch's loss functions, so its scale cannot be read")
    return [one.terms[0].share * window[-1].factor for one in window]


def windows_of_a_script(run: Run) -> tuple[int, list[list[Backward]]]:
    """The size of a whole window, and the windows, each with one backward pass for each batch."""
    need_whole_windows(run)
    trace = updating(run)
    if run.earlier["clipping"].found(CLIPPED_WHILE_SCALED, STEPPED_WHILE_SCALED):
        raise Skip("the gradient is not unscaled")
    if len({one.optimizer for one in trace.updates[:2]}) > 1 or any(
        not any(f.opens_batch for f in one.forwards) and one.inputs & before.inputs
        for before, one in itertools.pairwise(trace.windows[0])
    ):
        raise Skip("a batch has several backward passes")
    return trace.window, trace.windows


@check("accumulation", on=Script, needs=BEFORE_SHARES, faults=SHARE_FAULTS)
def shares_of_a_window(run: Script) -> Iterator[Finding | str]:
    """The batches of a window share one mean, over all of their rows or tokens."""
    size, windows = windows_of_a_script(run)
    counts = {name: value for name, value in trace_of_run(run).variables.items() if type(value) is int}
    asked = {count for name, count in counts.items() if re.search("accum|grad_acc", name, re.I)}
    if size == 1 and max(asked, default=1) <= 1:
        raise Inapplicable("the loop does not accumulate")
    whole = [window for window in windows if len(window) == size]
    shares = shares_of(whole[0])
    total, shown = sum(shares), [float(f"{share:.4g}") for share in shares[:8]]
    if size == 1 and any(math.isclose(total * count, 1, rel_tol=1e-3) for count in asked - {1}):
        message = f"The loss is divided by {1 / total:.3g}, and the optimizer steps after every batch."
        yield finding(ACCUMULATION_STEPS, message, shares=shown)
    elif size > 1 and any(math.isclose(total, wrong, rel_tol=1e-3) for wrong in (size, 1 / size)):
        message = f"With {size} accumulation steps, the gradient is {total:.3g} times the whole batch's."
        yield finding(ACCUMULATION_SCALE, message, shares=shown)
    elif not math.isclose(total, 1, rel_tol=1e-2):
        times = f"{total:.3g} times a mean over its window"
        run.result.unchecked.append(f"The scale of the loss, which is {times}.")
    for window in whole:
        terms = [one.terms[0] for one in window if one.terms and one.terms[0].items]
        weights = [term.share / term.items for term in terms]
        if any(term.ignored for term in terms) and max(weights) > 1.01 * min(weights) > 0:
            message = f"In one window, a token weighs {max(weights) / min(weights):.3g} times another."
            yield finding(ACCUMULATION_WEIGHTING, message, tokens_in_each_batch=[t.items for t in terms[:8]])
            break
    yield f"the shares of {size} batches add up to {total:.3g}"


@check("last-window", on=Script, needs=BEFORE_SHARES, faults=[LAST_WINDOW_SCALE, LAST_WINDOW_DROPPED])
def last_window_of_a_script(run: Script) -> Outcome:
    """An epoch's short last window makes a step. One that is divided by the full number only warns."""
    size, windows = windows_of_a_script(run)
    if size == 1:
        raise Inapplicable("the loop does not accumulate")
    trace = trace_of_run(run)
    used, ended = trace.used, [one for one in trace.backwards if one.sweep and one.sweep.ended]
    lost = [one for one in ended if one.telling and one not in used]
    # A loop may count its batches across epochs. Its windows are then even, and only the run's last is short.
    dropped = [one for one in lost if not set(trace.backwards[trace.backwards.index(one) :]).isdisjoint(used)]
    if len({one.sweep for one in trace.backwards}) == 1 and not trace.stopped:
        dropped = lost
    if dropped or max(map(len, windows)) > size:
        what = "make no step" if dropped else "join the next epoch's first window"
        sizes, fails = [len(window) for window in windows[:12]], not run.watched.plan.epochs
        message = f"The batches after an epoch's last whole window {what}."
        return finding(LAST_WINDOW_DROPPED, message, fails, batches_in_each_update=sizes)
    if not (short := next((window for window in windows if len(window) < size), None)):
        raise Inapplicable("no epoch was seen to have a short last window")
    ratio = sum(shares_of(short)) / sum(shares_of(windows[0]))
    if math.isclose(ratio, len(short) / size, rel_tol=1e-3) and not math.isclose(shares_of(short)[0], 1):
        how = f"An epoch's last window holds {len(short)} of {size} batches"
        return finding(LAST_WINDOW_SCALE, f"{how}, and counts {ratio:.3g} times.", fails=False)
    return f"{len(short)} of {size} batches"


@check("last-window", on=Run, needs=["windows", "optimizer"], faults=[LAST_WINDOW_SCALE, LAST_WINDOW_DROPPED])
def last_window(run: Run) -> Outcome:
    """So does an epoch's short last window, if the run has one."""
    need_whole_windows(run)
    batch, window, tail = run.shape()
    if not tail or run.setting("steps_per_generation"):
        raise Inapplicable("the run's epochs have no short last window")
    rows, tolerance = run.ragged(2 * batch)[-batch:] * (window + tail), judged(run).tolerance
    split, whole = steps(run, rows, batch, window).gradients, steps(run, rows[:batch], batch).mean
    example = {"rows": rows, "rows per batch": batch}
    how = f"An epoch's last window holds {tail} of {window} batches"
    if len(split) != 2:
        made = "makes no step" if len(split) < 2 else f"the two windows make {len(split)} steps"
        return Finding(LAST_WINDOW_DROPPED, f"{how}, and {made}.", judged(run, 1.0), example)
    full, short = (multiple_of(gradient, whole) for gradient in split)
    if abs(short - 1) <= tolerance:
        return f"{tail} of {window} batches"
    summed = abs(full / window - 1) <= tolerance and abs(short / tail - 1) <= tolerance
    if summed or abs(short / full - 1) <= tolerance:
        raise Skip("it is scaled as the full windows are, which the accumulation check judges")
    message = f"{how}, and its gradient is {short:.3g} times that of one batch of its rows."
    return Finding(LAST_WINDOW_SCALE, message, judged(run, abs(short - 1)), example)


@check("checkpointing", on=Run, faults=[CHECKPOINTING_CHANGES_GRADIENT])
def checkpointing(run: Run) -> Outcome:
    """Gradient checkpointing changes no gradient."""
    off: dict[str, Any] = {"gradient_checkpointing": False, "activation_checkpointing": False}
    by_the_model = getattr(head_model(run.model), "is_gradient_checkpointing", False)
    if not by_the_model and not any(map(run.setting, off)):
        raise Inapplicable("gradient checkpointing is off")

    def switch_off(model: Any) -> None:
        for part in model.modules():
            vars(part).update({name: False for name in off if name in vars(part)})

    rows = run.ragged(2)
    got, expected = steps(run, rows, 2).mean, steps(run, rows, 2, prepare=switch_off, **off).mean
    if not (found := judged(run, relative_gap(got, expected))).wrong:
        return ""
    lost = int(((got == 0) & (expected != 0)).sum())
    message = f"With gradient checkpointing the gradient is {found.error:.1%} off"
    message += f": {lost:,} weights get none." if lost else "."
    return Finding(CHECKPOINTING_CHANGES_GRADIENT, message, found, {"rows": rows})

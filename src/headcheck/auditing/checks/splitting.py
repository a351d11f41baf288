"""Splitting a step, over batches or over recomputed layers, leaves its gradient as it is."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.check import UPGRADE, Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.comparison import gap_from_span, relative_gap
from headcheck.auditing.standalone.calling import Pair, head_model
from headcheck.auditing.standalone.stepping import Steps, judged, steps
from headcheck.auditing.subjects.run import Run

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
    "The loss is not a mean over rows or tokens: it has in-batch negatives, batch statistics, or terms with "
    "different denominators. Or padding changes a row, which the company check shows.",
    "Treat the batch size as part of the objective. For in-batch negatives, use a cached loss.",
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

    def finding(fault: Fault, error: float, message: str) -> Finding:
        fails = fault is not ACCUMULATION_COUPLED_LOSS
        return Finding(fault, f"{how}, {message}", judged(run, error), example, fails)

    if (count := len(split.gradients)) != len(whole.gradients):
        message = (
            f"these rows make {count} optimizer steps, where the whole batch makes {len(whole.gradients)}."
        )
        yield finding(ACCUMULATION_STEPS, 1.0, message)
        return
    losses, logged = "", 0.0
    if split.loss and whole.loss:
        losses = f" The loss is reported as {split.loss:.4g}, not {whole.loss:.4g}."
        if abs(whole.loss) > 1e-3:  # a loss near zero, as GRPO's is, has no scale to compare
            logged = abs(split.loss / whole.loss - 1)
    got, expected = split.mean, whole.mean
    if relative_gap(got, expected) <= tolerance:
        if logged > 100 * tolerance:
            yield finding(ACCUMULATION_LOGGED_LOSS, logged, f"the gradient is right.{losses}")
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
            yield finding(ACCUMULATION_TERM_SCALE, error, message)
            return
        scale = scale if abs(scale - 1) > max(100 * tolerance, 4 * turned) else 1.0
    if scale != 1:
        message = f"the gradient is {scale:.3g} times the whole batch's.{losses}"
        yield finding(ACCUMULATION_SCALE, abs(scale - 1), message)
    if scale and (rest := relative_gap(got, scale * expected)) > tolerance:
        if gap_from_span(expected, steps(run, rows, batch).gradients) <= rest / 20:
            message = f"the rows weigh otherwise than in one batch: the gradient is {rest:.1%} off."
            yield finding(ACCUMULATION_WEIGHTING, rest, message)
        else:
            message = (
                f"the gradient is {rest:.1%} off the whole batch's, which is no weighted sum of its parts."
            )
            yield finding(ACCUMULATION_COUPLED_LOSS, rest, message)


@check("accumulation", on=Run, faults=ACCUMULATION_FAULTS)
def accumulation(run: Run) -> Iterator[Finding | str]:
    """An accumulated step equals the big batch's. It only warns if the run does not accumulate."""
    batch, window, _ = run.shape()
    used, window = window > 1, max(window, 2)
    count = max(window, (run.setting("steps_per_generation") or 1) * window // run.accumulation)
    rows = run.ragged(batch * count)

    def copies() -> Pair:
        return steps(run, rows[-batch:] * count, batch, window).mean, steps(run, rows[-batch:], batch).mean

    split, whole = steps(run, rows, batch, window), steps(run, rows, batch * window)
    how = f"With {window} accumulation steps" + ("" if used else ", which this run does not use")
    for finding in compare_split(run, how, rows, batch, split, whole, copies):
        if used:
            yield finding
        elif finding.fails:
            yield replace(finding, fails=False)
    yield f"{window} batches of {batch} against one of {batch * window}"


@check("last-window", on=Run, faults=[LAST_WINDOW_SCALE, LAST_WINDOW_DROPPED])
def last_window(run: Run) -> Outcome:
    """So does an epoch's short last window, if the run has one."""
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
    if not any(map(run.setting, off)) and not getattr(
        head_model(run.model), "is_gradient_checkpointing", False
    ):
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

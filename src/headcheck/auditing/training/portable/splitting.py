"""Checks that splitting a step, over batches or over recomputed layers, leaves its gradient as it is."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from headcheck.auditing.training.portable.results import (
    Difference,
    DoesNotApply,
    NotRun,
    Verdict,
    gap_from_span,
    multiple_of,
    relative_gap,
)
from headcheck.auditing.training.portable.setups import Setup, head_model
from headcheck.auditing.training.portable.stepping import Steps, allowed, steps


def compare_split(
    setup: Setup,
    kind: str,
    how: str,
    rows: list[int],
    batch: int,
    split: Steps,
    whole: Steps,
    copies: Callable[[], tuple[Tensor, Tensor]],
) -> list[Difference]:
    """Why a split step differs from the whole one: its scale, its weighting, or a loss that couples rows.

    `copies` gives the split step on copies of one batch, and what it should be. There every way of averaging
    agrees, so only a wrong scale shows.
    """
    tolerance = allowed(setup)
    example: dict[str, Any] = {"rows": rows, "rows per batch": batch}

    def difference(fault: str, message: str, error: float, fails: bool = True) -> Difference:
        return Difference(f"{kind}-{fault}", f"{how}, {message}", error, tolerance, example, fails)

    if len(split.gradients) != len(whole.gradients):
        counts = (
            f"{len(split.gradients)} optimizer steps, where the whole batch makes {len(whole.gradients)}."
        )
        return [difference("steps", f"these rows make {counts}", 1.0)]
    losses = (
        f" The loss is reported as {split.loss:.4g}, not {whole.loss:.4g}."
        if split.loss and whole.loss
        else ""
    )
    got, expected = split.mean, whole.mean
    if relative_gap(got, expected) <= tolerance:
        # A loss near zero, as GRPO's is, has no scale to compare.
        error = (
            abs(split.loss / whole.loss - 1) if split.loss and whole.loss and abs(whole.loss) > 1e-3 else 0.0
        )
        return (
            [difference("logged-loss", f"the gradient is right.{losses}", error)]
            if error > 100 * tolerance
            else []
        )
    scale, found = multiple_of(got, expected), []
    if relative_gap(got, scale * expected) > tolerance:
        copied, unit = copies()
        scale = multiple_of(copied, unit)
        turned = relative_gap(copied, scale * unit)
        # A trainer that generates also shuffles, so its batches are no exact copies.
        if turned > tolerance and abs(scale - 1) < 0.1 and not setup.generates:
            error = relative_gap(copied, unit)
            message = f"copies of one batch give a gradient that is {error:.2%} off that batch's own."
            return [difference("term-scale", message, error)]
        scale = scale if abs(scale - 1) > max(100 * tolerance, 4 * turned) else 1.0
    if scale != 1:
        found.append(
            difference(
                "scale", f"the gradient is {scale:.3g} times the whole batch's.{losses}", abs(scale - 1)
            )
        )
    if scale and (rest := relative_gap(got, scale * expected)) > tolerance:
        parts = steps(setup, rows, batch).gradients
        if gap_from_span(expected, parts) <= rest / 20:
            found.append(
                difference(
                    "weighting",
                    f"the rows weigh otherwise than in one batch: the gradient is {rest:.1%} off.",
                    rest,
                )
            )
        else:
            message = (
                f"the gradient is {rest:.1%} off the whole batch's, which is no weighted sum of its parts."
            )
            found.append(difference("coupled-loss", message, rest, False))
    return found


def accumulation(setup: Setup) -> Verdict:
    """An accumulated step equals the step of one batch of all its rows."""
    batch, window, _ = setup.shape()
    used, window = window > 1, max(window, 2)
    count = max(window, (setup.setting("steps_per_generation") or 1) * window // setup.accumulation)
    rows = setup.ragged(batch * count)

    def copies() -> tuple[Tensor, Tensor]:
        return steps(setup, rows[-batch:] * count, batch, window).mean, steps(
            setup, rows[-batch:], batch
        ).mean

    split, whole = steps(setup, rows, batch, window), steps(setup, rows, batch * window)
    how = f"With {window} accumulation steps" + ("" if used else ", which this run does not use")
    found = compare_split(setup, "accumulation", how, rows, batch, split, whole, copies)
    if not used:
        found = [one._replace(fails=False) for one in found if one.fails]
    return found or f"{window} batches of {batch} against one of {batch * window}"


def last_window(setup: Setup) -> Verdict:
    """An epoch's short last window makes a step, which equals the step of one batch of its rows."""
    batch, window, tail = setup.shape()
    if not tail or setup.setting("steps_per_generation"):
        raise DoesNotApply("the run's epochs have no short last window")
    rows, tolerance = setup.ragged(2 * batch)[-batch:] * (window + tail), allowed(setup)
    split, whole = steps(setup, rows, batch, window).gradients, steps(setup, rows[:batch], batch).mean
    example = {"rows": rows, "rows per batch": batch}
    how = f"An epoch's last window holds {tail} of {window} batches"
    if len(split) != 2:
        message = f"{how}, and " + (
            "makes no step." if len(split) < 2 else f"the two windows make {len(split)} steps."
        )
        return [Difference("last-window-dropped", message, 1.0, tolerance, example)]
    full, short = (multiple_of(gradient, whole) for gradient in split)
    if abs(short - 1) <= tolerance:
        return f"{tail} of {window} batches"
    summed = abs(full / window - 1) <= tolerance and abs(short / tail - 1) <= tolerance
    if summed or abs(short / full - 1) <= tolerance:
        raise NotRun("it is scaled as the full windows are, which the accumulation check judges")
    message = f"{how}, and its gradient is {short:.3g} times that of one batch of its rows."
    return [Difference("last-window-scale", message, abs(short - 1), tolerance, example)]


def checkpointing(setup: Setup) -> Verdict:
    """Recomputing activations in the backward pass leaves the gradient as it is."""
    flags = ("gradient_checkpointing", "activation_checkpointing")
    if not any(map(setup.setting, flags)) and not getattr(
        head_model(setup.model), "is_gradient_checkpointing", False
    ):
        raise DoesNotApply("gradient checkpointing is off")

    def switch_off(model: Any) -> None:
        for part in model.modules():
            vars(part).update({flag: False for flag in flags if flag in vars(part)})

    rows = setup.ragged(2)
    changes: dict[str, Any] = dict.fromkeys(flags, False)
    got, expected = steps(setup, rows, 2).mean, steps(setup, rows, 2, prepare=switch_off, **changes).mean
    if (error := relative_gap(got, expected)) <= allowed(setup):
        return ""
    lost = int(((got == 0) & (expected != 0)).sum())
    message = f"With gradient checkpointing the gradient is {error:.1%} off" + (
        f": {lost:,} weights get none." if lost else "."
    )
    return [Difference("checkpointing-changes-gradient", message, error, allowed(setup), {"rows": rows})]

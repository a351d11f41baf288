"""The held-out rows as a picture: can the scores be believed, and what does each threshold give?"""

import io
import warnings
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from headcheck.oracles.arrays import Floats
from headcheck.recipes.policy.fit import Fitted
from headcheck.support.reporting.markup import printable

BINS = 10
_Z = 1.96


class Reliability(NamedTuple):
    """The points of a reliability diagram, one for each bin of scores that has a row."""

    score: Floats
    share: Floats
    low: Floats  # Wilson's 95% interval of the share
    high: Floats


def reliability(scores: Floats, positive: NDArray[np.bool_]) -> Reliability:
    """The share of positives in each bin of scores, with its Wilson interval."""
    bins = np.minimum((scores * BINS).astype(int), BINS - 1)
    used = np.unique(bins)
    n = np.bincount(bins)[used]
    share = np.bincount(bins, positive)[used] / n
    middle, half = share + _Z**2 / (2 * n), _Z * np.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    shrink = 1 + _Z**2 / n
    return Reliability(
        np.bincount(bins, scores)[used] / n, share, (middle - half) / shrink, (middle + half) / shrink
    )


def by_threshold(scores: Floats, positive: NDArray[np.bool_], thresholds: Floats) -> dict[str, Floats]:
    """Precision and recall at each threshold. Precision is NaN where nothing is flagged."""
    hits, alarms = (
        rows.sum() - np.searchsorted(np.sort(scores[rows]), thresholds) for rows in (positive, ~positive)
    )
    return {
        "precision": hits / np.where(hits + alarms, hits + alarms, np.nan),
        "recall": hits / positive.sum(),
        "false positive rate": alarms / (~positive).sum(),
    }


def _name(text: str, width: int = 24) -> str:
    """A user's text, in which `$` starts no formula."""
    short = text if len(text) <= width else f"{text[: width - 1]}…"
    return printable(" ".join(short.split())).replace("$", r"\$")


def _draw_reliability(axes: Any, fitted: Fitted, flagged: str) -> None:
    bins = reliability(fitted.scores, fitted.positive)
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":", label="calibrated")
    axes.vlines(bins.score, bins.low, bins.high, color="C0", alpha=0.3, linewidth=3, label="95% interval")
    axes.plot(bins.score, bins.share, "o", color="C0", label=f"one of {BINS} bins")
    axes.set(title="Reliability", ylabel=f"share labelled “{flagged}”")


def _draw_thresholds(axes: Any, fitted: Fitted) -> None:
    chosen = fitted.head["threshold"]
    thresholds = np.union1d(np.linspace(0, 1, 501), [chosen])
    curves = by_threshold(fitted.scores, fitted.positive, thresholds)
    for (label, values), style in zip(curves.items(), ("-", "--", "-."), strict=True):
        axes.plot(thresholds, values, style, label=label)
    axes.axvline(chosen, color="0.3", linewidth=1, label=f"threshold {chosen:g}")
    axes.set(title="What each threshold gives", xlabel="threshold")


def draw(fitted: Fitted, format: str) -> bytes:
    """The plot of the held-out rows, as the bytes of a file in this format."""
    report = fitted.report
    other, flagged = map(_name, report["classes"])
    figure = Figure(figsize=(11, 5.6), dpi=110, layout="constrained")
    axes = figure.subplot_mosaic("RT;HT", height_ratios=[3, 1])
    _draw_reliability(axes["R"], fitted, flagged)
    _draw_thresholds(axes["T"], fitted)
    for rows, name, colour in ((~fitted.positive, other, "0.5"), (fitted.positive, flagged, "C3")):
        axes["H"].hist(
            fitted.scores[rows], 2 * BINS, range=(0, 1), color=colour, alpha=0.6, label=f"“{name}”"
        )
    axes["H"].set(xlabel=f"score: the probability of “{flagged}”", ylabel="rows")
    for key, panel in axes.items():
        panel.set(xlim=(-0.02, 1.02), **({} if key == "H" else {"ylim": (-0.03, 1.03)}))
        panel.legend(fontsize="small", loc="best")
        panel.grid(alpha=0.2)
    metrics, model = report["metrics"], _name(report["embedding_model"], 60)
    summary = f"{len(fitted.scores):,} held-out rows: AUC {metrics['auc']:.3f}, ECE {metrics['ece']:.3f}"
    figure.suptitle(f"Flagging “{flagged}” with {model}\n{summary}")
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format=format)
    return image.getvalue()

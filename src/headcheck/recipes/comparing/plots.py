"""The report's pictures. No pyplot, so no display is needed and no global state is touched."""

import io

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headcheck.recipes.comparing.protocol import CLASSIFIERS, COPIES, MULTI, REGRESSORS, TRUTH, Report
from headcheck.recipes.comparing.tables import TABLES

COLOURS = dict(zip(CLASSIFIERS + REGRESSORS, ["#0072b2", "#d55e00", "#009e73"] * 2, strict=True))
GREY = "#5a6676"


def _panels(count: int, height: float, share_y: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10, height), layout="constrained")
    panels = list(figure.subplots(1, count, sharey=share_y, squeeze=False)[0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _legend(figure: Figure, panel: Axes) -> None:
    handles, labels = panel.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)


def png(figure: Figure, dpi: int = 130) -> bytes:
    """A figure as the bytes of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def scores(report: Report, table: str) -> Figure:
    """A dot for each seed, in a panel for each column."""
    results, columns = report["results"][table], TABLES[table].columns
    figure, panels = _panels(len(columns), 2.2, share_y=True)
    for panel, (key, heading, _) in zip(panels, columns, strict=True):
        for name, figures in results.items():
            values = figures[key]["values"]
            panel.plot(values, [name] * len(values), "o", color=COLOURS.get(name, GREY), alpha=0.6)
        if key == "coverage":
            panel.axvline(0.9, color=GREY, linestyle=":")
        panel.set(title=heading, ylim=(len(results) - 0.5, -0.5))
        panel.locator_params(axis="x", nbins=4)
        panel.grid(axis="y", alpha=0.3)
    return figure


def read_weights(report: Report) -> Figure:
    """One task: its rows, and for each head the weights of every query, both in the order of class."""
    task, n_classes = report["examples"]["classification"], report["protocol"]["classes"]
    x, y, query_y = (np.array(task[part]) for part in ("context_x", "context_y", "query_y"))
    weights = {name: np.array(matrix) for name, matrix in task["weights"].items()}
    figure, (space, *maps) = _panels(1 + len(weights), 3.2)
    palette = colormaps["tab10"] if n_classes <= 10 else colormaps["turbo"].resampled(n_classes)
    name, first = next(iter(weights.items()))
    space.scatter(x[:, 0], x[:, 1], s=14 + 1500 * first[0], c=palette(y), alpha=0.7, linewidths=0)
    space.plot(*task["query_x"][0], "*", markersize=15, color=palette(query_y[0]), markeredgecolor="black")
    space.set(title=f"One query (star), {name}", xlabel="area: read weight; colour: class")
    top = max(matrix.max() for matrix in weights.values())
    for panel, (name, matrix) in zip(maps, weights.items(), strict=True):
        ordered = matrix[query_y.argsort(kind="stable")][:, y.argsort(kind="stable")]
        image = panel.imshow(ordered, cmap="Blues", vmin=0, vmax=top, aspect="auto")
        for draw, labels in ((panel.axvline, y), (panel.axhline, query_y)):
            for border in np.flatnonzero(np.diff(np.sort(labels))):
                draw(border + 0.5, color=GREY, linewidth=0.6)
        panel.set(title=name, xlabel="context rows, by class", ylabel="queries, by true class")
        panel.set(xticks=[], yticks=[])
    figure.colorbar(image, ax=maps, label="read weight")
    return figure


def duplication(report: Report) -> Figure:
    """Plot a row's read weight and its class's probability against the number of its copies."""
    figure, panels = _panels(2, 2.8)
    titles = {"mass": "Read weight on the row's copies", "prob": "Probability of the row's class"}
    for panel, (column, title) in zip(panels, titles.items(), strict=True):
        for name, figures in report["results"]["duplication"].items():
            if points := [figures[key] for copies in COPIES if (key := f"{column}_{copies}") in figures]:
                means, sds = [point["mean"] for point in points], [point["sd"] or 0 for point in points]
                style = "o-" if name == MULTI else ".--"  # so that lines which coincide both show
                panel.errorbar(COPIES, means, sds, fmt=style, capsize=3, color=COLOURS[name], label=name)
        panel.set(title=title, xlabel="times that the row stands in the context", xticks=COPIES)
    _legend(figure, panels[1])
    return figure


def intervals(report: Report) -> Figure:
    """x against each head's interval on one task, with the true interval."""
    task = report["examples"]["regression"]
    x, truth = task["query_x"], task["forecasts"][TRUTH]
    figure, panels = _panels(len(REGRESSORS), 3.2, share_y=True)
    for panel, name in zip(panels, REGRESSORS, strict=True):
        forecast, colour = task["forecasts"][name], COLOURS[name]
        panel.fill_between(
            x,
            forecast["lower"],
            forecast["upper"],
            color=colour,
            alpha=0.25,
            linewidth=0,
            label="90% interval",
        )
        panel.plot(x, forecast["point"], color=colour, label="prediction")
        panel.plot(x, truth["lower"], "--", color=GREY, linewidth=1, label="true interval")
        panel.plot(x, truth["upper"], "--", color=GREY, linewidth=1)
        panel.plot(task["context_x"], task["context_y"], "k.", label="context")
        panel.plot(x, task["query_y"], "+", color=GREY, markersize=4, alpha=0.6, label="unseen targets")
        panel.set(title=name, xlabel="x")
    panels[0].set_ylabel("y, in context standard deviations")
    _legend(figure, panels[0])
    return figure

"""The latest run's share of the limit for each large case, and how ours has moved over the runs."""

from statistics import median

from .grid import Case
from .measuring import CORRECT

COLOURS = {
    "fast": "#0072b2",
    "trusting": "#000000",
    "segment_reduce": "#56b4e9",
    "sentence-transformers": "#d55e00",
    "embedding_bag": "#009e73",
    "bmm": "#e69f00",
    "eager": "#999999",
    "compiled": "#cc79a7",
}


def _shown(run):
    """The large means. A run that has none shows what it has."""
    means = [(Case(**result["case"]), result["figures"]) for result in run["results"]]
    means = [(case, figures) for case, figures in means if (case.how, case.layout) == ("mean", "padded")]
    return [(case, figures) for case, figures in means if case.is_large] or means


def _draw_latest(axes, shown):
    for name, colour in COLOURS.items():
        points = [(y, figures[name]) for y, (_, figures) in enumerate(shown) if name in figures]
        if points:
            faces = [colour if row["verdict"] == CORRECT else "none" for _, row in points]
            shares = [100 * row["share_of_limit"] for _, row in points]
            axes.scatter(shares, [y for y, _ in points], facecolors=faces, edgecolors=colour, zorder=3)
            axes.plot([], [], "o", color=colour, label=name)
    axes.plot([], [], "o", color="black", fillstyle="none", label="not correct")
    labels = [
        f"{c.rows}×{c.length}×{c.width} {c.dtype}, {c.padding:.0%} padding, {c.direction}" for c, _ in shown
    ]
    axes.set_yticks(range(len(shown)), labels, fontsize=8)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set(xlim=(0, None), ylim=(len(shown), -1), xlabel="% of the limit", title="Mean pooling, latest run")
    axes.grid(axis="y", alpha=0.3)


def _draw_history(axes, runs):
    for name in ("fast", "trusting", "embedding_bag"):
        shares = {
            number: [
                f[name]["share_of_limit"]
                for c, f in _shown(run)
                if c.is_large and c.direction == "forward" and name in f
            ]
            for number, run in enumerate(runs, 1)
        }
        if points := {number: 100 * median(found) for number, found in shares.items() if found}:
            axes.plot(list(points), list(points.values()), "o-", color=COLOURS[name])
    axes.set(xlim=(0.5, len(runs) + 0.5), ylim=(0, 120), xlabel="run", ylabel="% of the limit")
    axes.set_title("Large forward means, median")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def draw(path, title, runs):
    from matplotlib.figure import Figure

    shown = _shown(runs[-1])
    figure = Figure(figsize=(11, 3 + 0.18 * len(shown)), layout="constrained")
    latest, history = figure.subplots(1, 2, width_ratios=(2, 1))
    _draw_latest(latest, shown)
    _draw_history(history, runs)
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=8, frameon=False)
    draft = path.with_suffix(".tmp")
    figure.savefig(draft, format="png", dpi=100)
    draft.replace(path)

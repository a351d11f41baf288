"""The comparison as one HTML file, with no scripts and nothing to fetch."""

import base64

from matplotlib.figure import Figure

from headcheck.recipes.comparing import plots, tables
from headcheck.recipes.comparing.protocol import Report
from headcheck.support.reporting import html


def _source(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(plots.png(figure)).decode()


def render(report: Report) -> str:
    """The page, with its plots drawn and embedded."""
    figures = {
        "classification": (
            plots.scores(report, "classification"),
            "Classification, with a dot for each seed.",
        ),
        "regression": (plots.scores(report, "regression"), "Regression, with a dot for each seed."),
        "weights": (plots.read_weights(report), "The first seed, on a test task of median difficulty."),
        "duplication": (plots.duplication(report), "Duplication, with the standard deviation over seeds."),
        "noise": (plots.intervals(report), "The first seed's intervals on one unseen task."),
    }
    pictures = {name: (_source(figure), caption) for name, (figure, caption) in figures.items()}
    return html.page(
        "compare.html", title="Prediction heads compared", report=report, tables=tables, pictures=pictures
    )

"""Fit a head, and write it and its plot."""

from pathlib import Path
from typing import Any

from headcheck.recipes.policy.fit import FitRequest, fit
from headcheck.support.errors import UsageError
from headcheck.support.extras import need
from headcheck.support.files import check_outputs, write_atomic
from headcheck.support.progress import Progress

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def fit_and_export(request: FitRequest, out: Path, plot: Path | None, progress: Progress) -> dict[str, Any]:
    """Write the fitted head to `out`, and return the report's fields. Bad paths are refused first."""
    if out.suffix.lower() != ".json":
        raise UsageError(f"{out}: --out needs a name that ends in .json")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"{plot}: --plot needs a name that ends in one of {', '.join(_PLOT_SUFFIXES)}")
    check_outputs([request.data, request.labels], out=out, plot=plot)
    if plot:
        need("plots", "matplotlib")

    fitted = fit(request, progress)
    from headcheck.impl.heads import export_linear_head

    try:
        export_linear_head(fitted.head, fitted.report["embedding_model"], out, fitted.report["metrics"])
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{out}: cannot be written: {error.strerror}") from None
    if plot:
        from headcheck.recipes.policy.plot import draw

        write_atomic(plot, draw(fitted, plot.suffix.lower()[1:]))
    return {"head": str(out), "plot": plot and str(plot)} | fitted.report

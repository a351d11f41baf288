"""One report object for every question, and one renderer for each format."""

from headcheck.support.reporting.report import Report, heading

__all__ = ["Report", "heading"]

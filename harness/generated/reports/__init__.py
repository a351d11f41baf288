"""The formats of a run's report. Each is a pure function from the JSON report to text."""

from headcheck.report.markup import printable

__all__ = ["printable"]

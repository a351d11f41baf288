"""The report of a comparison, as a person reads it."""

from collections.abc import Iterator

from headcheck.recipes.comparing import tables
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Conclusion, Gap, Heading, Paragraph, Span, Table

SHOWN = ("classification", "temperature", "regression", "distribution", "buckets", "cost")


class CompareReport(Report):
    """Shows the main tables as text. Its HTML has every table and the plots, and needs matplotlib."""

    def title(self) -> str:
        return "Prediction heads compared"

    def blocks(self) -> Iterator[Block]:
        yield Paragraph(tables.summary(self._fields))
        for name in SHOWN:
            table = tables.TABLES[name]
            headings = ["", *(heading for _, heading, _ in table.columns)]
            yield from (Gap(), Heading(table.title), Table(headings, tables.rows(self._fields, name)))
            yield Paragraph(Span(table.note, "faint"))
        yield from (Gap(), Conclusion(bool(self), tables.verdict(self._fields)))
        yield from (Paragraph(fault, 2) for fault in self["faults"])

    def render(self, format: str) -> str:
        if format != "html":
            return super().render(format)
        from headcheck.recipes.comparing import page

        return page.render(self._fields)

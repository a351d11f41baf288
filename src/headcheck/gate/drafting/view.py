"""Show what was drafted, and the holes in the instructor's own tests."""

import itertools
from collections.abc import Iterator

from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Code, Gap, Heading, Paragraph, Table, Verdict, plural


class DraftReport(Report):
    """The report of `draft`. It has passed if an assignment was written."""

    def _holes(self) -> Iterator[Block]:
        holes = self["holes"]
        yield Heading(
            f"Holes in your tests: they pass on {len(holes)} of {plural(self['tried'], 'mutant')}", "warn"
        )
        yield Paragraph("Add a test for each change that is a real fault, and draft again.")
        for (file, function), group in itertools.groupby(
            holes, lambda hole: (hole["file"], hole["function"])
        ):
            yield from (Gap(), Paragraph(f"{function or 'the top level'} in {file}"))
            for hole in group:
                unreached = ", which no test runs" * (hole["status"] == "uncovered")
                yield from (Paragraph(f"line {hole['line']}{unreached}", 2), Code(hole["diff"], "diff", 4))

    def blocks(self) -> Iterator[Block]:
        if self["holes"]:
            yield from (*self._holes(), Gap())
        if self["tried"] < self["generated"]:
            yield Paragraph(
                f"Only {self['tried']} of the {self['generated']:,} generated mutants were tried."
            )
        if not self:
            yield Verdict(False, "no generated mutant is killed by an assertion, so nothing was written")
            return
        yield Heading(f"Drafted {plural(len(self['mutants']), 'mutant')}")
        yield Table(
            ("mutant", "title", "killed by"), [(m["id"], m["title"], m["killed_by"]) for m in self["mutants"]]
        )
        if self["without_mutant"]:
            yield Paragraph(f"No mutant was drafted for: {', '.join(self['without_mutant'])}.")
        yield from (
            Gap(),
            Paragraph(f"Wrote {self['path']} and its mutants. Edit their titles and symptoms."),
        )
        yield Code(f"Next: {self['next']}")

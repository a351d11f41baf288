"""The report that `headcheck.api.bundle` returns."""

from collections.abc import Iterator

from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Code, Paragraph


class BundleReport(Report):
    """Where a bundle was written, what it holds, and what to do with it."""

    def blocks(self) -> Iterator[Block]:
        yield Code(f"Wrote {self['out']}, for the assignment {self['assignment']}.")
        if counts := [f"{kind} ({count})" for kind, count in self["held_out"].items() if count]:
            fate = (
                "Included" if self["includes_held_out"] else "Left out, as students can read the repository"
            )
            yield Paragraph(f"{fate}: the held-out {' and '.join(counts)}.")
        yield from map(Paragraph, self["next_step"].replace(". ", ".\n").split("\n"))

"""The instructor's page: one HTML file with no scripts and nothing to fetch."""

from collections import Counter
from dataclasses import dataclass
from statistics import median
from urllib.parse import quote

import jinja2

from headcheck.grading.page_template import TEMPLATE
from headcheck.grading.rows import Row
from headcheck.support.names import file_stem

MOST_MISSED = 8


@dataclass(frozen=True)
class Pitfall:
    id: str
    title: str
    required: bool


def class_page(
    title: str, rows: list[Row], pitfalls: list[Pitfall], max_points: float, notes: list[str], footer: str
) -> str:
    graded = [row.marks for row in rows if row.status == "graded" and row.marks]
    suites = [row for row in rows if row.caught]
    missed = Counter(id for row in suites for id, caught in row.caught.items() if not caught)
    points = [row.points for row in rows if row.points is not None and row.status != "missing"]
    bins = Counter(min(9, int(marks.score * 10 + 1e-9)) for marks in graded)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = lambda value: "" if value is None else f"{value:g}"
    environment.filters["percent"] = lambda share: f"{share:.0%}"
    environment.filters["feedback"] = lambda row: f"feedback/{quote(file_stem(row.student.name))}.txt"
    return environment.from_string(TEMPLATE).render(
        title=title,
        footer=footer,
        notes=notes,
        max_points=max_points,
        rows=rows,
        problems=[row for row in rows if row.problem],
        counts=Counter(row.status for row in rows),
        passed=sum(row.passed is True for row in rows),
        late=sum(row.student.late for row in rows),
        median=round(median(points), 2) if points else None,
        bins=[bins[index] for index in range(10)],
        pitfalls=sorted(pitfalls, key=lambda pitfall: not pitfall.required),
        suites=len(suites),
        missed=missed,
        most_missed=sorted((p for p in pitfalls if missed[p.id]), key=lambda p: -missed[p.id])[:MOST_MISSED],
        implementations=sum(marks.implementation_score is not None for marks in graded),
        most_broken=Counter(name for row in rows for name in row.broken).most_common(MOST_MISSED),
    )

"""Fill the instructor's page: one HTML file with no scripts and nothing to fetch."""

from collections import Counter
from statistics import fmean, median
from urllib.parse import quote

from headcheck.course.marks import maximum, rounded
from headcheck.course.patches import Curated
from headcheck.course.points import Points
from headcheck.grading.rows import GradeRow
from headcheck.support.names import file_stem
from headcheck.support.reporting.html import page

MOST_MISSED, BINS = 8, 10


def class_page(
    title: str, rows: list[GradeRow], pitfalls: list[Curated], weights: Points, notes: list[str], footer: str
) -> str:
    """The text of index.html."""
    most, suites = maximum(weights), [row for row in rows if row.caught]
    missed = Counter(id for row in suites for id, caught in row.caught.items() if not caught)
    points = [row.points for row in rows if row.points is not None and row.status != "missing"]
    bins = Counter(min(BINS - 1, int(BINS * earned / (most or 1) + 1e-9)) for earned in points)
    scores = ((row, row.marks and row.marks.implementation_score) for row in rows)
    checked = [row for row, score in scores if score or row.broken or not (score is None or row.unchecked)]
    faults = [(pitfall, [row for row in rows if pitfall.id in row.faults]) for pitfall in pitfalls]
    pitfalls = [pitfall for pitfall in pitfalls if pitfall.graded and weights.tests]
    parts = list(dict.fromkeys(name for row in rows for name in row.parts))
    return page(
        "class.html",
        title=title,
        footer=footer,
        notes=notes,
        weights=weights,
        max_points=most,
        rows=rows,
        feedback={row.student.name: f"feedback/{quote(file_stem(row.student.name))}.txt" for row in rows},
        counts=Counter(row.status for row in rows),
        blank=sum(row.points is None for row in rows),
        passed=sum(row.passed is True for row in rows),
        late=sum(row.student.late for row in rows),
        median=rounded(median(points)) if points else None,
        bins=[bins[index] for index in range(BINS)],
        edges=[rounded(most * index / BINS) for index in range(BINS + 1)],
        pitfalls=sorted(pitfalls, key=lambda pitfall: not pitfall.required),
        suites=len(suites),
        missed=missed,
        most_missed=sorted((p for p in pitfalls if missed[p.id]), key=lambda p: -missed[p.id])[:MOST_MISSED],
        faults=sorted((pair for pair in faults if pair[1]), key=lambda pair: -len(pair[1])),
        parts={name: fmean(row.parts[name] for row in rows if name in row.parts) for name in parts},
        implementations=len(checked),
        most_broken=Counter(name for row in checked for name in row.broken).most_common(MOST_MISSED),
    )

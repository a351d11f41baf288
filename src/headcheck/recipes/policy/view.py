"""The reports of `policy` as a person reads them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headcheck.support import reporting
from headcheck.support.reporting.blocks import Block, Code, Table
from headcheck.support.reporting.spreadsheet import to_csv

Report = Mapping[str, Any]
_SHOWN = 4  # entries of a vector


def _vector(values: Sequence[float | None], digits: int) -> str:
    shown = ", ".join("NaN" if x is None else f"{x:.{digits}g}" for x in values[:_SHOWN])
    return f"[{shown}, ... {len(values)} in all]" if len(values) > _SHOWN else f"[{shown}]"


def _problem(problem: Report) -> Iterator[str]:
    yield f"  {problem['message']}"
    lines = problem["stderr"].splitlines()
    if len(lines) > 7:  # Go and Java give the error first, and Python gives it last
        lines = [*lines[:3], "...", *lines[-3:]]
    for line in lines:
        yield f"    stderr: {line[:200]}"


def _evidence(row: Report) -> Iterator[str]:
    if row["problem"]:
        yield from _problem(row["problem"])
        return
    example = row["example"]
    yield f"  embedding: {_vector(example['embedding'], 3)}"
    for key in ("expected", "actual"):
        flag = "flagged" if example[key]["flagged"] else "not flagged"
        yield f"  {key + ':':<10} {_vector(example[key]['probs'], 9)}, {flag} at {example['threshold']:g}"


def _kinds(rows: list[Report]) -> Iterator[str]:
    yield f"{'vectors':<15} {'agree':>7}  largest error"
    for row in rows:
        if row["status"] in ("passed", "failed"):
            agree = f"{row['count'] - row['failed']}/{row['count']}"
            error = "not a number" if row["max_error"] is None else f"{row['max_error']:.1e}"
            yield f"{row['kind']:<15} {agree:>7}  {error:<13}  {'FAIL' if row['failed'] else ''}".rstrip()
        else:
            yield f"{row['kind']:<15} {'-':>7}  {row['problem']['type'] if row['problem'] else 'not run'}"


def conform_lines(report: Report) -> Iterator[str]:
    """The table of kinds, the likely causes and the verdict."""
    rows = report["kinds"]
    bad = [row for row in rows if row["cause"]]
    if any(row["status"] != "not run" for row in rows):
        yield from (*_kinds(rows), "")
    for cause in dict.fromkeys(row["cause"] for row in bad):
        alike = [row for row in bad if row["cause"] == cause]
        yield f"Likely cause ({', '.join(row['kind'] for row in alike)}): {cause}"
        yield from (*_evidence(alike[0]), "")
    if report["problem"] and not any(row["problem"] for row in rows):
        yield from ("No answer could be checked:", *_problem(report["problem"]), "")
    if report["passed"]:
        count = sum(row["count"] for row in rows)
        yield f"PASS  all {count} test vectors agree with the oracle within {report['tolerance']:g}"
    elif bad:
        yield f"FAIL  the scorer fails on these vectors: {', '.join(row['kind'] for row in bad)}"
    else:
        yield f"FAIL  the scorer does not keep to the line protocol: {report['problem']['type']}"


def fit_lines(report: Report) -> Iterator[str]:
    """What was fitted, and its metrics on the held-out rows."""
    other, flagged = report["classes"]
    yield f"Flags {flagged!r}, against {other!r}, when its probability is at least {report['threshold']:g}"
    yield f"  model     {report['embedding_model']}, dim {report['dim']}"
    for key, title in (("train", "fitted"), ("held_out", "held out")):
        yield f"  {title:<9} {sum(report[key]):,} rows, {report[key][1]:,} of them {flagged!r}"
    yield f"  l2        {report['l2']:.3g}"
    yield "On the held-out rows"
    majority = f"  (always the larger class: {max(report['held_out']) / sum(report['held_out']):.3f})"
    for name, value in report["metrics"].items():
        yield f"  {name:<9} {value:.3f}{majority if name == 'accuracy' else ''}"
    yield f"Wrote {' and '.join(filter(None, [report['head'], report['plot']]))}"


class FitReport(reporting.Report):
    """A fitted head's metrics on the held-out rows."""

    def blocks(self) -> list[Block]:
        return [Code("\n".join(fit_lines(self)))]


class ConformReport(reporting.Report):
    """How a scorer's answers compare with the oracle's, for each kind of test vector."""

    quotes_programs = True

    def blocks(self) -> list[Block]:
        return [Code("\n".join(conform_lines(self)))]


class ScoreReport(reporting.Report):
    """Each row's probability and flag. Beside the usual formats it renders as "csv"."""

    def _table(self) -> list[list[Any]]:
        table: list[list[Any]] = [["row", f"p({self['classes'][-1]})", "flagged", "text"]]
        table += [[i, row["probs"][-1], row["flagged"], row["text"]] for i, row in enumerate(self["rows"], 1)]
        return [row[:-1] for row in table] if self["rows"][0]["text"] is None else table

    def blocks(self) -> list[Block]:
        headings, *rows = ([str(cell) for cell in row] for row in self._table())
        return [Table(headings, rows)]

    def render(self, format: str) -> str:
        return to_csv(self._table()) if format == "csv" else super().render(format)

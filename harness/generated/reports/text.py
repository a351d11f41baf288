"""For a terminal or a log."""

import textwrap

from headcheck.generated.report import (
    Entry,
    Report,
    Stale,
    explanation,
    is_killed,
    left_out,
    new_survivors,
    percent,
    place,
    plural,
    tally,
)
from headcheck.support.reporting.markup import printable

MAX_SHOWN = 50


def change(entry: Entry) -> str:
    """A mutant's name, place and diff."""
    return printable(
        f"{entry['id']}  {place(entry)}  {entry['operator']}\n{textwrap.indent(entry['diff'], '  ')}"
    )


def stale_line(stale: Stale) -> str:
    why = "a test now kills it" if stale["reason"] == "killed" else "the code no longer has that mutant"
    return f"{stale['id']} is listed in the {stale['list']}, but {why}: remove it"


def verdict(report: Report) -> str:
    counted = [entry for entry in report["mutants"] if entry["status"] != "equivalent"]
    killed = sum(map(is_killed, counted))
    score = f"{killed:,} of {plural(len(counted), 'mutant')} killed ({percent(report['score'])})"
    score = score if counted else "no mutant to run"
    return (
        f"Passed: {score}"
        if report["passed"]
        else f"Failed: {'; '.join(report['problems'])}. {score.capitalize()}"
    )


def notes(report: Report) -> list[str]:
    """How far the run went."""
    scope, found = report["scope"], []
    part = f"{len(report['mutants']):,} of {plural(scope['generated'], 'mutant')}"
    if scope["shard"]:
        found.append(f"Shard {scope['shard'][0]}/{scope['shard'][1]} has {part}; --merge judges the whole")
    elif scope["since"]:
        found.append(f"Changes since {scope['since']} touch {part}")
    if accepted := sum(entry["accepted"] for entry in report["mutants"]):
        found.append(f"The baseline accepts {plural(accepted, 'survivor')}")
    if outdated := sum(stale["list"] == "baseline" for stale in report["stale"]):
        found.append(f"--update-baseline would remove {plural(outdated, 'mutant')}, now killed or gone")
    if report["reused"]:
        found.append(f"{plural(report['reused'], 'verdict')} reused from earlier runs")
    return found


def render(report: Report) -> str:
    only = report["scope"]["only"]
    shown = report["mutants"] if only else new_survivors(report)
    if not any(test["valid"] for test in report["tests"]):
        shown = []
    blocks = [
        "\n".join(
            [
                f"{entry['status'].upper()}  {change(entry)}",
                *(f"  {line}" for line in explanation(entry, 100 if only else 3)),
            ]
        )
        for entry in shown[:MAX_SHOWN]
    ]
    if len(shown) > MAX_SHOWN:
        blocks.append(f"... and {len(shown) - MAX_SHOWN:,} more: --html and --json have them all")
    blocks.append(
        "\n".join(f"LEFT OUT  {t['id']}: {t['reason']}".replace("\n", " ") for t in left_out(report))
    )
    blocks.append("\n".join(f"STALE  {stale_line(s)}" for s in report["stale"] if s["list"] == "equivalents"))
    counts = ", ".join(f"{count:,} {name}" for name, count in tally(report).items())
    blocks.append("\n".join(filter(None, [counts, *notes(report), verdict(report)])))
    return printable("\n\n".join(filter(None, blocks))) + "\n"

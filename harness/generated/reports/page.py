"""One HTML file that shows the source with its mutants. It has no script and loads nothing."""

import html
from collections import defaultdict

from headcheck.generated.report import (
    Entry,
    Report,
    explanation,
    is_alive,
    is_killed,
    left_out,
    percent,
    tally,
)
from headcheck.generated.reports import text
from headcheck.support.reporting.markup import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --quiet: light-dark(#59636e, #9aa4af);
  --bad: light-dark(#b3261e, #ff8a80); --good: light-dark(#146c2e, #6dd58c);
  --known: light-dark(#7a5900, #e8c15a) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: 0 }
h2 { font: 600 1.05rem ui-monospace, monospace; margin-top: 2.5rem }
p, li, h2, td { overflow-wrap: anywhere } table { border-collapse: collapse }
th, td { padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid var(--line); text-align: right }
th:first-child, td:first-child { text-align: left }
.alive { --tone: var(--bad) } .killed { --tone: var(--good) } .known { --tone: var(--known) }
.verdict, .count, .mutant b { color: var(--tone); font-weight: 600 }
.source { border: 1px solid var(--line); border-radius: 6px; padding: .4rem 0 }
.row { display: grid; grid-template-columns: 3.2rem 3.8rem 1fr; font: 13px/1.55 ui-monospace, monospace }
.row > span { text-align: right; padding-right: .7rem; user-select: none } .number { color: var(--quiet) }
code, pre { font: 13px/1.55 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere }
pre { margin: 0 }
summary { cursor: pointer } summary:hover { background: #8882 }
details.alive > summary, details.known > summary {
  background: color-mix(in srgb, var(--tone) 13%, transparent) }
.mutant { margin: .4rem 1rem .7rem min(7rem, 8vw); padding-left: .8rem; border-left: 3px solid var(--tone) }
.mutant p { margin: .15rem 0; font-size: 13.5px } .mutant i { color: var(--quiet); font-style: normal }
del, ins { display: block; text-decoration: none } del { background: #f442 } ins { background: #2c52 }
body:not(:has(#all:checked)) details:not(.killed) .mutant.killed { display: none }
"""


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _tone(entry: Entry) -> str:
    return "killed" if is_killed(entry) else "alive" if is_alive(entry) and not entry["accepted"] else "known"


def _mutant(entry: Entry) -> str:
    tags = {"-": "del", "+": "ins"}
    diff = "".join(
        f"<{tags[line[0]]}>{_text(line)}</{tags[line[0]]}>" if line[:1] in tags else f"{_text(line)}\n"
        for line in entry["diff"].split("\n")
    )
    status = entry["status"] + ", in the baseline" * entry["accepted"]
    name = (
        f"<p><b>{_text(status)}</b> <code>{_text(entry['id'])}</code> <i>{_text(entry['operator'])}</i></p>"
    )
    said = "".join(f"<p>{_text(line)}</p>" for line in explanation(entry))
    return f'<div class="mutant {_tone(entry)}" id="{_text(entry["id"])}">{name}<pre>{diff}</pre>{said}</div>'


def _listing(source: str, entries: list[Entry]) -> str:
    by_line = defaultdict(list)
    for entry in entries:
        by_line[entry["location"]["start"]["line"]].append(entry)
    rows = []
    for number, line in enumerate(source.removesuffix("\n").split("\n"), 1):
        here = by_line[number]
        count = f"{sum(map(is_killed, here))}/{len(here)}" if here else ""
        cells = f'<span class="number">{number}</span><span class="count">{count}</span>'
        cells += f"<code>{_text(line)}</code>"
        if here:
            tone = next(tone for tone in ("alive", "known", "killed") if tone in map(_tone, here))
            head = (
                f'<details class="{tone}"{" open" * (tone == "alive")}><summary class="row">{cells}</summary>'
            )
            rows.append(f"{head}{''.join(map(_mutant, here))}</details>")
        else:
            rows.append(f'<div class="row">{cells}</div>')
    return '<div class="source">\n' + "\n".join(rows) + "\n</div>"


def render(report: Report) -> str:
    by_file = defaultdict(list)
    for entry in report["mutants"]:
        by_file[entry["file"]].append(entry)
    table, sections = [], []
    for index, (file, entries) in enumerate(by_file.items()):
        killed, alive = sum(map(is_killed, entries)), sum(map(is_alive, entries))
        cells = (killed, alive, percent(killed / (killed + alive) if killed + alive else 1))
        table.append(
            f'<tr><td><a href="#file-{index}">{_text(file)}</a>' + "".join(f"<td>{cell}" for cell in cells)
        )
        sections.append(
            f'<h2 id="file-{index}">{_text(file)}</h2>\n{_listing(report["sources"][file], entries)}'
        )
    remarks = [
        *text.notes(report),
        *(f"Left out: {test['id']}: {test['reason']}" for test in left_out(report)),
    ]
    remarks += [text.stale_line(entry) for entry in report["stale"] if entry["list"] == "equivalents"]
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>Mutation report</title>\n<style>{_STYLE}</style>\n<h1>Mutation report</h1>",
        f'<p class="verdict {"killed" if report["passed"] else "alive"}">{_text(text.verdict(report))}</p>',
        f"<p>{', '.join(f'{count:,} {name}' for name, count in tally(report).items())}</p>",
        f"<ul>{''.join(f'<li>{_text(remark)}' for remark in remarks)}</ul>" if remarks else "",
        f"<table><tr><th>File<th>Killed<th>Alive<th>Score{''.join(table)}</table>",
        "<p>Beside each line stands how many of its mutants were killed. Select a line to see them. "
        '<label><input type="checkbox" id="all"> Show killed mutants beside survivors too</label></p>',
        *sections,
        "</html>\n",
    ]
    return "\n".join(parts)

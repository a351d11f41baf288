"""headcheck compare"""

import argparse
from pathlib import Path

from headcheck.cli.common import check_outputs, number
from headcheck.recipes.comparing.protocol import Protocol
from headcheck.support.errors import UsageError

EXAMPLE = """
headcheck compare
headcheck compare --seeds 1 --steps 100 --out quick
"""
SETTINGS = {  # a field of Protocol: its least and greatest value, and its help
    "seed": (0, 2**63, "the first seed"),
    "seeds": (1, 100, "how many seeds"),
    "steps": (1, 100_000, "of training, for each head and seed"),
    "context": (8, 256, "labelled rows in a task"),
    "classes": (2, 160, "in a classification task"),
    "buckets": (2, 5000, "of the bar head"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "the folder for compare.html and compare.json (default: comparison)"
    add("--out", type=Path, default=Path("comparison"), metavar="DIR", help=text)
    add("--json", type=Path, metavar="FILE", help="write the JSON report here instead")
    for name, (low, high, text) in SETTINGS.items():
        default = getattr(Protocol, name)
        add(
            f"--{name}",
            type=number(int, low, high),
            default=default,
            metavar="N",
            help=f"{text} (default: {default})",
        )


def run(arguments: argparse.Namespace) -> int:
    from headcheck.support.extras import need

    html, json = arguments.out / "compare.html", arguments.json or arguments.out / "compare.json"
    check_outputs(out=html)
    check_outputs(json=json)
    if json.resolve() in (html.resolve(), *html.resolve().parents):
        raise UsageError(f"{json}: --json needs a name of its own, apart from --out and the page")
    need("plots", "matplotlib")

    from headcheck.recipes.comparing import page, terminal
    from headcheck.recipes.comparing.run import compare
    from headcheck.support.files import write_atomic, write_json
    from headcheck.support.progress import StderrProgress
    from headcheck.support.reporting.markup import printable

    progress = StderrProgress()
    report = compare(Protocol(**{name: getattr(arguments, name) for name in SETTINGS}), progress)
    progress.stage("Drawing the plots")
    try:
        write_json(json, report)
        write_atomic(html, page.render(report))
    finally:
        progress.clear()
        terminal.show(report)
    print(printable(f"Plots, the axis audit and the other experiments: {html}\nEvery figure: {json}"))
    return 0 if report["passed"] else 1

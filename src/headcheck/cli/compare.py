"""headcheck compare"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.api.recipes import settings
from headcheck.cli.common import call, exit_code, number, runs

_HELP = {
    "seed": "the first seed",
    "seeds": "how many seeds",
    "steps": "of training, for each head and seed",
    "context": "labelled rows in a task",
    "classes": "in a classification task",
    "buckets": "of the bar head",
}


def compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "the folder for compare.html and compare.json (default: comparison)"
    add("--out", type=Path, default=Path("comparison"), metavar="DIR", help=text)
    add("--json", type=Path, metavar="FILE", help="write the JSON report here instead")
    for name, text in _HELP.items():
        kind, default = number(*settings.COMPARE[name]), getattr(settings.Protocol, name)
        add(f"--{name}", type=kind, default=default, metavar="N", help=f"{text} (default: {default})")
    runs(parser, _run, "headcheck compare", "headcheck compare --seeds 1 --steps 100 --out quick")


def _run(arguments: argparse.Namespace) -> int:
    html, json = arguments.out / "compare.html", arguments.json or arguments.out / "compare.json"
    api.check_outputs(out=html)
    api.check_outputs(json=json)
    if json.resolve() in (html.resolve(), *html.resolve().parents):
        raise api.UsageError(f"{json}: --json needs a name of its own, apart from --out and the page")
    api.need("plots", "matplotlib")

    report = call(api.compare, arguments)
    try:
        report.write(json)
        report.write(html, "html")
    finally:
        report.show()
    print(api.printable(f"Plots, the axis audit and the other experiments: {html}\nEvery figure: {json}"))
    return exit_code(report)

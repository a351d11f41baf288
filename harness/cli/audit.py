"""headcheck audit"""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Any

from headcheck.auditing.options import CHECKS, DTYPES, EXAMPLES, KINDS, MAX_EXAMPLES, POOLS, SIDES, Options
from headcheck.cli.common import check_outputs, number
from headcheck.support.errors import UsageError

EXAMPLE = """
headcheck audit sentence-transformers/all-MiniLM-L6-v2
headcheck audit runs/adapter --require checkpoint --junit audit.xml
headcheck audit my_pooling.py:mean_pool --pooling --scripts repro
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a hub name, a model's or an adapter's folder, a classifier directory, or file.py:name"
    parser.add_argument("model", metavar="MODEL", help=text)
    add = parser.add_argument_group("the model").add_argument
    add("--pooling", action="store_true", help="MODEL is a plain fn(h, mask)")
    add(
        "--tokenizer",
        metavar="NAME",
        help="a hub name, a folder or a tokenizer.json (default: the model's own)",
    )
    add("--kind", choices=KINDS, metavar="KIND", help=f"{', '.join(KINDS)} (default: recognised)")
    add("--device", help="such as cuda:0 (default: cpu)")
    add("--dtype", choices=DTYPES, help="(default: the model's own)")
    add("--padding-side", choices=SIDES, help="the side that decides (default: the tokenizer's, or right)")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add = parser.add_argument_group("the checks").add_argument
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="labelled texts, or chosen and rejected ones, as CSV or JSON Lines",
    )
    add("--fresh", action="store_true", help="the head is meant to be new and untrained")
    add("--expect-pool", choices=POOLS, help="fail unless the head reads this")
    add("--loss", metavar="FILE:NAME", help="a reward model's fn(r_chosen, r_rejected)")
    text = f"fail if this check is skipped or warns: {', '.join(CHECKS)}"
    add("--require", action="append", default=[], metavar="CHECK", help=text)
    add("--only", action="append", default=[], metavar="CHECK", help="leave out the other checks")
    add(
        "--config",
        type=Path,
        metavar="TOML",
        help="where the waivers are (default: the nearest pyproject.toml)",
    )
    text = f"inputs that each search draws (default: {EXAMPLES})"
    add("--examples", type=number(int, 1, MAX_EXAMPLES), default=EXAMPLES, metavar="N", help=text)
    add(
        "--seed", type=number(int, 0, 2**63), default=0, metavar="N", help="of every random draw (default: 0)"
    )
    add = parser.add_argument_group("reports").add_argument
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    add("--junit", type=Path, metavar="FILE", help="also write it as JUnit XML")
    add("--markdown", type=Path, metavar="FILE", help="also write it as Markdown")
    add("--scripts", type=Path, metavar="DIR", help="write a script that reproduces each finding")


def _refuse_bad_targets(arguments: argparse.Namespace) -> None:
    model = Path(arguments.model)
    inputs = [arguments.data, arguments.config, *(model.glob("*config.json") if model.is_dir() else [])]
    inputs += [model / "modules.json", model / "tokenizer.json"]
    check_outputs(inputs, json=arguments.json, junit=arguments.junit, markdown=arguments.markdown)
    if arguments.scripts and arguments.scripts.exists() and not arguments.scripts.is_dir():
        raise UsageError(f"{arguments.scripts}: --scripts needs a folder")


def _write(report: dict[str, Any], arguments: argparse.Namespace) -> None:
    from headcheck.auditing.formats import junit, markdown, wording
    from headcheck.support.files import write_atomic, write_json

    if arguments.json:
        write_json(arguments.json, report)
    for path, render in ((arguments.junit, junit.render), (arguments.markdown, markdown.render)):
        if path:
            write_atomic(path, render(report))
    for _, entry in wording.entries(report) if arguments.scripts else []:
        write_atomic(arguments.scripts / wording.script_name(entry), entry["script"])


def run(arguments: argparse.Namespace) -> int:
    from headcheck.auditing.settings import read_settings
    from headcheck.support.progress import StderrProgress

    names = {field.name for field in dataclasses.fields(Options)}
    keywords = {name: value for name, value in vars(arguments).items() if name in names}
    Options(**keywords)  # refuse what can be refused before torch is imported
    read_settings(arguments.config)
    _refuse_bad_targets(arguments)

    from headcheck.auditing.api import audit
    from headcheck.auditing.formats.terminal import show

    progress = StderrProgress()
    with contextlib.redirect_stdout(sys.stderr):  # what the model prints is not the report
        report = audit(arguments.model, arguments.tokenizer, **keywords, progress=progress).to_dict()
    progress.clear()
    try:
        show(report, arguments.scripts)
    finally:
        _write(report, arguments)
    return 0 if report["passed"] else 1

"""headcheck audit"""

import argparse
import contextlib
import sys
from pathlib import Path

from headcheck.api import StderrProgress
from headcheck.api.auditing import CHECKS, DTYPES, EXAMPLES, KINDS, MAX_EXAMPLES, POOLS, SIDES, audit
from headcheck.cli.common import check_outputs, number

FORMATS = ("json", "junit", "markdown", "html")
# A report may not replace these.
MODEL_FILES = ("*config.json", "modules.json", "tokenizer.json")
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
    text = (
        "how it is called, as in 'model(x=ids, lengths=lengths)'; again, how its loss is (default: inferred)"
    )
    add("--call", action="append", default=[], metavar="EXPRESSION", help=text)
    add("--revision", metavar="NAME", help="the branch, tag or commit of a hub model")
    add("--subfolder", metavar="PATH", help="where the model is inside the repository or folder")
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
    add("--shrink", action="store_true", help="make a training run on a small model of its architecture")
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
    add("--html", type=Path, metavar="FILE", help="also write it as an HTML page")
    add("--scripts", type=Path, metavar="DIR", help="write a script that reproduces each finding")


def run(arguments: argparse.Namespace) -> int:
    model, files = Path(arguments.model), {name: getattr(arguments, name) for name in FORMATS}
    check_outputs(
        [arguments.data, arguments.config, *(file for name in MODEL_FILES for file in model.glob(name))],
        **files,
    )
    keywords = {name: value for name, value in vars(arguments).items() if name not in ("run", *FORMATS)}
    progress = StderrProgress()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what the model prints is not the report
            report = audit(**keywords, progress=progress)
    finally:
        progress.clear()
    try:
        report.show()
    finally:
        for name, path in files.items():
            if path:
                report.write(path, name)
    return 0 if report else 1

"""headcheck audit"""

import argparse
import contextlib
import dataclasses
import sys
import textwrap
from pathlib import Path

from headcheck.api import StderrProgress
from headcheck.api.auditing import AuditOptions, audit, check_names
from headcheck.cli.common import check_outputs, number

FORMATS = {"json": "JSON", "junit": "JUnit XML", "markdown": "Markdown", "html": "an HTML page"}
# A report may not replace these.
MODEL_FILES = ("*config.json", "modules.json", "tokenizer.json")
EXAMPLE = """
headcheck audit train.py -- --batch_size 8
headcheck audit sentence-transformers/all-MiniLM-L6-v2
headcheck audit runs/adapter --require checkpoint --junit audit.xml
headcheck audit my_pooling.py:mean_pool --pooling --scripts repro
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model, *others = dataclasses.fields(AuditOptions)
    parser.add_argument("model", metavar="MODEL", help=model.metadata["help"])
    for_all, for_models = (parser.add_argument_group(title) for title in ("any audit", "a model's audit"))
    for option in others:
        rules = dict(option.metadata)
        group = for_all if rules.pop("runs", False) else for_models
        if "range" in rules:
            rules.update(
                type=number(*rules.pop("range")), help=f"{rules['help']} (default: {option.default})"
            )
        if option.default is False:
            rules = {"action": "store_true", "help": rules["help"]}
        elif option.default == ():
            rules["action"] = "append"
        if rules.pop("flag", True):
            group.add_argument(f"--{option.name.replace('_', '-')}", default=argparse.SUPPRESS, **rules)
    reports = parser.add_argument_group("reports")
    for name, words in FORMATS.items():
        reports.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"also write the report as {words}")
    parser.add_argument_group("checks", textwrap.fill(", ".join(check_names()), break_on_hyphens=False))


def run(arguments: argparse.Namespace) -> int:
    model, files = Path(arguments.model), {name: getattr(arguments, name) for name in FORMATS}
    keywords = {name: value for name, value in vars(arguments).items() if name not in ("run", *FORMATS)}
    inputs = [Path(keywords[name]) for name in ("data", "config") if name in keywords]
    check_outputs([*inputs, *(file for name in MODEL_FILES for file in model.glob(name))], **files)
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

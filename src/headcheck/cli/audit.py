"""headcheck audit"""

import argparse
import contextlib
import dataclasses
import sys
import textwrap
from pathlib import Path

from headcheck import api
from headcheck.api.auditing import AuditOptions, check_names
from headcheck.cli.common import add_formats, call, finish, number, outputs, runs

# A report may not replace these.
MODEL_FILES = ("*config.json", "modules.json", "tokenizer.json")
EXAMPLES = (
    "headcheck audit train.py -- --batch_size 8",
    "headcheck audit sentence-transformers/all-MiniLM-L6-v2",
    "headcheck audit runs/adapter --require checkpoint --junit audit.xml",
    "headcheck audit my_pooling.py:mean_pool --pooling --scripts repro",
)


def audit(parser: argparse.ArgumentParser) -> None:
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
    add_formats(parser.add_argument_group("reports"), "json", "junit", "markdown", "html")
    parser.add_argument_group("checks", textwrap.fill(", ".join(check_names()), break_on_hyphens=False))
    runs(parser, _run, *EXAMPLES)


def _run(arguments: argparse.Namespace) -> int:
    inputs = [Path(getattr(arguments, name)) for name in ("data", "config") if name in arguments]
    inputs += [file for name in MODEL_FILES for file in Path(arguments.model).glob(name)]
    api.check_outputs(inputs, **outputs(arguments))
    progress = api.StderrProgress()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what the model prints is not the report
            report = call(api.audit, arguments, progress=progress)
    finally:
        progress.clear()
    return finish(report, arguments)

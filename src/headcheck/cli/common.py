"""Flags that mean the same in every command, and how a command calls `headcheck.api` and ends."""

import argparse
import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from headcheck import api

# Each is a flag that names a file.
FORMATS = {
    "json": "JSON",
    "junit": "JUnit XML",
    "html": "a web page",
    "markdown": "Markdown, as for a pull request's comment",
    "stryker": "JSON in Stryker's schema",
}

Adder = Callable[[argparse.ArgumentParser], None]
R = TypeVar("R")


def number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    """An argparse type for a number from `low` to `high`."""

    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= (value := kind(text)) <= high:
                return value
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} from {low} to {high}")

    return convert


def runs(parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], int], *examples: str) -> None:
    """Give a command the function that returns its exit code, and the examples for its help."""
    parser.set_defaults(run=run)
    parser.epilog = "\n  ".join(["example:", *examples])


def asks(parser: argparse.ArgumentParser, question: Callable[..., api.Report], *examples: str) -> None:
    """Make a command no more than one function of `headcheck.api`."""
    runs(parser, lambda arguments: answer(question, arguments), *examples)


def add_actions(parser: argparse.ArgumentParser, actions: Mapping[str, tuple[str, Adder]]) -> None:
    """Add each action of a command, with its summary, its own flags and --json."""
    group = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    parser.epilog = "example:"
    for name, (summary, add_own) in actions.items():
        action = group.add_parser(
            name, help=summary, description=summary.capitalize(), formatter_class=parser.formatter_class
        )
        add_own(action)
        add_formats(action, "json")
        parser.epilog += str(action.epilog).removeprefix("example:")


def add_formats(parser: argparse._ActionsContainer, *names: str) -> None:
    """Add these flags of `FORMATS`."""
    for name in names:
        text = f"also write the report as {FORMATS[name]}"
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=text)


def add_column_flags(parser: argparse.ArgumentParser, labels: bool = True) -> None:
    """Add --text-column, and --label-column too if the table has labels."""
    columns = {"text": "text, sentence"}
    if labels:
        columns["label"] = "label, labels"
    for column, usual in columns.items():
        text = f"the heading or key of the {column}s (default: {usual} or the like)"
        parser.add_argument(f"--{column}-column", metavar="NAME", help=text)


def outputs(arguments: argparse.Namespace) -> dict[str, Path]:
    """The file for each format that is asked for."""
    return {name: path for name in FORMATS if (path := getattr(arguments, name, None))}


def call(question: Callable[..., R], arguments: argparse.Namespace, **others: Any) -> R:
    """Call a function of `headcheck.api` with the flags that are named like its keywords, and `others`."""
    given = {"progress": api.StderrProgress(), **vars(arguments), **others}
    return question(**{name: given[name] for name in inspect.signature(question).parameters if name in given})


def finish(report: api.Report, arguments: argparse.Namespace, format: str | None = None) -> int:
    """Print the report, for a person or in `format`; write the files asked for; and give the exit code."""
    try:
        if format:
            print(report.render(format), end="")
        else:
            report.show()
    finally:
        for name, path in outputs(arguments).items():
            report.write(path, name)
    return exit_code(report)


def exit_code(report: api.Report) -> int:
    """0 or 1. A report with errors of our own has neither."""
    if errors := report.errors():
        raise api.HarnessError(errors[0])
    return 0 if report else 1


def answer(
    question: Callable[..., api.Report],
    arguments: argparse.Namespace,
    inputs: Iterable[Path | None] = (),
    format: str | None = None,
    **others: Any,
) -> int:
    """Refuse a report's file that cannot be written or is among `inputs`; then `call`, and `finish`."""
    api.check_outputs(inputs, **outputs(arguments))
    return finish(call(question, arguments, **others), arguments, format)

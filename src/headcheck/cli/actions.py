"""What `finetune` and `policy` share: actions under one command, and the flags for a table's columns."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Adder = Callable[[argparse.ArgumentParser], None]


def add_actions(
    parser: argparse.ArgumentParser, example: str, actions: Mapping[str, tuple[str, Adder]]
) -> None:
    """Add each action with its summary, its own flags, --json, and the lines of `example` that use it."""
    group = parser.add_subparsers(title="actions", dest="action", metavar="ACTION", required=True)
    for name, (summary, add_own) in actions.items():
        examples = "".join(f"\n  {line}" for line in example.splitlines() if line.split()[2:3] == [name])
        action = group.add_parser(
            name,
            help=summary,
            description=summary.capitalize(),
            epilog=f"example:{examples}",
            formatter_class=parser.formatter_class,
        )
        add_own(action)
        action.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")


def add_column_flags(parser: argparse.ArgumentParser, labels: bool = True) -> None:
    """Add --text-column, and --label-column too if the table has labels."""
    columns = {"text": "text, sentence"}
    if labels:
        columns["label"] = "label, labels"
    for column, usual in columns.items():
        text = f"the heading or key of the {column}s (default: {usual} or the like)"
        parser.add_argument(f"--{column}-column", metavar="NAME", help=text)


def keywords(arguments: argparse.Namespace, *left_out: str) -> dict[str, Any]:
    """An action's flags as keywords of its function in `headcheck.api`."""
    ours = ("run", "action", "json", *left_out)
    return {name: value for name, value in vars(arguments).items() if name not in ours}

"""headcheck policy"""

import argparse
from collections.abc import Callable
from pathlib import Path

from headcheck import api
from headcheck.api.recipes import settings
from headcheck.cli.common import add_actions, add_column_flags, answer, number, runs

_FIT_EXAMPLES = (
    "headcheck policy fit messages.csv --model sentence-transformers/all-MiniLM-L6-v2 --flag spam "
    "--out head.json",
    "headcheck policy fit replies.jsonl --labels labels.txt --flag spam --out head.json",
)
_PROTOCOL = """

COMMAND reads one embedding a line, as a JSON array, until its input ends, and prints a line for each:
  {"probs": [0.25, 0.75], "flagged": true}
In COMMAND, {head} stands for the head's path. With it, other heads of the same shape are tried too."""


def _number(name: str) -> Callable[[str], float]:
    return number(*settings.POLICY[name])


def _add_model(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--model", metavar="NAME", help=text)
    parser.add_argument(
        "--model-path", type=Path, metavar="DIR", help="embed texts with this copy of the model"
    )


def _add_fit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="texts and labels, a .npy array, or /v1/embeddings replies")
    add("--out", type=Path, required=True, metavar="HEAD", help="the JSON file to write")
    add("--flag", metavar="CLASS", help="the class that the head flags (required)")
    add("--labels", type=Path, metavar="FILE", help="for embeddings: their labels, in the same order")
    _add_model(parser, "the embedding model: a hub name or a folder (default: the one that the replies name)")
    add_column_flags(parser)
    text = "flag from this probability up (default: 0.5)"
    add("--threshold", type=_number("threshold"), default=0.5, metavar="P", help=text)
    text = "the penalty on the summed log loss (default: in proportion to the embeddings' variance)"
    add("--l2", type=_number("l2"), metavar="X", help=text)
    text = "the share of each class to measure on (default: 0.2)"
    add("--held-out", type=_number("held_out"), default=settings.HELD_OUT, metavar="SHARE", help=text)
    add("--seed", type=_number("seed"), default=0, metavar="N", help="of the split (default: 0)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf (default: HEAD, as .png)")
    add("--no-plot", action="store_true", help="draw nothing")
    runs(parser, _fit, *_FIT_EXAMPLES)


def _add_score(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("head", type=Path, metavar="HEAD", help="an exported head")
    data = add("data", type=Path, metavar="DATA", help="texts, a .npy array, or /v1/embeddings replies")
    data.required = False  # with nargs="?", an option between HEAD and DATA would be an error
    parser.usage = "%(prog)s [options] HEAD (DATA | --text TEXT)"
    add("--text", action="append", help="score this text; may be repeated")
    _add_model(parser, "refuse a head of any other model than this")
    add_column_flags(parser, labels=False)
    runs(parser, _score, 'headcheck policy score head.json --text "Claim your free prize today"')


def _add_conform(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] HEAD -- COMMAND ..."
    parser.description = f"{parser.description}{_PROTOCOL}"
    add = parser.add_argument
    add("head", type=Path, metavar="HEAD", help="an exported head")
    # Unlike "+", PARSER keeps a `--` of the command's own, as in `cargo run -- {head}`.
    add(
        "command",
        nargs=argparse.PARSER,
        metavar="COMMAND",
        help="the scorer and its arguments; no shell runs",
    )
    text = "for each run of the scorer (default: 60)"
    add("--timeout", type=_number("timeout"), default=60.0, metavar="SECONDS", help=text)
    add("--seed", type=_number("seed"), default=0, metavar="N", help="of the test vectors (default: 0)")
    runs(parser, _conform, "headcheck policy conform head.json -- ./scorer {head}")


def policy(parser: argparse.ArgumentParser) -> None:
    actions = {
        "fit": ("fit a head on labelled texts or embeddings, and export it", _add_fit),
        "score": ("apply a head to texts or embeddings, and print CSV", _add_score),
        "conform": ("does this scorer, in any language, agree with the oracle?", _add_conform),
    }
    add_actions(parser, actions)


def _fit(arguments: argparse.Namespace) -> int:
    out = arguments.out
    if not (arguments.plot or arguments.no_plot):
        arguments.plot = out.parent / f"{out.stem}.png"
    return answer(api.policy_fit, arguments, [arguments.data, arguments.labels, out, arguments.plot])


def _score(arguments: argparse.Namespace) -> int:
    return answer(api.policy_score, arguments, [arguments.head, arguments.data], "csv")


def _conform(arguments: argparse.Namespace) -> int:
    if arguments.command[0] == "--":
        del arguments.command[0]
    return answer(api.policy_conform, arguments, [arguments.head, *map(Path, arguments.command)])

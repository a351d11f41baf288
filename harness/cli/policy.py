"""headcheck policy"""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from headcheck import __version__
from headcheck.cli.common import check_outputs, number
from headcheck.recipes.policy.terminal import conform_lines, fit_lines
from headcheck.support.errors import UsageError
from headcheck.support.examples import add_column_flags, read_texts, typed_texts
from headcheck.support.extras import need
from headcheck.support.files import write_atomic, write_json
from headcheck.support.progress import Progress, StderrProgress
from headcheck.support.reporting.markup import printable

EXAMPLE = """
headcheck policy fit messages.csv --model sentence-transformers/all-MiniLM-L6-v2 --flag spam --out head.json
headcheck policy fit replies.jsonl --labels labels.txt --flag spam --out head.json
headcheck policy score head.json --text "Claim your free prize today"
headcheck policy conform head.json -- ./scorer {head}
"""
_SUMMARIES = {
    "fit": "fit a head on labelled texts or embeddings, and export it",
    "score": "apply a head to texts or embeddings, and print CSV",
    "conform": "does this scorer, in any language, agree with the oracle?",
}
_PROTOCOL = """

COMMAND reads one embedding a line, as a JSON array, until its input ends, and prints a line for each:
  {"probs": [0.25, 0.75], "flagged": true}
In COMMAND, {head} stands for the head's path. With it, other heads of the same shape are tried too."""
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _model_name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the name is empty")
    return text.strip()


def _add_model(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--model", type=_model_name, metavar="NAME", help=text)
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
    add("--threshold", type=number(float, 0, 1), default=0.5, metavar="P", help=text)
    text = "the penalty on the summed log loss (default: in proportion to the embeddings' variance)"
    add("--l2", type=number(float, 1e-12, 1e9), metavar="X", help=text)
    text = "the share of each class to measure on (default: 0.2)"
    add("--held-out", type=number(float, 0.01, 0.9), default=0.2, metavar="SHARE", help=text)
    add("--seed", type=number(int, 0, 2**63), default=0, metavar="N", help="of the split (default: 0)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf (default: HEAD, as .png)")
    add("--no-plot", action="store_true", help="draw nothing")


def _add_score(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("head", type=Path, metavar="HEAD", help="an exported head")
    data = add("data", type=Path, metavar="DATA", help="texts, a .npy array, or /v1/embeddings replies")
    data.required = False  # with nargs="?", an option between HEAD and DATA would be an error
    parser.usage = "%(prog)s [options] HEAD (DATA | --text TEXT)"
    add("--text", action="append", help="score this text; may be repeated")
    _add_model(parser, "refuse a head of any other model than this")
    add_column_flags(parser, labels=False)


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
    add("--timeout", type=number(float, 0.1, 86400), default=60.0, metavar="SECONDS", help=text)
    add("--seed", type=number(int, 0, 2**63), default=0, metavar="N", help="of the probes (default: 0)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", dest="action", metavar="ACTION", required=True)
    for name, add_own in (("fit", _add_fit), ("score", _add_score), ("conform", _add_conform)):
        examples = "".join(f"\n  {line}" for line in EXAMPLE.splitlines() if f"policy {name} " in line)
        action = actions.add_parser(
            name,
            help=_SUMMARIES[name],
            description=_SUMMARIES[name].capitalize(),
            epilog=f"example:{examples}",
            formatter_class=parser.formatter_class,
        )
        add_own(action)
        action.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")


def _fit(arguments: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from headcheck.recipes.policy.fit import Request, fit

    out = arguments.out
    if out.suffix.lower() != ".json":
        raise UsageError(f"{out}: --out needs a name that ends in .json")
    plot = None if arguments.no_plot else arguments.plot or out.with_suffix(".png")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"{plot}: --plot needs a name that ends in one of {', '.join(_PLOT_SUFFIXES)}")
    check_outputs([arguments.data, arguments.labels], out=out, plot=plot, json=arguments.json)
    if plot:
        need("plots", "matplotlib")

    request = Request(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Request)})
    fitted = fit(request, progress)
    from headcheck.impl.heads import export_linear_head

    try:
        export_linear_head(fitted.head, fitted.report["embedding_model"], out, fitted.report["metrics"])
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{out}: cannot be written: {error.strerror}") from None
    if plot:
        from headcheck.recipes.policy.plot import draw

        write_atomic(plot, draw(fitted, plot.suffix.lower()[1:]))
    return {"head": str(out), "plot": plot and str(plot)} | fitted.report


def _score(arguments: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from headcheck.recipes.policy.embeddings import holds_embeddings
    from headcheck.recipes.policy.score import score

    data = arguments.data
    if (data is None) == (arguments.text is None):
        raise UsageError("give either a file to score, or --text")
    check_outputs([arguments.head, data], json=arguments.json)
    if data is None:
        data = typed_texts(arguments.text)
    elif arguments.text_column or not holds_embeddings(data):
        data = read_texts(data, arguments.text_column)
    return score(arguments.head, data, arguments.model, arguments.model_path, progress)


def _conform(arguments: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    from headcheck.recipes.policy.conform import conform

    command = arguments.command[arguments.command[0] == "--" :]
    check_outputs([arguments.head, *map(Path, command)], json=arguments.json)
    return conform(arguments.head, command, arguments.seed, arguments.timeout, progress)


def _show(action: str, report: dict[str, Any]) -> None:
    for note in report["notes"]:
        print(f"note: {printable(note)}", file=sys.stderr)
    if action != "score":
        print(printable("\n".join({"fit": fit_lines, "conform": conform_lines}[action](report))))
        return
    from headcheck.grading.tables import to_csv

    columns = 3 + (report["rows"][0]["text"] is not None)
    table: list[list[Any]] = [["row", f"p({report['classes'][-1]})", "flagged", "text"]]
    table += [[i, row["probs"][-1], row["flagged"], row["text"]] for i, row in enumerate(report["rows"], 1)]
    sys.stdout.write(to_csv(row[:columns] for row in table))


def run(arguments: argparse.Namespace) -> int:
    action, progress = arguments.action, StderrProgress()
    report = {"format": f"headcheck.policy-{action}", "version": 1, "headcheck": __version__, "passed": True}
    report |= {"fit": _fit, "score": _score, "conform": _conform}[action](arguments, progress)
    progress.clear()
    try:
        _show(action, report)
    finally:
        if arguments.json:
            write_json(arguments.json, report)
    return 0 if report["passed"] else 1

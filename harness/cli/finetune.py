"""headcheck finetune"""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from headcheck.cli.common import check_outputs, number
from headcheck.recipes.finetuning import dataset, folders, wording
from headcheck.recipes.finetuning import recipe as recipes
from headcheck.support.errors import UsageError
from headcheck.support.examples import (
    add_column_flags,
    read_examples,
    read_texts,
    split_examples,
    typed_texts,
)
from headcheck.support.extras import need
from headcheck.support.files import write_json
from headcheck.support.progress import Progress, StderrProgress
from headcheck.support.reporting.markup import printable

EXAMPLE = """
headcheck finetune classify --lora r=8 --out sentiment
headcheck finetune classify reviews.csv --freeze tail --out reviews
headcheck finetune predict sentiment "the plot is not dull"
"""
_DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")


def parse_lora(text: str) -> recipes.Lora:
    """An argparse type for `r=8,alpha=16,init=pissa`. A number alone is the rank."""
    given: dict[str, str] = {}
    for part in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text.lower()).strip(", ")):
        key, value = part.split("=", 1) if "=" in part else ("r", part)
        if key not in ("r", "alpha", "init") or key in given:
            raise argparse.ArgumentTypeError(
                f"{part!r}: give r, alpha and init once each, as in r=8,alpha=16"
            )
        given[key] = value
    if (init := given.get("init", "default")) not in ("default", "pissa"):
        raise argparse.ArgumentTypeError(f"init is default or pissa, not {init!r}")
    r = int(number(int, 1, 1024)(given.get("r", str(recipes.Lora.r))))
    return recipes.Lora(r, number(float, 0.001, 65536)(given.get("alpha", str(2 * r))), init)


def _add_classify(parser: argparse.ArgumentParser) -> None:
    text = "texts and labels as CSV, TSV or JSON Lines (default: the generated sentiment set)"
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA", help=text)
    add_column_flags(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("classifier"), metavar="DIR", help="(default: %(default)s)")
    add("--overwrite", action="store_true", help="replace a classifier that is in DIR")
    text = "the share of each class to test on (default: %(default)s)"
    add("--held-out", type=number(float, 0.001, 0.9), default=0.2, metavar="SHARE", help=text)
    add(
        "--min-accuracy",
        type=number(float, 0, 1),
        metavar="SHARE",
        help="exit 1 below this held-out accuracy",
    )

    model = parser.add_argument_group("the model")
    text = "a BERT or a GPT-2, by hub name or folder (default: %(default)s)"
    model.add_argument("--backbone", default=recipes.BACKBONE, metavar="NAME", help=text)
    add = model.add_mutually_exclusive_group().add_argument
    text = "train adapters and the head: r=8,alpha=16,init=pissa (default: r=8, with alpha twice r)"
    add("--lora", type=parse_lora, metavar="r=N", help=text)
    text = "no adapters: train the head, the last blocks too, everything, or more and more"
    add("--freeze", choices=recipes.FREEZES, help=text)
    add = model.add_argument
    add("--blocks", type=number(int, 1, 1024), metavar="N", help="of --freeze tail (default: 1)")
    add("--pool", choices=("cls", "mean", "last"), help="(default: mean for a BERT, last for a GPT-2)")
    text = f"cut texts to this many tokens (default: {recipes.MAX_LENGTH}, or the backbone's limit)"
    add("--max-length", type=number(int, 1, 2**20), metavar="N", help=text)

    training = parser.add_argument_group("the training")
    add = training.add_mutually_exclusive_group().add_argument
    text = f"(default: {recipes.EPOCHS}, and at least {recipes.MIN_STEPS} steps)"
    add("--epochs", type=number(float, 0.001, 10_000), metavar="N", help=text)
    add("--steps", type=number(int, 1, 10**7), metavar="N", help="instead of --epochs")
    add = training.add_argument
    add("--batch-size", type=number(int, 1, 65536), default=32, metavar="N", help="(default: %(default)s)")
    rates = ", ".join(f"{rate:g} for {regime}" for regime, rate in recipes.LEARNING_RATES.items())
    add("--lr", type=number(float, 1e-9, 10), metavar="RATE", help=f"at its peak (default: {rates})")
    text = "of the split, the new weights and the batches (default: 0)"
    add("--seed", type=number(int, 0, 2**63), default=0, metavar="N", help=text)


def _add_predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="what `finetune classify` saved")
    text = f"texts, or the name of one file of them ({', '.join(_DATA_SUFFIXES)})"
    texts = parser.add_argument("texts", nargs="+", default=[], metavar="TEXT", help=text)
    texts.required = False  # with nargs="*", an option between DIR and TEXT would be an error
    parser.usage = "%(prog)s [options] DIR (TEXT ... | --file FILE)"
    parser.add_argument("--file", type=Path, help="a file of texts, whatever its name ends in")
    add_column_flags(parser, labels=False)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary, add in (
        ("classify", "train a text classifier, test it on held-out texts, and save it", _add_classify),
        ("predict", "print the label, its probability and the text, for each new text", _add_predict),
    ):
        examples = "".join(f"\n  {line}" for line in EXAMPLE.splitlines() if f" {name} " in line)
        action = actions.add_parser(
            name,
            help=summary,
            description=summary.capitalize(),
            epilog=f"example:{examples}",
            formatter_class=parser.formatter_class,
        )
        add(action)
        action.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")


def _check_report(report: Path | None, data: Path | None, *models: Path) -> None:
    check_outputs([data, *models, *(model / name for model in models for name in folders.FILES)], json=report)


def _print(lines: Iterable[str], progress: StderrProgress) -> None:
    progress.clear()
    for line in lines:
        print(printable(line), flush=True)


def _recipe(arguments: argparse.Namespace) -> recipes.Recipe:
    if arguments.blocks and arguments.freeze != "tail":
        raise UsageError("--blocks goes with --freeze tail")
    regime = arguments.freeze or "lora"
    same = ("backbone", "pool", "batch_size", "epochs", "steps", "max_length", "seed")
    return recipes.Recipe(
        regime=regime,
        lora=None if arguments.freeze else arguments.lora or recipes.Lora(),
        blocks=arguments.blocks or 1,
        lr=arguments.lr or recipes.LEARNING_RATES[regime],
        **{name: getattr(arguments, name) for name in same},
    )


def _classify(arguments: argparse.Namespace, progress: StderrProgress) -> int:
    recipe = _recipe(arguments)
    folders.check_out(arguments.out, arguments.overwrite)
    _check_report(arguments.json, arguments.data, arguments.out, Path(recipe.backbone))
    if arguments.data:
        examples = read_examples(arguments.data, arguments.text_column, arguments.label_column)
    elif arguments.text_column or arguments.label_column:
        raise UsageError("--text-column and --label-column need a DATA file")
    else:
        examples = dataset.sentiment_examples()
    data = dataset.Dataset(
        examples, *split_examples(examples, examples.keys, arguments.held_out, recipe.seed)
    )
    arch = folders.backbone_arch(recipe.backbone)
    if arch == "gpt" and recipe.pool == "cls":
        raise UsageError("--pool cls: a GPT-2's first position sees only the first token; use last or mean")
    _print(wording.dataset(data), progress)

    progress.stage("Loading the backbone")
    need("finetune", "tokenizers", "transformers")
    from headcheck.properties.learning import BAR
    from headcheck.recipes.finetuning.classify import classify

    report = classify(data, recipe, arch, arguments.out, progress, lambda line: _print([line], progress))
    report["bar"], report["min_accuracy"] = None if arguments.data else BAR, arguments.min_accuracy
    report["passed"] = report["accuracy"] >= (arguments.min_accuracy or 0)
    try:
        _print(wording.result(report), progress)
    finally:
        if arguments.json:
            write_json(arguments.json, report)
    return 0 if report["passed"] else 1


def _file_among(words: list[str]) -> Path | None:
    """A word that ends like a data file is one, unless it has a space and nothing of that name exists."""
    for word in words:
        if word.lower().endswith(_DATA_SUFFIXES) and (" " not in word or os.path.lexists(word)):
            return Path(word)
    return None


def _predict(arguments: argparse.Namespace, progress: StderrProgress) -> int:
    file = arguments.file or _file_among(arguments.texts)
    given = len(arguments.texts) + bool(arguments.file)
    if not given or (file and given > 1):
        raise UsageError("give either the texts to classify, or one file of them")
    if arguments.text_column and not file:
        raise UsageError("--text-column needs a file of texts")
    folders.check_classifier(arguments.folder)
    _check_report(arguments.json, file, arguments.folder)
    texts = read_texts(file, arguments.text_column) if file else typed_texts(arguments.texts)

    need("finetune", "tokenizers")
    from headcheck.recipes.finetuning.saved import predict

    report = predict(arguments.folder, texts, progress if file else Progress())
    if arguments.json:
        write_json(arguments.json, report)
    progress.clear()
    for note in report["notes"]:
        print(f"Note: {printable(note)}", file=sys.stderr)
    for row in report["predictions"]:
        cells = (row["label"], f"{max(row['probabilities']):.4f}", row["text"])
        print(*(printable(" ".join(cell.split())) for cell in cells), sep="\t")
    return 0


def run(arguments: argparse.Namespace) -> int:
    return (_classify if arguments.action == "classify" else _predict)(arguments, StderrProgress())

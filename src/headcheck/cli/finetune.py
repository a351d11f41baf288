"""headcheck finetune"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from headcheck import api
from headcheck.api.recipes import settings
from headcheck.cli.common import add_actions, add_column_flags, answer, number, runs

_DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")


def _number(name: str) -> Callable[[str], float]:
    return number(*settings.FINETUNE[name])


def _lora(text: str) -> str:
    try:
        settings.parse_lora(text)
    except api.UsageError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("--lora: ")) from None
    return text


def _add_classify(parser: argparse.ArgumentParser) -> None:
    text = "texts and labels as CSV, TSV or JSON Lines (default: the generated sentiment set)"
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA", help=text)
    add_column_flags(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("classifier"), metavar="DIR", help="(default: %(default)s)")
    add("--overwrite", action="store_true", help="replace a classifier that is in DIR")
    text = "the share of each class to test on (default: %(default)s)"
    add("--held-out", type=_number("held_out"), default=settings.HELD_OUT, metavar="SHARE", help=text)
    add(
        "--min-accuracy",
        type=_number("min_accuracy"),
        metavar="SHARE",
        help="exit 1 below this held-out accuracy",
    )

    model = parser.add_argument_group("the model")
    text = "a BERT or a GPT-2, by hub name or folder (default: %(default)s)"
    model.add_argument("--backbone", default=settings.BACKBONE, metavar="NAME", help=text)
    add = model.add_mutually_exclusive_group().add_argument
    text = "train adapters and the head: r=8,alpha=16,init=pissa (default: r=8, with alpha twice r)"
    add("--lora", type=_lora, metavar="r=N", help=text)
    text = "no adapters: train the head, the last blocks too, everything, or more and more"
    add("--freeze", choices=settings.FREEZES, help=text)
    add = model.add_argument
    add("--blocks", type=_number("blocks"), metavar="N", help="of --freeze tail (default: 1)")
    add("--pool", choices=settings.POOLS, help="(default: mean for a BERT, last for a GPT-2)")
    text = f"cut texts to this many tokens (default: {settings.MAX_LENGTH}, or the backbone's limit)"
    add("--max-length", type=_number("max_length"), metavar="N", help=text)

    training = parser.add_argument_group("the training")
    add = training.add_mutually_exclusive_group().add_argument
    text = f"(default: {settings.EPOCHS}, and at least {settings.MIN_STEPS} steps)"
    add("--epochs", type=_number("epochs"), metavar="N", help=text)
    add("--steps", type=_number("steps"), metavar="N", help="instead of --epochs")
    add = training.add_argument
    add(
        "--batch-size",
        type=_number("batch_size"),
        default=settings.BATCH_SIZE,
        metavar="N",
        help="(default: %(default)s)",
    )
    rates = ", ".join(f"{rate:g} for {regime}" for regime, rate in settings.LEARNING_RATES.items())
    add("--lr", type=_number("lr"), metavar="RATE", help=f"at its peak (default: {rates})")
    text = "of the split, the new weights and the batches (default: 0)"
    add("--seed", type=_number("seed"), default=0, metavar="N", help=text)
    add(
        "--threads", type=_number("threads"), metavar="N", help="that torch computes on (default: one a core)"
    )
    runs(
        parser,
        _classify,
        "headcheck finetune classify --lora r=8 --out sentiment",
        "headcheck finetune classify reviews.csv --freeze tail --out reviews",
    )


def _add_predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="what `finetune classify` saved")
    text = f"texts, or the name of one file of them ({', '.join(_DATA_SUFFIXES)})"
    texts = parser.add_argument("texts", nargs="+", default=[], metavar="TEXT", help=text)
    texts.required = False  # with nargs="*", an option between DIR and TEXT would be an error
    parser.usage = "%(prog)s [options] DIR (TEXT ... | --file FILE)"
    parser.add_argument("--file", type=Path, help="a file of texts, whatever its name ends in")
    add_column_flags(parser, labels=False)
    runs(parser, _predict, 'headcheck finetune predict sentiment "the plot is not dull"')


def finetune(parser: argparse.ArgumentParser) -> None:
    actions = {
        "classify": ("train a text classifier, test it on held-out texts, and save it", _add_classify),
        "predict": ("print the label, its probability and the text, for each new text", _add_predict),
    }
    add_actions(parser, actions)


def _with_their_files(*models: Path) -> list[Path]:
    return [*models, *(model / name for model in models for name in settings.CLASSIFIER_FILES)]


def _classify(arguments: argparse.Namespace) -> int:
    progress = api.StderrProgress()

    def say(line: str) -> None:
        progress.clear()
        print(api.printable(line), flush=True)

    inputs = [arguments.data, *_with_their_files(arguments.out, Path(arguments.backbone))]
    return answer(api.finetune, arguments, inputs, progress=progress, say=say)


def _names_a_file(word: str) -> bool:
    """A word that ends like a data file is one, unless it has a space and nothing of that name exists."""
    return word.lower().endswith(_DATA_SUFFIXES) and (" " not in word or os.path.lexists(word))


def _predict(arguments: argparse.Namespace) -> int:
    if not arguments.file and (word := next(filter(_names_a_file, arguments.texts), None)):
        arguments.file = Path(word)
        arguments.texts.remove(word)
    return answer(api.predict, arguments, [arguments.file, *_with_their_files(arguments.folder)], "tsv")

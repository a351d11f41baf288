"""Check the inputs of `finetune` and `predict` before torch is imported, and then run them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from headcheck.recipes.finetuning import dataset, folders, view
from headcheck.recipes.finetuning.recipe import Recipe
from headcheck.support.errors import UsageError
from headcheck.support.examples import read_examples, read_texts, split_examples, typed_texts
from headcheck.support.extras import need
from headcheck.support.notes import note
from headcheck.support.progress import Progress


def read_dataset(
    file: Path | None, text_column: str | None, label_column: str | None, held_out: float, seed: int
) -> dataset.Dataset:
    """The examples of a file, or the generated sentiment set, split into two parts."""
    if file:
        examples = read_examples(file, text_column, label_column)
    elif text_column or label_column:
        raise UsageError("--text-column and --label-column need a DATA file")
    else:
        examples = dataset.sentiment_examples()
    return dataset.Dataset(examples, *split_examples(examples, examples.keys, held_out, seed))


def finetune(
    data: dataset.Dataset,
    recipe: Recipe,
    out: Path,
    min_accuracy: float | None,
    threads: int | None,
    progress: Progress,
    say: Callable[[str], object],
) -> view.FinetuneReport:
    """Train, test and save a classifier. `say` is given the lines that come before the training."""
    arch = folders.backbone_arch(recipe.backbone)
    if arch == "gpt" and recipe.pool == "cls":
        raise UsageError("--pool cls: a GPT-2's first position sees only the first token; use last or mean")
    for line in view.dataset(data):
        say(line)

    progress.stage("Loading the backbone")
    # By default a waiting OpenMP thread spins, and on a busy machine starves the thread that it waits for.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    need("finetune", "tokenizers", "transformers")
    from headcheck.properties.learning import BAR
    from headcheck.recipes.finetuning.classify import classify
    from headcheck.recipes.threads import torch_threads

    with torch_threads(threads):
        report = classify(data, recipe, arch, out, progress, say)
    bars = {"bar": BAR if data.examples.name == dataset.SENTIMENT else None, "min_accuracy": min_accuracy}
    return view.FinetuneReport(report | bars | {"passed": report["accuracy"] >= (min_accuracy or 0)})


def predict(
    folder: Path, texts: Sequence[str], file: Path | None, text_column: str | None, progress: Progress
) -> view.PredictionsReport:
    """Classify `texts`, or those of `file`, with a saved classifier."""
    if bool(texts) == bool(file):
        raise UsageError("give either the texts to classify, or one file of them")
    if text_column and not file:
        raise UsageError("--text-column needs a file of texts")
    folders.check_classifier(folder)
    given = read_texts(file, text_column) if file else typed_texts(list(texts))

    need("finetune", "tokenizers")
    from headcheck.recipes.finetuning import saved

    report = saved.predict(folder, given, progress if file else Progress())
    for text in report["notes"]:
        note(text)
    return view.PredictionsReport(report | {"passed": True})

"""The references at work: fine-tune a classifier, fit and check a policy head, compare the tabular heads.

Keywords are named like the command line's flags. `encoding` is the code page of text files that are not
Unicode, and `progress` hears of each stage.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcheck.recipes import settings as settings
from headcheck.support.choices import require_choice, require_numbers
from headcheck.support.decoding import using_encoding
from headcheck.support.errors import UsageError
from headcheck.support.notes import note
from headcheck.support.progress import Progress
from headcheck.support.reporting import heading

if TYPE_CHECKING:
    from headcheck.recipes.comparing.view import CompareReport
    from headcheck.recipes.finetuning.view import FinetuneReport, PredictionsReport
    from headcheck.recipes.policy.view import ConformReport, FitReport, ScoreReport

Place = str | os.PathLike[str]


@contextlib.contextmanager
def _working(encoding: str | None, progress: Progress | None) -> Iterator[Progress]:
    shown = progress or Progress()
    try:
        with using_encoding(encoding):
            yield shown
    finally:
        shown.clear()


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place)


def finetune(
    data: Place | None = None,
    *,
    out: Place = "classifier",
    overwrite: bool = False,
    text_column: str | None = None,
    label_column: str | None = None,
    held_out: float = settings.HELD_OUT,
    min_accuracy: float | None = None,
    backbone: Place = settings.BACKBONE,
    lora: str | int | None = None,
    freeze: str | None = None,
    blocks: int | None = None,
    pool: str | None = None,
    max_length: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int = settings.BATCH_SIZE,
    lr: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
    say: Callable[[str], object] = str,
) -> FinetuneReport:
    """Train a text classifier on a pretrained backbone, test it on held-out texts, and save it in `out`.

    `data` is a table of texts and labels; the default is the generated sentiment set. `lora` is a rank, or
    text such as "r=8,alpha=16,init=pissa". `say` is given what the user should hear before the training.
    """
    require_numbers(settings.FINETUNE, locals())
    require_choice("freeze", freeze, settings.FREEZES)
    require_choice("pool", pool, settings.POOLS)
    from headcheck.recipes.finetuning import folders, recipe, run

    if (lora is not None and freeze) or (epochs and steps):
        raise UsageError("give at most one of --lora and --freeze, and at most one of --epochs and --steps")
    if blocks and freeze != "tail":
        raise UsageError("--blocks goes with --freeze tail")
    adapters = recipe.Lora() if lora is None else recipe.parse_lora(str(lora))
    chosen = recipe.Recipe(
        backbone=os.fspath(backbone),
        regime=freeze or "lora",
        lora=None if freeze else adapters,
        blocks=blocks or 1,
        pool=pool,
        lr=lr or settings.LEARNING_RATES[freeze or "lora"],
        batch_size=batch_size,
        epochs=epochs,
        steps=steps,
        max_length=max_length,
        seed=seed,
    )
    with _working(encoding, progress) as shown:
        folders.check_out(Path(out), overwrite)
        examples = run.read_dataset(_path(data), text_column, label_column, held_out, seed)
        return run.finetune(examples, chosen, Path(out), min_accuracy, threads, shown, say)


def predict(
    folder: Place,
    texts: str | Sequence[str] = (),
    *,
    file: Place | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> PredictionsReport:
    """Classify `texts`, or the texts of `file`, with a classifier that `finetune` saved."""
    from headcheck.recipes.finetuning import run

    with _working(encoding, progress) as shown:
        given = [texts] if isinstance(texts, str) else texts
        return run.predict(Path(folder), given, _path(file), text_column, shown)


def _policy_fields(action: str, fields: dict[str, Any]) -> dict[str, Any]:
    for text in fields["notes"]:
        note(text)
    return heading(f"policy-{action}", **fields)


def _model_name(model: str | None) -> str | None:
    if model is not None and not model.strip():
        raise UsageError("--model: the name is empty")
    return model and model.strip()


def policy_fit(
    data: Place,
    *,
    out: Place,
    flag: str | None = None,
    labels: Place | None = None,
    model: str | None = None,
    model_path: Place | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    threshold: float = 0.5,
    l2: float | None = None,
    held_out: float = settings.HELD_OUT,
    seed: int = 0,
    plot: Place | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> FitReport:
    """Fit a linear head that flags the class `flag`, measure it on held-out rows, and export it to `out`.

    `data` is labelled texts, which `model` embeds, or else embeddings, whose labels are in `labels`.
    """
    require_numbers(settings.POLICY, locals())
    from headcheck.recipes.policy.export import fit_and_export
    from headcheck.recipes.policy.fit import FitRequest
    from headcheck.recipes.policy.view import FitReport

    source = Path(data), _path(labels), _model_name(model), _path(model_path)
    request = FitRequest(*source, flag, text_column, label_column, threshold, l2, held_out, seed)
    with _working(encoding, progress) as shown:
        return FitReport(_policy_fields("fit", fit_and_export(request, Path(out), _path(plot), shown)))


def policy_score(
    head: Place,
    data: Place | None = None,
    *,
    text: str | Sequence[str] | None = None,
    model: str | None = None,
    model_path: Place | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> ScoreReport:
    """Apply an exported head to a file of texts or embeddings, or to `text`."""
    from headcheck.recipes.policy.score import read_input, score
    from headcheck.recipes.policy.view import ScoreReport

    with _working(encoding, progress) as shown:
        given = read_input(_path(data), [text] if isinstance(text, str) else text, text_column)
        fields = score(Path(head), given, _model_name(model), _path(model_path), shown)
        return ScoreReport(_policy_fields("score", fields))


def policy_conform(
    head: Place,
    command: Sequence[str],
    *,
    timeout: float = 60.0,
    seed: int = 0,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> ConformReport:
    """Check a scorer in any language against the oracle. "{head}" in `command` is the head's path."""
    require_numbers(settings.POLICY, locals())
    from headcheck.recipes.policy.conform import conform
    from headcheck.recipes.policy.view import ConformReport

    if isinstance(command, str) or not command:
        raise UsageError('the command is a list of words, such as ["./scorer", "{head}"]')
    with _working(encoding, progress) as shown:
        return ConformReport(_policy_fields("conform", conform(Path(head), command, seed, timeout, shown)))


def compare(
    *,
    seed: int = settings.Protocol.seed,
    seeds: int = settings.Protocol.seeds,
    steps: int = settings.Protocol.steps,
    context: int = settings.Protocol.context,
    classes: int = settings.Protocol.classes,
    buckets: int = settings.Protocol.buckets,
    progress: Progress | None = None,
) -> CompareReport:
    """Train the six tabular heads under one protocol, on `seeds` seeds from `seed` on, and measure them."""
    require_numbers(settings.COMPARE, locals())
    from headcheck.recipes.comparing import run
    from headcheck.recipes.comparing.view import CompareReport

    with _working(None, progress) as shown:
        protocol = settings.Protocol(seed, seeds, steps, context, classes, buckets)
        return CompareReport(run.compare(protocol, shown))

"""Fitting a head with the reference, and measuring it on rows that it has not seen."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headcheck.oracles.arrays import Floats
from headcheck.oracles.policy import unit_rows
from headcheck.recipes.policy.embedder import embed
from headcheck.recipes.policy.embeddings import Embeddings, holds_embeddings, read_embeddings
from headcheck.recipes.policy.head import Head
from headcheck.support.errors import UsageError
from headcheck.support.examples import Examples, read_examples, read_labels, split_examples
from headcheck.support.names import listed
from headcheck.support.progress import Progress

L2_PER_VARIANCE = 0.05
MAX_UNKNOWNS = 4096  # a Newton step costs their cube
FEW = 30  # held-out rows of a class, at which a recall's standard error is up to 0.09


@dataclass(frozen=True)
class FitRequest:
    """The data and the settings of one fit."""

    data: Path
    labels: Path | None
    model: str | None
    model_path: Path | None
    flag: str | None
    text_column: str | None
    label_column: str | None
    threshold: float
    l2: float | None
    held_out: float
    seed: int


@dataclass(frozen=True)
class Fitted:
    """A fitted head, its report, and what the plot needs of the held-out rows."""

    head: Head
    report: dict[str, Any]
    scores: Floats  # of the held-out rows
    positive: NDArray[np.bool_]  # which of them are of the flagged class


def default_l2(unit: Floats) -> float:
    """The penalty to use when none is given.

    In proportion to the rows' variance, as many models crowd all their embeddings into a narrow cone.

    The intercept is free, so this gives the same scores however narrow the cone is.
    """
    return max(L2_PER_VARIANCE * float(unit.var(axis=0).sum()), 1e-8)


def fit_head(unit: Floats, positive: NDArray[np.bool_], classes: list[str], l2: float, cut: float) -> Head:
    """The reference's fit. The best weights lie in the rows' span, so few rows make a small problem."""
    from headcheck.impl.heads import fit_linear_head

    if len(unit) >= unit.shape[1]:
        return fit_linear_head(unit, positive, classes, l2, threshold=cut)
    basis = np.linalg.qr(unit.T).Q  # [dim, n], orthonormal
    head = fit_linear_head(unit @ basis, positive, classes, l2, threshold=cut)
    return head | {"dim": len(basis), "W": head["W"] @ basis.T}


def _flagged_class(examples: Examples, flag: str | None) -> int:
    """The class that --flag names. It is not guessed: a head that flags the wrong one has perfect metrics."""
    counts, names = Counter(examples.labels), examples.classes
    if len(names) != 2:
        found = listed([f"{names[label][:40]!r} ({count})" for label, count in counts.most_common()])
        rarest = counts.most_common()[-1][0]
        place = examples.places[examples.labels.index(rarest)]
        problem = f"the label {names[rarest][:40]!r} is one of {len(names)}, and a policy head has two"
        raise UsageError(f"{examples.name}, {place}: {problem}. There are {found}")
    if flag is None:
        raise UsageError(
            f"{examples.name}: say with --flag which class is flagged: {names[0]!r} or {names[1]!r}"
        )
    if (index := examples.index(flag)) is None:
        raise UsageError(f"--flag {flag!r}: the classes of {examples.name} are {names[0]!r} and {names[1]!r}")
    return index


def _examples(request: FitRequest) -> Examples:
    data = request.data
    if request.labels:
        return read_labels(request.labels, request.label_column)
    if holds_embeddings(data):
        raise UsageError(f"{data}: embeddings need --labels, a file with their labels in the same order")
    examples = read_examples(data, request.text_column, request.label_column)
    if not request.model:
        raise UsageError(f"{data}: texts need --model, such as sentence-transformers/all-MiniLM-L6-v2")
    return examples


def _saved_embeddings(request: FitRequest, count: int) -> Embeddings:
    found = read_embeddings(request.data, request.model)
    if found.model is None:
        raise UsageError(f"{request.data}: it names no model, and the head must record one: give --model")
    if (rows := len(found.rows)) != count:
        hint = "; is the array transposed?" if found.rows.shape[1] == count else ""
        raise UsageError(
            f"{request.data} has {rows} embeddings, but {request.labels} has {count} labels{hint}"
        )
    return found


def _cautions(metrics: dict[str, float], positive: NDArray[np.bool_]) -> list[str]:
    notes = []
    if (fewest := int(min(positive.sum(), (~positive).sum()))) < FEW:
        notes.append(f"One class has only {fewest} held out, so the metrics are rough.")
    if metrics["auc"] < 0.6:
        notes.append("The head is little better than chance. Is each label beside its own example?")
    elif metrics["recall"] < 0.5:
        notes.append("The head misses most of the flagged class. A lower --threshold catches more.")
    return notes


def fit(request: FitRequest, progress: Progress) -> Fitted:
    """Embed or read the examples, fit a head on one part, and measure it on the other."""
    examples = _examples(request)
    flagged = _flagged_class(examples, request.flag)
    if request.labels:
        found = _saved_embeddings(request, len(examples.labels))
        unit = unit_rows(found.rows)
        keys = [hashlib.sha256(row.astype(np.float32)).digest() for row in unit]
        train, held = split_examples(examples, keys, request.held_out, request.seed)
    else:
        train, held = split_examples(examples, examples.keys, request.held_out, request.seed)
        assert request.model
        found = embed(examples, request.model, request.model_path, progress)
        unit = unit_rows(found.rows)
    if min(len(train), unit.shape[1]) > MAX_UNKNOWNS:
        raise UsageError(f"{request.data}: either the training rows or dim must be at most {MAX_UNKNOWNS:,}")

    model, notes = found.model, [*examples.notes, *found.notes]
    train_rows, held_rows = unit[train], unit[held]
    del found, unit  # the fit needs their memory

    progress.stage(f"Fitting on {len(train):,} rows")
    from headcheck.impl.heads import head_metrics, head_probs

    classes = [examples.classes[1 - flagged], examples.classes[flagged]]
    positive = np.array(examples.labels) == flagged
    l2 = request.l2 or default_l2(train_rows)
    try:
        head = fit_head(train_rows, positive[train], classes, l2, request.threshold)
    except ValueError as error:
        raise UsageError(f"{request.data}: no fit with --l2 {l2:g}: {error}") from None
    metrics = head_metrics(head, held_rows, positive[held])
    report = {
        "embedding_model": model,
        "dim": head["dim"],
        "classes": classes,
        "threshold": request.threshold,
        "l2": l2,
        "seed": request.seed,
        "train": np.bincount(positive[train]).tolist(),
        "held_out": np.bincount(positive[held]).tolist(),
        "metrics": metrics,
        "notes": notes + _cautions(metrics, positive[held]),
    }
    return Fitted(head, report, head_probs(head, held_rows)[:, -1], positive[held])

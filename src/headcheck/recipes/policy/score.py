"""Apply a head to texts or embeddings, and refuse embeddings of any model but its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headcheck.recipes.policy.embedder import embed
from headcheck.recipes.policy.embeddings import holds_embeddings, read_embeddings, same_model
from headcheck.recipes.policy.head import read_head
from headcheck.support.errors import UsageError
from headcheck.support.examples import Texts, read_texts, typed_texts
from headcheck.support.progress import Progress

_AT_ONCE = 4096  # rows, since the reference makes several copies of what it is given


def read_input(file: Path | None, texts: Sequence[str] | None, text_column: str | None) -> Path | Texts:
    """The texts to score, or the file itself if it holds embeddings."""
    if file is None and texts:
        return typed_texts(list(texts))
    if file is None or texts is not None:
        raise UsageError("give either a file to score, or --text")
    return file if not text_column and holds_embeddings(file) else read_texts(file, text_column)


def score(
    path: Path, data: Path | Texts, model: str | None, folder: Path | None, progress: Progress
) -> dict[str, Any]:
    """Score `data`: texts, or a file of embeddings. `model` is what the user says embeds them."""
    head = read_head(path)
    own = head["embedding_model"]

    def refuse_another(name: str | None) -> None:
        if name and not same_model(name, own):
            raise UsageError(f"{path}: this head reads embeddings of {own!r}, not of {name!r}")

    refuse_another(model)
    texts: Sequence[str | None]
    if isinstance(data, Path):
        found, origin = read_embeddings(data, model), str(data)
        texts, notes = [None] * len(found.rows), found.notes
    else:
        found, origin = embed(data, own, folder, progress), str(folder or own)
        texts, notes = data.texts, data.notes + found.notes
    refuse_another(found.model)
    if (dim := found.rows.shape[1]) != head["dim"]:
        raise UsageError(f"{origin}: its embeddings have {dim} entries, but {path} reads {head['dim']}")
    if found.model is None:
        notes = [*notes, f"{origin} names no model and was taken to be from {own!r}; --model checks that"]

    from headcheck.impl.heads import head_probs

    batches = (found.rows[start : start + _AT_ONCE] for start in range(0, len(texts), _AT_ONCE))
    scores = [probs for batch in batches for probs in head_probs(head, batch).tolist()]
    rows = [
        {"text": text, "probs": probs, "flagged": probs[-1] >= head["threshold"]}
        for text, probs in zip(texts, scores, strict=True)
    ]
    return {
        "head": str(path),
        "embedding_model": own,
        "classes": head["classes"],
        "threshold": head["threshold"],
        "rows": rows,
        "notes": notes,
    }

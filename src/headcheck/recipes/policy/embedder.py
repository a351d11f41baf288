"""Embeddings of texts, from a sentence-transformers model."""

from pathlib import Path

import numpy as np

from headcheck.recipes.policy.embeddings import Embeddings
from headcheck.support.errors import UsageError
from headcheck.support.examples import Texts
from headcheck.support.extras import need
from headcheck.support.progress import Progress

BATCH = 32


def embed(given: Texts, model: str, folder: Path | None, progress: Progress) -> Embeddings:
    """Embed texts with a sentence-transformers model, or with the copy of it in `folder`."""
    source = str(folder or model)
    if (folder or source.startswith((".", "/"))) and not Path(source).is_dir():
        raise UsageError(f"{source}: no such folder; --model-path says where the model is")
    progress.stage(f"Loading {source}")
    need("policy", "sentence_transformers")
    from sentence_transformers import SentenceTransformer

    from headcheck.support.errors import one_line
    from headcheck.support.hub import no_progress_bars

    try:
        with no_progress_bars():
            encoder = SentenceTransformer(source, trust_remote_code=False)
    except Exception as error:
        advice = "For a model behind an API, give its saved replies in place of the texts"
        raise UsageError(f"{source}: cannot be loaded ({one_line(error)}). {advice}") from None

    # Each text is embedded once, so equal texts get equal rows, and beside others of its length.
    distinct = sorted(dict.fromkeys(given.texts), key=len, reverse=True)
    batches = [distinct[start : start + BATCH] for start in range(0, len(distinct), BATCH)]
    progress.stage(f"Embedding {len(distinct):,} texts", len(batches))
    vectors, cut = dict[str, object](), set[str]()
    tokenizer, limit = getattr(encoder, "tokenizer", None), encoder.max_seq_length
    for batch in batches:
        vectors |= dict(zip(batch, encoder.encode(batch, show_progress_bar=False), strict=True))
        if callable(tokenizer) and isinstance(limit, int):
            tokens = tokenizer(batch, truncation=True, max_length=limit + 1)["input_ids"]
            cut.update(text for text, ids in zip(batch, tokens, strict=True) if len(ids) > limit)
        progress.step()

    rows = np.array([vectors[text] for text in given.texts], dtype=np.float64)
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        raise UsageError(f"{given.name}, {given.places[finite.argmin()]}: {source} gives NaN or infinity")
    notes = []
    if long := [place for place, text in zip(given.places, given.texts, strict=True) if text in cut]:
        count = f"{len(long)} of {len(rows)} texts go on past the model's {limit} tokens"
        notes.append(f"{given.name}: {count}, and the head never sees the rest; the first is {long[0]}")
    if not folder and Path(model).is_dir():  # in full, so that a head means the same model from anywhere
        model = str(Path(model).resolve())
    return Embeddings(rows, model, notes)

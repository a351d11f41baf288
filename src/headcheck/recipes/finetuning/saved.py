"""The classifier directory with its tokenizer: saving it whole, and predicting with it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from headcheck import __version__
from headcheck.impl import files, heads
from headcheck.recipes.finetuning.batches import encode, logits_of
from headcheck.recipes.settings import CLASSIFIER_FILES as FILES
from headcheck.support.errors import UsageError
from headcheck.support.examples import Texts
from headcheck.support.files import read_text
from headcheck.support.progress import Progress

MAX_TOKENIZER_BYTES = 256 * 2**20


def save(
    clf: heads.SequenceClassifier, tokenizer: Tokenizer, arch: str, classes: Sequence[str], out: Path
) -> None:
    """Write all three files or none, so that a new model never stands beside an old tokenizer."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out) as draft:
            heads.save_classifier(clf, draft, arch, "tokenizer.json", classes)
            Path(draft, "tokenizer.json").write_bytes(tokenizer.to_str().encode())
            contents = {name: Path(draft, name).read_bytes() for name in FILES}
        files.write_files(out, contents)
    except (OSError, ValueError) as error:
        raise UsageError(f"{out}: cannot be written: {getattr(error, 'strerror', error)}") from None


def predict(folder: Path, texts: Texts, progress: Progress) -> dict[str, Any]:
    """The report of `headcheck finetune predict`."""
    try:
        clf, config = heads.load_classifier(folder)
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    path = folder / "tokenizer.json"
    stored = read_text(path, MAX_TOKENIZER_BYTES)
    try:
        tokenizer = Tokenizer.from_str(stored)
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"{path}: not a tokenizer: {error}") from None
    sizes, classes = config["tl_backbone"], config["tl_head"]["labels"]
    if max(tokenizer.get_vocab().values(), default=0) >= sizes["vocab"]:
        raise UsageError(f"{path}: it has more tokens than the model's {sizes['vocab']}")
    limit = sizes.get("max_len") or sizes["n_ctx"]
    encoded = encode(tokenizer, texts, min(limit, (tokenizer.truncation or {}).get("max_length", limit)))
    logits = logits_of(clf, encoded.rows, progress, "Predicting")
    if not logits.isfinite().all():
        raise UsageError(f"{folder}: the model's outputs are not finite")
    answers = zip(
        texts.texts, logits.argmax(dim=1).tolist(), logits.double().softmax(1).tolist(), strict=True
    )
    return {
        "format": "headcheck.predictions",
        "version": 1,
        "headcheck": __version__,
        "classes": classes,
        "truncated": encoded.truncated,
        "notes": texts.notes + encoded.notes,
        "predictions": [
            {"text": text, "label": classes[best], "probabilities": each} for text, best, each in answers
        ],
    }

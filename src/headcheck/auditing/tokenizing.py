"""Find and load a model's tokenizer. One that is there and does not load is an error."""

from pathlib import Path
from typing import Any

from torch import nn

from headcheck.auditing.findings import ModelError
from headcheck.auditing.options import Options
from headcheck.auditing.signatures import is_a
from headcheck.support.errors import UsageError
from headcheck.support.extras import need
from headcheck.support.files import read_text
from headcheck.support.hub import HUB_NAME, NoSuchModel, Place

ASK_TO_TRUST = "Read that code, and pass --trust-remote-code to run it"
MAX_BYTES = 256 * 2**20
_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
)


def load_tokenizer(place: Place, options: Options) -> Any:
    """Load the tokenizer of a folder, a hub repository or a tokenizer.json."""
    is_file = Path(place.name).is_file()
    need("audit", "tokenizers" if is_file else "transformers")
    try:
        if is_file:
            from tokenizers import Tokenizer

            return Tokenizer.from_str(read_text(Path(place.name), MAX_BYTES))
        from transformers import AutoTokenizer

        trust = options.trust_remote_code
        tokenizer: Any = AutoTokenizer.from_pretrained(
            place.name, **place.keywords(), trust_remote_code=trust
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # it makes up an empty one from the config
            raise FileNotFoundError("its vocabulary is missing")
        return tokenizer
    except UsageError:
        raise
    except Exception as error:
        # Reading its settings also tells a hub that is out of reach from a tokenizer that is not there.
        own_code = not is_file and "auto_map" in (place.json("tokenizer_config.json") or {})
        advice = (
            ASK_TO_TRUST if own_code and not options.trust_remote_code else "Name another with --tokenizer"
        )
        raise UsageError(f"{place}: the tokenizer cannot be loaded ({ModelError(error)}). {advice}") from None


def stored_tokenizer(place: Place, options: Options) -> Any:
    """The tokenizer beside a model, or above it if that is in a subfolder. None only if there is none."""
    if not Path(place.name).is_dir() and not HUB_NAME.fullmatch(place.name):
        return None
    for where in dict.fromkeys([place, Place(place.name, place.revision)]):
        try:
            if where.has_any(_FILES):
                return load_tokenizer(where, options)
        except NoSuchModel:
            return None
    return None


def own_tokenizer(model: nn.Module, options: Options) -> Any:
    """The tokenizer that a part of the model carries, or the one stored with its backbone."""
    for module in model.modules():
        if hasattr(found := getattr(module, "tokenizer", None), "encode") and not isinstance(found, str):
            return found
    stored = (
        getattr(module, "name_or_path", "") for module in model.modules() if is_a(module, "transformers")
    )
    name = next(filter(None, stored), None)
    return name and stored_tokenizer(Place(str(name)), options)

"""What can be known of a backbone and of a classifier directory before torch is imported."""

import contextlib
import os
from pathlib import Path

from headcheck.recipes.settings import CLASSIFIER_FILES as FILES
from headcheck.support.errors import UsageError
from headcheck.support.files import check_writable
from headcheck.support.hub import HUB_NAME, model_json

_ARCHS = {"bert": "bert", "gpt2": "gpt"}
# Settings that the provided blocks fix, each with the values that mean what the blocks compute.
_FIXED: dict[str, dict[str, tuple[object, ...]]] = {
    "bert": {
        "hidden_act": ("gelu",),
        "layer_norm_eps": (1e-12,),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "type_vocab_size": (2,),
    },
    "gpt": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
}


def backbone_arch(name: str) -> str:
    """A backbone's `tl_arch`, from the config alone, so that another model's weights are never downloaded."""
    if Path(name).is_file():
        raise UsageError(f"{name}: name the backbone's folder, not a file in it")
    if not Path(name).is_dir() and not HUB_NAME.fullmatch(name):
        raise UsageError(f"{name}: no such folder, and not a hub name")
    if (config := model_json(name, "config.json", "finetune")) is None:
        raise UsageError(f"{name}: neither a folder nor a model on the hub gives a config.json")
    if (arch := _ARCHS.get(str(config.get("model_type")))) is None:
        kind = "a classifier directory" if "tl_arch" in config else f"of type {config.get('model_type')!r}"
        raise UsageError(
            f"{name}: this is {kind}; a backbone must be a BERT or a GPT-2 saved by transformers"
        )
    for key, values in _FIXED[arch].items():
        if config.get(key, values[0]) not in values:
            raise UsageError(f"{name}: its {key} is {config[key]!r}, and only {values[0]!r} is supported")
    return arch


def is_classifier(folder: Path) -> bool:
    """Whether the folder holds a classifier that headcheck saved."""
    with contextlib.suppress(UsageError):
        return folder.is_dir() and "tl_format" in (model_json(str(folder), "config.json") or {})
    return False


def check_out(out: Path, overwrite: bool) -> None:
    """Refuse an output folder in which saving would replace anything but a classifier, or one unasked."""
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out}: not a folder, so nothing can be saved in it")
    check_writable(out / FILES[0])
    taken = [name for name in FILES if os.path.lexists(out / name)]
    if taken and not (is_classifier(out) and all((out / name).is_file() for name in taken)):
        raise UsageError(f"{out}: its {taken[0]} is not a saved classifier's; choose another --out")
    if taken and not overwrite:
        raise UsageError(f"{out}: there is a classifier in it; choose another --out, or pass --overwrite")


def check_classifier(folder: Path) -> None:
    """Refuse a folder that lacks a file of a saved classifier."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder; name one that `headcheck finetune classify` saved")
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise UsageError(f"{folder}: not a classifier directory with a tokenizer: it has no {missing[0]}")

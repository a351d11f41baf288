"""What the audit of a run refuses: wrong options and parts, and a model too large to copy."""

from collections.abc import Callable, Mapping
from typing import Any

import psutil
import torch
from torch import nn

from headcheck.auditing.options import Options
from headcheck.auditing.training.portable.copying import modules_of
from headcheck.auditing.training.portable.setups import Setup, first_part
from headcheck.auditing.training.portable.shrinking import later_layers
from headcheck.support.errors import UsageError, one_line

_COUNT = ("a whole number above 0", lambda value: isinstance(value, int) and value > 0)
# The parts of the small form: what each must be, and a test of that.
PARTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "rows": ("a list or a data set", lambda v: hasattr(v, "__getitem__") and not isinstance(v, str | dict)),
    "model": ("a module", lambda value: isinstance(value, nn.Module)),
    "collate": ("a function of a list of rows", callable),
    "tokenizer": ("a tokenizer", lambda value: hasattr(value, "eos_token_id")),
    "optimizer": ("an optimizer", lambda value: hasattr(value, "param_groups")),
    "loop": ("fn(model, optimizer, loader, accumulation)", callable),
    "batch_size": _COUNT,
    "accumulation": _COUNT,
}
HOW_TO_LOAD = ("device", "dtype", "revision", "subfolder", "kind", "pooling", "call", "padding_side")
WHAT_TO_EXPECT = ("expect_pool", "loss", "data", "fresh")
OTHER_MEDIA = ("pixel_values", "input_values", "input_features", "image", "images", "audio", "video")
# Held at once in float32: copies of every module, and vectors the size of the trainable weights.
COPIES, GRADIENTS = 4, 12


def refuse_model_options(name: str, tokenizer: Any, options: Options) -> None:
    """Refuse the options that only the audit of a model has a use for."""
    given = {key: getattr(options, key) for key in (*HOW_TO_LOAD, *WHAT_TO_EXPECT)}
    for key, value in (given | {"tokenizer": tokenizer is not None}).items():
        if value:
            raise UsageError(f"{name}: --{key.replace('_', '-')} is for a model, and this is a training run")


def refuse_wrong_parts(name: str, parts: dict[Any, Any]) -> None:
    """Refuse a small form with no rows, or with a part that is unknown or of the wrong kind."""
    for key, value in ({"rows": None} | parts).items():
        if key not in PARTS:
            raise UsageError(f"{name}: a run has no part {key!r}: its parts are {', '.join(PARTS)}")
        expected, is_right = PARTS[key]
        if (value is not None or key == "rows") and not is_right(value):
            raise UsageError(f"{name}: {key} must be {expected}, not {value!r:.60}")


def refuse_unfit(name: str, setup: Setup) -> None:
    """Refuse a run that has begun, is distributed, or has no rows of text."""
    if setup.data is None:
        raise UsageError(f"{name}: the trainer has no train_dataset")
    if setup.trainer is not None and (setup.trainer.state.global_step or setup.trainer.is_in_train):
        raise UsageError(f"{name}: this trainer has already trained: audit it just before train()")
    if setup.setting("world_size", 1) > 1:
        raise UsageError(f"{name}: audit in one process, without torchrun or accelerate launch")
    try:
        rows = first_part(setup.pool)
        first = rows[0] if len(rows) else None
    except Exception as error:
        raise UsageError(f"{name}: the rows cannot be read ({one_line(error)})") from None
    if first is None:
        raise UsageError(f"{name}: there are no rows to train on")
    if isinstance(first, Mapping) and (key := next((k for k in OTHER_MEDIA if k in first), None)):
        raise UsageError(f"{name}: the rows hold {key}, and only training on text is audited")


def too_large(setup: Setup) -> str | None:
    """Why copies of the run's modules would not fit in the memory that is free, if they would not."""
    modules = modules_of(setup.run).values()
    weights = {id(p): p for module in modules for p in module.parameters()}
    for whole, kept in [pair for module in modules for pair in later_layers(module)] if setup.shrink else []:
        for p in whole[len(kept) :].parameters() if isinstance(whole, nn.ModuleList) else ():
            weights.pop(id(p), None)
    need = sum(4 * p.numel() * (COPIES + GRADIENTS * p.requires_grad) for p in weights.values())
    free = psutil.virtual_memory().available
    if devices := {p.device for p in weights.values() if p.is_cuda}:
        free = min(free, sum(torch.cuda.mem_get_info(device)[0] for device in devices))
    if need <= free:
        return None
    advice = "" if setup.shrink else ": --shrink makes the same run on a small model of its architecture"
    return f"copies of the model need about {need / 2**30:.1f} GiB, and {free / 2**30:.1f} are free{advice}"

"""What the audit refuses: audio, images and ONNX, a run with wrong parts, and a model too large to copy."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import psutil
import torch
from torch import nn

from headcheck.auditing.check import Result
from headcheck.auditing.options import AuditOptions
from headcheck.auditing.standalone.calling import is_a, without_dropout
from headcheck.auditing.standalone.copying import later_layers
from headcheck.auditing.standalone.loading import watching_loads
from headcheck.auditing.subjects.arguments import required
from headcheck.auditing.subjects.run import Run
from headcheck.support.choices import flag
from headcheck.support.errors import HarnessError, UsageError, one_line

_INPUTS = {
    "images": "pixel_values|images?|imgs?|videos?",
    "audio": "input_values|input_features|waveforms?|audio|wavs?",
}
_CONFIG_KEYS = {
    "images": {"pretrained_cfg", "vision_config", "image_size", "num_channels"},
    "audio": {"audio_config", "num_mel_bins", "conv_dim", "sampling_rate"},
}
OTHER_MEDIA = ("pixel_values", "input_values", "input_features", "image", "images", "audio", "video")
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


def _of(medium: str, name: str) -> UsageError:
    return UsageError(f"{name}: this is a model of {medium}, and the audit takes only models of text")


def onnx_refusal(name: str) -> UsageError:
    """The error for an ONNX file, folder or session."""
    return UsageError(f"{name}: this is an ONNX model: name the PyTorch model that it was exported from")


def _refuse_inputs(name: str, inputs: list[str]) -> None:
    for medium, pattern in _INPUTS.items():
        if any(re.fullmatch(pattern, given) for given in inputs):
            raise _of(medium, name)


def refuse_config(name: str, config: dict[str, Any], stored: type | None) -> None:
    """Refuse a checkpoint before its weights are fetched. A language model may also take images."""
    _refuse_inputs(name, [str(getattr(stored, "main_input_name", ""))])
    if stored and hasattr(stored, "generate") and "text_config" in config:
        return
    for medium, keys in _CONFIG_KEYS.items():
        if any(config.get(key) for key in keys):
            raise _of(medium, name)


def refuse_object(name: str, model: Any) -> None:
    """Refuse a model in memory, by its class, its parameters' names or its layers."""
    if is_a(model, "onnx") or is_a(model, "onnxruntime") or type(model).__name__.startswith("ORT"):
        raise onnx_refusal(name)
    if not isinstance(model, nn.Module):
        return
    _refuse_inputs(name, [str(inspect.getattr_static(model, "main_input_name", "")), *required(model)])
    if is_a(model, "transformers", "PreTrainedModel"):
        refuse_config(name, vars(model.config), type(model))
    layers = list(model.modules())
    if not any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers):
        for medium, kinds in (("images", (nn.Conv2d, nn.Conv3d)), ("audio", (nn.Conv1d,))):
            if any(isinstance(layer, kinds) and layer.in_channels <= 3 for layer in layers):
                raise _of(medium, name)


def refuse_torch(device: str | None) -> None:
    """Refuse a device that is not there, and a torch on which our patches have no effect."""
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise UsageError(f"--device {device}: not usable here ({one_line(error)})") from None
    layer, ones = nn.Linear(1, 1), torch.ones(64)
    unsupported = f"torch {torch.__version__} is not supported"
    with without_dropout(), watching_loads() as restored:
        layer.load_state_dict({"bias": ones[:1]}, strict=False)
        if not torch.equal(nn.Dropout()(ones), ones):
            raise HarnessError(f"{unsupported}: torch.nn.functional.dropout cannot be patched")
        if restored != {id(layer.weight): False, id(layer.bias): True}:
            raise HarnessError(f"{unsupported}: torch.nn.Module.load_state_dict cannot be patched")


def refuse_model_options(name: str, options: AuditOptions) -> None:
    """Refuse the options that only the audit of a model has a use for."""
    for one in fields(options):
        if not one.metadata.get("runs") and getattr(options, one.name):
            raise UsageError(f"{name}: {flag(one.name)} is for a model, and this is a training run")


def refuse_wrong_parts(name: str, parts: dict[Any, Any]) -> None:
    """Refuse a small form with no rows, or with a part that is unknown or of the wrong kind."""
    for key, value in ({"rows": None} | parts).items():
        if key not in PARTS:
            raise UsageError(f"{name}: a run has no part {key!r}: its parts are {', '.join(PARTS)}")
        expected, is_right = PARTS[key]
        if (value is not None or key == "rows") and not is_right(value):
            raise UsageError(f"{name}: {key} must be {expected}, not {value!r:.60}")


def refuse_unfit(run: Run) -> None:
    """Refuse a run that has begun, is distributed, or has no rows of text."""
    if run.data is None:
        raise UsageError(f"{run.name}: the trainer has no train_dataset")
    if run.trainer is not None and (run.trainer.state.global_step or run.trainer.is_in_train):
        raise UsageError(f"{run.name}: this trainer has already trained: audit it just before train()")
    if run.setting("world_size", 1) > 1:
        raise UsageError(f"{run.name}: audit in one process, without torchrun or accelerate launch")
    try:
        rows = run.rows
    except Exception as error:
        raise UsageError(f"{run.name}: the rows cannot be read ({one_line(error)})") from None
    if not rows:
        raise UsageError(f"{run.name}: there are no rows to train on")
    if isinstance(rows[0], Mapping) and (key := next((k for k in OTHER_MEDIA if k in rows[0]), None)):
        raise UsageError(f"{run.name}: the rows hold {key}, and only training on text is audited")


def refuse_unstepped(run: Run, results: dict[str, Result]) -> None:
    """A run of which no step could be made has not passed, however good its batches look."""
    stepping = [results.get(name, Result(applies=False)) for name in ("accumulation", "company", "optimizer")]
    reasons = [result.skipped for result in stepping if result.applies]
    if any(finding.fails for result in results.values() for finding in result.findings):
        return
    if run.watched and run.watched.error and not run.watched.trace.was_shortened:
        raise UsageError(f"{run.name}: cannot be watched: {run.watched.error}")
    steps_by_hand = run.watched and run.watched.trace.reached and not run.watched.trace.updates
    if reasons and all(reasons) and not steps_by_hand:
        raise UsageError(f"{run.name}: no step of this run could be checked: {reasons[0]}")


def too_large(modules: list[Any], copies: int, gradients: int = 0, shrink: bool = False) -> str | None:
    """Why so many float32 copies of the weights, and of the trainable ones, would not fit in free memory."""
    weights = {id(p): p for module in modules for p in module.parameters()}
    if shrink:
        for whole, kept in [pair for module in modules for pair in later_layers(module)]:
            if isinstance(whole, nn.ModuleList):
                for p in whole[len(kept) :].parameters():
                    weights.pop(id(p), None)
    need = 4 * copies * sum(p.numel() for p in weights.values())
    need += 4 * gradients * sum(p.numel() for p in weights.values() if p.requires_grad)
    free = psutil.virtual_memory().available
    if devices := {p.device for p in weights.values() if p.is_cuda}:
        free = min(free, sum(torch.cuda.mem_get_info(device)[0] for device in devices))
    if need <= free:
        return None
    return f"copies of the model need about {need / 2**30:.1f} GiB, and {free / 2**30:.1f} are free"

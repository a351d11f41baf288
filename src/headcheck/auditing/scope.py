"""Refuse what the audit is not for: models of audio or images, and ONNX graphs."""

import inspect
import re
from typing import Any

from torch import nn

from headcheck.auditing.signatures import is_a, required
from headcheck.support.errors import UsageError

_INPUTS = {
    "images": "pixel_values|images?|imgs?|videos?",
    "audio": "input_values|input_features|waveforms?|audio|wavs?",
}
_CONFIG_KEYS = {
    "images": {"pretrained_cfg", "vision_config", "image_size", "num_channels"},
    "audio": {"audio_config", "num_mel_bins", "conv_dim", "sampling_rate"},
}


def _of(medium: str, name: str) -> UsageError:
    return UsageError(f"{name}: this is a model of {medium}, and the audit takes only models of text")


def onnx_refusal(name: str) -> UsageError:
    """The error for an ONNX file, folder or session."""
    return UsageError(
        f"{name}: this is an ONNX model, and the audit takes only PyTorch: name the model that it was "
        "exported from"
    )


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
    if any(is_a(model, package) for package in ("onnx", "onnxruntime")) or type(model).__name__.startswith(
        "ORT"
    ):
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

"""Small stand-ins for a model that is too large to copy."""

import contextlib
import copy
import re
import zlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from headcheck.auditing.standalone.containing import quiet_trainers
from headcheck.support.imports import after_import

WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
INNER_WIDTHS = ("intermediate_size", "ffn_dim", "d_ff", "n_inner", "hidden_dim")
DEPTHS = r"(num_(hidden_|decoder_)?|encoder_|decoder_)layers|n_layers?"


def layers_to_keep(config: Any) -> int:
    """Two layers, or as many as it takes to have one of every type."""
    types = list(getattr(config, "layer_types", None) or [])
    return max([2, *(types.index(kind) + 1 for kind in types)])


def cut_depth(config: Any) -> None:
    """Make a config describe only the first layers."""
    depth, keep = getattr(config, "num_hidden_layers", 0), layers_to_keep(config)
    for key, value in list(vars(config).items()):
        if re.fullmatch(DEPTHS, key) and isinstance(value, int):
            vars(config)[key] = min(value, keep)
        elif isinstance(value, list) and len(value) == depth and "layer" in key:
            vars(config)[key] = value[:keep]


def small_config(original: Any) -> Any:
    """The same architecture and vocabulary with few layers, and four narrow attention heads."""
    config = copy.deepcopy(original)
    text = config.get_text_config()
    cut_depth(text)
    fields, heads = vars(text), getattr(text, "num_attention_heads", 0)
    fields.pop("quantization_config", None)
    width = next((key for key in WIDTHS if isinstance(fields.get(key), int)), None)
    if width and heads > 4 and fields[width] % heads == 0:
        fields[width] = fields[width] // heads * 4  # a head keeps its size, which rotary settings depend on
        if groups := fields.get("num_key_value_heads"):
            fields["num_key_value_heads"] = 4 if groups == heads else min(groups, 2)
        text.num_attention_heads = 4
    for key, value in list(fields.items()):
        if key.endswith(INNER_WIDTHS) and isinstance(value, int) and width:
            fields[key] = min(value, fields[width])
    return config


@contextlib.contextmanager
def small_checkpoints() -> Iterator[None]:
    """In here `from_pretrained` reads only the config, and gives a small model with random weights."""

    def small(kind: Any, /, name: Any, *args: Any, config: Any = None, **options: Any) -> Any:
        if not hasattr(config, "to_dict"):
            config = kind.config_class.from_pretrained(config or name, **options)
        config = small_config(config)
        config.name_or_path = str(name)
        with torch.random.fork_rng([]):  # a checkpoint has the same weights at every load
            torch.manual_seed(zlib.crc32(kind.__name__.encode()))
            return kind(config).float().eval()

    def patch(module: Any) -> None:
        stack.enter_context(mock.patch.multiple(module.PreTrainedModel, from_pretrained=classmethod(small)))

    with contextlib.ExitStack() as stack:
        stack.callback(after_import("transformers.modeling_utils", patch))
        yield


@contextlib.contextmanager
def building(shrink: bool) -> Iterator[None]:
    """The context in which the user's file or function builds a run."""
    with quiet_trainers(), small_checkpoints() if shrink else contextlib.nullcontext():
        yield


def later_layers(model: nn.Module) -> Iterator[tuple[Any, Any]]:
    """For a copy with only the first layers: each stack of layers and each config, with what replaces it."""
    for owner in model.modules():
        config = getattr(owner, "config", None)
        for layers in [part for child in owner.children() for part in (child, *child.children())]:
            if isinstance(layers, nn.ModuleList) and len(layers) == getattr(
                config, "num_hidden_layers", None
            ):
                shallow = copy.deepcopy(config)
                cut_depth(shallow)
                yield config, shallow
                yield layers, layers[: layers_to_keep(config)]

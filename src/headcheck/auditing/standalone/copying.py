"""Copies of a model that share nothing which training changes, and small ones of its architecture."""

import contextlib
import copy
import functools
import re
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn

from headcheck.auditing.standalone.calling import head_model
from headcheck.auditing.standalone.containing import quiet_trainers
from headcheck.auditing.standalone.preserving import items_of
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
        depth = getattr(config, "num_hidden_layers", None)
        for layers in [part for child in owner.children() for part in (child, *child.children())]:
            if isinstance(layers, nn.ModuleList) and len(layers) == depth:
                shallow = copy.deepcopy(config)
                cut_depth(shallow)
                yield config, shallow
                yield layers, layers[: layers_to_keep(config)]


def rebound(value: Any, memo: dict[int, Any], depth: int = 0) -> Any:
    """A function that refers to the copies in `memo`. After deepcopy, closures still hold the originals."""
    if isinstance(value, types.MethodType):
        owner = memo.get(id(value.__self__), value.__self__)
        return types.MethodType(rebound(value.__func__, memo, depth), owner)
    if isinstance(value, functools.partial):
        function, *arguments = (rebound(part, memo, depth + 1) for part in (value.func, *value.args))
        bound = functools.partial(function, *arguments, **value.keywords)
        vars(bound).update(vars(value))
        return bound
    if not isinstance(value, types.FunctionType) or not value.__closure__ or depth > 5:
        return memo.get(id(value), value)
    cells = list(value.__closure__)
    for i, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            cells[i] = types.CellType(rebound(cell.cell_contents, memo, depth + 1))
    made = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, tuple(cells))
    made.__kwdefaults__ = value.__kwdefaults__
    vars(made).update(vars(value))
    return made


def copy_module(module: Any, memo: dict[int, Any] | None = None, shrink: bool = False) -> Any:
    """A deep copy in float32 whose patched methods call the copy. `shrink` keeps only the first layers."""
    memo = {} if memo is None else memo
    if shrink:
        for original, replacement in list(later_layers(module)):
            memo.setdefault(id(original), copy.deepcopy(replacement, memo))
    twin = copy.deepcopy(module, memo)
    for part in twin.modules():
        for key, value in list(vars(part).items()):
            if isinstance(value, types.MethodType | types.FunctionType | functools.partial):
                vars(part)[key] = rebound(value, memo)
    attention = getattr(getattr(head_model(twin), "config", None), "_attn_implementation", None)
    for tensor in (*twin.parameters(), *twin.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16) and "flash" not in str(attention):
            tensor.data = tensor.data.float()
    twin.zero_grad()
    return twin


def switch_off_dropout(model: nn.Module) -> None:
    """Set every rate of dropout to 0. Some are modules, and some are numbers in a module or its config."""
    for part in model.modules():
        if "Dropout" in type(part).__name__ and hasattr(part, "p"):
            vars(part)["p"] = 0.0
        for holder in (part, vars(part).get("config")):
            for key, value in list(getattr(holder, "__dict__", {}).items()):
                if isinstance(value, float) and re.search("drop|jitter", key):
                    vars(holder)[key] = 0.0


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    """The BatchNorm layers, by name."""
    kind = nn.modules.batchnorm._BatchNorm
    return {name: part for name, part in model.named_modules() if isinstance(part, kind)}


def move_weights(model: nn.Module, size: float = 0.1) -> None:
    """Move the trainable weights as some training would: new adapters are zero, and DPO starts at ln 2."""
    generator = torch.Generator().manual_seed(1)
    for p in model.parameters():
        if p.requires_grad and p.numel():
            spread = float(p.detach().float().std(correction=0)) or 0.2
            p.data = p.data + size * spread * torch.randn(p.shape, generator=generator).to(p)


def jitter(model: nn.Module) -> nn.Module:
    """Move each weight by about its last place. What that changes is the noise of a copy."""
    for p in model.parameters():
        if p.is_floating_point():
            p.data *= 1 + torch.finfo(p.dtype).eps * torch.randn_like(p)
    return model


def adapter_names(model: nn.Module) -> list[str]:
    """The names of the adapters' parameters."""
    kinds = r"lora|ia3|adapter|prompt_encoder|lo(ha|kr)_|hada_|oft_|vera_|fourierft_|hra_|ln_tuning"
    names = [name for name, _ in model.named_parameters() if re.search(kinds, name, re.I)]
    return [name for name in names if not re.search(r"base_layer|(^|\.)base\.(weight|bias)$", name)]


def modules_of(parts: Mapping[str, Any]) -> dict[str, nn.Module]:
    """The modules among a run's parts, by name: the model, a reference, a loss."""
    found: dict[str, nn.Module] = {}
    for key, value in sorted(parts.items(), key=lambda item: item[0] != "model"):
        candidates = items_of(value) if isinstance(value, dict | list) else [value]
        for part in candidates:
            if isinstance(part, nn.Module) and not any(part is other for other in found.values()):
                found[key if key not in found else f"{key}[{len(found)}]"] = part
    return found


def trainable_weights(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that a run's model and loss train, by name."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for owner, module in modules_of(parts).items():
        for name, p in module.named_parameters():
            if p.requires_grad and owner.startswith(("model", "loss")):
                found.setdefault(id(p), (name if owner == "model" else f"{owner}.{name}", p))
    return dict(found.values())

"""Copies of a model that share nothing which training changes."""

import contextlib
import copy
import functools
import re
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from headcheck.auditing.standalone.calling import head_model
from headcheck.auditing.standalone.preserving import items_of
from headcheck.auditing.standalone.shrinking import later_layers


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
    return {
        name: part
        for name, part in model.named_modules()
        if isinstance(part, nn.modules.batchnorm._BatchNorm)
    }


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

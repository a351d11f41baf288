"""Measurements of what is saved, loaded and merged."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from headcheck.auditing.portable.calling import Batch, Call, Pair, outputs
from headcheck.auditing.portable.loading import dtype_keyword

MERGES = ("merge_and_unload", "merge_adapter", "merge_adapters", "merge_lora", "merge_weights", "merge")


def two_loads(model: Any, call: Call, batch: Batch, load: Callable[[int], Any]) -> Pair:
    """The outputs of the model loaded under another seed, and its own."""
    return torch.cat(outputs(load(1).eval(), call, batch)), torch.cat(outputs(model, call, batch))


def absent_from_checkpoint(model: Any, call: Call, names: list[str]) -> Pair:
    """Those of the named weights that the checkpoint did not have; there should be none."""
    return [name for name in names if name in model.absent_weights], []


def reloaded_adapter(model: Any, folder: str, base: Any) -> Any:
    """Save an adapter, and load it onto `base`, or else onto a fresh load of its base."""
    import peft

    model.save_pretrained(folder)
    name = model.active_adapter
    if base is None:
        old = model.get_base_model()
        options = {
            "config": copy.deepcopy(old.config),
            dtype_keyword(): old.dtype,
            "ignore_mismatched_sizes": True,
        }
        base = type(old).from_pretrained(old.name_or_path, **options)
    return peft.PeftModel.from_pretrained(base, Path(folder, "" if name == "default" else name), name)


def reloaded(model: Any, folder: str, how: str, load: Callable[[int], Any] | None) -> Any:
    """A new model, from what this one saves in `folder`."""
    if how == "sentence-transformers":
        model.save(folder, create_model_card=False)
        options = {
            "trust_remote_code": getattr(model, "trust_remote_code", False),
            "device": str(model.device),
        }
        return type(model)(folder, model_kwargs={dtype_keyword(): next(model.parameters()).dtype}, **options)
    if how == "save_pretrained":
        model.save_pretrained(folder)
        options = {}
        if attention := getattr(getattr(model, "config", None), "_attn_implementation", None):
            options = {"attn_implementation": attention} if hasattr(model, "base_model_prefix") else {}
        return type(model).from_pretrained(folder, **options)
    torch.save(model.state_dict(), Path(folder, "weights.pt"))
    new = load(1) if load else copy.deepcopy(model)
    for p in [] if load else new.parameters():
        if p.requires_grad:
            p.data.normal_(std=0.02)  # as a new instance's would be
    new.load_state_dict(torch.load(Path(folder, "weights.pt"), mmap=True, weights_only=True), strict=False)
    return new


def saved_and_loaded(
    model: Any, call: Call, batch: Batch, how: str, load: Callable[[int], Any] | None = None
) -> Pair:
    """The outputs after saving and loading, and before. An adapter's weights first move, as in training."""
    torch.manual_seed(1)
    base = None
    if how == "adapter" and not getattr(model.get_base_model(), "name_or_path", ""):
        base = copy.deepcopy(model)  # it was never stored, so take it as it is now
        base = base.unload() if hasattr(base, "unload") else base.get_base_model()
    moved = [(p, p.data) for p in model.parameters() if p.requires_grad and how == "adapter"]
    try:
        for p, old in moved:
            p.data = old + 0.02 * torch.randn_like(old)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            new = (
                reloaded_adapter(model, folder, base)
                if how == "adapter"
                else reloaded(model, folder, how, load)
            )
            own = dict([*model.named_parameters(), *model.named_buffers()])
            for name, tensor in [*new.named_parameters(), *new.named_buffers()]:
                tensor.data = tensor.data.to(own.get(name, tensor))
            return torch.cat(outputs(new.eval(), call, batch)), torch.cat(outputs(model, call, batch))
    finally:
        for p, old in moved:
            p.data = old


def merger(module: Any) -> Any:
    """The module's method for merging adapters, if it has one."""
    return next((getattr(module, name) for name in MERGES if callable(getattr(module, name, None))), None)


def merged(model: Any) -> Any:
    """The model with its adapters folded in, by whatever method it or its layers have for that."""
    if merge := merger(model):
        result = merge()
        return result if isinstance(result, torch.nn.Module) else model
    for name, module in model.named_children():
        new = module.folded(module.scale) if hasattr(module, "folded") else merged(module)
        model.add_module(name, new)
    return model


def merged_and_not(model: Any, call: Call, batch: Batch, adapters: list[str]) -> Pair:
    """The outputs of a copy after merging, and before. Adapters that are still zero first get some weight."""
    torch.manual_seed(1)
    twin = copy.deepcopy(model)
    for p in map(twin.get_parameter, adapters):
        if not p.any():
            p.data.normal_(std=0.02)
    before = torch.cat(outputs(twin, call, batch))
    with torch.no_grad():
        return torch.cat(outputs(merged(twin).eval(), call, batch)), before

"""Copies of a model and of a trainer that share nothing which training changes."""

import collections
import contextlib
import copy
import functools
import re
import types
from typing import Any

import torch
from torch import nn

from headcheck.auditing.training.portable.results import NotRun
from headcheck.auditing.training.portable.setups import Setup, head_model, select
from headcheck.auditing.training.portable.shrinking import later_layers

PLAIN_SETTINGS = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "evaluation_strategy": "no",
    "logging_strategy": "no",
    "logging_first_step": False,
    "logging_nan_inf_filter": False,
    "log_completions": False,
    "eval_on_start": False,
    "report_to": [],
    "push_to_hub": False,
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "save_total_limit": None,
    "auto_find_batch_size": False,
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
    "dataloader_pin_memory": False,
    "max_steps": -1,
    "num_train_epochs": 1,
}


def rebound(value: Any, memo: dict[int, Any], depth: int = 0) -> Any:
    """A function that refers to the copies in `memo`. After deepcopy, closures still hold the originals."""
    if isinstance(value, types.MethodType):
        return types.MethodType(
            rebound(value.__func__, memo, depth), memo.get(id(value.__self__), value.__self__)
        )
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
    made = types.FunctionType(
        value.__code__, value.__globals__, value.__name__, value.__defaults__, tuple(cells)
    )
    made.__kwdefaults__ = value.__kwdefaults__
    vars(made).update(vars(value))
    return made


def copy_module(module: Any, memo: dict[int, Any] | None = None, shrink: bool = False) -> Any:
    """A deep copy in float32 whose patched methods call the copy. `shrink` keeps only the first layers."""
    memo = {} if memo is None else memo
    for original, replacement in list(later_layers(module)) if shrink else ():
        memo.setdefault(id(original), copy.deepcopy(replacement, memo))
    twin = copy.deepcopy(module, memo)
    for part in twin.modules():
        for key, value in list(vars(part).items()):
            if isinstance(value, types.MethodType | types.FunctionType | functools.partial):
                vars(part)[key] = rebound(value, memo)
    attention = getattr(getattr(head_model(twin), "config", None), "_attn_implementation", None)
    for tensor in () if "flash" in str(attention) else (*twin.parameters(), *twin.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    for p in twin.parameters():
        p.grad = None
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


def move_weights(model: nn.Module, size: float = 0.1) -> None:
    """Move the trainable weights as some training would: new adapters are zero, and DPO starts at ln 2."""
    generator = torch.Generator().manual_seed(1)
    for p in model.parameters():
        if p.requires_grad and p.numel():
            spread = float(p.detach().float().std(correction=0)) or 0.2
            p.data += size * spread * torch.randn(p.shape, generator=generator).to(p)


def modules_of(run: Any) -> dict[str, nn.Module]:
    """The modules that a trainer or the small form holds, by attribute: the model, a reference, a loss."""
    found: dict[str, nn.Module] = {}
    for key, value in sorted(
        (run if isinstance(run, dict) else vars(run)).items(), key=lambda item: item[0] != "model"
    ):
        for part in (
            value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        ):
            if isinstance(part, nn.Module) and not any(part is other for other in found.values()):
                found[key if key not in found else f"{key}[{len(found)}]"] = part
    return found


def trainable_weights(run: Any) -> dict[str, Any]:
    """The weights that a run's model and loss train, by name."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for owner, module in modules_of(run).items():
        for name, p in module.named_parameters() if owner.startswith(("model", "loss")) else ():
            if p.requires_grad:
                found.setdefault(id(p), (name if owner == "model" else f"{owner}.{name}", p))
    return dict(found.values())


def copy_parts(setup: Setup, parts: dict[str, Any], memo: dict[int, Any], weights: bool) -> dict[str, Any]:
    """Copies of the modules, collator, optimizer and containers among a run's parts. The rest is shared."""
    shared = (
        setup.tokenizer,
        setup.data,
        *(parts.get(key) for key in ("processing_class", "eval_dataset", "accelerator")),
    )
    memo.update({id(part): part for part in shared})
    for module in modules_of(parts).values():
        memo[id(module)] = copy_module(module, memo, setup.shrink) if weights else module
    copies = dict(parts)
    for key, value in parts.items():
        if key in ("optimizer", "lr_scheduler"):
            copies[key] = copy.deepcopy(value, memo) if weights else None
        elif value is setup.collator or isinstance(
            value, dict | list | set | collections.deque | torch.Tensor
        ):
            with contextlib.suppress(TypeError):  # it holds a lock or a connection, and no weights
                copies[key] = rebound(copy.deepcopy(value, memo), memo)
        else:
            copies[key] = rebound(value, memo)
    return copies


def copy_trainer(setup: Setup, rows: list[int], folder: str, weights: bool = True, **changes: Any) -> Any:
    """A trainer like the user's on these rows, with no callbacks and no mixed precision."""
    from transformers.trainer_callback import (
        CallbackHandler,
        DefaultFlowCallback,
        TrainerControl,
        TrainerState,
    )

    if weights and any(setup.setting(name) for name in ("deepspeed", "fsdp")):
        raise NotRun("a copy cannot be trained under DeepSpeed or FSDP: build the trainer without them")
    trainer, settings = copy.copy(setup.trainer), copy.copy(setup.trainer.args)
    memo = {id(setup.trainer): trainer, id(setup.trainer.args): settings}
    vars(trainer).update(copy_parts(setup, vars(setup.trainer), memo, weights))
    for key, value in (PLAIN_SETTINGS | {"output_dir": folder} | changes).items():
        if hasattr(settings, key):
            setattr(settings, key, value)
    settings.accelerator_config = copy.deepcopy(settings.accelerator_config)
    settings.accelerator_config.split_batches = False
    (settings.accelerator_config.gradient_accumulation_kwargs or {}).pop("num_steps", None)
    settings._n_gpu = min(settings._n_gpu, 1)
    trainer.train_dataset, trainer.model_wrapped, trainer.model_init = (
        select(setup.pool, rows),
        trainer.model,
        None,
    )
    trainer.control = TrainerControl()
    trainer.state = TrainerState(stateful_callbacks=[trainer.control])
    handler: Any = CallbackHandler
    trainer.callback_handler = handler([DefaultFlowCallback], trainer.model, None, None, None)
    trainer._train_batch_size = settings.train_batch_size
    trainer.create_accelerator_and_postprocess()
    trainer.accelerator.native_amp, trainer.accelerator.scaler = False, None
    return trainer

"""Measurements of what trains."""

import traceback
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headcheck.auditing.portable.calling import Batch, Call, Pair, loss_in, output_of, result_of


def checksum(tensor: Tensor) -> int:
    """A CRC of the tensor's bytes."""
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


class Fates(NamedTuple):
    """The names of parameters, by what became of them in one step."""

    changed: list[str]
    no_gradient: list[str]
    zero_gradient: list[str]
    not_finite: list[str]


def one_step(model: Any, call: Call, batch: Batch, seed: int = 0) -> Fates:
    """Take one step of SGD in training mode, and undo it."""
    named = dict(model.named_parameters())
    before = {name: checksum(p) for name, p in named.items()}
    old: list[tuple[Tensor, Any, Tensor]] = [(buffer, ..., buffer.clone()) for buffer in model.buffers()]
    fates = Fates([], [], [], [])
    try:
        model.train()
        torch.manual_seed(seed)
        with torch.enable_grad():
            if {"labels", "starts", "targets"} & set(batch):
                loss = loss_in(result_of(model, call, batch, "loss"))
            else:  # any function of the output will do
                out = output_of(model, call, batch)
                loss = (out.float() * torch.randn(out.shape).to(out.device)).mean()
            if loss.requires_grad:
                loss.mean().backward()
        for name, p in named.items():
            grad, p.grad = p.grad, None  # each gradient gives way to a backup, so memory does not grow
            if not p.requires_grad or not p.numel():
                continue
            grad = None if grad is None else grad.to_dense()
            size = 0.0 if grad is None else max(float(grad.max()), -float(grad.min()))
            if grad is None or not 0 < size < float("inf"):
                fate = (
                    fates.no_gradient if grad is None else fates.not_finite if size else fates.zero_gradient
                )
                fate.append(name)
                continue
            rows = grad.any(dim=1) if grad.ndim == 2 else ...  # few rows of an embedding table move
            old.append((p, rows, p.data[rows].clone()))
            twin = nn.Parameter(p.data)
            twin.grad = grad.div_(size)
            # A rate that shows in any dtype: the largest move is a twentieth of the largest weight.
            torch.optim.SGD([twin], lr=max(float(p.data.max()), -float(p.data.min()), 0.1) / 20).step()
        fates.changed.extend(name for name, p in named.items() if checksum(p) != before[name])
    finally:
        for tensor, rows, was in reversed(old):
            tensor.data[rows] = was
        model.zero_grad(set_to_none=True)
        model.eval()
    return fates


def left_unchanged(model: Any, call: Call, batch: Batch, names: list[str]) -> Pair:
    """Those of the named parameters that a step of SGD leaves as they were; there should be none."""
    changed = one_step(model, call, batch).changed
    return [name for name in names if name not in changed], []


def frozen_but_changed(model: Any, call: Call, batch: Batch) -> Pair:
    """The frozen parameters that a step of SGD changes; there should be none."""
    return [n for n in one_step(model, call, batch).changed if not model.get_parameter(n).requires_grad], []


def unregistered(model: Any, call: Call, batch: Batch) -> Pair:
    """Trainable layers that run, though `model.parameters()` does not list them; there should be none."""
    known, found = set(map(id, model.parameters())), []

    def note(module: nn.Module, _inputs: Any) -> None:
        own = [p for p in module.parameters(recurse=False) if isinstance(p, nn.Parameter)]
        if any(p.requires_grad and id(p) not in known for p in own):
            found.append(f"{type(module).__name__}({module.extra_repr()})")

    with nn.modules.module.register_module_forward_pre_hook(note), torch.no_grad():
        result_of(model, call, batch)
    return sorted(set(found)), []


def optimizers_in(value: Any) -> list[Any]:
    """The optimizers in what Lightning's `configure_optimizers` may return."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [optimizer for part in parts for optimizer in optimizers_in(part)]
    return [value] if isinstance(value, torch.optim.Optimizer) else []


def not_optimized(model: Any, call: Call, names: list[str]) -> Pair:
    """Those of the named parameters that `configure_optimizers` leaves out; there should be none."""
    try:
        optimizers = optimizers_in(model.configure_optimizers())
    except Exception as error:  # a schedule often needs the trainer, once the optimizer has been made
        made = [
            value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()
        ]
        if not (optimizers := [value for value in made if isinstance(value, torch.optim.Optimizer)]):
            raise
    held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    return [name for name in names if id(model.get_parameter(name)) not in held], []

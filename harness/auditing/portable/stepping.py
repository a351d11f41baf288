"""Measurements of what trains."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from headcheck.auditing.portable.calling import Batch, Call, Pair, forward


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def one_step(model: Any, call: Call, batch: Batch, seed: int = 0) -> dict[str, list[str]]:
    """One step of SGD in training mode, undone afterwards. Lists the parameters by what became of them."""
    named = dict(model.named_parameters())
    before = {name: checksum(p) for name, p in named.items()}
    old: list[tuple[Tensor, Any, Tensor]] = [(buffer, ..., buffer.clone()) for buffer in model.buffers()]
    fates: dict[str, list[str]] = {"no gradient": [], "zero gradient": [], "not finite": []}
    try:
        model.train()
        torch.manual_seed(seed)
        with torch.enable_grad():
            out, loss = forward(model, call, batch)
            if loss is None or "labels" not in batch:  # any function of the output will do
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
                fates["no gradient" if grad is None else "not finite" if size else "zero gradient"].append(
                    name
                )
                continue
            rows = grad.any(dim=1) if grad.ndim == 2 else ...  # few rows of an embedding table move
            old.append((p, rows, p.data[rows].clone()))
            twin = nn.Parameter(p.data)
            twin.grad = grad.div_(size)
            # A rate that shows in any dtype: the largest move is a twentieth of the largest weight.
            torch.optim.SGD([twin], lr=max(float(p.data.max()), -float(p.data.min()), 0.1) / 20).step()
        fates["changed"] = [name for name, p in named.items() if checksum(p) != before[name]]
    finally:
        for tensor, rows, was in reversed(old):
            tensor.data[rows] = was
        model.zero_grad(set_to_none=True)
        model.eval()
    return fates


def left_unchanged(model: Any, call: Call, batch: Batch, names: list[str]) -> Pair:
    """Those of the named parameters that a step of SGD leaves as they were; there should be none."""
    changed = one_step(model, call, batch)["changed"]
    return [name for name in names if name not in changed], []


def frozen_but_changed(model: Any, call: Call, batch: Batch) -> Pair:
    """The frozen parameters that a step of SGD changes; there should be none."""
    return [
        n for n in one_step(model, call, batch)["changed"] if not model.get_parameter(n).requires_grad
    ], []


def unregistered(model: Any, call: Call, batch: Batch) -> Pair:
    """Trainable layers that run, though `model.parameters()` does not list them; there should be none."""
    known, found = set(map(id, model.parameters())), []

    def note(module: nn.Module, _inputs: Any) -> None:
        own = [p for p in module.parameters(recurse=False) if isinstance(p, nn.Parameter)]
        if any(p.requires_grad and id(p) not in known for p in own):
            found.append(f"{type(module).__name__}({module.extra_repr()})")

    with nn.modules.module.register_module_forward_pre_hook(note), torch.no_grad():
        forward(model, call, batch)
    return sorted(set(found)), []

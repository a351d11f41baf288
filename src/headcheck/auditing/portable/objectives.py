"""Measurements of a model's own loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headcheck.auditing.portable.calling import Batch, Call, Pair, batch_first, loss_in, result_of, tensors_in


def loss_of(model: Any, call: Call, batch: Batch) -> Tensor:
    """The model's loss, as one float64 number."""
    with torch.no_grad():
        loss: Tensor = loss_in(result_of(model, call, batch, "loss"))
    return loss.cpu().double().mean()


def loss_and_parts(model: Any, call: Call, batch: Batch, parts: list[Batch], weights: list[int]) -> Pair:
    """The loss of a batch, and the weighted mean of the losses of its parts."""
    total = sum(weight * loss_of(model, call, part) for part, weight in zip(parts, weights, strict=True))
    return loss_of(model, call, batch), total / sum(weights)


def two_losses(model: Any, call: Call, batch: Batch, other: Batch) -> Pair:
    """The losses of two batches."""
    return loss_of(model, call, other), loss_of(model, call, batch)


def losses_in_order(model: Any, call: Call, batch: Batch, other: Batch) -> Pair:
    """The loss of `batch`, and the lesser of that and the loss of `other`, which should be the higher."""
    loss = loss_of(model, call, batch)
    return loss, torch.minimum(loss, loss_of(model, call, other))


class Activations(TorchFunctionMode):
    """Records the input and the result of each softmax and sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in ("softmax", "sigmoid"):
            self.seen.append((args[0], result))
        return result


def output_and_logits(model: Any, call: Call, batch: Batch) -> tuple[Tensor, Tensor]:
    """The output in float64, and the same before its softmax or sigmoid, if it ends in one.

    Outputs for the start and the end of a span are stacked as `[B, T, 2]`.
    """
    with torch.no_grad(), Activations() as activations:
        found = tensors_in(result_of(model, call, batch, "loss" if "targets" in batch else "forward"))
    outs, logits = [], []
    for out in (found[name] for name in call.get("span_outputs") or [call["output"]]):
        before = (x for x, y in activations.seen if torch.equal(y.flatten().to(out), out.flatten()))
        outs.append(batch_first(out, call, len(batch["ids"])).cpu().double())
        logits.append(
            batch_first(next(before, out).reshape(out.shape), call, len(batch["ids"])).cpu().double()
        )
    if len(outs) == 1:
        return outs[0], logits[0]
    return torch.stack(outs, 2).flatten(2), torch.stack(logits, 2).flatten(2)


def loss_and_formula(model: Any, call: Call, batch: Batch, formula: str) -> Pair:
    """The model's loss, and what the formula gives for its output."""
    out, z = output_and_logits(model, call, batch)
    y = torch.tensor(batch.get("labels") or batch.get("targets") or batch["ids"])
    if formula == "span":
        expected = F.cross_entropy(z, torch.tensor([batch["starts"], batch["ends"]]).T)
    elif formula == "next-token":
        expected = F.cross_entropy(z[:, -y.shape[1] : -1].flatten(0, 1), y[:, 1:].flatten())
    elif formula == "cross-entropy":
        z = z[:, -y.shape[1] :] if y.ndim == 2 else z
        expected = F.cross_entropy(z.reshape(y.numel(), -1), y.flatten())
    elif formula == "binary cross-entropy":
        expected = F.binary_cross_entropy_with_logits(z.flatten(), y.flatten().double())
    else:
        expected = F.mse_loss(out.flatten(), y.flatten().double())
    return loss_of(model, call, batch), expected

"""The measurements of a model that several topics share."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headcheck.auditing.standalone.calling import (
    Batch,
    Call,
    Pair,
    all_outputs,
    alone,
    batch_first,
    changing,
    loss_in,
    output_of,
    outputs,
    result_of,
    tensors_in,
)


def together_and_alone(model: Any, call: Call, batch: Batch) -> Pair:
    """The rows' outputs in the batch, and each row's by itself without padding."""
    singles = [outputs(model, call, alone(batch, row))[0] for row in range(len(batch["mask"]))]
    return all_outputs(model, call, batch), torch.cat(singles)


def two_batches(model: Any, call: Call, batch: Batch, other: Batch) -> Pair:
    """The outputs for two inputs."""
    return all_outputs(model, call, other), all_outputs(model, call, batch)


def twice(model: Any, call: Call, batch: Batch) -> Pair:
    """The outputs of two runs on one input."""
    return two_batches(model, call, batch, batch)


def not_finite(model: Any, call: Call, batch: Batch) -> Pair:
    """The outputs, and the same with zeros for NaN and infinity."""
    out = all_outputs(model, call, batch)
    return out, out.nan_to_num(0.0, 0.0, 0.0)


def with_states(model: Any, call: Call, batch: Batch, h: Tensor) -> Tensor:
    """The output when the backbone's last hidden states are `h`."""
    with changing(model.get_submodule(call["site"]), lambda _: h):
        return all_outputs(model, call, batch)


def random_states(call: Call, length: int, seed: int = 0) -> Tensor:
    """Hidden states `[1, length, d]` of the size that the head is used to."""
    generator = torch.Generator().manual_seed(seed)
    states: Tensor = torch.randn(1, length, call["width"], generator=generator) * call["spread"]
    return states


def equal_states(model: Any, call: Call, batch: Batch, other: Batch, size: float) -> Pair:
    """The outputs for two lengths when every position holds one vector, so that both have the same mean."""
    vector = random_states(call, 1).sign() * size
    long, short = (with_states(model, call, b, vector.repeat(1, len(b["ids"][0]), 1)) for b in (batch, other))
    return long, short


def before_the_change(
    model: Any, call: Call, batch: Batch, other: Batch, keep: int, training: bool = False
) -> Pair:
    """The outputs at the first `keep` positions, for two inputs that differ only after them."""
    buffers, results = [(buffer, buffer.clone()) for buffer in model.buffers() if training], []
    try:
        for given in (other, batch):
            torch.manual_seed(0)
            results.append(output_of(model.train(training), call, given))
    finally:
        model.eval()
        for buffer, was in buffers:
            buffer.data = was
    got, expected = results
    start = got.shape[1] - len(batch["mask"][0]) if call.get("token_axis") is not None else 0
    real = torch.tensor(batch["mask"])[:, :keep].bool() if call.get("token_axis") is not None else ...
    got, expected = (out[:, max(0, start) :][:, :keep].detach().cpu()[real] for out in (got, expected))
    return got, expected


def loss_of(model: Any, call: Call, batch: Batch) -> Tensor:
    """The model's loss, as one float64 number."""
    with torch.no_grad():
        loss: Tensor = loss_in(result_of(model, call, batch, "loss"))
    return loss.cpu().double().mean()


def two_losses(model: Any, call: Call, batch: Batch, other: Batch) -> Pair:
    """The losses of two batches."""
    return loss_of(model, call, other), loss_of(model, call, batch)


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
    outs, logits, rows = [], [], len(batch["ids"])
    for out in (found[name] for name in call.get("span_outputs") or [call["output"]]):
        before = (x for x, y in activations.seen if torch.equal(y.flatten().to(out), out.flatten()))
        outs.append(batch_first(out, call, rows).cpu().double())
        logits.append(batch_first(next(before, out).reshape(out.shape), call, rows).cpu().double())
    if len(outs) == 1:
        return outs[0], logits[0]
    return torch.stack(outs, 2).flatten(2), torch.stack(logits, 2).flatten(2)

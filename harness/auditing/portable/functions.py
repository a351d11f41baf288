"""Measurements of plain functions: pooling, and the loss of pairs of rewards."""

from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.portable.calling import Call, Pair, unpack


def pooled(model: Any, call: Call, h: Any, mask: Any, dtype: str) -> Tensor:
    """The function's result for copies of `h` `[B, T, d]` and `mask` `[B, T]`, as float64 `[B, -1]`."""
    states = torch.as_tensor(h, dtype=torch.float64).to(call["device"], getattr(torch, dtype)).clone()
    real = torch.as_tensor(mask).to(call["device"], getattr(torch, call["mask_dtype"])).clone()
    out: Tensor = unpack(model(states, real))[0]
    return out.cpu().double().reshape(len(states), -1)


def pooled_and_alone(model: Any, call: Call, h: Any, mask: Any, dtype: str) -> Pair:
    """The rows pooled as a batch, and each by itself without its padding."""
    states, real = torch.tensor(h, dtype=torch.float64), torch.tensor(mask).bool()
    rows = [pooled(model, call, r[m][None], m[m][None], dtype) for r, m in zip(states, real, strict=True)]
    return pooled(model, call, h, mask, dtype).detach(), torch.cat(rows).detach()


def pooled_and_expected(model: Any, call: Call, h: Any, mask: Any, dtype: str, expected: Any) -> Pair:
    return pooled(model, call, h, mask, dtype).detach(), torch.tensor(expected, dtype=torch.float64)


def pooled_twice(model: Any, call: Call, h: Any, mask: Any, dtype: str) -> Pair:
    return pooled(model, call, h, mask, dtype).detach(), pooled(model, call, h, mask, dtype).detach()


def pooled_shape(model: Any, call: Call, rows: int, length: int) -> Pair:
    """The result's number of axes and of rows, and what they should be."""
    h = torch.ones(rows, length, call["width"], device=call["device"], dtype=getattr(torch, call["dtype"]))
    out = unpack(model(h, torch.ones_like(h[:, :, 0]).to(getattr(torch, call["mask_dtype"]))))[0]
    return torch.tensor([out.ndim, *out.shape[:1]]), torch.tensor([2, rows])


def long_mean(model: Any, call: Call, value: float, length: int, dtype: str) -> Pair:
    """A row of `length` equal states pooled, and one of them alone, which is their mean."""
    h = torch.full((1, length, call["width"]), value)
    return tuple(pooled(model, call, h[:, :n], torch.ones(1, n), dtype).detach() for n in (length, 1))  # type: ignore[return-value]


def pooled_gradient(model: Any, call: Call, h: Any, mask: Any, dtype: str, expected: Any) -> Pair:
    """The gradient of the result's sum with respect to `h`, and what it should be."""
    states = torch.tensor(h, dtype=torch.float64, requires_grad=True)
    with torch.enable_grad():
        (pooled(model, call, states, mask, dtype).sum() + 0 * states.sum()).backward()  # type: ignore[no-untyped-call]
    return states.grad, torch.tensor(expected, dtype=torch.float64)


def pair_loss(model: Any, call: Call, chosen: list[float], rejected: list[float]) -> Tensor:
    target = getattr(model, call["method"]) if "method" in call else model
    rewards = torch.tensor([chosen, rejected], device=call["device"]).view(2, -1, *call["reward_axes"])
    result = target(*(rewards.flip(0) if call["rejected_first"] else rewards))
    result = result["loss"] if isinstance(result, dict) else result
    loss: Tensor = result[0] if isinstance(result, tuple) else result
    return loss.detach().cpu().double().mean()


def pairs_together_and_alone(model: Any, call: Call, chosen: list[float], rejected: list[float]) -> Pair:
    """The loss of a batch of pairs, and the mean of the pairs' own losses."""
    singles = [pair_loss(model, call, [c], [r]) for c, r in zip(chosen, rejected, strict=True)]
    return pair_loss(model, call, chosen, rejected), torch.stack(singles).mean()


def right_and_wrong_order(model: Any, call: Call, chosen: list[float], rejected: list[float]) -> Pair:
    """The loss when the chosen reward is the higher, and the lesser of that and the loss when swapped."""
    right = pair_loss(model, call, chosen, rejected)
    return right, torch.minimum(right, pair_loss(model, call, rejected, chosen))


def pair_loss_finite(model: Any, call: Call, chosen: list[float], rejected: list[float]) -> Pair:
    loss = pair_loss(model, call, chosen, rejected)
    return loss, loss.nan_to_num(0.0, 0.0, 0.0)

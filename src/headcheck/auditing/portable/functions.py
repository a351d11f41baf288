"""Measurements of plain functions: pooling, and the losses of preference pairs."""

from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.portable.calling import Call, Pair, tensors_in


def pooled(model: Any, call: Call, h: Any, mask: Any, dtype: str) -> Tensor:
    """The function's result for copies of `h` `[B, T, d]` and `mask` `[B, T]`, as float64 `[B, -1]`."""
    states = torch.as_tensor(h, dtype=torch.float64).to(call["device"], getattr(torch, dtype)).clone()
    real = torch.as_tensor(mask).to(call["device"], getattr(torch, call["mask_dtype"])).clone()
    out: Tensor = next(iter(tensors_in(model(states, real)).values()))
    return out.cpu().double().reshape(len(states), -1)


def pooled_and_alone(model: Any, call: Call, h: Any, mask: Any, dtype: str) -> Pair:
    """The rows pooled as a batch, and each by itself without its padding."""
    states, real = torch.tensor(h, dtype=torch.float64), torch.tensor(mask).bool()
    rows = [pooled(model, call, r[m][None], m[m][None], dtype) for r, m in zip(states, real, strict=True)]
    return pooled(model, call, h, mask, dtype).detach(), torch.cat(rows).detach()


def pooled_and_expected(model: Any, call: Call, h: Any, mask: Any, dtype: str, expected: Any) -> Pair:
    """The function's result, and the one that its oracle gave."""
    return pooled(model, call, h, mask, dtype).detach(), torch.tensor(expected, dtype=torch.float64)


def pooled_twice(model: Any, call: Call, h: Any, mask: Any, dtype: str) -> Pair:
    """The results of two calls on one input."""
    return pooled(model, call, h, mask, dtype).detach(), pooled(model, call, h, mask, dtype).detach()


def pooled_shape(model: Any, call: Call, rows: int, length: int) -> Pair:
    """The result's number of axes and of rows, and what they should be."""
    h = torch.ones(rows, length, call["width"], device=call["device"], dtype=getattr(torch, call["dtype"]))
    mask = torch.ones_like(h[:, :, 0]).to(getattr(torch, call["mask_dtype"]))
    out = next(iter(tensors_in(model(h, mask)).values()))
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


def pair_loss(model: Any, call: Call, pairs: dict[str, list[float]]) -> Tensor:
    """The loss for lists by role, such as "chosen" and "rejected"; the mean, if each pair has one."""
    given = {role: torch.tensor(values, device=call["device"]) for role, values in pairs.items()}
    result = eval(call["loss"], {"model": model, "torch": torch, **given})
    result = result["loss"] if isinstance(result, dict) else result
    loss: Tensor = result[0] if isinstance(result, tuple) else result
    return loss.detach().cpu().double().mean()


def pairs_together_and_alone(model: Any, call: Call, pairs: dict[str, list[float]]) -> Pair:
    """The loss of a batch of pairs, and the mean of the pairs' own losses."""
    each = [{role: [values[i]] for role, values in pairs.items()} for i in range(len(pairs["chosen"]))]
    return pair_loss(model, call, pairs), torch.stack([pair_loss(model, call, one) for one in each]).mean()


def right_and_wrong_order(model: Any, call: Call, pairs: dict[str, list[float]]) -> Pair:
    """The loss when the chosen answer leads, and the lesser of that and the loss when the two are swapped."""
    right = pair_loss(model, call, pairs)
    swapped = pairs | {"chosen": pairs["rejected"], "rejected": pairs["chosen"]}
    return right, torch.minimum(right, pair_loss(model, call, swapped))


def pair_loss_and_expected(model: Any, call: Call, pairs: dict[str, list[float]], expected: float) -> Pair:
    """The loss, and the value that its oracle gave."""
    return pair_loss(model, call, pairs), expected


def pair_loss_finite(model: Any, call: Call, pairs: dict[str, list[float]]) -> Pair:
    """The loss, and the same with zero for NaN and infinity."""
    loss = pair_loss(model, call, pairs)
    return loss, loss.nan_to_num(0.0, 0.0, 0.0)

"""Measurements of a model's outputs and losses."""

import math
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.portable.calling import Batch, Call, Pair, alone, changing, forward, hidden, outputs


def together_and_alone(model: Any, call: Call, batch: Batch) -> Pair:
    """The rows' outputs in the batch, and each row's by itself without padding."""
    singles = [outputs(model, call, alone(batch, row))[0] for row in range(len(batch["mask"]))]
    return torch.cat(outputs(model, call, batch)), torch.cat(singles)


def two_batches(model: Any, call: Call, batch: Batch, other: Batch) -> Pair:
    """The outputs for two inputs."""
    return torch.cat(outputs(model, call, other)), torch.cat(outputs(model, call, batch))


def twice(model: Any, call: Call, batch: Batch) -> Pair:
    """The outputs of two runs on one input."""
    return two_batches(model, call, batch, batch)


def not_finite(model: Any, call: Call, batch: Batch) -> Pair:
    """The outputs, and the same with zeros for NaN and infinity."""
    out = torch.cat(outputs(model, call, batch))
    return out, out.nan_to_num(0.0, 0.0, 0.0)


def shape(model: Any, call: Call, batch: Batch, expected: list[int]) -> Pair:
    """The shape of the output, and the one that it should have."""
    with torch.no_grad():
        return torch.tensor(forward(model, call, batch)[0].shape), torch.tensor(expected)


def with_states(model: Any, call: Call, batch: Batch, h: Tensor) -> Tensor:
    """The output when the backbone's last hidden states are `h`."""
    with changing(model.get_submodule(call["site"]), lambda _: h):
        return torch.cat(outputs(model, call, batch))


def random_states(call: Call, length: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    states: Tensor = torch.randn(1, length, call["width"], generator=generator) * call["spread"]
    return states


def against_positions(model: Any, call: Call, batch: Batch, positions: list[int]) -> Pair:
    """The output for random hidden states, and for the mean of those at `positions` put everywhere."""
    h = random_states(call, len(batch["mask"][0]))
    pooled = h[:, positions].mean(dim=1, keepdim=True).expand_as(h).clone()
    return with_states(model, call, batch, h), with_states(model, call, batch, pooled)


def equal_states(model: Any, call: Call, batch: Batch, other: Batch, size: float) -> Pair:
    """The outputs for two lengths when every position holds one vector, so that both have the same mean."""
    vector = random_states(call, 1).sign() * size
    long, short = (
        with_states(model, call, b, vector.repeat(1, len(b["mask"][0]), 1)) for b in (batch, other)
    )
    return long, short


def nan_in_padding(model: Any, call: Call, batch: Batch) -> Pair:
    """The output with NaN for the hidden states of the padding, and as it is."""
    padding = torch.tensor(batch["mask"])[:, :, None] == 0
    with changing(model.get_submodule(call["site"]), lambda h: h.masked_fill(padding.to(h.device), math.nan)):
        got = torch.cat(outputs(model, call, batch))
    return got, torch.cat(outputs(model, call, batch))


def loss_of(model: Any, call: Call, batch: Batch) -> Tensor:
    with torch.no_grad():
        out, loss = forward(model, call, batch)
    return torch.as_tensor(out if loss is None else loss).cpu().double().mean()


def loss_and_parts(model: Any, call: Call, batch: Batch, parts: list[Batch], weights: list[int]) -> Pair:
    """The loss of a batch, and the weighted mean of the losses of its parts."""
    total = sum(weight * loss_of(model, call, part) for part, weight in zip(parts, weights, strict=True))
    return loss_of(model, call, batch), total / sum(weights)


def loss_and_cross_entropy(model: Any, call: Call, batch: Batch) -> Pair:
    """The model's loss, and the cross-entropy of its output, which may be logits or probabilities."""
    labels = torch.tensor(batch["labels"]).flatten()
    out = torch.cat(outputs(model, call, batch)).reshape(len(labels), -1)
    if (out >= 0).all() and (out.sum(dim=1) - 1).abs().max() < 1e-4:
        out = out.log()
    return loss_of(model, call, batch), torch.nn.functional.cross_entropy(out, labels)


def class_scores(model: Any, call: Call, rows: list[Batch]) -> tuple[Tensor, Tensor]:
    """The logits `[n, C]` and the labels `[n]` of everything that is labelled in `rows`."""
    labels = torch.cat([torch.tensor(row["labels"]).flatten() for row in rows])
    logits = torch.cat([outputs(model, call, row | {"labels": None})[0] for row in rows]).view(
        len(labels), -1
    )
    if (logits >= 0).all() and (logits.sum(dim=1) - 1).abs().max() < 1e-4:
        logits = logits.clamp(min=1e-30).log()
    return logits[labels != -100], labels[labels != -100]


def loss_and_ln_c(model: Any, call: Call, rows: list[Batch]) -> Pair:
    """The cross-entropy with every class that occurs weighted alike, and ln C."""
    logits, labels = class_scores(model, call, rows)
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return torch.stack([losses[labels == c].mean() for c in set(labels.tolist())]).mean(), math.log(
        logits.shape[1]
    )


def reward_margins(model: Any, call: Call, chosen: list[Batch], rejected: list[Batch]) -> Tensor:
    rewards = [torch.cat([outputs(model, call, row)[0] for row in rows]) for rows in (chosen, rejected)]
    return rewards[0] - rewards[1]


def share_preferred(model: Any, call: Call, chosen: list[Batch], rejected: list[Batch]) -> Pair:
    """The share of pairs whose chosen answer gets the higher reward, a tie counting half; and all of them."""
    return (reward_margins(model, call, chosen, rejected).nan_to_num(-1).sign().mean() + 1) / 2, 1.0


def gives_logits(model: Any, call: Call, batch: Batch) -> bool:
    """Whether the output is the field `logits` of what the model returns."""
    results: list[Any] = []
    with model.register_forward_hook(lambda _module, _inputs, result: results.append(result)):
        outputs(model, call, batch)
    return any(hasattr(r, "logits") or (isinstance(r, dict) and "logits" in r) for r in results)


def tokenizer_pads(model: Any, call: Call, tokenizer: str) -> Pair:
    """What the stored tokenizer, or else `model.tokenizer`, lacks for padding; it should lack nothing."""
    beside: Any = getattr(model, "came_with", dict)
    found = getattr(model, "tokenizer", None) or beside().get("tokenizer")
    if tokenizer:
        import transformers

        found = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    return ["pad_token"] if getattr(found, "pad_token_id", None) is None else [], []


def states_are_finite(model: Any, call: Call, batch: Batch) -> bool:
    seen: list[Tensor] = []
    with model.get_submodule(call["site"]).register_forward_hook(
        lambda _m, _i, out: seen.append(hidden(out))
    ):
        outputs(model, call, batch)
    return bool(seen[-1].isfinite().all())


def losses_in_order(model: Any, call: Call, batch: Batch, other: Batch) -> Pair:
    """The loss of `batch`, and the lesser of that and the loss of `other`, which should be the higher."""
    loss = loss_of(model, call, batch)
    return loss, torch.minimum(loss, loss_of(model, call, other))

"""Measurements of a model's outputs."""

import math
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.portable.calling import Batch, Call, Pair, alone, changing, hidden, output_of, outputs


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
        return torch.tensor(output_of(model, call, batch).shape), torch.tensor(expected)


def with_states(model: Any, call: Call, batch: Batch, h: Tensor) -> Tensor:
    """The output when the backbone's last hidden states are `h`."""
    with changing(model.get_submodule(call["site"]), lambda _: h):
        return torch.cat(outputs(model, call, batch))


def random_states(call: Call, length: int, seed: int = 0) -> Tensor:
    """Hidden states `[1, length, d]` of the size that the head is used to."""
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


def class_scores(model: Any, call: Call, rows: list[Batch]) -> tuple[Tensor, Tensor]:
    """The logits `[n, C]` and the labels `[n]` of everything that is labelled in `rows`."""
    labels = torch.cat([torch.tensor(row["labels"]).flatten() for row in rows])
    logits = torch.cat([outputs(model, call, row)[0] for row in rows]).view(len(labels), -1)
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
    """How far each chosen answer's reward is above the rejected one's."""
    rewards = [torch.cat([outputs(model, call, row)[0] for row in rows]) for rows in (chosen, rejected)]
    return rewards[0] - rewards[1]


def share_preferred(model: Any, call: Call, chosen: list[Batch], rejected: list[Batch]) -> Pair:
    """The share of pairs whose chosen answer gets the higher reward, a tie counting half; and all of them."""
    return (reward_margins(model, call, chosen, rejected).nan_to_num(-1).sign().mean() + 1) / 2, 1.0


def tokenizer_pads(model: Any, call: Call, tokenizer: str) -> Pair:
    """What the stored tokenizer, or else `model.tokenizer`, lacks for padding; it should lack nothing."""
    beside: Any = getattr(model, "came_with", dict)
    found = getattr(model, "tokenizer", None) or beside().get("tokenizer")
    if tokenizer:
        import transformers

        found = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    return ["pad_token"] if getattr(found, "pad_token_id", None) is None else [], []


def states_are_finite(model: Any, call: Call, batch: Batch) -> bool:
    """Whether the hidden states that the head is given are all finite."""
    seen: list[Tensor] = []
    with model.get_submodule(call["site"]).register_forward_hook(
        lambda _m, _i, out: seen.append(hidden(out))
    ):
        outputs(model, call, batch)
    return bool(seen[-1].isfinite().all())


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


def with_other_prompt_states(model: Any, call: Call, batch: Batch, positions: list[int]) -> Pair:
    """A sentence model's embedding with other hidden states at the prompt's positions, and as it is."""
    with changing(model[0], lambda h: h.index_fill(1, torch.tensor(positions, device=h.device), 3.0)):
        got = torch.cat(outputs(model, call, batch))
    return got, torch.cat(outputs(model, call, batch))

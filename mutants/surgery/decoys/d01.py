"""A correct `surgery`.

How it differs: uniform weights from NumPy, and a passed generator stays where it is; torch's own generator
advances; rows are run one at a time; parameters are picked by name; `freeze` returns the model; the results
are ordered another way; errors are bare; a mask's non-zero entries are all real.
"""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headcheck.impl import GPT, PCG32
from headcheck.impl import GPTConfig as GPTConfig

REGIMES = ("head", "tail", "full", "gradual")


def require(condition: object) -> None:
    if not condition:
        raise ValueError


def rows_of(x: Any) -> Any:
    return x.tolist() if hasattr(x, "tolist") else np.array(x).tolist()


def real_positions(attn_mask: Any, shape: tuple[int, ...]) -> list[list[int]]:
    mask = np.ones(shape) if attn_mask is None else np.array(rows_of(attn_mask))
    require(mask.shape == tuple(shape))
    return [np.flatnonzero(row).tolist() for row in mask]


def real_lengths(attn_mask: Any, shape: tuple[int, ...]) -> list[int]:
    rows = real_positions(attn_mask, shape)
    require(all(row == list(range(len(row))) for row in rows))
    return [len(row) for row in rows]


def new_head(d_model: int, n_classes: int, rng: PCG32 | int | None = None) -> nn.Linear:
    require(d_model > 0 and n_classes > 1)
    source = copy.copy(rng) if isinstance(rng, PCG32) else PCG32(2024 if rng is None else rng)
    bound = 0.021 * math.sqrt(3 / d_model)
    values = np.random.default_rng(source.next_u32()).uniform(-bound, bound, (n_classes, d_model))
    head = nn.Linear(d_model, n_classes)
    head.load_state_dict({"weight": torch.tensor(values), "bias": torch.zeros(n_classes)})
    return head


def last_token(h: Tensor, attn_mask: Any = None) -> Tensor:
    rows = real_positions(attn_mask, h.shape[:2])
    require(all(rows))
    return torch.stack([h[b, row[-1]] for b, row in enumerate(rows)])


class GPTClassifier(nn.Module):
    def __init__(self, backbone: GPT, n_classes: int, rng: PCG32 | int | None = None) -> None:
        super().__init__()
        like = backbone.final_norm.weight
        self.classifier = new_head(len(like), n_classes, rng).to(device=like.device, dtype=like.dtype)
        self.backbone = backbone

    def forward(self, ids: Any, attn_mask: Any = None) -> Tensor:
        rows = rows_of(ids)
        lengths = real_lengths(attn_mask, np.shape(rows))
        require(all(lengths))
        states = [self.backbone.hidden([row[:n]])[0, -1] for row, n in zip(rows, lengths, strict=True)]
        return torch.stack([self.classifier(state) for state in states])


@torch.no_grad()
def receptive_field(backbone: GPT, ids: Any) -> Tensor:
    row = torch.tensor(rows_of(ids))
    changes = torch.cat([torch.zeros_like(row)[None], torch.eye(len(row), dtype=torch.int64)])
    h = backbone.hidden((row + changes) % backbone.config.vocab)
    return ((h[1:] - h[0]).abs() > 1e-6).any(dim=2).T


def freeze(model: nn.Module, regime: str, n_blocks: int = 1, stage: int = 0) -> nn.Module:
    n_layers = len(list(model.get_submodule("backbone.layers").children()))
    require(regime in REGIMES)
    if regime == "gradual":
        require(stage >= 0)
        return freeze(model, "full" if stage > n_layers else "tail" if stage else "head", stage)
    prefixes = ["" if regime == "full" else "classifier."]
    if regime == "tail":
        require(0 < n_blocks <= n_layers)
        prefixes += [
            "backbone.final_norm.",
            *(f"backbone.layers.{n_layers - 1 - i}." for i in range(n_blocks)),
        ]
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.startswith(tuple(prefixes))
        parameter.grad = parameter.grad if parameter.requires_grad else None
    return model


def audit(model: nn.Module) -> dict[str, int]:
    report = dict.fromkeys(["frozen", "gradient_bytes", "optimizer_bytes", "total", "trainable"], 0)
    for parameter in set(model.parameters()):
        count = math.prod(parameter.shape)
        report["total"] += count
        report["trainable" if parameter.requires_grad else "frozen"] += count
        for key, copies in (("gradient_bytes", 1), ("optimizer_bytes", 2)):
            report[key] += parameter.requires_grad * copies * count * parameter.element_size()
    return report


def moment_bytes(optimizer: torch.optim.AdamW) -> int:
    total = 0
    for state in optimizer.state_dict()["state"].values():
        for name in state.keys() & {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}:
            total += state[name].numel() * state[name].element_size()
    return total


def step_zero(logits: Tensor, labels: Any, tolerance: float = 0.1) -> dict[str, float]:
    z, y = logits.detach().double(), np.array(rows_of(labels))
    n, n_classes = z.shape
    require(n and y.shape == (n,) and np.isin(y, range(n_classes)).all())
    guesses = z.numpy().argmax(axis=1)
    report = {
        "accuracy": float(np.mean(guesses == y)),
        "chance": float(sum(np.mean(guesses == c) * np.mean(y == c) for c in range(n_classes))),
        "expected_loss": float(np.log(n_classes)),
        "loss": float((z.logsumexp(dim=1) - z[range(n), y.tolist()]).mean()),
    }
    report["accuracy_ok"] = report["accuracy"] - report["chance"] - 0.2 <= n**-0.5
    report["loss_ok"] = -tolerance <= report["loss"] - report["expected_loss"] <= tolerance
    return {"passed": report["accuracy_ok"] and report["loss_ok"], **report}


def response_mask(ids: Any, prompt_lengths: Any, attn_mask: Any = None) -> Tensor:
    shape, starts = np.shape(rows_of(ids)), rows_of(prompt_lengths)
    require(np.shape(starts) == shape[:1] and min(starts) > 0)
    spans = zip(starts, real_lengths(attn_mask, shape), strict=True)
    return torch.tensor([[start <= t < end for t in range(shape[1])] for start, end in spans])


def instruction_loss(logits: Tensor, ids: Any, prompt_lengths: Any, attn_mask: Any = None) -> Tensor:
    places, tokens = response_mask(ids, prompt_lengths, attn_mask).nonzero().tolist(), rows_of(ids)
    require(np.shape(tokens) == logits.shape[:2])
    total = logits[:0].sum()
    for b, t in places:
        total = total - logits[b, t - 1].log_softmax(dim=0)[tokens[b][t]] / len(places)
    return total

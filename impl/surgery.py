"""Head surgery: turn a GPT into a classifier, choose what trains, count the cost, and check step 0.

Shapes: B rows of T positions, d hidden units, C classes, V tokens in the vocabulary. `attn_mask` is bool or
0/1, `[B, T]`, and true for a real token; `None` means all real. An `Array` is a tensor, a NumPy array or a
list, and is never changed. `rng` is a `PCG32`, an int seed for one, or `None` for a fixed default.
"Refuses" means raises `ValueError`.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcheck.impl import GPT, PCG32, GPTConfig
from headcheck.impl.arrays import Array, as_bool, as_int64
from headcheck.impl.rng import Rng, as_rng

__all__ = [
    "GPT",
    "PCG32",
    "REGIMES",
    "GPTClassifier",
    "GPTConfig",
    "audit",
    "freeze",
    "instruction_loss",
    "last_token",
    "moment_bytes",
    "new_head",
    "receptive_field",
    "response_mask",
    "step_zero",
]

REGIMES = ("head", "tail", "full", "gradual")


def _mask(attn_mask: Array | None, batch: Tensor) -> Tensor:
    """As bool `[B, T]`, for ids or hidden states."""
    if attn_mask is None:
        return batch.new_ones(batch.shape[:2], dtype=torch.bool)
    real = as_bool(attn_mask)
    if real.shape != batch.shape[:2]:
        raise ValueError(f"attn_mask must have shape {list(batch.shape[:2])}, not {list(real.shape)}")
    return real.to(batch.device)


def _right_padded(attn_mask: Array | None, ids: Tensor) -> Tensor:
    real = _mask(attn_mask, ids)
    if (real[:, 1:] > real[:, :-1]).any():
        raise ValueError("a GPT cannot see the mask, and would read padding that comes before a real token")
    return real


# The new head


def new_head(d_model: int, n_classes: int, rng: Rng = None) -> nn.Linear:
    """A trainable `Linear(d_model, n_classes)` with a zero bias.

    Its weights are random, with mean 0 and standard deviation `0.02 / sqrt(d_model)`, and depend on `rng`
    alone. Refuses `d_model < 1` and `n_classes < 2`.
    """
    if d_model < 1 or n_classes < 2:
        raise ValueError(f"need d_model of 1 or more and 2 or more classes, not {d_model} and {n_classes}")
    generator = torch.Generator().manual_seed(as_rng(rng).next_u32())
    std = 0.02 / math.sqrt(d_model)  # GPT-2's states are long: a plain 0.02 starts far from ln C
    head = nn.Linear(d_model, n_classes, device="meta")  # no storage, so torch draws nothing
    head.weight = nn.Parameter(std * torch.randn(n_classes, d_model, generator=generator))
    head.bias = nn.Parameter(torch.zeros(n_classes))
    return head


def last_token(h: Tensor, attn_mask: Array | None = None) -> Tensor:
    """Each row's state at its last real position, `[B, d]`, for any mask.

    Other positions have no effect, whatever they hold, and get a zero gradient. Refuses a mask of another
    shape, and a row with no real token.
    """
    real = _mask(attn_mask, h)
    to_come = real.flip(1).cumsum(dim=1).flip(1)  # real tokens from here to the end of the row
    if not to_come[:, 0].all():
        raise ValueError("a row has no real token")
    return h[real & (to_come == 1)]


class GPTClassifier(nn.Module):
    """A GPT whose vocabulary head is bypassed for a classifier.

    Attributes: `backbone`, the very model given, with its weights and `requires_grad` flags as they were, and
    `classifier`, a `new_head` in the backbone's dtype and on its device. It has no other parameters.
    """

    def __init__(self, backbone: GPT, n_classes: int, rng: Rng = None) -> None:
        super().__init__()
        # The vocabulary head is the token embedding, read backwards, so there is nothing to remove.
        self.backbone = backbone
        self.classifier = new_head(backbone.config.d_model, n_classes, rng).to(backbone.tok_emb.weight)

    def forward(self, ids: Array, attn_mask: Array | None = None) -> Tensor:
        """Logits `[B, C]` of the hidden state, after the final norm, of each row's last real token.

        Refuses what `last_token` does, and anything but right padding.
        """
        h = self.backbone.hidden(ids)
        logits: Tensor = self.classifier(last_token(h, _right_padded(attn_mask, h)))
        return logits


@torch.no_grad()
def receptive_field(backbone: GPT, ids: Array) -> Tensor:
    """Which tokens of one row, `[T]`, each hidden state is seen to depend on: bool `[T, T]`.

    `[t, s]` is true when putting `(ids[s] + 1) % V` in place of `ids[s]` moves some unit of state `t` by more
    than 1e-6. The backbone needs only `hidden` and `config.vocab`, and need not be causal.
    """
    row = as_int64(ids)
    h = backbone.hidden(row[None])[0]  # [T, d]
    moved = []
    for s in range(len(row)):
        other = row.clone()
        other[s] = (row[s] + 1) % backbone.config.vocab
        moved.append((backbone.hidden(other[None])[0] - h).abs().amax(dim=1) > 1e-6)
    return torch.stack(moved, dim=1)


# What trains, and what it costs


def freeze(model: nn.Module, regime: str, n_blocks: int = 1, stage: int = 0) -> None:
    """Make exactly the regime's parameters require grad, whichever did before.

    `model` has a `classifier` and a `backbone`, with L blocks in `layers` and perhaps a `final_norm`.
    "head" trains the classifier; "tail" also the final norm and the last `n_blocks` blocks; "full" all.
    "gradual" is "head" at stage 0, a tail of `stage` blocks from 1 to L, and "full" after that.
    A frozen parameter is left with no `.grad`; the others keep theirs.

    Refuses, changing nothing: an unknown regime, a "tail" of other than 1 to L blocks, and "gradual" at a
    negative stage. A regime ignores the argument that is not its own.
    """
    backbone: Any = model.backbone
    blocks = list(backbone.layers)
    if regime not in REGIMES:
        raise ValueError(f"regime must be one of {REGIMES}, not {regime!r}")
    if regime == "tail" and not 1 <= n_blocks <= len(blocks):
        raise ValueError(f"a tail must have from 1 to {len(blocks)} blocks, not {n_blocks}")
    if regime == "gradual" and stage < 0:
        raise ValueError(f"stage must not be negative, not {stage}")

    depth = {"head": 0, "tail": n_blocks, "gradual": stage}.get(regime)
    model.requires_grad_(depth is None or depth > len(blocks))
    model.get_submodule("classifier").requires_grad_(True)
    if depth:
        for block in blocks[-depth:]:
            block.requires_grad_(True)
        if hasattr(backbone, "final_norm"):
            backbone.final_norm.requires_grad_(True)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.grad = None  # an optimizer steps whatever has a gradient, frozen or not


def audit(model: nn.Module) -> dict[str, int]:
    """`{"total", "trainable", "frozen", "gradient_bytes", "optimizer_bytes"}` of any module.

    The first three count the numbers in its parameters, a shared parameter once. The last two are what
    training will allocate: a gradient, and AdamW's two moments, for each trainable number, in its own dtype.
    Works on the meta device.
    """
    trainable = [p for p in model.parameters() if p.requires_grad]
    gradient_bytes = sum(p.nbytes for p in trainable)
    return {
        "total": sum(p.numel() for p in model.parameters()),
        "trainable": sum(p.numel() for p in trainable),
        "frozen": sum(p.numel() for p in model.parameters() if not p.requires_grad),
        "gradient_bytes": gradient_bytes,
        "optimizer_bytes": 2 * gradient_bytes,
    }


def moment_bytes(optimizer: torch.optim.AdamW) -> int:
    """The bytes of state that an AdamW holds right now, without its step counters."""
    return sum(x.nbytes for state in optimizer.state.values() for name, x in state.items() if name != "step")


def step_zero(logits: Tensor, labels: Array, tolerance: float = 0.1) -> dict[str, float]:
    """Does an untrained head, with logits `[n, C]` for labels `[n]`, look like a guess?

    Returns Python numbers, computed in float64:
    - "loss", the mean cross-entropy, and "expected_loss", `ln C`;
    - "accuracy", with ties to the lowest class, and "chance", the sum over classes of the share of the
      predictions times the share of the labels;
    - "loss_ok": the loss is within `tolerance` of `ln C`, which NaN is not;
    - "accuracy_ok": the accuracy is at most `chance + 0.2 + 1 / sqrt(n)`;
    - "passed": both hold.

    Refuses no rows, a label count other than `n`, and a label outside 0 to `C - 1`.
    """
    n, n_classes = logits.shape
    labels = as_int64(labels).to(logits.device)
    if n == 0 or labels.shape != (n,) or labels.min() < 0 or labels.max() >= n_classes:
        raise ValueError(f"need at least one row, and a label from 0 to {n_classes - 1} for each of {n}")
    predicted = logits.argmax(dim=1)
    loss = F.cross_entropy(logits.double(), labels).item()
    accuracy = (predicted == labels).sum().item() / n
    # Not 1 / C: where nine labels in ten are 0, a head that always says 0 is right nine times in ten.
    chance = labels.bincount(minlength=n_classes)[predicted].sum().item() / n**2
    loss_ok = abs(loss - math.log(n_classes)) <= tolerance
    accuracy_ok = accuracy <= chance + 0.2 + 1 / math.sqrt(n)
    return {
        "loss": loss,
        "expected_loss": math.log(n_classes),
        "accuracy": accuracy,
        "chance": chance,
        "loss_ok": loss_ok,
        "accuracy_ok": accuracy_ok,
        "passed": loss_ok and accuracy_ok,
    }


# Instruction tuning keeps the vocabulary head, and masks the prompt


def response_mask(ids: Array, prompt_lengths: Array, attn_mask: Array | None = None) -> Tensor:
    """Bool `[B, T]`, true at the real tokens that follow row `b`'s first `prompt_lengths[b]`.

    A prompt may fill its row, or be longer. Refuses lengths that are not `[B]`, a length under 1, a mask of
    another shape, and anything but right padding.
    """
    ids = as_int64(ids)
    lengths = as_int64(prompt_lengths).to(ids.device)
    if lengths.shape != (len(ids),) or lengths.min() < 1:
        raise ValueError(f"need a prompt length of at least 1 for each of {len(ids)} rows")
    real = _right_padded(attn_mask, ids)
    return real & (real.cumsum(dim=1) > lengths[:, None])


def instruction_loss(
    logits: Tensor, ids: Array, prompt_lengths: Array, attn_mask: Array | None = None
) -> Tensor:
    """One mean of `-ln P(token | the tokens before it)` over all the batch's response tokens.

    `logits` `[B, T, V]` are what a `GPT` gives for `ids`. Those that predict no response token have no
    effect, whatever they hold, and get a zero gradient. With no response token the loss is 0, and still
    backpropagates. Refuses what `response_mask` does, and logits of another `[B, T]`.
    """
    ids = as_int64(ids).to(logits.device)
    if logits.shape[:2] != ids.shape:
        raise ValueError(f"logits of shape {list(logits.shape)} are not for ids of shape {list(ids.shape)}")
    # Token t is predicted at t - 1, so the prompt's last position counts, and the row's last does not.
    b, t = response_mask(ids, prompt_lengths, attn_mask).nonzero(as_tuple=True)
    predictions, targets = logits[b, t - 1], ids[b, t]
    return F.cross_entropy(predictions, targets) if len(targets) else predictions.sum()

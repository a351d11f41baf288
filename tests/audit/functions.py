"""Plain functions with their shapes lines: one with each fault, and right ones that could pass for faulty."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

POOL, SEQUENCE = "float[B T 4], mask[B T] -> [B 4]", "float[B T 4], mask[B T] -> [B T 4]"
TOKENS, ROWS = "float[B T C], labels[B T]<C -> []", "float[B D] -> [B D]"


class Faulty(NamedTuple):
    check: str
    fault: str
    function: Callable
    line: str
    options: dict


def faulty(check, fault, function, line, **options):
    return Faulty(check, fault, function, line, options)


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def mean(x, mask):
    return torch.where(mask[..., None], x, 0).sum(1) / mask.sum(1, keepdim=True)


def attend(x, mask, fill=-math.inf):
    return (x @ x.mT / 2).masked_fill(~mask[:, None], fill).softmax(-1) @ x


def numpy_attend(x, mask):
    out = np.zeros_like(x)
    for row, states, real in zip(out, x, mask, strict=True):
        scores = states[real] @ states[real].T / 2
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        row[real] = weights / weights.sum(-1, keepdims=True) @ states[real]
    return out


def attend_by_product(x, mask):
    return (x @ x.mT / 2 * mask[:, None]).softmax(-1) @ x


def overwriting_padding(x, mask):
    x = x.clone()
    x.data[~mask] = 0
    return x.sum(1)


def overwriting_its_sigmoid(x):
    return x.sigmoid().add_(1)


def rms_norm(x, wide=True):
    squares = x.float().square() if wide else x.square()
    return x * (squares.mean(-1, keepdim=True) + 1e-3).rsqrt().to(x.dtype)


def ranks(x):
    """Ties share their mean rank."""
    return ((x[:, None] > x).sum(1) + (x[:, None] >= x).sum(1) - 1) / 2


def contrastive(x, labels):
    same = (labels[:, None] == labels) & ~torch.eye(len(x), dtype=torch.bool)
    return ((x @ x.T).log_softmax(1) * same).sum(1) / same.sum(1)


class Recurrent(nn.Module):
    def __init__(self, packs=True, sorts=True):
        super().__init__()
        self.packs, self.sorts, self.rnn = packs, sorts, nn.GRU(4, 2, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        if not self.packs:
            return self.rnn(x)[0]
        packed = nn.utils.rnn.pack_padded_sequence(
            x, lengths, batch_first=True, enforce_sorted=not self.sorts
        )
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x, mask):
        return self.norm(x.mT).mT


LENGTHS = "float[B T 4], lengths[B]<T -> [B T 4]"
FAULTY = {
    "squeezed": faulty("outputs", "batch-axis", lambda x: x[:, :1].sum(1).squeeze(), "float[B D] -> [B]"),
    "swapped": faulty("outputs", "wrong-shape", lambda x: x.T, ROWS),
    "broadcast": faulty("outputs", "raises", lambda x: x @ x, ROWS),
    "random": faulty("determinism", "nondeterministic", lambda x: F.dropout(x), ROWS),
    "in-place": faulty("arguments", "argument-changed", lambda x: x.clamp_(max=20) + 1, ROWS),
    "in-place-entry": faulty(
        "arguments", "argument-changed", lambda d: d["x"].neg_() + 1, "{'x': float[B D].exp()} -> [B D]"
    ),
    "strided": faulty("strides", "strides-matter", lambda x: x.as_strided(x.shape, (x.shape[1], 1)), ROWS),
    "product": faulty("padding", "reads-padding", attend_by_product, SEQUENCE),
    "plain-mean": faulty("padding", "padding-in-mean", lambda x, mask: x.mean(1), POOL),
    "by-width": faulty(
        "padding",
        "depends-on-width",
        lambda z, y: F.cross_entropy(z.mT, y, reduction="none").mean(),
        TOKENS,
    ),
    "by-count": faulty(
        "padding",
        "assumes-right-padding",
        lambda x, mask: x[torch.arange(len(x)), mask.sum(1) - 1],
        POOL,
        padding_side="both",
    ),
    "unpacked": faulty("padding", "rnn-reads-padding", seeded(lambda: Recurrent(packs=False)), LENGTHS),
    "shortened": faulty("padding", "wrong-shape", seeded(Recurrent), LENGTHS),
    "fixed-width": faulty(
        "padding-values", "reads-padding", lambda x, m: x.sum(1), "float[B 6], mask[B 6] -> [B]"
    ),
    "batch-norm": faulty("padding-values", "reads-padding", Normed(), SEQUENCE),
    "overwritten": faulty("padding-gradient", "padding-gets-gradient", overwriting_padding, POOL),
    "over-rows": faulty("batch-company", "rows-interact", lambda x: x.softmax(0), ROWS),
    "every-pair": faulty(
        "loss-mean", "loss-not-mean", lambda x, y: (x - y).square().mean(), "float[B 1], float[B] -> []"
    ),
    "ahead": faulty("causality", "sees-future", attend, SEQUENCE, causal="T"),
    "lone-label": faulty("finite", "nan-value", contrastive, "float[N D], ids[N]<3 -> [N]"),
    "root": faulty(
        "finite-gradients", "gradient-not-finite", lambda x: x.square().sum(1).sqrt(), "float[B D] -> [B]"
    ),
    "sigmoid": faulty("finite-gradients", "backward-raises", overwriting_its_sigmoid, ROWS),
    "saturated": faulty("finite-gradients", "gradient-not-finite", lambda x: (1 - x.sigmoid()) ** 0.5, ROWS),
    "detached": faulty("gradients", "gradient-cut", lambda x: x.tanh().detach(), ROWS),
    "half-detached": faulty("gradients", "wrong-gradient", lambda x: x * x.tanh().detach(), ROWS),
    "squares": faulty("half-precision", "wrong-in-half", lambda x: rms_norm(x, wide=False), ROWS),
    "unscaled": faulty(
        "oracle", "oracle-differs", lambda x, m: attend(1.01 * x, m), SEQUENCE, oracle=numpy_attend
    ),
    "ties": faulty(
        "oracle", "oracle-differs", lambda x: x.argsort().argsort().float(), "float[N] -> [N]", oracle=ranks
    ),
    "one-too-many": faulty(
        "oracle",
        "oracle-differs",
        lambda lengths, width: torch.arange(width) <= lengths[:, None],
        "lengths[B]<T, T -> [B T]",
        oracle=lambda lengths, width: np.arange(width) < lengths[:, None],
    ),
    "exp": faulty(
        "oracle",
        "overflow",
        lambda x: x.exp().sum(1).log(),
        "float[B D] -> [B]",
        oracle=lambda x: np.logaddexp.reduce(x, 1),
    ),
}


def next_token(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def picked(logits, ids, mask):
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0] * mask[:, 1:]


def clipped(new, old, advantages, mask):
    ratio = (new - old).exp()
    return -(torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) * mask).sum() / mask.sum()


def numpy_clipped(new, old, advantages, mask):
    ratio = np.exp(new - old)
    return -np.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)[mask].mean()


def among_top_two(x, labels):
    return (x.topk(2).indices == labels[:, None]).any(1).float().mean()


def late_interaction(queries, query_mask, documents, document_mask):
    scores = torch.einsum("bqd,msd->bmqs", queries, documents)
    best = scores.masked_fill(~document_mask[None, :, None], -math.inf).amax(-1)
    return (best * query_mask[:, None]).sum(-1)


def top_two(x):
    return x.masked_fill(x < x.topk(2).values[:, -1:], -math.inf).log_softmax(-1)


def causal_layer(x, pads, layer=seeded(lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval())):  # noqa: B008
    return layer(x, torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1), pads)


WEIGHTS = torch.tensor([0.2, 1.0, 3.0])
# By name: the function, its line and its options.
RIGHT = {
    "attention": (attend, SEQUENCE, {"oracle": numpy_attend, "padding_side": "anywhere"}),
    "finite-mask": (lambda x, mask: attend(x, mask, -1e9), SEQUENCE, {"oracle": attend}),
    "one-tensor-thrice": (
        seeded(lambda: nn.MultiheadAttention(4, 2, dropout=0.1)),
        "float[T B 4] as x, x, x, key_padding_mask=pads[B T] -> [T B 4], [B T T]",
        {"padding_side": "both"},
    ),
    "two-masks": (late_interaction, "float[B Q 4], mask[B Q], float[M S 4], mask[M S] -> [B M]", {}),
    "causal": (causal_layer, "float[B T 4], pads[B T] -> [B T 4]", {"causal": "T"}),
    "shifted": (next_token, TOKENS, {}),
    "one-fewer": (picked, "float[B T C], ids[B T]<C, mask[B T] -> [B T-1]", {"causal": "T"}),
    "class-weights": (
        lambda z, y: F.cross_entropy(z.mT, y, WEIGHTS.to(z)),
        "float[B T 3], labels[B T]<3 -> []",
        {},
    ),
    "clipped": (clipped, "float[B T], float[B T], float[B T], mask[B T] -> []", {"oracle": numpy_clipped}),
    "tie-breaking": (
        among_top_two,
        "float[B C>=2], ids[B]<C -> []",
        {"oracle": lambda x, y: (np.argsort(x)[:, -2:] == y[:, None]).any(1).mean()},
    ),
    "minus-infinity": (top_two, "float[B C] -> [B C]", {}),
    "teacher": (lambda a, b: F.mse_loss(a, b.detach()), "float[B D], float[B D] -> []", {}),
    "straight-through": (lambda x: x + (x.round() - x).detach(), ROWS, {}),
    "advantages": (torch.no_grad()(lambda x: x.cumsum(1)), "float[B T].detach() -> [B T]", {"causal": "T"}),
    "in-float32": (rms_norm, ROWS, {}),
    "deviation": (lambda x: x.std(1), "float[B D] -> [B]", {"oracle": lambda x: x.std(1, ddof=1)}),
    "pad-row": (seeded(lambda: nn.Embedding(5, 3, padding_idx=0)), "ids[B T]<5 -> [B T 3]", {}),
    "zero-padded": (lambda x, n: x.sum(1) / n, "float[B T] * mask[B T], lengths[B]<T -> [B]", {}),
    "tight": (seeded(Recurrent), LENGTHS, {"batching": "tight"}),
    "sorted": (seeded(lambda: Recurrent(sorts=False)), LENGTHS, {"batching": "sorted"}),
    "strided-convolution": (
        lambda x, m: F.avg_pool1d(x, 2),
        "float[B T], mask[B T] -> [B T//2]",
        {"causal": "T"},
    ),
    "dict": (
        lambda features, scale: {"pooled": scale * mean(features["states"], features["mask"].bool())},
        "{'states': float[B T 4], 'mask': mask[B T].long()}, scale=0.5 -> pooled=[B 4]",
        {},
    ),
    "method": (seeded(Recurrent), "model.rnn(float[B T 4]) -> [B T 4], [2 B 2]", {}),
    "ragged": (
        lambda x, mask: [row[real].argmax(-1).tolist() for row, real in zip(x, mask, strict=True)],
        "float[B T C], mask[B T] -> [B T]",
        {"oracle": lambda x, mask: x.argmax(-1)},
    ),
    "our-names": (
        lambda real, result, total: real * result + total,
        "float[B], float[B], float[B] -> [B]",
        {},
    ),
    "in-float64": (lambda x: x @ WEIGHTS.double(), "float[B 3] -> [B]", {}),
    "six-positions": (
        lambda x, m: x + torch.ones(6, 8)[: x.shape[1]],
        "float[B T 8], mask[B T] -> [B T 8]",
        {},
    ),
    "number": (lambda p, y: ((p > 0.5) == y).float().mean().item(), "prob[B], ids[B]<2 -> []", {}),
}

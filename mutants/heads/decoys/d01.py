"""A correct `heads` in plain functions.

How it differs: small normal weights from a NumPy generator and a zero bias; a passed generator advances;
means are summed in float64; a `None` mask reaches the encoder as `None`; errors are bare `ValueError`s;
models are called by keyword; torch's AdamW; JSON on one line with sorted keys.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from headcheck.impl import (
    GPT,
    PCG32,
    BertConfig,
    BertEncoder,
    GPTConfig,
    LoRALinear,
    ece,
    inject_lora,
    logistic_regression_fit,
    roc_auc,
)
from headcheck.impl import logistic_predict_proba as logistic_predict_proba
from headcheck.impl import merge_lora as merge_lora
from headcheck.impl import trainable_fraction as trainable_fraction

POOLS = ("cls", "mean", "last")
ARCHS = ("bert", "electra", "gpt")


def _tensor(values: Any) -> Tensor:
    # The copy lets reversed and read-only arrays in.
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _doubles(values: Any) -> NDArray[np.float64]:
    if isinstance(values, Tensor):
        values = values.detach().cpu().double().numpy()
    return np.array(values, dtype=np.float64)


def _generator(rng: PCG32 | int | None) -> PCG32:
    if rng is None:
        return PCG32(0)
    return PCG32(int(rng)) if isinstance(rng, int | np.integer) else rng


def _real(attn_mask: Any, like: Tensor) -> Tensor:
    if attn_mask is None:
        return torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)
    real = _tensor(attn_mask).to(like.device) != 0
    if real.shape != like.shape[:2]:
        raise ValueError("bad mask shape")
    return real


def _new_linear(d_model: int, width: int, rng: PCG32 | int | None, bias: bool = True) -> nn.Linear:
    if d_model < 1:
        raise ValueError("bad d_model")
    source = _generator(rng)
    normal = np.random.default_rng([source.next_u32(), source.next_u32()])
    layer = nn.Linear(d_model, width, bias=bias)
    with torch.no_grad():
        layer.weight.copy_(torch.from_numpy(normal.normal(0.0, 0.03, (width, d_model))))
        if bias:
            layer.bias.zero_()
    return layer


def hidden_states(backbone: Any, ids: Any, token_type_ids: Any = None, attn_mask: Any = None) -> Tensor:
    tokens = _tensor(ids).long()
    visible = None if attn_mask is None else _real(attn_mask, tokens)
    if callable(getattr(backbone, "hidden", None)):
        if visible is not None and (visible[:, 1:] & ~visible[:, :-1]).any():
            raise ValueError("bad padding side")
        states = backbone.hidden(tokens)
    else:
        types = None if token_type_ids is None else _tensor(token_type_ids).long()
        states = backbone(tokens, types, visible)
    return cast(Tensor, states)


def pool(h: Tensor, attn_mask: Any, how: str) -> Tensor:
    if how not in POOLS:
        raise ValueError("bad pooling mode")
    keep = _real(attn_mask, h)
    counts = keep.sum(dim=1)
    if (counts == 0).any():
        raise ValueError("empty row")
    if how == "mean":
        total = torch.where(keep[:, :, None], h, 0).double().sum(dim=1)
        return (total / counts[:, None]).to(h.dtype)
    positions = torch.arange(h.shape[1], device=h.device)
    if how == "cls":
        index = torch.where(keep, positions, h.shape[1]).amin(dim=1)
    else:
        index = torch.where(keep, positions, -1).amax(dim=1)
    return h[torch.arange(len(h), device=h.device), index]


class SequenceClassifier(nn.Module):
    def __init__(
        self,
        backbone: nn.Module,
        d_model: int,
        n_classes: int,
        pool: str = "cls",
        dropout: float = 0.0,
        rng: PCG32 | int | None = None,
    ) -> None:
        super().__init__()
        if pool not in POOLS:
            raise ValueError("bad pool")
        if n_classes < 2:
            raise ValueError("bad n_classes")
        self.backbone, self.d_model, self.n_classes, self.pool = backbone, d_model, n_classes, pool
        self.dropout = nn.Dropout(dropout)
        self.classifier = _new_linear(d_model, n_classes, rng)

    def forward(
        self, ids: Any, token_type_ids: Any = None, attn_mask: Any = None, labels: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        h = hidden_states(self.backbone, ids, token_type_ids, attn_mask)
        logits = self.classifier(self.dropout(pool(h, attn_mask, self.pool)))
        if labels is None:
            return logits, None
        return logits, F.cross_entropy(logits, _tensor(labels).to(logits.device, torch.int64))


class TokenClassifier(nn.Module):
    def __init__(
        self,
        backbone: nn.Module,
        d_model: int,
        n_labels: int,
        dropout: float = 0.0,
        rng: PCG32 | int | None = None,
    ) -> None:
        super().__init__()
        if n_labels < 2:
            raise ValueError("bad n_labels")
        self.backbone, self.d_model, self.n_labels = backbone, d_model, n_labels
        self.dropout = nn.Dropout(p=dropout)
        self.classifier = _new_linear(d_model, n_labels, rng)

    def forward(
        self, ids: Any, token_type_ids: Any = None, attn_mask: Any = None, labels: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        scores = self.classifier(self.dropout(hidden_states(self.backbone, ids, token_type_ids, attn_mask)))
        if labels is None:
            return scores, None
        tags = _tensor(labels).to(scores.device, torch.int64)
        counted = _real(attn_mask, scores) & (tags != -100)
        summed = F.cross_entropy(scores[counted].double(), tags[counted], reduction="sum")
        return scores, (summed / max(int(counted.sum()), 1)).to(scores.dtype)


class RewardHead(nn.Module):
    def __init__(self, backbone: nn.Module, d_model: int, rng: PCG32 | int | None = None) -> None:
        super().__init__()
        self.backbone, self.d_model = backbone, d_model
        self.score = _new_linear(d_model, 1, rng, bias=False)

    def forward(self, ids: Any, attn_mask: Any = None) -> Tensor:
        final = pool(hidden_states(self.backbone, ids, None, attn_mask), attn_mask, "last")
        rewards: Tensor = self.score(final)[:, 0]
        return rewards


def pairwise_reward_loss(r_chosen: Tensor, r_rejected: Tensor) -> Tensor:
    if r_chosen.ndim != 1 or r_chosen.shape != r_rejected.shape:
        raise ValueError("bad reward shapes")
    return -F.logsigmoid(r_chosen - r_rejected).mean()


def _query_or_value(name: str, module: nn.Module) -> bool:
    return name.startswith("backbone.") and name.endswith((".q_proj", ".v_proj"))


def lora_classifier(
    clf: nn.Module,
    r: int,
    alpha: float,
    target: Callable[[str, nn.Module], bool] | None = None,
    init: str = "default",
    rng: PCG32 | int | None = None,
) -> list[str]:
    names = inject_lora(clf, _query_or_value if target is None else target, r, alpha, init, rng)
    clf.get_submodule("classifier" if hasattr(clf, "classifier") else "score").requires_grad_(True)
    return names


def train_classifier(
    clf: nn.Module,
    ids: Any,
    labels: Any,
    steps: int,
    batch_size: int,
    lr: float,
    rng: PCG32 | int | None,
    attn_mask: Any = None,
    weight_decay: float = 0.0,
) -> list[float]:
    x, y = _tensor(ids).long(), _tensor(labels).long()
    if steps < 1 or batch_size < 1:
        raise ValueError("bad schedule")
    if y.shape[:1] != x.shape[:1]:
        raise ValueError("bad label count")
    masks = None if attn_mask is None else _real(attn_mask, x)
    draws = _generator(rng)
    trainable = [p for p in clf.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=weight_decay)
    losses = []
    clf.train()
    for _ in range(steps):
        rows = torch.tensor([draws.below(len(x)) for _ in range(batch_size)])
        optimizer.zero_grad()
        _, loss = clf(x[rows], attn_mask=None if masks is None else masks[rows], labels=y[rows])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    clf.eval()
    return losses


def predict(clf: nn.Module, ids: Any, attn_mask: Any = None, batch_size: int = 64) -> NDArray[np.int64]:
    if batch_size < 1:
        raise ValueError("bad batch_size")
    inputs = _tensor(ids).long()
    shown = None if attn_mask is None else _real(attn_mask, inputs)
    winners = []
    clf.train(False)
    with torch.no_grad():
        for start in range(0, len(inputs), batch_size):
            part = slice(start, start + batch_size)
            out, _ = clf(inputs[part], attn_mask=None if shown is None else shown[part])
            winners.append(out.argmax(dim=-1))
    return np.array(torch.cat(winners).tolist(), dtype=np.int64)


def save_classifier(
    clf: Any, dir: str | Path, arch: str, tokenizer: str = "file", labels: Sequence[str] = ()
) -> None:
    if arch not in ARCHS:
        raise ValueError("bad arch")
    if any(isinstance(module, LoRALinear) for module in clf.modules()):
        raise ValueError("adapters present")
    label_names = list(labels) or [str(i) for i in range(clf.n_classes)]
    if len(label_names) != clf.n_classes:
        raise ValueError("bad labels")
    config = {
        "tl_arch": arch,
        "tl_tokenizer": tokenizer,
        "tl_format": 1,
        "tl_backbone": dataclasses.asdict(clf.backbone.config),
        "tl_head": {
            "kind": "sequence",
            "n_classes": int(clf.n_classes),
            "pool": clf.pool,
            "d_model": int(clf.d_model),
            "labels": label_names,
        },
    }
    weights = {key: value.cpu().float().contiguous().clone() for key, value in clf.state_dict().items()}
    folder = Path(dir)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True), encoding="utf-8")
    save_file(weights, str(folder / "model.safetensors"), metadata={"format": "tinyllm", "tl_arch": arch})


def load_classifier(dir: str | Path) -> tuple[SequenceClassifier, dict[str, Any]]:
    stored = json.loads((Path(dir) / "config.json").read_bytes())
    spec = stored.get("tl_head", {})
    if spec.get("kind") != "sequence":
        raise ValueError("bad head kind")
    body: nn.Module
    if stored["tl_arch"] == "gpt":
        body = GPT(GPTConfig(**stored["tl_backbone"]))
    else:
        body = BertEncoder(BertConfig(**{**stored["tl_backbone"], "dropout": 0.0}))
    model = SequenceClassifier(body, spec["d_model"], spec["n_classes"], spec["pool"])
    model.load_state_dict(load_file(str(Path(dir) / "model.safetensors")))
    return model.eval(), stored


def _unit_rows(embeddings: Any) -> NDArray[np.float64]:
    e = _doubles(embeddings)
    if e.ndim != 2 or not np.isfinite(e).all():
        raise ValueError("bad embeddings")
    peak = np.abs(e).max(axis=1, keepdims=True)
    e = e / np.where(peak > 0, peak, 1.0)
    norm = np.sqrt((e * e).sum(axis=1, keepdims=True))
    return _doubles(e / np.where(norm > 0, norm, 1.0))


def fit_linear_head(
    embeddings: Any, labels: Any, classes: Sequence[str], l2: float, iters: int = 50, threshold: float = 0.5
) -> dict[str, Any]:
    if len(classes) != 2:
        raise ValueError("bad classes")
    if not 0 <= threshold <= 1:
        raise ValueError("bad threshold")
    fitted = _doubles(logistic_regression_fit(_unit_rows(embeddings), labels, l2, iters))
    w, c = fitted[:-1], fitted[-1]
    return {
        "dim": len(w),
        "classes": list(classes),
        "W": np.stack([np.zeros_like(w), w]),
        "b": np.array([0.0, c]),
        "threshold": float(threshold),
        "l2": float(l2),
    }


def head_probs(head: Mapping[str, Any], embeddings: Any) -> NDArray[np.float64]:
    u, matrix = _unit_rows(embeddings), _doubles(head["W"])
    if u.shape[1] != matrix.shape[1]:
        raise ValueError("bad dimension")
    z = np.stack([(u * row).sum(axis=1) for row in matrix], axis=1) + _doubles(head["b"])
    with np.errstate(over="ignore", under="ignore"):
        odds = np.exp(z - z.max(axis=1, keepdims=True))
    return _doubles(odds / odds.sum(axis=1, keepdims=True))


def head_metrics(head: Mapping[str, Any], embeddings: Any, labels: Any) -> dict[str, float]:
    p = head_probs(head, embeddings)[:, -1]
    auc = roc_auc(p, labels)
    truth = _doubles(labels) == 1
    flagged = p >= head["threshold"]
    hits = int((flagged & truth).sum())
    return {
        "accuracy": float((flagged == truth).mean()),
        "precision": hits / int(flagged.sum()) if flagged.any() else 0.0,
        "recall": hits / int(truth.sum()),
        "auc": float(auc),
        "ece": float(ece(p, labels)),
    }


def _shaped(head: Mapping[str, Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    W, b, count = _doubles(head["W"]), _doubles(head["b"]), len(head["classes"])
    if W.shape != (count, head["dim"]) or b.shape != (count,):
        raise ValueError("bad head shapes")
    return W, b


def export_linear_head(
    head: Mapping[str, Any],
    embedding_model: str,
    path: str | Path,
    metrics: Mapping[str, float] | None = None,
) -> None:
    if not embedding_model:
        raise ValueError("bad model name")
    W, b = _shaped(head)
    if not (np.isfinite(W).all() and np.isfinite(b).all()):
        raise ValueError("bad weights")
    if len(b) < 2 or W.size == 0 or not all(head["classes"]) or not 0 <= head["threshold"] <= 1:
        raise ValueError("bad head")
    document = {
        "embedding_model": embedding_model,
        "dim": int(head["dim"]),
        "classes": list(head["classes"]),
        "W": W.tolist(),
        "b": b.tolist(),
        "threshold": float(head["threshold"]),
    }
    if metrics is not None:
        document["metrics"] = {name: float(value) for name, value in metrics.items()}
        if not np.isfinite(_doubles(list(metrics.values()))).all():
            raise ValueError("bad metrics")
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_text(json.dumps(document, sort_keys=True), encoding="utf-8")


def load_linear_head(path: str | Path) -> dict[str, Any]:
    loaded: dict[str, Any] = json.loads(Path(path).read_bytes())
    loaded["W"], loaded["b"] = _shaped(loaded)
    return loaded

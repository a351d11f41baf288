"""Fine-tuning heads: pool one vector from a backbone's hidden states, and apply one Linear.

Shapes: B rows of T positions, d hidden units, C classes. `attn_mask` is bool or 0/1, `[B, T]`, and true for a
real token; `None` means all real. An `Array` is a tensor, a NumPy array or a list, and is never changed.
`rng` is a `PCG32`, an int seed for one, or `None` for a fixed default; equal seeds give equal initial
weights. "Refuses" means raises `ValueError`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from headcheck.impl import (
    GPT,
    PCG32,
    BertConfig,
    BertEncoder,
    GPTConfig,
    LoRALinear,
    ece,
    files,
    inject_lora,
    logistic_predict_proba,
    logistic_regression_fit,
    merge_lora,
    roc_auc,
    trainable_fraction,
)
from headcheck.impl.arrays import Array, Floats, as_bool, as_float64, as_int64
from headcheck.impl.layers import new_linear
from headcheck.impl.lora import Target
from headcheck.impl.rng import Rng, as_rng

__all__ = [
    "ARCHS",
    "GPT",
    "PCG32",
    "POOLS",
    "BertConfig",
    "BertEncoder",
    "GPTConfig",
    "LoRALinear",
    "RewardHead",
    "SequenceClassifier",
    "TokenClassifier",
    "ece",
    "export_linear_head",
    "fit_linear_head",
    "head_metrics",
    "head_probs",
    "hidden_states",
    "inject_lora",
    "load_classifier",
    "load_linear_head",
    "logistic_predict_proba",
    "logistic_regression_fit",
    "lora_classifier",
    "merge_lora",
    "pairwise_reward_loss",
    "pool",
    "predict",
    "roc_auc",
    "save_classifier",
    "train_classifier",
    "trainable_fraction",
]

POOLS = ("cls", "mean", "last")
ARCHS = ("bert", "electra", "gpt")


def _at_least(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {value}")


def _one_of(choices: tuple[str, ...], name: str, value: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def _has_shape(shape: Sequence[int], name: str, x: Tensor | Floats) -> None:
    if list(x.shape) != list(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(x.shape)}")


# Hidden states and pooling


def _real_tokens(attn_mask: Array | None, batch: Tensor) -> Tensor:
    """The mask as bool `[B, T]`, for a batch of ids or of hidden states."""
    shape = batch.shape[:2]
    mask = as_bool(torch.ones(shape) if attn_mask is None else attn_mask)
    _has_shape(shape, "attn_mask", mask)
    return mask.to(batch.device)


def hidden_states(
    backbone: nn.Module, ids: Array, token_type_ids: Array | None = None, attn_mask: Array | None = None
) -> Tensor:
    """The backbone's hidden states, `[B, T, d]`.

    A backbone with a `hidden` method is a decoder. It is given the ids alone, so anything but right padding
    is refused. Any other backbone is called with all three inputs, in this order, as tensors.
    """
    ids = as_int64(ids)
    if ids.ndim != 2:
        raise ValueError(f"ids must be [B, T], not {list(ids.shape)}")
    mask = _real_tokens(attn_mask, ids)

    if callable(hidden := getattr(backbone, "hidden", None)):
        # Causal attention never reads what comes later, so only padding before a real token can leak.
        if (~mask[:, :-1] & mask[:, 1:]).any():
            raise ValueError("a decoder cannot see the mask: pad on the right")
        h: Tensor = hidden(ids)
    else:
        types = None if token_type_ids is None else as_int64(token_type_ids)
        h = backbone(ids, types, mask)
    return h


def pool(h: Tensor, attn_mask: Array | None, how: str) -> Tensor:
    """One vector for each row, `[B, d]`, in `h`'s dtype.

    "cls" is the first real position, "last" the last real position and "mean" the mean over real positions,
    for any mask: right padding, left padding, gaps. Whatever stands in padding, NaN and infinity included,
    has no effect and gets a zero gradient. Half precision is summed in at least float32.

    Refuses an unknown `how`, a mask of another shape, and a row with no real token.
    """
    _one_of(POOLS, "how", how)
    if h.ndim != 3:
        raise ValueError(f"h must be [B, T, d], not {list(h.shape)}")
    mask = _real_tokens(attn_mask, h)
    count = mask.sum(dim=1)  # [B]
    if not count.all():
        raise ValueError("every row needs at least one real token")

    if how == "mean":
        real = torch.where(mask[:, :, None], h, 0)  # select, don't multiply: NaN * 0 is NaN
        total = real.sum(dim=1, dtype=torch.promote_types(h.dtype, torch.float32))
        return (total / count[:, None]).to(h.dtype)

    # argmax finds the first of equal maxima: the first 1, or where the running count stops rising.
    position = mask.int().argmax(dim=1) if how == "cls" else mask.cumsum(dim=1).argmax(dim=1)
    return h[torch.arange(len(h)), position]


# Heads


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean loss of logits `[n, C]` against labels `[n]`."""
    n, n_classes = logits.shape
    _has_shape([n], "labels", labels)
    if ((labels < 0) | (labels >= n_classes)).any():
        raise ValueError(f"labels must be from 0 to {n_classes - 1}")
    if n == 0:
        return logits.sum()  # a mean of nothing is NaN; a sum of nothing is 0, and still backpropagates
    return F.cross_entropy(logits, labels)


class SequenceClassifier(nn.Module):
    """One class for each row.

    Attributes: `backbone`, `d_model`, `n_classes`, `pool`, `dropout` (an `nn.Dropout`) and `classifier`, a
    `Linear(d_model, n_classes)` with bias. Refuses `d_model < 1`, `n_classes < 2` and an unknown pool.
    """

    def __init__(
        self,
        backbone: nn.Module,
        d_model: int,
        n_classes: int,
        pool: str = "cls",
        dropout: float = 0.0,
        rng: Rng = None,
    ) -> None:
        super().__init__()
        _at_least(1, d_model=d_model)
        _at_least(2, n_classes=n_classes)
        _one_of(POOLS, "pool", pool)
        self.backbone = backbone
        self.d_model = d_model
        self.n_classes = n_classes
        self.pool = pool
        self.dropout = nn.Dropout(dropout)
        self.classifier = new_linear(d_model, n_classes, as_rng(rng))

    def forward(
        self,
        ids: Array,
        token_type_ids: Array | None = None,
        attn_mask: Array | None = None,
        labels: Array | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Logits `[B, C]` of the pooled vector after dropout, and the mean cross-entropy if given labels.

        In eval mode a right-padded row gets the logits that it gets alone.
        """
        h = hidden_states(self.backbone, ids, token_type_ids, attn_mask)
        logits = self.classifier(self.dropout(pool(h, attn_mask, self.pool)))
        if labels is None:
            return logits, None
        return logits, _cross_entropy(logits, as_int64(labels).to(h.device))


class TokenClassifier(nn.Module):
    """One label for each position.

    Attributes: `backbone`, `d_model`, `n_labels`, `dropout` (an `nn.Dropout`) and `classifier`, a
    `Linear(d_model, n_labels)` with bias. Refuses `d_model < 1` and `n_labels < 2`.
    """

    def __init__(
        self, backbone: nn.Module, d_model: int, n_labels: int, dropout: float = 0.0, rng: Rng = None
    ) -> None:
        super().__init__()
        _at_least(1, d_model=d_model)
        _at_least(2, n_labels=n_labels)
        self.backbone = backbone
        self.d_model = d_model
        self.n_labels = n_labels
        self.dropout = nn.Dropout(dropout)
        self.classifier = new_linear(d_model, n_labels, as_rng(rng))

    def forward(
        self,
        ids: Array,
        token_type_ids: Array | None = None,
        attn_mask: Array | None = None,
        labels: Array | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Logits `[B, T, C]` of the hidden states after dropout, and the cross-entropy if given labels.

        The loss is one mean over all the batch's counted positions: real, and labelled other than -100.
        With none counted it is 0.
        """
        h = self.dropout(hidden_states(self.backbone, ids, token_type_ids, attn_mask))
        logits = self.classifier(h)
        if labels is None:
            return logits, None
        labels = as_int64(labels).to(h.device)
        _has_shape(h.shape[:2], "labels", labels)
        counted = _real_tokens(attn_mask, h) & (labels != -100)
        # Select before the Linear: through `logits`, a NaN in padding would reach the weight's gradient.
        return logits, _cross_entropy(self.classifier(h[counted]), labels[counted])


class RewardHead(nn.Module):
    """One number for each row.

    Attributes: `backbone`, `d_model` and `score`, a `Linear(d_model, 1)` without bias, which would cancel in
    every comparison. Refuses `d_model < 1`.
    """

    def __init__(self, backbone: nn.Module, d_model: int, rng: Rng = None) -> None:
        super().__init__()
        _at_least(1, d_model=d_model)
        self.backbone = backbone
        self.d_model = d_model
        self.score = new_linear(d_model, 1, as_rng(rng), bias=False)

    def forward(self, ids: Array, attn_mask: Array | None = None) -> Tensor:
        """Rewards `[B]`: the score of each row's last real token."""
        h = hidden_states(self.backbone, ids, attn_mask=attn_mask)
        rewards: Tensor = self.score(pool(h, attn_mask, "last"))  # [B, 1]
        return rewards.squeeze(1)


def pairwise_reward_loss(r_chosen: Tensor, r_rejected: Tensor) -> Tensor:
    """The Bradley-Terry loss: the mean over pairs of `softplus(r_rejected - r_chosen)`.

    Finite for margins of ±1e4. Refuses unless both are `[B]`.
    """
    if r_chosen.ndim != 1 or r_chosen.shape != r_rejected.shape:
        raise ValueError(f"rewards must both be [B], not {list(r_chosen.shape)} and {list(r_rejected.shape)}")
    margin = r_chosen - r_rejected
    return -F.logsigmoid(margin).mean()  # exact everywhere, while F.softplus turns linear past 20


# Training


def _query_or_value(name: str, module: nn.Module) -> bool:
    return name.startswith("backbone.") and name.endswith((".q_proj", ".v_proj"))


def lora_classifier(
    clf: nn.Module, r: int, alpha: float, target: Target | None = None, init: str = "default", rng: Rng = None
) -> list[str]:
    """Add adapters with `inject_lora`, and return the adapted names in module order.

    The default target is each Linear under `backbone.` whose name ends in `.q_proj` or `.v_proj`.
    Afterwards exactly the adapters and all of the head (`classifier`, or `score`) require grad.
    """
    adapted = inject_lora(clf, target or _query_or_value, r, alpha, init, rng)
    # That froze the head too. It is new, with nothing to protect, and cannot learn while frozen.
    head = clf.get_submodule("score" if hasattr(clf, "score") else "classifier")
    head.requires_grad_(True)
    return adapted


def train_classifier(
    clf: nn.Module,
    ids: Array,
    labels: Array,
    steps: int,
    batch_size: int,
    lr: float,
    rng: Rng,
    attn_mask: Array | None = None,
    weight_decay: float = 0.0,
) -> list[float]:
    """Train for exactly `steps` updates, return each step's loss, and leave `clf` in eval mode.

    An update is one of AdamW (betas 0.9 and 0.999, eps 1e-8) over the parameters that require grad, in
    training mode, from that step's gradient alone. Its batch is `batch_size` of the `n` rows, each
    `rng.below(n)`, in order, with their masks.

    Refuses `steps < 1`, `batch_size < 1`, and a label count other than the row count.
    """
    _at_least(1, steps=steps, batch_size=batch_size)
    ids, labels, rng = as_int64(ids), as_int64(labels), as_rng(rng)
    mask = _real_tokens(attn_mask, ids)
    if labels.shape[:1] != ids.shape[:1]:
        raise ValueError(f"need a label for each of {len(ids)} rows, not {list(labels.shape)}")
    trainable = [p for p in clf.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=lr, weight_decay=weight_decay)

    clf.train()
    losses = []
    for _ in range(steps):
        rows = [rng.below(len(ids)) for _ in range(batch_size)]
        _, loss = clf(ids[rows], attn_mask=mask[rows], labels=labels[rows])
        optimizer.zero_grad()  # before backward, so that gradients from before this call go too
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    clf.eval()
    return losses


def predict(
    clf: nn.Module, ids: Array, attn_mask: Array | None = None, batch_size: int = 64
) -> NDArray[np.int64]:
    """The likeliest class of every row, `[n]`, with ties to the lowest, whatever `batch_size` is.

    Runs in eval mode without gradients, and leaves `clf` in eval mode. Refuses `batch_size < 1`.
    """
    _at_least(1, batch_size=batch_size)
    ids = as_int64(ids)
    mask = _real_tokens(attn_mask, ids)

    clf.eval()
    classes = []
    with torch.no_grad():
        for start in range(0, len(ids), batch_size):
            rows = slice(start, start + batch_size)
            logits, _ = clf(ids[rows], attn_mask=mask[rows])
            classes += logits.argmax(dim=-1).tolist()
    return np.array(classes, dtype=np.int64)


# The classifier directory


def save_classifier(
    clf: SequenceClassifier, dir: str | Path, arch: str, tokenizer: str = "file", labels: Sequence[str] = ()
) -> None:
    """Create `dir` and write two files in it.

    `config.json` is `{"tl_arch", "tl_tokenizer", "tl_format": 1, "tl_backbone", "tl_head"}`: the backbone's
    config as a dict, and `{"kind": "sequence", "n_classes", "pool", "d_model", "labels"}`. Labels default to
    "0", "1", ... and `tokenizer` is only a recorded name. `model.safetensors` is the state dict in float32,
    with metadata `{"format": "tinyllm", "tl_arch": arch}`.

    Refuses an unknown arch, unmerged adapters, and a wrong number of labels.
    """
    _one_of(ARCHS, "arch", arch)
    if not isinstance(clf, SequenceClassifier):
        raise ValueError(f"only a SequenceClassifier can be saved, not a {type(clf).__name__}")
    backbone: Any = clf.backbone
    if isinstance(backbone, BertEncoder if arch == "gpt" else GPT):
        raise ValueError(f"a {type(backbone).__name__} saved as {arch!r} could not be loaded")
    if any(isinstance(module, LoRALinear) for module in clf.modules()):
        raise ValueError("the model has unmerged adapters: call merge_lora first")
    names = [str(label) for label in labels] or [str(i) for i in range(clf.n_classes)]
    if len(names) != clf.n_classes:
        raise ValueError(f"need {clf.n_classes} labels, not {len(names)}")

    config = {
        "tl_arch": arch,
        "tl_tokenizer": str(tokenizer),
        "tl_format": 1,
        "tl_backbone": asdict(backbone.config),
        "tl_head": {
            "kind": "sequence",
            "n_classes": clf.n_classes,
            "pool": clf.pool,
            "d_model": clf.d_model,
            "labels": names,
        },
    }
    # Each tensor is converted, not the model: clf.float() would change the caller's own weights.
    state = {name: tensor.float().contiguous() for name, tensor in clf.state_dict().items()}
    weights = safetensors.torch.save(state, metadata={"format": "tinyllm", "tl_arch": arch})
    files.check_size(len(weights), files.MAX_WEIGHTS_BYTES)
    files.write_files(Path(dir), {"config.json": files.json_bytes(config), "model.safetensors": weights})


def _classifier_from(config: dict[str, Any]) -> SequenceClassifier:
    """The untrained model that a `config.json` describes, without dropout."""
    if (version := config.get("tl_format")) != 1:
        raise ValueError(f"tl_format is {version!r}, not 1: a newer version or another program wrote this")
    files.check_schema(config, "classifier")
    arch, sizes, head = config["tl_arch"], config["tl_backbone"], config["tl_head"]
    _one_of(ARCHS, "tl_arch", arch)
    _one_of(("sequence",), "the head's kind", head["kind"])
    if len(head["labels"]) != head["n_classes"]:
        raise ValueError(f"need {head['n_classes']} labels, not {len(head['labels'])}")

    backbone: nn.Module
    if arch == "gpt":
        backbone = GPT(GPTConfig(**sizes))
    else:
        backbone = BertEncoder(BertConfig(**sizes | {"dropout": 0.0}))
    return SequenceClassifier(backbone, head["d_model"], head["n_classes"], head["pool"])


def load_classifier(dir: str | Path) -> tuple[SequenceClassifier, dict[str, Any]]:
    """The saved classifier, in eval mode with dropout 0 in head and backbone, and its config as stored.

    The backbone is a `GPT` for "gpt", else a `BertEncoder`. A float32 model gives the same logits as before
    it was saved. Refuses a head that is not of kind "sequence".
    """
    path = Path(dir, "config.json")
    # The meta device has shapes but no storage, so a config that claims a vast model allocates nothing.
    with files.blaming(path, TypeError, RuntimeError), torch.device("meta"):
        config = files.read_json(path)
        clf = _classifier_from(config)

    path = Path(dir, "model.safetensors")
    with files.blaming(path, safetensors.SafetensorError, RuntimeError):
        files.check_file(path, files.MAX_WEIGHTS_BYTES)
        state = safetensors.torch.load_file(path)
        if any(tensor.dtype != torch.float32 for tensor in state.values()):
            raise ValueError("every tensor must be float32")
        # The loaded tensors map the file; copies stay whole when it is overwritten.
        clf.load_state_dict({name: tensor.clone() for name, tensor in state.items()}, assign=True)
    return clf.eval(), config


# The linear policy head


def _finite(name: str, x: Array, ndim: int) -> Floats:
    x = as_float64(x)
    if x.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimensions, not shape {list(x.shape)}")
    if not np.isfinite(x).all():
        raise ValueError(f"{name} must be finite")
    return x


def _unit(e: Floats) -> Floats:
    """`e / ‖e‖` for each row. A zero row stays zero."""
    u = np.zeros_like(e)
    nonzero = e.any(axis=1)
    # The norm squares its entries, so first bring the largest to 1: 1e300² overflows and 1e-300² is 0.
    scaled = e[nonzero] / np.abs(e[nonzero]).max(axis=1, keepdims=True)
    u[nonzero] = scaled / np.linalg.norm(scaled, axis=1, keepdims=True)
    return u


def _weights(head: Mapping[str, Any]) -> tuple[Floats, Floats]:
    """`W` `[C, dim]` and `b` `[C]`."""
    W, b = _finite("W", head["W"], ndim=2), _finite("b", head["b"], ndim=1)
    _has_shape([len(W)], "b", b)
    return W, b


def fit_linear_head(
    embeddings: Array,
    labels: Array,
    classes: Sequence[str],
    l2: float,
    iters: int = 50,
    threshold: float = 0.5,
) -> dict[str, Any]:
    """A two-class head, `{"dim", "classes", "W" [2, dim], "b" [2], "threshold", "l2"}`.

    `W = [0; w]` and `b = [0, c]`, where `logistic_regression_fit` finds `w` and `c` from the unit embeddings.
    Refuses other than two classes and a threshold outside [0, 1].
    """
    if len(classes) != 2:
        raise ValueError(f"a logistic fit needs exactly two classes, not {len(classes)}")
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, not {threshold}")
    e = _finite("embeddings", embeddings, ndim=2)
    fitted = logistic_regression_fit(_unit(e), labels, l2, iters)
    w, c = fitted[:-1], fitted[-1]
    # With class 0's logit held at zero, softmax gives class 1 exactly sigmoid(w · u + c).
    return {
        "dim": len(w),
        "classes": list(classes),
        "W": np.stack([np.zeros_like(w), w]),
        "b": np.array([0.0, c]),
        "threshold": threshold,
        "l2": l2,
    }


def head_probs(head: Mapping[str, Any], embeddings: Array) -> Floats:
    """`softmax(W u + b)` in float64, `[n, C]`, where `u = e / ‖e‖` and a zero `e` stays zero.

    `u` depends on the direction of `e` alone, for lengths from 1e-300 to 1e300, and large logits do not
    overflow. `W` and `b` may be lists. Refuses another dimension and non-finite embeddings.
    """
    W, b = _weights(head)
    e = _finite("embeddings", embeddings, ndim=2)
    _has_shape([len(e), W.shape[1]], "embeddings", e)
    logits = _unit(e) @ W.T + b  # [n, C]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))  # at most 1, so nothing overflows
    probs: Floats = odds / odds.sum(axis=1, keepdims=True)
    return probs


def head_metrics(head: Mapping[str, Any], embeddings: Array, labels: Array) -> dict[str, float]:
    """`{"accuracy", "precision", "recall", "auc", "ece"}` of `p`, the last class's probability.

    Labels are 0/1, 1 for that class. A row is flagged when `p` is at least the head's threshold, and an
    undefined precision is 0.0. Refuses labels of one class alone.
    """
    p = head_probs(head, embeddings)[:, -1]
    auc = roc_auc(p, labels)  # first, since it refuses labels that leave recall undefined
    positive = as_float64(labels) == 1
    flagged = p >= head["threshold"]
    return {
        "accuracy": float((flagged == positive).mean()),
        "precision": float(positive[flagged].mean()) if flagged.any() else 0.0,
        "recall": float(flagged[positive].mean()),
        "auc": auc,
        "ece": ece(p, labels),
    }


def _check_document(document: dict[str, Any]) -> None:
    """The schema, and what a schema cannot say: that `W` is `[classes, dim]`."""
    files.check_schema(document, "linear-head")
    n_classes, dim = len(document["classes"]), document["dim"]
    if [len(row) for row in document["W"]] != [dim] * n_classes:
        raise ValueError(f"W must have a row of {dim} weights for each of {n_classes} classes")


def export_linear_head(
    head: Mapping[str, Any],
    embedding_model: str,
    path: str | Path,
    metrics: Mapping[str, float] | None = None,
) -> None:
    """Write JSON with exactly `embedding_model`, `dim`, `classes`, `W`, `b`, `threshold`, and any `metrics`.

    Missing folders are created. Every number reads back as the same float64. Refuses an empty model name,
    shapes that do not match `classes` and `dim`, and a non-finite weight.
    """
    W, b = _weights(head)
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
    path = Path(path)
    with files.blaming(path):
        _check_document(document)
        files.write_files(path.parent, {path.name: files.json_bytes(document)})


def load_linear_head(path: str | Path) -> dict[str, Any]:
    """The exported document, with `W` and `b` as float64 arrays. Refuses wrong shapes."""
    path = Path(path)
    with files.blaming(path, OverflowError):
        document = files.read_json(path)
        _check_document(document)
        W, b = _weights(document)
    return document | {"dim": W.shape[1], "W": W, "b": b}  # dim is an int even where the file says 2.0

"""A correct `heads` built on a base class and small tables.

How it differs: Glorot weights and a small non-zero bias from a private torch generator, seeded from a copy
of the passed one; means are summed back to front, in float32 where that is enough; the encoder gets the
mask in the dtype it came in; refusals are of two `ValueError` subclasses; heads carry extra attributes; the
batches are drawn before the first step; torch's AdamW in its foreach form; exported numbers have 17 digits
and an exponent.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Final

import numpy as np
import numpy.typing as npt
import torch as th
from safetensors import numpy as stnp

from headcheck.impl import (
    GPT,
    PCG32,
    BertConfig,
    BertEncoder,
    GPTConfig,
    LoRALinear,
    ece,
    inject_lora,
    logistic_predict_proba,
    logistic_regression_fit,
    merge_lora,
    roc_auc,
    trainable_fraction,
)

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

F64 = npt.NDArray[np.float64]


class ShapeMismatch(ValueError):
    def __init__(self, found: object, wanted: object = None) -> None:
        super().__init__(found, wanted)

    def __str__(self) -> str:
        return "E1: {} does not fit {}".format(*self.args)


class Unsupported(ValueError):
    def __str__(self) -> str:
        return f"E2: cannot work with {self.args[0]!r}"


def _th(x: Any) -> th.Tensor:
    return x if isinstance(x, th.Tensor) else th.as_tensor(np.asarray(x).copy())


def _np(x: Any) -> F64:
    plain = x.to(th.float64).numpy(force=True) if isinstance(x, th.Tensor) else x
    return np.asarray(plain, dtype=np.float64).copy()


def _pcg(rng: Any) -> Any:
    return rng if hasattr(rng, "below") else PCG32(7919 if rng is None else int(rng))


def _mask_for(x: th.Tensor, attn_mask: Any) -> th.Tensor:
    m = th.full(x.shape[:2], True) if attn_mask is None else _th(attn_mask).bool()
    if m.shape != x.shape[:2]:
        raise ShapeMismatch(list(m.shape), list(x.shape))
    return m.to(x.device)


def _at(h: th.Tensor, t: th.Tensor) -> th.Tensor:
    return h.gather(1, t.view(-1, 1, 1).expand(-1, 1, h.shape[2])).squeeze(1)


def _average(h: th.Tensor, m: th.Tensor) -> th.Tensor:
    backwards = h.masked_fill(~m.unsqueeze(2), 0.0).flip(1)
    total = backwards.sum(1, dtype=th.promote_types(h.dtype, th.float32))
    if not total.isfinite().all():
        total = backwards.sum(1, dtype=th.float64)
    return (total / m.sum(1, keepdim=True)).to(h.dtype)


# Of equal values argmax takes the first, and the running count peaks at the last real token.
_READERS: Final[dict[str, Callable[[th.Tensor, th.Tensor], th.Tensor]]] = {
    "cls": lambda h, m: _at(h, m.long().argmax(1)),
    "mean": _average,
    "last": lambda h, m: _at(h, m.cumsum(1).argmax(1)),
}
POOLS: Final = tuple(_READERS)
ARCHS: Final = ("bert", "electra", "gpt")


def pool(h: th.Tensor, attn_mask: Any, how: str) -> th.Tensor:
    """One vector for each row."""
    if how not in POOLS:
        raise Unsupported(how)
    m = _mask_for(h, attn_mask)
    if 0 in (sizes := m.sum(1).tolist()):
        raise Unsupported(sizes)
    return _READERS[how](h, m)


def hidden_states(backbone: Any, ids: Any, token_type_ids: Any = None, attn_mask: Any = None) -> th.Tensor:
    """One vector for each token."""
    x = _th(ids).to(th.int64)
    m = _mask_for(x, attn_mask)
    if hasattr(backbone, "hidden") and callable(backbone.hidden):
        if (m.long().diff(dim=1) > 0).any():
            raise Unsupported(m.tolist())
        return _th(backbone.hidden(x))
    kinds = token_type_ids if token_type_ids is None else _th(token_type_ids).to(th.int64)
    return _th(backbone(x, kinds, m.long() if attn_mask is None else _th(attn_mask)))


class _Head(th.nn.Module):
    """A backbone, and the size of what is read from it."""

    def __init__(self, backbone: th.nn.Module, d_model: int, n_outputs: int, fewest: int) -> None:
        super().__init__()
        if d_model < 1 or n_outputs < fewest:
            raise Unsupported((d_model, n_outputs))
        self.d_model = d_model
        self.n_outputs = n_outputs
        self.backbone = backbone

    def _readout(self, rng: Any, *, bias: bool) -> th.nn.Linear:
        noise = th.Generator().manual_seed(copy.deepcopy(_pcg(rng)).next_u32())
        out = th.nn.Linear(in_features=self.d_model, out_features=self.n_outputs, bias=bias)
        th.nn.init.xavier_normal_(out.weight, gain=0.5, generator=noise)
        if bias:
            th.nn.init.uniform_(out.bias, -0.05, 0.05, generator=noise)
        return out

    def extra_repr(self) -> str:
        return f"{self.d_model} -> {self.n_outputs}"


class SequenceClassifier(_Head):
    """A class for each row."""

    def __init__(
        self,
        backbone: th.nn.Module,
        d_model: int,
        n_classes: int,
        pool: str = "cls",
        dropout: float = 0.0,
        rng: Any = None,
    ) -> None:
        super().__init__(backbone, d_model, n_classes, fewest=2)
        if pool not in POOLS:
            raise Unsupported(pool)
        self.n_classes, self.pool = n_classes, pool
        self.classifier = self._readout(rng, bias=True)
        self.dropout = th.nn.Dropout(dropout)

    def forward(
        self, ids: Any, token_type_ids: Any = None, attn_mask: Any = None, labels: Any = None
    ) -> tuple[th.Tensor, th.Tensor | None]:
        z = hidden_states(self.backbone, ids, token_type_ids=token_type_ids, attn_mask=attn_mask)
        z = pool(z, attn_mask=attn_mask, how=self.pool)
        z = self.dropout(z)
        z = self.classifier(z)
        if labels is not None:
            return z, th.nn.functional.cross_entropy(
                z, _th(labels).long().to(z.device), reduction="none"
            ).mean()
        return z, None


class TokenClassifier(_Head):
    """A label for each token."""

    def __init__(
        self, backbone: th.nn.Module, d_model: int, n_labels: int, dropout: float = 0.0, rng: Any = None
    ) -> None:
        super().__init__(backbone, d_model, n_labels, fewest=2)
        self.n_labels = n_labels
        self.classifier = self._readout(rng, bias=True)
        self.dropout = th.nn.Dropout(dropout)

    def forward(
        self, ids: Any, token_type_ids: Any = None, attn_mask: Any = None, labels: Any = None
    ) -> tuple[th.Tensor, th.Tensor | None]:
        z = hidden_states(self.backbone, ids, token_type_ids=token_type_ids, attn_mask=attn_mask)
        z = self.classifier(self.dropout(z))
        if labels is None:
            return z, None
        y = _th(labels).long().to(z.device).masked_fill(~_mask_for(z, attn_mask), -100)
        where = th.where(y != -100)
        terms = th.nn.functional.nll_loss(z[where].log_softmax(-1), y[where], reduction="none")
        return z, terms.flip(0).mean() if terms.numel() else terms.sum()


class RewardHead(_Head):
    """A number for each row."""

    def __init__(self, backbone: th.nn.Module, d_model: int, rng: Any = None) -> None:
        super().__init__(backbone, d_model, 1, fewest=1)
        self.score = self._readout(rng, bias=False)

    def forward(self, ids: Any, attn_mask: Any = None) -> th.Tensor:
        z = hidden_states(self.backbone, ids, token_type_ids=None, attn_mask=attn_mask)
        return th.squeeze(self.score(pool(z, attn_mask=attn_mask, how="last")), dim=1)


def pairwise_reward_loss(r_chosen: th.Tensor, r_rejected: th.Tensor) -> th.Tensor:
    """Softplus turns linear at 40, where float64 can no longer tell; its default of 20 is too early."""
    if {r_chosen.shape, r_rejected.shape} != {(r_chosen.numel(),)}:
        raise ShapeMismatch(list(r_chosen.shape), list(r_rejected.shape))
    return th.mean(th.nn.functional.softplus(r_rejected - r_chosen, threshold=40))


def lora_classifier(
    clf: Any,
    r: int,
    alpha: float,
    target: Callable[[str, th.nn.Module], bool] | None = None,
    init: str = "default",
    rng: Any = None,
) -> list[str]:
    """Leave only the adapters and the readout to train."""
    inside = (name for name, _ in clf.backbone.named_modules(prefix="backbone"))
    wanted = {name for name in inside if name[-7:] in (".q_proj", ".v_proj")}
    chooser = target if target is not None else lambda name, module: name in wanted
    swapped = inject_lora(model=clf, target=chooser, r=r, alpha=alpha, init=init, rng=rng)
    for weight in (clf.score if hasattr(clf, "score") else clf.classifier).parameters():
        weight.requires_grad_()
    return swapped


def train_classifier(
    clf: th.nn.Module,
    ids: Any,
    labels: Any,
    steps: int,
    batch_size: int,
    lr: float,
    rng: Any,
    attn_mask: Any = None,
    weight_decay: float = 0.0,
) -> list[float]:
    """Fit in place, and give the loss before each update."""
    if not (steps >= 1 and batch_size >= 1):
        raise Unsupported((steps, batch_size))
    columns = {"ids": _th(ids).long(), "labels": _th(labels).long()}
    n = len(columns["ids"])
    if columns["labels"].shape[:1] != (n,):
        raise ShapeMismatch(list(columns["labels"].shape), n)
    if attn_mask is not None:
        columns["attn_mask"] = _mask_for(columns["ids"], attn_mask)
    draw = _pcg(rng).below
    schedule = th.tensor([draw(n) for _ in range(steps * batch_size)]).view(steps, batch_size)
    free = filter(lambda weight: weight.requires_grad, clf.parameters())
    adamw = th.optim.AdamW(free, lr, weight_decay=weight_decay, foreach=True)
    curve = []
    clf.train(mode=True)
    try:
        for batch in schedule:
            batch_ids = columns["ids"][batch]
            _, objective = clf(batch_ids, **{key: columns[key][batch] for key in columns if key != "ids"})
            adamw.zero_grad(set_to_none=True)
            objective.backward()
            adamw.step()
            curve.append(objective.detach())
    finally:
        clf.train(mode=False)
    return th.stack(curve).tolist()


def predict(
    clf: th.nn.Module, ids: Any, attn_mask: Any = None, batch_size: int = 64
) -> npt.NDArray[np.int64]:
    """The likeliest class of each row."""
    if not batch_size >= 1:
        raise Unsupported(batch_size)
    x = _th(ids).long()
    m = _mask_for(x, attn_mask)
    best: list[int] = []
    clf.train(mode=False)
    while (done := len(best)) < len(x):
        with th.no_grad():
            z, _ = clf(x[done:][:batch_size], token_type_ids=None, attn_mask=m[done:][:batch_size])
        best += z.max(-1).indices.tolist()
    return np.asarray(best, np.int64)


def save_classifier(
    clf: Any, dir: str | Path, arch: str, tokenizer: str = "file", labels: Sequence[str] = ()
) -> None:
    """Write the weights and what is needed to rebuild the model."""
    for part in clf.modules():
        if isinstance(part, LoRALinear):
            raise Unsupported(type(part).__name__)
    if arch not in ARCHS:
        raise Unsupported(arch)
    titles = tuple(labels) or tuple(f"{k}" for k in range(clf.n_classes))
    if len(titles) != clf.n_classes:
        raise ShapeMismatch(titles, clf.n_classes)
    card: dict[str, Any] = {"tl_format": 1, "tl_head": {"pool": clf.pool, "kind": "sequence"}}
    card["tl_head"].update(labels=titles, n_classes=len(titles), d_model=int(clf.d_model))
    card.update(tl_tokenizer=tokenizer, tl_backbone=asdict(clf.backbone.config), tl_arch=arch)
    arrays = {key: _np(value).astype(np.float32, order="C") for key, value in clf.state_dict().items()}
    Path(dir).mkdir(parents=True, exist_ok=True)
    stnp.save_file(arrays, Path(dir, "model.safetensors"), {"format": "tinyllm", "tl_arch": arch})
    Path(dir, "config.json").write_text(json.dumps(card, separators=(",", ":")) + "\n", "ascii")


def load_classifier(dir: str | Path) -> tuple[SequenceClassifier, dict[str, Any]]:
    """The saved model, ready for inference, and its card."""
    card = json.loads(Path(dir, "config.json").read_text("utf-8-sig"))
    trunk: th.nn.Module
    match card:
        case {"tl_head": {"kind": "sequence"}, "tl_arch": "gpt", "tl_backbone": sizes}:
            trunk = GPT(config=GPTConfig(**sizes))
        case {"tl_head": {"kind": "sequence"}, "tl_backbone": sizes}:
            trunk = BertEncoder(config=replace(BertConfig(**sizes), dropout=0.0))
        case _:
            raise Unsupported(card)
    rebuilt = SequenceClassifier(
        trunk, **{key: card["tl_head"][key] for key in ("d_model", "n_classes", "pool")}
    )
    arrays = stnp.load_file(Path(dir, "model.safetensors"))
    rebuilt.load_state_dict({key: th.tensor(value) for key, value in arrays.items()})
    return rebuilt.train(mode=False), card


def _on_sphere(embeddings: Any) -> F64:
    """`hypot` never forms a square, so no length is too large or too small."""
    points = _np(embeddings)
    if points.ndim != 2:
        raise ShapeMismatch(points.shape, "[n, dim]")
    if np.isnan(points).any() or np.isinf(points).any():
        raise Unsupported(points)
    radius = np.hypot.reduce(points, axis=1, keepdims=True, initial=0.0)
    return _np(np.divide(points, radius, out=np.zeros_like(points), where=radius > 0))


def fit_linear_head(
    embeddings: Any, labels: Any, classes: Sequence[str], l2: float, iters: int = 50, threshold: float = 0.5
) -> dict[str, Any]:
    """A logistic regression, written as a softmax whose first logit is zero."""
    if len(classes) != 2 or not (threshold >= 0 and threshold <= 1):
        raise Unsupported((classes, threshold))
    *slope, shift = logistic_regression_fit(X=_on_sphere(embeddings), y=labels, l2=l2, iters=iters)
    solution = {"W": _np([[0] * len(slope), slope]), "b": _np([0, shift])}
    return {"classes": list(classes), **solution, "dim": len(slope), "l2": l2, "threshold": threshold}


def head_probs(head: Mapping[str, Any], embeddings: Any) -> F64:
    """A distribution over the classes for each embedding."""
    points, planes = _on_sphere(embeddings), _np(head["W"])
    if points.shape[1:] != planes.shape[1:]:
        raise ShapeMismatch(points.shape, planes.shape)
    # One column for each embedding, with the coordinates added last to first.
    evidence = np.array([np.add.reduce(points[:, ::-1] * plane[::-1], axis=1) for plane in planes])
    evidence += _np(head["b"]).reshape(-1, 1)
    with np.errstate(over="ignore", under="ignore"):
        mass = np.exp(evidence - evidence.max(0))
    return _np((mass / sum(mass[::-1])).T)


def head_metrics(head: Mapping[str, Any], embeddings: Any, labels: Any) -> dict[str, float]:
    """How well the last class is told from the rest."""
    score, y = head_probs(head, embeddings)[..., -1], _np(labels).astype(int)
    ranking = roc_auc(scores=score, labels=y)
    raised = ~(score < head["threshold"])
    values = {
        "auc": ranking,
        "accuracy": np.count_nonzero(raised == y) / y.size,
        "ece": ece(probs=score, labels=y),
        "precision": y[raised].mean() if raised.any() else 0,
        "recall": raised[y == 1].mean(),
    }
    return {key: float(value) for key, value in values.items()}


def _parameters(head: Mapping[str, Any]) -> dict[str, F64]:
    rows = len(head["classes"])
    found = {"b": _np(head["b"]), "W": _np(head["W"])}
    for key, wanted in (("b", (rows,)), ("W", (rows, head["dim"]))):
        if found[key].shape != wanted:
            raise ShapeMismatch(found[key].shape, wanted)
    return found


def _spell(value: object) -> str:
    """JSON in which each float has the 17 digits that pin it down."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} : {_spell(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[ " + ", ".join(map(_spell, value)) + " ]"
    if not isinstance(value, float):
        return json.dumps(value)
    if not np.isfinite(value):
        raise Unsupported(value)
    return f"{value:.16e}"


def export_linear_head(
    head: Mapping[str, Any],
    embedding_model: str,
    path: str | Path,
    metrics: Mapping[str, float] | None = None,
) -> None:
    """Write the head for a scorer in any language."""
    numbers = {key: value.tolist() for key, value in _parameters(head).items()}
    names, cut, dim = list(head["classes"]), float(head["threshold"]), int(head["dim"])
    if not all([embedding_model, *names, len(names) >= 2, dim >= 1, 0 <= cut <= 1]):
        raise Unsupported((embedding_model, names, dim, cut))
    extra = (
        {} if metrics is None else {"metrics": dict(zip(metrics, map(float, metrics.values()), strict=True))}
    )
    body = {"classes": names, "threshold": cut, **extra, "dim": dim, "embedding_model": embedding_model}
    for folder in reversed(Path(path).parents):
        folder.mkdir(exist_ok=True)
    Path(path).write_text(_spell(body | numbers), "ascii")


def load_linear_head(path: str | Path) -> dict[str, Any]:
    """Read what `export_linear_head` wrote."""
    body = dict(json.loads(Path(path).read_text("utf-8-sig")))
    body.update(_parameters(body))
    return body

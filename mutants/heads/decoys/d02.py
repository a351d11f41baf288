"""A correct `heads` that does by hand what torch could do for it.

How it differs: uniform weights and a non-zero bias from the generator's init substream, so a passed
generator does not advance; real tokens are packed and added one by one; a `None` mask becomes an all-real
one; every refusal is a `HeadsError`; models are called by position; AdamW and the cross-entropy are
written out, and training leaves no gradients; each head's Linear is registered before its backbone; JSON
is indented with tabs, keys in reverse order, and is not escaped to ASCII.
"""

from __future__ import annotations

import json
import math
import operator
import pathlib
import typing as t
from dataclasses import fields

import numpy
import safetensors.torch
import torch

from headcheck.impl import GPT as GPT
from headcheck.impl import PCG32 as PCG32
from headcheck.impl import BertConfig as BertConfig
from headcheck.impl import BertEncoder as BertEncoder
from headcheck.impl import GPTConfig as GPTConfig
from headcheck.impl import LoRALinear as LoRALinear
from headcheck.impl import ece as ece
from headcheck.impl import inject_lora as inject_lora
from headcheck.impl import logistic_predict_proba as logistic_predict_proba
from headcheck.impl import logistic_regression_fit as logistic_regression_fit
from headcheck.impl import merge_lora as merge_lora
from headcheck.impl import roc_auc as roc_auc
from headcheck.impl import trainable_fraction as trainable_fraction

ARCHS = "bert", "electra", "gpt"
POOLS = "cls", "mean", "last"

Data: t.TypeAlias = t.Any
Seed: t.TypeAlias = PCG32 | int | None
Matrix: t.TypeAlias = numpy.ndarray[t.Any, numpy.dtype[numpy.float64]]
Output: t.TypeAlias = tuple[torch.Tensor, torch.Tensor | None]


class HeadsError(ValueError):
    """The call cannot be honoured."""


def insist(condition: object, expectation: str) -> None:
    if not condition:
        raise HeadsError(f"Expected {expectation}.")


def as_long(data: Data) -> torch.Tensor:
    if torch.is_tensor(data):
        return data.to(torch.long)
    return torch.tensor(numpy.asarray(data).tolist(), dtype=torch.long)


def as_matrix(data: Data) -> Matrix:
    return numpy.array(data.tolist() if torch.is_tensor(data) else data, dtype="f8", order="C")


def as_flags(attn_mask: Data, over: torch.Tensor) -> torch.Tensor:
    if attn_mask is None:
        return over.new_ones(over.size()[:2], dtype=torch.bool)
    flags = as_long(attn_mask).to(device=over.device, dtype=torch.bool)
    insist(flags.size() == over.size()[:2], "one flag for each token")
    return flags


def as_stream(rng: Seed) -> PCG32:
    if isinstance(rng, t.SupportsIndex):
        return PCG32(operator.index(rng))
    return PCG32(271828) if rng is None else rng


# The policy head


def directions(embeddings: Data) -> Matrix:
    """Scaling by a power of two is exact, and brings the squares into range."""
    vectors = as_matrix(embeddings)
    insist(vectors.ndim == 2, "a table of vectors")
    insist(numpy.all(numpy.isfinite(vectors)), "ordinary numbers")
    _, exponents = numpy.frexp(numpy.max(abs(vectors), axis=1))
    numpy.ldexp(vectors, -exponents[:, None], out=vectors)
    lengths = numpy.linalg.norm(vectors, axis=1)
    vectors[lengths != 0] /= lengths[lengths != 0, None]
    return vectors


def head_probs(head: t.Mapping[str, t.Any], embeddings: Data) -> Matrix:
    units, slopes = directions(embeddings), as_matrix(head["W"])
    insist(units.shape[-1] == slopes.shape[-1], "vectors as wide as the head")
    table: Matrix = as_matrix(head["b"]) + numpy.sum(units[:, None, :] * slopes, axis=2)
    with numpy.errstate(all="ignore"):
        table -= numpy.max(table, axis=1)[:, None]
        numpy.exp(table, out=table)
    table /= numpy.sum(table, axis=1)[:, None]
    return table


def fit_linear_head(
    embeddings: Data,
    labels: Data,
    classes: t.Sequence[str],
    l2: float,
    iters: int = 50,
    threshold: float = 0.5,
) -> dict[str, t.Any]:
    insist(0.0 <= threshold <= 1.0, "a probability as the cut-off")
    insist(len(classes) == 2, "a binary problem")
    units = directions(embeddings)
    both = numpy.zeros((2, units.shape[1] + 1))
    both[1] = logistic_regression_fit(units, as_long(labels).tolist(), l2, iters=iters)
    head: dict[str, t.Any] = {"l2": l2, "threshold": threshold}
    head.update(b=both[:, -1].copy(), W=both[:, :-1].copy(), classes=[*classes], dim=units.shape[1])
    return head


def head_metrics(head: t.Mapping[str, t.Any], embeddings: Data, labels: Data) -> dict[str, float]:
    risk = head_probs(head, embeddings).T[-1]
    actual = as_long(labels).tolist()
    report = {"ece": float(ece(risk, actual)), "auc": float(roc_auc(risk, actual))}
    cells = [2 * label + int(p >= head["threshold"]) for label, p in zip(actual, risk, strict=True)]
    tn, fp, fn, tp = (cells.count(cell) for cell in range(4))
    report["recall"] = tp / (tp + fn)
    report["precision"] = tp / max(tp + fp, 1)
    report["accuracy"] = (tp + tn) / len(cells)
    return report


def with_arrays(head: t.Mapping[str, t.Any]) -> dict[str, t.Any]:
    slopes, offsets = as_matrix(head["W"]), as_matrix(head["b"])
    insist(offsets.shape == (len(head["classes"]),), "one offset for each class")
    insist(slopes.shape == (len(offsets), head["dim"]), "one row of the stated width for each class")
    return {**head, "W": slopes, "b": offsets}


def write_json(path: pathlib.Path, content: dict[str, t.Any]) -> None:
    text = json.dumps(dict(reversed(content.items())), indent="\t", ensure_ascii=False, allow_nan=False)
    path.write_bytes(f"{text}\n".encode(errors="backslashreplace"))


def export_linear_head(
    head: t.Mapping[str, t.Any],
    embedding_model: str,
    path: str | pathlib.Path,
    metrics: t.Mapping[str, float] | None = None,
) -> None:
    head = with_arrays(head)
    insist(all(map(math.isfinite, [*head["W"].flat, *head["b"]])), "ordinary numbers")
    insist(embedding_model, "to be told what made the vectors")
    insist(head["dim"] >= 1 and 0.0 <= head["threshold"] <= 1.0, "a usable head")
    insist(len(head["classes"]) > 1 and "" not in list(head["classes"]), "several named classes")
    content: dict[str, t.Any] = {"embedding_model": embedding_model, "dim": head["W"].shape[1]}
    content |= {"classes": [*head["classes"]], "threshold": float(head["threshold"])}
    content |= {key: head[key].tolist() for key in "Wb"}
    if metrics is not None:
        content["metrics"] = {key: float(metrics[key]) for key in metrics}
    pathlib.Path(path).absolute().parent.mkdir(exist_ok=True, parents=True)
    write_json(pathlib.Path(path), content)


def load_linear_head(path: str | pathlib.Path) -> dict[str, t.Any]:
    with pathlib.Path(path).open("rb") as file:
        return with_arrays(json.load(file))


# Pooling and the three heads


def pool(h: torch.Tensor, attn_mask: Data, how: str) -> torch.Tensor:
    flags = as_flags(attn_mask, h)
    insist(flags.any(1).all(), "something to read in every sequence")
    insist(how in POOLS, "a strategy that exists")
    packed = h[flags]  # [all real tokens, d], row after row
    lengths = flags.sum(1)
    ends = lengths.cumsum(0)
    if how != "mean":
        return packed.index_select(0, ends - 1 if how == "last" else ends - lengths)
    owner = flags.nonzero()[:, 0]
    sums = h.new_zeros((h.size(0), h.size(2)), dtype=torch.float64).index_add(0, owner, packed.double())
    return sums.div(lengths.unsqueeze(1)).type_as(h)


def hidden_states(
    backbone: t.Any, ids: Data, token_type_ids: Data = None, attn_mask: Data = None
) -> torch.Tensor:
    ids = as_long(ids)
    flags = as_flags(attn_mask, ids)
    causal = getattr(backbone, "hidden", None)
    if not callable(causal):
        segments = as_long(token_type_ids) if token_type_ids is not None else None
        return t.cast(torch.Tensor, backbone(ids, segments, flags))
    prefix = torch.arange(ids.size(1), device=ids.device) < flags.sum(1, keepdim=True)
    insist(torch.equal(flags, prefix), "filler only after the text for a causal model")
    return t.cast(torch.Tensor, causal(ids))


def projection(fan_in: int, fan_out: int, biased: bool, rng: Seed) -> torch.nn.Linear:
    insist(fan_in >= 1, "a positive width")
    stream = as_stream(rng).substream("init")
    made = torch.nn.Linear(fan_in, fan_out, biased)
    for tensor in made.parameters():
        drawn = [(2 * stream.uniform() - 1) / math.sqrt(fan_in) for _ in range(tensor.numel())]
        tensor.data = torch.tensor(drawn).view_as(tensor)
    return made


def surprise(logits: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    """The mean cross-entropy; over no rows, a zero that still has a gradient."""
    insist(answers.size() == logits.size()[:1], "one answer for each prediction")
    each = logits.log_softmax(1).gather(1, answers.to(logits.device).unsqueeze(1)).neg()
    return each.mean() if len(each) else each.sum()


class RewardHead(torch.nn.Module):
    def __init__(self, backbone: torch.nn.Module, d_model: int, rng: Seed = None) -> None:
        super().__init__()
        self.score = projection(d_model, 1, False, rng)
        self.d_model = d_model
        self.backbone = backbone

    def forward(self, ids: Data, attn_mask: Data = None) -> torch.Tensor:
        states = hidden_states(self.backbone, ids, attn_mask=attn_mask)
        return torch.flatten(self.score(pool(states, attn_mask, how="last")))


class TokenClassifier(torch.nn.Module):
    ignore_index = -100

    def __init__(
        self, backbone: torch.nn.Module, d_model: int, n_labels: int, dropout: float = 0.0, rng: Seed = None
    ) -> None:
        insist(n_labels >= 2, "a choice of tags")
        super().__init__()
        self.classifier = projection(d_model, n_labels, True, rng)
        self.dropout = torch.nn.Dropout(dropout)
        self.backbone = backbone
        self.n_labels = n_labels
        self.d_model = d_model

    def forward(
        self, ids: Data, token_type_ids: Data = None, attn_mask: Data = None, labels: Data = None
    ) -> Output:
        states = hidden_states(self.backbone, ids, token_type_ids, attn_mask)
        logits = self.classifier(self.dropout(states))
        loss = None
        if labels is not None:
            answers = as_long(labels).to(logits.device)
            scored = answers.ne(self.ignore_index).logical_and(as_flags(attn_mask, logits))
            loss = surprise(logits[scored], answers[scored])
        return logits, loss


class SequenceClassifier(torch.nn.Module):
    def __init__(
        self,
        backbone: torch.nn.Module,
        d_model: int,
        n_classes: int,
        pool: str = "cls",
        dropout: float = 0.0,
        rng: Seed = None,
    ) -> None:
        insist(n_classes >= 2, "a choice of answers")
        insist(pool in POOLS, "a strategy that exists")
        super().__init__()
        self.classifier = projection(d_model, n_classes, True, rng)
        self.dropout = torch.nn.Dropout(dropout)
        self.backbone = backbone
        self.pool = pool
        self.n_classes = n_classes
        self.d_model = d_model

    def forward(
        self, ids: Data, token_type_ids: Data = None, attn_mask: Data = None, labels: Data = None
    ) -> Output:
        summary = pool(hidden_states(self.backbone, ids, token_type_ids, attn_mask), attn_mask, self.pool)
        logits = self.classifier(self.dropout(summary))
        return logits, surprise(logits, as_long(labels)) if labels is not None else None


def pairwise_reward_loss(r_chosen: torch.Tensor, r_rejected: torch.Tensor) -> torch.Tensor:
    insist(r_chosen.dim() == r_rejected.dim() == 1, "flat lists of scores")
    insist(len(r_chosen) == len(r_rejected), "scores in pairs")
    regret = r_rejected - r_chosen
    return torch.logaddexp(regret, torch.zeros_like(regret)).flip(0).mean()


# Training


def lora_classifier(
    clf: torch.nn.Module,
    r: int,
    alpha: float,
    target: t.Callable[[str, torch.nn.Module], bool] | None = None,
    init: str = "default",
    rng: Seed = None,
) -> list[str]:
    def usual(name: str, module: torch.nn.Module) -> bool:
        steps = name.split(".")
        return steps[0] == "backbone" and steps[-1] in {"q_proj", "v_proj"}

    adapted = inject_lora(clf, target or usual, r=r, alpha=alpha, init=init, rng=as_stream(rng))
    for name, tensor in clf.named_parameters():
        if name.partition(".")[0] in {"classifier", "score"}:
            tensor.requires_grad = True
    return [*adapted]


class Moments:
    """AdamW's state for one parameter."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.first = torch.zeros_like(tensor)
        self.second = torch.zeros_like(tensor)
        self.updates = 0

    def descend(self, lr: float, decay: float) -> None:
        grad = self.tensor.grad
        if grad is None:
            return
        self.updates += 1
        self.first.mul_(0.9).add_(grad, alpha=0.1)
        self.second.mul_(0.999).addcmul_(grad, grad, value=0.001)
        spread = (self.second / (1 - 0.999**self.updates)).sqrt_().add_(1e-8)
        self.tensor.mul_(1 - lr * decay).addcdiv_(self.first, spread, value=-lr / (1 - 0.9**self.updates))
        self.tensor.grad = None


def train_classifier(
    clf: torch.nn.Module,
    ids: Data,
    labels: Data,
    steps: int,
    batch_size: int,
    lr: float,
    rng: Seed,
    attn_mask: Data = None,
    weight_decay: float = 0.0,
) -> list[float]:
    insist(min(steps, batch_size) >= 1, "some work to do")
    ids, labels = as_long(ids), as_long(labels)
    insist(labels.dim() and len(labels) == len(ids), "one answer for each sequence")
    flags, stream = as_flags(attn_mask, ids), as_stream(rng)
    state = [Moments(tensor) for tensor in clf.parameters() if tensor.requires_grad]
    history: list[float] = []
    clf.train().zero_grad()
    while len(history) < steps:
        picks = [stream.below(len(ids)) for _ in range(batch_size)]
        loss = clf(ids[picks, :], None, flags[picks, :], labels[picks, ...])[1]
        history.append(float(loss.detach()))
        loss.backward()
        with torch.no_grad():
            for moments in state:
                moments.descend(lr, weight_decay)
    clf.eval()
    return history


def predict(
    clf: torch.nn.Module, ids: Data, attn_mask: Data = None, batch_size: int = 64
) -> numpy.ndarray[t.Any, numpy.dtype[numpy.int64]]:
    insist(batch_size >= 1, "room for at least one sequence")
    ids, size = as_long(ids), int(batch_size)
    chunks = zip(torch.split(ids, size), torch.split(as_flags(attn_mask, ids), size), strict=True)
    clf.eval()
    with torch.set_grad_enabled(False):
        logits = torch.cat([clf(chunk, None, flags)[0] for chunk, flags in chunks])
    return numpy.asarray(as_matrix(logits).argmax(-1), dtype=numpy.int64)


# The directory


def save_classifier(
    clf: t.Any, dir: str | pathlib.Path, arch: str, tokenizer: str = "file", labels: t.Sequence[str] = ()
) -> None:
    insist(len(labels) in (0, clf.n_classes), "one name for each class")
    insist(not [m for m in clf.modules() if isinstance(m, LoRALinear)], "a model without low-rank parts")
    insist(arch in ARCHS, "a family that exists")
    names = [*labels] if len(labels) else [*map(str, range(clf.n_classes))]
    head = {"labels": names, "d_model": int(clf.d_model), "pool": clf.pool, "n_classes": len(names)}
    shape = {field.name: getattr(clf.backbone.config, field.name) for field in fields(clf.backbone.config)}
    tensors = {}
    for key, tensor in clf.state_dict().items():
        tensors[key] = torch.empty(tensor.size(), dtype=torch.float32).copy_(tensor)
    root = pathlib.Path(dir)
    root.mkdir(exist_ok=True, parents=True)
    blob = safetensors.torch.save(tensors, {"tl_arch": arch, "format": "tinyllm"})
    root.joinpath("model.safetensors").write_bytes(blob)
    about = {"tl_arch": arch, "tl_tokenizer": tokenizer, "tl_format": 1, "tl_backbone": shape}
    write_json(root.joinpath("config.json"), about | {"tl_head": head | {"kind": "sequence"}})


def load_classifier(dir: str | pathlib.Path) -> tuple[SequenceClassifier, dict[str, t.Any]]:
    with pathlib.Path(dir, "config.json").open("rb") as file:
        about = json.load(file)
    head = about.get("tl_head") or {}
    insist(head.get("kind") == "sequence", "a model that labels whole texts")
    shape = about["tl_backbone"]
    causal = about["tl_arch"] == "gpt"
    backbone = GPT(GPTConfig(**shape)) if causal else BertEncoder(BertConfig(**shape | {"dropout": 0.0}))
    clf = SequenceClassifier(
        backbone, d_model=head["d_model"], n_classes=head["n_classes"], pool=head["pool"]
    )
    clf.load_state_dict(safetensors.torch.load(pathlib.Path(dir, "model.safetensors").read_bytes()))
    clf.eval()
    return clf, about

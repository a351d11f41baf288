"""A correct `encoder` that takes the other road wherever the contract leaves two.

Attention is written out, each branch is checkpointed alone, padded results are zero, the tied table is listed
twice, the PAD row is guarded by a hook made in each pass, and random numbers are drawn in another order.
"""

import dataclasses
import json
import os
import pathlib
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils import checkpoint


class Refusal(ValueError):
    pass


def require(condition: object, why: str) -> None:
    if not condition:
        raise Refusal(why)


@dataclasses.dataclass
class EncoderConfig:
    vocab: int = 2**15
    max_len: int = 2**9
    d_model: int = 2**10
    n_heads: int = 16
    n_layers: int = 24
    d_ff: int = 2**12
    dropout: float = 0.1
    attn_dropout: float = 0.1
    eps: float = 0.00001
    pad_id: int = 0
    tied: bool = True
    checkpointing: bool = False

    def __post_init__(self) -> None:
        *sizes, rate, attn_rate, eps, pad, tied, recompute = dataclasses.astuple(self)
        require(all(type(n) is int and n > 0 for n in sizes), "bad size")
        require(all(isinstance(x, int | float) for x in (rate, attn_rate, eps)), "not a number")
        require(0 <= rate < 1 and 0 <= attn_rate < 1 and eps > 0 and np.isfinite(eps), "out of range")
        require(type(pad) is int and pad in range(self.vocab), "bad pad")
        require(type(tied) is type(recompute) is bool, "bad switch")
        require(self.d_model % self.n_heads == 0, "uneven heads")

    @staticmethod
    def from_dict(settings: Any) -> "EncoderConfig":
        rest = dict(settings)
        require((rest.pop("norm", "pre_ln"), rest.pop("activation", "gelu")) == ("pre_ln", "gelu"), "no such")
        require(set(rest) <= set(EncoderConfig.__dataclass_fields__), "bad key")
        return EncoderConfig(**rest)


def tensor(x: Any) -> Tensor:
    return x if torch.is_tensor(x) else torch.tensor(np.array(x))


def booleans(x: Any, shape: Any) -> Tensor:
    x = torch.ones(shape) if x is None else tensor(x)
    require(tuple(x.shape) == tuple(shape), "bad shape")
    return torch.ne(x, 0)


def gelu(x: Any) -> Any:
    return x * (1 + torch.erf(x * 0.5**0.5)) / 2


def drop(x: Any, rate: float, on: bool) -> Any:
    return x * (torch.rand(x.shape[::-1]).permute(*range(x.ndim)[::-1]) >= rate) / (1 - rate) if on else x


def guarded(table: Any, row: int) -> Any:
    """A view of the table, through which one row gets no gradient."""
    view = table.view_as(table)
    if view.requires_grad and torch.is_grad_enabled():
        view.register_hook(lambda grad: grad.index_fill(0, torch.tensor([row]), 0))
    return view


def initialise(named: Iterable[tuple[str, Tensor]], n_layers: int) -> None:
    for name, p in sorted(named, key=lambda pair: pair[0], reverse=True):
        if p.ndim == 1:
            nn.init.constant_(p, float(name.endswith("norm.weight")))
        else:
            nn.init.normal_(p, 0, 0.02 * (2 * n_layers) ** -0.5 if "_out." in name else 0.02)


class Block(nn.Module):
    def __init__(self, c: EncoderConfig) -> None:
        super().__init__()
        self.c = c
        self.ff_in, self.ff_out = nn.Linear(c.d_model, c.d_ff), nn.Linear(c.d_ff, c.d_model)
        self.qkv, self.attn_out = nn.Linear(c.d_model, c.d_model * 3), nn.Linear(c.d_model, c.d_model)
        self.attn_norm, self.ff_norm = nn.LayerNorm(c.d_model, c.eps), nn.LayerNorm(c.d_model, c.eps)

    def attend(self, x: Any, real: Tensor) -> Any:
        parts = self.qkv(self.attn_norm(x)).chunk(3, -1)
        q, k, v = (torch.stack(part.chunk(self.c.n_heads, -1), 1) for part in parts)
        scores = torch.einsum("bhqc,bhkc->bhqk", q * q.size(3) ** -0.5, k)
        p = torch.where(real[:, None, None], scores.double(), -torch.inf).softmax(3)
        mixed = drop(p.to(x.dtype), self.c.attn_dropout, self.training) @ v
        out = self.attn_out(torch.cat(mixed.unbind(1), -1))
        return drop(out, self.c.dropout, self.training), p.detach() * real[:, None, :, None]

    def think(self, x: Any) -> Any:
        return drop(self.ff_out(gelu(self.ff_in(self.ff_norm(x)))), self.c.dropout, self.training)

    def call(self, branch: Any, *inputs: Tensor) -> Any:
        if self.c.checkpointing and torch.is_grad_enabled():
            return checkpoint.checkpoint(branch, *inputs, use_reentrant=False)
        return branch(*inputs)


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = c = config
        self.layers = nn.Sequential(*[Block(c) for _ in range(c.n_layers)])
        self.final_norm, self.emb_norm = nn.LayerNorm(c.d_model, c.eps), nn.LayerNorm(c.d_model, c.eps)
        self.pos_emb, self.tok_emb = nn.Embedding(c.max_len, c.d_model), nn.Embedding(c.vocab, c.d_model)
        initialise(self.named_parameters(), c.n_layers)
        self.tok_emb.weight.data[c.pad_id].zero_()

    def forward(self, ids: Any, attn_mask: Any = None, return_attention: bool = False) -> Any:
        c, ids = self.config, tensor(ids).long()
        real = booleans(attn_mask, ids.shape)
        require(ids.size(1) <= c.max_len and ids.min() >= 0 and ids.max() < c.vocab, "bad ids")
        require(real.sum(1).min() > 0, "empty row")
        x = guarded(self.tok_emb.weight, c.pad_id)[ids] + self.pos_emb(torch.arange(ids.size(1)))
        x = drop(self.emb_norm(x), c.dropout, self.training)
        block: Any
        for block in self.layers:
            update, p = block.call(block.attend, x, real)
            x = x + update
            x = x + block.call(block.think, x)
        x = self.final_norm(x) * real[..., None]
        return (x, p) if return_attention else x


class MaskedLM(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config, d = config, config.d_model
        self.decoder = nn.Linear(d, config.vocab, bias=False)
        self.vocab_bias = nn.Parameter(torch.empty(config.vocab))
        self.transform_norm, self.transform = nn.LayerNorm(d, config.eps), nn.Linear(d, d)
        initialise(self.named_parameters(), 1)
        self.encoder = Encoder(config)
        if config.tied:
            self.decoder.weight = self.encoder.tok_emb.weight

    def forward(self, ids: Any, attn_mask: Any = None, positions: Any = None) -> Any:
        h = self.encoder(ids, attn_mask)
        if positions is not None:
            h = h[booleans(positions, h.shape[:-1]).nonzero(as_tuple=True)]
        matrix = guarded(self.decoder.weight, self.config.pad_id) if self.config.tied else self.decoder.weight
        return self.vocab_bias + self.transform_norm(gelu(self.transform(h))) @ matrix.T


class Classifier(nn.Module):
    def __init__(self, config: EncoderConfig, n_classes: int = 2) -> None:
        require(n_classes > 1, "too few classes")
        super().__init__()
        self.output = nn.Linear(config.d_model, n_classes)
        self.pooler = nn.Linear(config.d_model, config.d_model)
        initialise(self.named_parameters(), 1)
        self.config, self.n_classes, self.encoder = config, n_classes, Encoder(config)

    def forward(self, ids: Any, attn_mask: Any = None, return_attention: bool = False) -> Any:
        h, p = self.encoder(ids, attn_mask, True)
        real = booleans(attn_mask, h.shape[:-1])
        x = drop(h[real & (real.cumsum(1) == 1)], self.config.dropout, self.training)
        x = self.output(drop(self.pooler(x).tanh(), self.config.dropout, self.training))
        return (x, p) if return_attention else x

    @staticmethod
    def from_pretrained(source: Any, n_classes: int = 2, config: Any = None) -> "Classifier":
        if isinstance(source, nn.Module):
            config = source.config if config is None else config
            free = {"dropout": 0, "attn_dropout": 0, "tied": 0, "checkpointing": 0}
            require(vars(config) | free == vars(source.config) | free, "another architecture")
            source = dict(source.named_parameters(remove_duplicate=False))
        require(config is not None, "no config")
        made = Classifier(config, n_classes)
        load_encoder(made.encoder, source)
        return made


def count_parameters(model: Any) -> dict[str, int]:
    counts = dict.fromkeys(["total", "trainable", "head", "final_norm", "layers", "embeddings"], 0)
    owners = {id(p): name.split(".")[0] for name, p in getattr(model, "encoder", model).named_parameters()}
    for p in model.parameters():
        owner = owners.get(id(p), "head")
        counts[owner if owner in counts else "embeddings"] += p.numel()
        counts["total"] += p.numel()
        counts["trainable"] += p.numel() * p.requires_grad
    return counts


def load_encoder(
    encoder: Encoder, state: Any, prefix: str = "encoder.", strict: bool = True
) -> tuple[list[str], list[str]]:
    own = {prefix + name: p for name, p in encoder.named_parameters()}
    missing = sorted(key[len(prefix) :] for key in own if key not in state)
    unexpected = sorted(key[len(prefix) :] for key in state if key.startswith(prefix) and key not in own)
    wrong = [key for key in own if key in state and state[key].size() != own[key].size()]
    faults = wrong + (unexpected + missing if strict else [])
    require(not faults, f"look at {faults[:1]}")
    for key in own.keys() & state.keys():
        own[key].data.copy_(state[key].data)
    return missing, unexpected


def stored(model: Any) -> dict[str, Tensor]:
    return {
        key: w for key, w in model.state_dict().items() if key != "decoder.weight" or not model.config.tied
    }


def save_mlm(model: Any, path: str | pathlib.Path) -> None:
    require(isinstance(model, MaskedLM), "not an MLM")
    about = {"config": json.dumps(vars(model.config), sort_keys=True), "format": "masked-lm/1", "by": "decoy"}
    data = safetensors.torch.save({key: w.contiguous() for key, w in stored(model).items()}, about)
    folder = pathlib.Path(path).parent
    folder.mkdir(parents=True, exist_ok=True)
    handle, scratch = tempfile.mkstemp(dir=folder)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        pathlib.Path(scratch).replace(path)
    finally:
        pathlib.Path(scratch).unlink(missing_ok=True)


def load_mlm(path: str | pathlib.Path) -> MaskedLM:
    try:
        data = pathlib.Path(path).read_bytes()
        found = safetensors.torch.load(data)
        about = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        settings = json.loads(about["config"])
        require(about["format"] == "masked-lm/1" and len(settings) == 12, "foreign")
        model = MaskedLM(EncoderConfig(**settings))
        shapes = [{key: w.shape for key, w in state.items()} for state in (found, stored(model))]
        require(shapes[0] == shapes[1], "other tensors")
    except Exception as error:
        raise Refusal(f"cannot load {pathlib.Path(path).name}") from error
    for key, w in found.items():
        model.get_parameter(key).data = w.clone()
    return model.train(False)

"""A pre-LN transformer encoder, with a masked-language-model head and a classification head.

Shapes: B rows of T positions, d hidden units, H attention heads, V tokens. `attn_mask` is bool or 0/1,
`[B, T]`, and true for a real token; `None` means all real. An `Array` is a tensor, a NumPy array or a list,
and is never changed. Initial weights and dropout draw from torch's global generator. "Refuses" means raises
`ValueError`.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from headcheck.impl import files
from headcheck.impl.arrays import Array, as_bool
from headcheck.impl.sizes import check_sizes, checked_ids

__all__ = [
    "Classifier",
    "Encoder",
    "EncoderConfig",
    "MaskedLM",
    "count_parameters",
    "load_encoder",
    "load_mlm",
    "save_mlm",
]

_STD = 0.02
_FORMAT = "masked-lm/1"
_SIZES = ("vocab", "max_len", "d_model", "n_heads", "n_layers", "d_ff")
_KINDS: dict[object, type] = {int: Integral, float: Real, bool: bool}
_ONLY_CHOICE = {"norm": "pre_ln", "activation": "gelu"}


@dataclass(frozen=True)
class EncoderConfig:
    """`tied` makes the token table the MLM's output matrix. `eps` is every LayerNorm's."""

    vocab: int = 32768
    max_len: int = 512
    d_model: int = 1024
    n_heads: int = 16
    n_layers: int = 24
    d_ff: int = 4096
    dropout: float = 0.1
    attn_dropout: float = 0.1
    eps: float = 1e-5
    pad_id: int = 0
    tied: bool = True
    checkpointing: bool = False

    def __post_init__(self) -> None:
        """Refuses a value of the wrong type, a size below 1, heads that do not divide `d_model`, a dropout
        rate outside [0, 1), an `eps` that is not positive and finite, and a `pad_id` outside the vocabulary.
        """
        for field in fields(self):
            if not isinstance(value := getattr(self, field.name), _KINDS[field.type]):
                raise ValueError(f"{field.name} must be of type {type(field.default).__name__}: {value!r}")
        if self.n_layers < 1:
            raise ValueError(f"n_layers must be at least 1, not {self.n_layers}")
        check_sizes(**{name: getattr(self, name) for name in _SIZES})
        for name in ("dropout", "attn_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}")
        if not 0 < self.eps < math.inf:
            raise ValueError(f"eps must be positive and finite, not {self.eps}")
        if not 0 <= self.pad_id < self.vocab:
            raise ValueError(f"pad_id must be from 0 to {self.vocab - 1}, not {self.pad_id}")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """The config with these fields, and the defaults for the rest.

        The settings may also say `"norm": "pre_ln"` and `"activation": "gelu"`. Refuses any other value for
        those two, and any other key.
        """
        for name, only in _ONLY_CHOICE.items():
            if settings.get(name, only) != only:
                raise ValueError(f"{name} can only be {only!r}, not {settings[name]!r}")
        given = {name: value for name, value in settings.items() if name not in _ONLY_CHOICE}
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"unknown settings {unknown}: the fields are {', '.join(known)}")
        return cls(**given)


def _linear(d_in: int, d_out: int, std: float = _STD, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(d_in, d_out, bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _flags(name: str, flags: Array, shape: torch.Size) -> Tensor:
    flags = as_bool(flags)
    if flags.shape != shape:
        raise ValueError(f"{name} must have the shape of ids, {list(shape)}, not {list(flags.shape)}")
    return flags


# The encoder


class _Layer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        d = config.d_model
        # 2 * n_layers branches add to the stream, so this keeps their total variance the same at any depth.
        residual_std = _STD / math.sqrt(2 * config.n_layers)
        self.attn_norm = nn.LayerNorm(d, config.eps)
        self.qkv = _linear(d, 3 * d)
        self.attn_out = _linear(d, d, residual_std)
        self.ff_norm = nn.LayerNorm(d, config.eps)
        self.ff_in = _linear(d, config.d_ff)
        self.ff_out = _linear(config.d_ff, d, residual_std)
        self.dropout = nn.Dropout(config.dropout)

    def project(self, x: Tensor) -> Tensor:
        """Queries, keys and values, `[3, B, H, T, d / H]`."""
        fused: Tensor = self.qkv(self.attn_norm(x)).unflatten(2, (3, self.config.n_heads, -1))
        return fused.permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        q, k, v = self.project(x)
        rate = self.config.attn_dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, visible, rate).transpose(1, 2).flatten(2)  # [B, T, d]
        x = x + self.dropout(self.attn_out(mixed))
        out: Tensor = x + self.dropout(self.ff_out(F.gelu(self.ff_in(self.ff_norm(x)))))
        return out

    @torch.no_grad()
    def probabilities(self, x: Tensor, visible: Tensor | None) -> Tensor:
        """What the fused kernel computes and never stores, `[B, H, T, T]`."""
        q, k, _ = self.project(x).to(torch.promote_types(x.dtype, torch.float32))
        with torch.autocast(x.device.type, enabled=False):
            scores: Tensor = q @ k.mT / math.sqrt(q.shape[-1])
        if visible is not None:
            scores = scores.masked_fill(~visible, -math.inf)
        return scores.softmax(dim=-1)


class Encoder(nn.Module):
    """Embeddings, `n_layers` pre-LN layers and a final norm. Keeps its config as `.config`.

    Parts: `tok_emb`, `pos_emb`, `emb_norm`, `final_norm`, and in each of `layers`: `attn_norm`, `qkv`,
    `attn_out`, `ff_norm`, `ff_in` and `ff_out`. Matrices and tables start as N(0, 0.02²), but `attn_out` and
    `ff_out` are narrower by `sqrt(2 * n_layers)`. Row `pad_id` of `tok_emb` is zero, and stays so.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.tok_emb = nn.Embedding(config.vocab, config.d_model, config.pad_id)
        self.pos_emb = nn.Embedding(config.max_len, config.d_model)
        with torch.no_grad():  # an Embedding starts as N(0, 1), with its padding row at zero
            self.tok_emb.weight.mul_(_STD)
            self.pos_emb.weight.mul_(_STD)
        self.emb_norm = nn.LayerNorm(config.d_model, config.eps)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.n_layers))
        self.final_norm = nn.LayerNorm(config.d_model, config.eps)

    def forward(
        self, ids: Array, attn_mask: Array | None = None, return_attention: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Hidden states `[B, T, d]`. A real position attends to all the real tokens of its row.

        With `return_attention`, a pair: the states, and the last layer's probabilities `[B, H, T, T]`, before
        their dropout, in at least float32 and without a gradient. With `checkpointing`, training runs each
        layer again in the backward pass instead of keeping its insides, and gets the same gradients.

        Refuses more than `max_len` positions, an id outside the vocabulary, a mask of another shape, and a
        batch in which any row has no real token.
        """
        ids = checked_ids("ids", ids, self.config.vocab, self.config.max_len)
        visible = None  # without a mask, torch may pick its fastest kernel
        if attn_mask is not None:
            real = _flags("attn_mask", attn_mask, ids.shape)
            if not real.any(dim=1).all():
                raise ValueError("every row needs at least one real token")
            visible = real[:, None, None, :]  # the same keys for every head and query

        x = self.dropout(self.emb_norm(self.tok_emb(ids) + self.pos_emb.weight[: ids.shape[1]]))
        layer: Any
        for layer in self.layers:
            entered = x
            if self.config.checkpointing and self.training:
                x = checkpoint(layer, x, visible, use_reentrant=False)
            else:
                x = layer(x, visible)
        h: Tensor = self.final_norm(x)
        return (h, layer.probabilities(entered, visible)) if return_attention else h


# Heads


class MaskedLM(nn.Module):
    """An `Encoder` as `.encoder`, then `transform`, GELU, `transform_norm`, a matrix and `vocab_bias`.

    The matrix is the encoder's token table if `config.tied`, else the weight of `decoder`. The table's PAD
    row stays exactly zero through training, in a model that was copied, pickled, converted or loaded too.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.transform = _linear(config.d_model, config.d_model)
        self.transform_norm = nn.LayerNorm(config.d_model, config.eps)
        self.vocab_bias = nn.Parameter(torch.zeros(config.vocab))
        if not config.tied:
            self.decoder = _linear(config.d_model, config.vocab, bias=False)

    def forward(self, ids: Array, attn_mask: Array | None = None, positions: Array | None = None) -> Tensor:
        """Logits `[B, T, V]`, or `[N, V]` for the N places where `positions` is true, row by row.

        `positions` is bool or 0/1, `[B, T]`; no other place's logits are computed. Refuses another shape.
        """
        h = self.encoder(ids, attn_mask)
        if positions is not None:
            h = h[_flags("positions", positions, h.shape[:2])]  # [N, d]
        h = self.transform_norm(F.gelu(self.transform(h)))
        if self.config.tied:
            logits = F.linear(h, self.encoder.tok_emb.weight)
            # padding_idx guards only the lookup. Cutting the graph here also holds for a copy of the model,
            # which a hook on the parameter would not.
            logits[..., self.config.pad_id] = logits[..., self.config.pad_id].detach()
        else:
            logits = self.decoder(h)
        return logits + self.vocab_bias


class Classifier(nn.Module):
    """An `Encoder` as `.encoder`; on each row's first real token: dropout, `pooler`, tanh, dropout, `output`.

    Keeps `.config` and `.n_classes`. Refuses `n_classes < 2`.
    """

    def __init__(self, config: EncoderConfig, n_classes: int = 2) -> None:
        super().__init__()
        if n_classes < 2:
            raise ValueError(f"n_classes must be at least 2, not {n_classes}")
        self.config = config
        self.n_classes = n_classes
        self.encoder = Encoder(config)
        self.dropout = nn.Dropout(config.dropout)
        self.pooler = _linear(config.d_model, config.d_model)
        self.output = _linear(config.d_model, n_classes)

    def forward(
        self, ids: Array, attn_mask: Array | None = None, return_attention: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Logits `[B, n_classes]`; with `return_attention`, a pair of them and the encoder's attention."""
        encoded = self.encoder(ids, attn_mask, return_attention)
        h = encoded[0] if return_attention else encoded
        first = 0 if attn_mask is None else as_bool(attn_mask).int().argmax(dim=1)
        pooled = torch.tanh(self.pooler(self.dropout(h[torch.arange(len(h)), first])))  # [B, d]
        logits: Tensor = self.output(self.dropout(pooled))
        return (logits, encoded[1]) if return_attention else logits

    @classmethod
    def from_pretrained(
        cls,
        source: MaskedLM | Mapping[str, Tensor],
        n_classes: int = 2,
        config: EncoderConfig | None = None,
    ) -> Self:
        """A new classifier with a fresh head, whose encoder has a strict copy of the source's weights.

        `source` is a `MaskedLM`, whose config is the default, or its state dict. Refuses a state dict without
        a config, and a config whose sizes, `eps` or `pad_id` are not those of a source model.
        """
        if isinstance(source, MaskedLM):
            config = config or source.config
            for name in (*_SIZES, "eps", "pad_id"):  # the last two, and n_heads, show in no tensor's shape
                if getattr(config, name) != getattr(source.config, name):
                    raise ValueError(f"{name} must stay {getattr(source.config, name)}, as in pretraining")
            source = source.state_dict()
        elif config is None:
            raise ValueError("a state dict does not say what model it is from: pass its config")
        model = cls(config, n_classes)
        load_encoder(model.encoder, source)
        return model


def count_parameters(model: Encoder | MaskedLM | Classifier) -> dict[str, int]:
    """The numbers in "embeddings" (with their norm), "layers", "final_norm" and "head", their "total", and
    how many of those are "trainable". A tied table counts once, among the embeddings.
    """

    def size(*parts: nn.Module) -> int:
        return sum(p.numel() for part in parts for p in part.parameters())

    encoder = model if isinstance(model, Encoder) else model.encoder
    return {
        "embeddings": size(encoder.tok_emb, encoder.pos_emb, encoder.emb_norm),
        "layers": size(encoder.layers),
        "final_norm": size(encoder.final_norm),
        "head": size(model) - size(encoder),
        "total": size(model),
        "trainable": sum(p.numel() for p in model.parameters() if p.requires_grad),
    }


# Loading and saving


def _some(keys: list[str]) -> str:
    return f"{keys[:5]} and {len(keys) - 5} more" if keys[5:] else str(keys)


def _mismatch(model: nn.Module, state: Mapping[str, Tensor], strict: bool) -> tuple[list[str], list[str]]:
    """Compare first: `load_state_dict` copies all that fits before it complains of the rest."""
    own = model.state_dict()
    missing, unexpected = sorted(own.keys() - state.keys()), sorted(state.keys() - own.keys())
    if strict and (missing or unexpected):
        raise ValueError(f"the weights do not fit: missing {_some(missing)}, unexpected {_some(unexpected)}")
    for name, tensor in own.items():
        if name in state and state[name].shape != tensor.shape:
            raise ValueError(f"{name} must have shape {list(tensor.shape)}, not {list(state[name].shape)}")
    return missing, unexpected


def load_encoder(
    encoder: Encoder, state: Mapping[str, Tensor], prefix: str = "encoder.", strict: bool = True
) -> tuple[list[str], list[str]]:
    """Copy into `encoder` the tensors whose keys start with `prefix`, and ignore the others.

    Returns the missing and the unexpected keys, sorted and without the prefix. Refuses a tensor of another
    shape and, if `strict`, a missing or unexpected key. A refusal names a key at fault, and changes nothing.
    """
    given = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    mismatch = _mismatch(encoder, given, strict)
    encoder.load_state_dict(given, strict=False)
    return mismatch


def save_mlm(model: MaskedLM, path: str | Path) -> None:
    """Write one safetensors file: each parameter once, under its name and in its own dtype.

    The metadata is `{"format": "masked-lm/1", "config": the config as a JSON object}`. Missing folders are
    made, and an existing file is replaced in one step. Refuses a model that is not a `MaskedLM`.
    """
    if not isinstance(model, MaskedLM):
        raise ValueError(f"only a MaskedLM can be saved, not a {type(model).__name__}")
    state = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    config = files.json_bytes(asdict(model.config)).decode()
    data = safetensors.torch.save(state, metadata={"format": _FORMAT, "config": config})
    files.check_size(len(data), files.MAX_WEIGHTS_BYTES)
    files.write_files(Path(path).parent, {Path(path).name: data})


def _read(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    files.check_file(path, files.MAX_WEIGHTS_BYTES)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (found := metadata.get("format")) != _FORMAT:
                raise ValueError(f"its format is {found!r}, not {_FORMAT!r}: save_mlm did not write it")
            names = file.keys()
            # The tensors map the file; copies stay whole when it is overwritten.
            return metadata, {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"cut short, or not a safetensors file ({error})") from error


def _stored_config(metadata: Mapping[str, str]) -> EncoderConfig:
    try:
        settings = json.loads(metadata["config"])
        lost = sorted({field.name for field in fields(EncoderConfig)} - settings.keys())
    except (KeyError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError("its metadata has no config, or one that is not a JSON object") from error
    if lost:
        raise ValueError(f"its config lacks {', '.join(lost)}")
    return EncoderConfig.from_dict(settings)


def load_mlm(path: str | Path) -> MaskedLM:
    """The saved model, exactly, in eval mode and with every parameter trainable.

    Refuses, naming the file, one that is missing, cut short or of another format, an incomplete or invalid
    config, and tensors whose names or shapes are not the config's.
    """
    with files.blaming(Path(path), RuntimeError, TypeError):
        metadata, state = _read(Path(path))
        with torch.device("meta"):  # a config that claims a vast model allocates nothing
            model = MaskedLM(_stored_config(metadata))
        _mismatch(model, state, strict=True)
        model.load_state_dict(state, assign=True)
    return model.eval()

"""A pretrained BERT or GPT-2, moved into the provided blocks and compared with where it came from."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from headcheck.impl import GPT, BertConfig, BertEncoder, heads
from headcheck.impl.gpt2_weights import load_gpt2
from headcheck.support.errors import UsageError, one_line
from headcheck.support.hub import no_progress_bars
from headcheck.support.names import listed

TOLERANCE = 1e-4  # of the largest hidden value: float32 rounding through a dozen layers is near 1e-6

# Parts of our parameter names, and what transformers calls them.
BERT_NAMES = {
    "tok_emb": "embeddings.word_embeddings",
    "pos_emb": "embeddings.position_embeddings",
    "type_emb": "embeddings.token_type_embeddings",
    "emb_norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
    "attn.q_proj": "attention.self.query",
    "attn.k_proj": "attention.self.key",
    "attn.v_proj": "attention.self.value",
    "attn.out_proj": "attention.output.dense",
    "attn_norm": "attention.output.LayerNorm",
    "ff_in": "intermediate.dense",
    "ff_out": "output.dense",
    "ff_norm": "output.LayerNorm",
}


@dataclass
class Backbone:
    """A pretrained model in the provided blocks, with its tokenizer."""

    model: BertEncoder | GPT
    tokenizer: Tokenizer
    error: float  # how far its hidden states are from transformers', as a share of the largest


def _theirs(name: str) -> str:
    for ours, theirs in BERT_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def _bert(source: Any) -> BertEncoder:
    c, state = source.config, source.state_dict()
    sizes = (c.hidden_size, c.num_attention_heads, c.num_hidden_layers, c.intermediate_size)
    with torch.device("meta"):
        model = BertEncoder(BertConfig(c.vocab_size, c.max_position_embeddings, *sizes))
    model.load_state_dict({name: state[_theirs(name)].clone() for name in model.state_dict()}, assign=True)
    return model


@contextlib.contextmanager
def _blaming(name: str, part: str) -> Iterator[None]:
    """Turn a failure to load into a UsageError that names the backbone.

    Also quiets transformers, which would list the pooler and the vocabulary head as unused.
    """
    switches: Any = transformers.logging
    level = switches.get_verbosity()
    switches.set_verbosity_error()
    try:
        with no_progress_bars():
            yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{name}: its {part} cannot be loaded ({one_line(error)})") from None
    finally:
        switches.set_verbosity(level)


def _tokenizer(name: str) -> Tokenizer:
    with _blaming(name, "tokenizer"):
        found: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(found) <= len(found.all_special_ids) + 1:  # it makes up an empty one from the config
            raise UsageError(f"{name}: it has no tokenizer files")
        if not isinstance(tokenizer := getattr(found, "backend_tokenizer", None), Tokenizer):
            raise UsageError(f"{name}: its {type(found).__name__} cannot be saved as a tokenizer.json")
    return tokenizer


@torch.no_grad()
def _distance(model: BertEncoder | GPT, source: Any) -> float:
    """The largest difference between our hidden states and theirs, on a whole row and a padded one."""
    length = min(16, len(model.pos_emb.weight))
    ids = torch.randint(model.config.vocab, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < torch.tensor([[length], [(length + 1) // 2]])
    expected = source(input_ids=ids, attention_mask=mask.long(), return_dict=True).last_hidden_state[mask]
    got = heads.hidden_states(model, ids, attn_mask=mask)[mask]
    return float((got - expected).abs().max() / expected.abs().max())


def load_backbone(name: str, arch: str) -> Backbone:
    """Load a BERT or a GPT-2, and refuse it if our blocks compute other hidden states than transformers."""
    tokenizer = _tokenizer(name)
    with _blaming(name, "weights"):
        kind: Any = transformers.BertModel if arch == "bert" else transformers.GPT2Model
        options = {"add_pooling_layer": False} if arch == "bert" else {}
        source, loading = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **options)
        if missing := sorted(loading["missing_keys"]):  # transformers has filled them with random numbers
            raise UsageError(f"{name}: its checkpoint lacks {listed(missing, 3)}")
        model = _bert(source) if arch == "bert" else load_gpt2(source.state_dict(), source.config.n_head)
    if (top := max(tokenizer.get_vocab().values())) >= model.config.vocab:
        raise UsageError(f"{name}: its tokenizer gives ids up to {top}, past its {model.config.vocab} rows")
    if not (error := _distance(model.eval(), source)) <= TOLERANCE:
        raise UsageError(f"{name}: its hidden states here differ from transformers' by {error:.1e}")
    return Backbone(model, tokenizer, error)

"""The oracle backbones and the provided ones against tiny transformers models with the same weights.

Everything is float64 and the weights are wide, so that a wrong GELU, epsilon or mask is far above rounding.
"""

import numpy as np
import pytest
import torch
import transformers

from headcheck.impl import GPT, BertConfig, BertEncoder, GPTConfig
from headcheck.oracles import heads as oracle
from headcheck.recipes.finetuning.backbones import BERT_NAMES

VOCAB, LENGTH, WIDTH, HEADS, LAYERS, INNER = SIZES = 13, 7, 12, 3, 2, 10
IDS = torch.tensor([[0, 5, 12, 3, 3, 8], [7, 1, 0, 0, 9, 2], [4, 4, 11, 6, 10, 0], [2, 0, 1, 9, 9, 5]])
TYPES = (IDS + torch.arange(6)) % 2
MASK = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0, 0, 0, 1, 0, 0]])

# Parts of our parameter names, and what transformers calls them.
GPT_NAMES = {
    "tok_emb": "wte",
    "pos_emb": "wpe",
    "layers": "h",
    "attn_norm": "ln_1",
    "q_proj": "c_attn",
    "k_proj": "c_attn",
    "v_proj": "c_attn",
    "out_proj": "c_proj",
    "ff_norm": "ln_2",
    "ff_in": "mlp.c_fc",
    "ff_out": "mlp.c_proj",
    "final_norm": "ln_f",
}


def widened(model):
    generator = torch.Generator().manual_seed(0)
    model.double().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.5, generator=generator)
    return model


def renamed(name, table):
    for ours, theirs in table.items():
        name = name.replace(ours, theirs)
    return name


def assert_same(ours, theirs):
    np.testing.assert_allclose(np.asarray(ours), theirs.numpy(), rtol=0, atol=1e-12, strict=True)


@pytest.fixture(scope="module")
def berts():
    ours = widened(BertEncoder(BertConfig(*SIZES)))
    config = transformers.BertConfig(
        vocab_size=VOCAB,
        max_position_embeddings=LENGTH,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        num_hidden_layers=LAYERS,
        intermediate_size=INNER,
    )
    theirs = widened(transformers.BertModel(config, add_pooling_layer=False))
    theirs.load_state_dict({renamed(name, BERT_NAMES): value for name, value in ours.state_dict().items()})
    return ours, theirs


@pytest.fixture(scope="module")
def gpts():
    ours = widened(GPT(GPTConfig(*SIZES)))
    config = transformers.GPT2Config(
        vocab_size=VOCAB,
        n_positions=LENGTH,
        n_embd=WIDTH,
        n_head=HEADS,
        n_layer=LAYERS,
        n_inner=INNER,
        bos_token_id=0,
        eos_token_id=0,
    )
    theirs = widened(transformers.GPT2LMHeadModel(config))
    # GPT-2 stores a layer's matrices as [in, out], with the queries, keys and values side by side.
    parts = {}
    for name, value in ours.state_dict().items():
        parts.setdefault(renamed(name, GPT_NAMES), []).append(value.t() if "layers" in name else value)
    theirs.transformer.load_state_dict({name: torch.cat(values, dim=-1) for name, values in parts.items()})
    return ours, theirs


@pytest.mark.parametrize("types", [None, TYPES], ids=["one-type", "two-types"])
@pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])
def test_bert(berts, types, mask):
    ours, theirs = berts
    expected = theirs(IDS, token_type_ids=types, attention_mask=mask).last_hidden_state
    assert_same(oracle.bert_hidden(ours.state_dict(), IDS, types, mask, n_heads=HEADS), expected)
    assert_same(ours(IDS, types, mask), expected)


def test_the_weights_are_wide_enough_to_show_a_padding_leak(berts):
    ours, _ = berts
    leak = (ours(IDS, None, MASK) - ours(IDS))[MASK.bool()]
    assert leak.abs().amax(dim=1).min() > 1e-3


def test_gpt_hidden_states(gpts):
    ours, theirs = gpts
    expected = theirs.transformer(IDS).last_hidden_state
    assert_same(oracle.gpt_hidden(ours.state_dict(), IDS, n_heads=HEADS), expected)
    assert_same(ours.hidden(IDS), expected)


def test_gpt_logits(gpts):
    ours, theirs = gpts
    expected = theirs(IDS).logits
    assert_same(oracle.gpt_logits(ours.state_dict(), IDS, n_heads=HEADS), expected)
    assert_same(ours(IDS), expected)

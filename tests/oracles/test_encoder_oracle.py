"""The encoder's oracle against torch's own layers, and against worked numbers."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from headcheck.oracles import encoder as oracle
from headcheck.properties.strategies import widen

IDS = torch.tensor([[5, 4, 0, 9, 4], [1, 2, 10, 3, 4], [4, 7, 6, 0, 8], [2, 8, 4, 1, 9]])
MASK = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0]]).bool()
EPS = 0.01
TORCH_NAMES = {
    "self_attn.in_proj_": "qkv.",
    "self_attn.out_proj": "attn_out",
    "norm1": "attn_norm",
    "norm2": "ff_norm",
    "linear1": "ff_in",
    "linear2": "ff_out",
}


def torch_encoder(d, n_heads, n_layers, dropout=0.0):
    def layer():
        return nn.TransformerEncoderLayer(
            d, n_heads, 12, dropout, "gelu", EPS, batch_first=True, norm_first=True
        )

    parts = {
        "tok_emb": nn.Embedding(11, d),
        "pos_emb": nn.Embedding(7, d),
        "emb_norm": nn.LayerNorm(d, EPS),
        "layers": nn.ModuleList(layer() for _ in range(n_layers)),
        "final_norm": nn.LayerNorm(d, EPS),
    }
    return widen(nn.ModuleDict(parts).double()).requires_grad_(False)


def weights_of(model):
    found = {}
    for name, value in model.state_dict().items():
        for theirs, ours in TORCH_NAMES.items():
            name = name.replace(theirs, ours)
        found[name] = value.numpy()
    return found


@pytest.mark.parametrize(("n_heads", "n_layers"), [(1, 1), (2, 3), (8, 2)])
def test_states_and_attention_are_those_of_torchs_pre_ln_layer(n_heads, n_layers):
    model = torch_encoder(8, n_heads, n_layers)
    x = model.emb_norm(model.tok_emb(IDS) + model.pos_emb.weight[:5])
    for layer in model.layers:
        normed = layer.norm1(x)
        _, attention = layer.self_attn(normed, normed, normed, ~MASK, average_attn_weights=False)
        x = layer(x, src_key_padding_mask=~MASK)

    found = oracle.encode(weights_of(model), IDS.numpy(), MASK.numpy(), n_heads=n_heads, eps=EPS)
    np.testing.assert_allclose(found.hidden, model.final_norm(x) * MASK[:, :, None], atol=1e-12)
    np.testing.assert_allclose(found.attention, attention * MASK[:, None, :, None], atol=1e-12)
    counts = oracle.parameter_counts(None, vocab=11, max_len=7, d_model=8, n_layers=n_layers, d_ff=12)
    assert counts["total"] == sum(p.numel() for p in model.parameters())


def test_dropout_outcomes_are_what_torchs_layer_draws():
    model = torch_encoder(2, 1, 1, dropout=0.3)
    layer = model.layers[0]
    layer.self_attn.dropout, layer.dropout.p = 0.4, 0.0  # torch also drops inside the feed-forward branch
    with torch.random.fork_rng():
        torch.manual_seed(0)
        x = model.emb_norm(model.tok_emb.weight[5] + model.pos_emb.weight[0]).expand(20_000, 1, 2)
        draws = model.final_norm(layer(nn.functional.dropout(x, 0.3)))[:, 0].numpy()

    values, chances = oracle.hidden_outcomes(weights_of(model), 5, rate=0.3, attn_rate=0.4, eps=EPS)
    same = abs(draws[:, None] - values).max(axis=2) < 1e-11
    alike = abs(values[:, None] - values).max(axis=2) < 1e-11
    assert same.any(axis=1).all()
    np.testing.assert_allclose(same.mean(axis=0), alike @ chances, atol=0.01)


def test_the_heads_on_worked_numbers():
    weights = {f"{name}.weight": np.eye(2) for name in ("transform", "pooler", "output")}
    weights |= {f"{name}.bias": np.zeros(2) for name in ("transform", "transform_norm", "pooler", "output")}
    weights |= {"transform_norm.weight": [1, 2], "vocab_bias": [10, 20], "decoder.weight": np.eye(2)}
    weights["encoder.tok_emb.weight"] = [[0, 0], [3, 1]]
    # GELU(1) - GELU(-1) = 1, so the centred values are ±0.5; with eps = 0.75 the divisor is 1.
    h = np.array([1.0, -1.0])
    np.testing.assert_allclose(oracle.mlm_logits(weights, h, tied=False, eps=0.75), [10.5, 19])
    np.testing.assert_allclose(oracle.mlm_logits(weights, h, tied=True, eps=0.75), [10, 20.5])

    states = np.array([[[9.0, 9.0], [math.log(2), math.log(3)], [7.0, 7.0]]])
    np.testing.assert_allclose(oracle.class_logits(weights, states, [[0, 1, 1]]), [[0.6, 0.8]])

    # A unit passes both dropouts with chance 0.75², and is then tanh(ln 2) / 0.75 = 0.8.
    values, chances = oracle.class_outcomes(weights, np.array([0.75 * math.log(2), 0.0]), rate=0.25)
    assert set(values[:, 0].round(12)) == {0.0, 0.8}
    assert (chances.sum(), chances[values[:, 0] > 0].sum()) == (1.0, 0.5625)


def test_the_counts_of_the_default_config():
    sizes = {"vocab": 32768, "max_len": 512, "d_model": 1024, "n_layers": 24, "d_ff": 4096}
    totals = [oracle.parameter_counts(head, **sizes)["total"] for head in ("tied", "untied", "classifier")]
    assert totals == [337_476_608, 337_476_608 + 32768 * 1024, 337_443_842]

"""Loading GPT-2's layout, without transformers. tests/surgery compares with the real thing."""

import pytest
import safetensors.torch
import torch

from headcheck.impl import GPT, GPTConfig, gpt2_weights
from headcheck.impl.gpt2_weights import load_gpt2
from headcheck.properties.strategies import widen

CONFIG = GPTConfig(vocab=11, n_ctx=7, d_model=8, n_heads=4, n_layers=2, d_ff=12)


def in_gpt2_layout(model):
    modules = {"wte": model.tok_emb, "wpe": model.pos_emb, "ln_f": model.final_norm}
    state = {}
    for i, layer in enumerate(model.layers):
        modules |= {f"h.{i}.ln_1": layer.attn_norm, f"h.{i}.ln_2": layer.ff_norm}
        for name, linears in {
            "attn.c_attn": [layer.attn.q_proj, layer.attn.k_proj, layer.attn.v_proj],
            "attn.c_proj": [layer.attn.out_proj],
            "mlp.c_fc": [layer.ff_in],
            "mlp.c_proj": [layer.ff_out],
        }.items():
            state[f"h.{i}.{name}.weight"] = torch.cat([linear.weight.T for linear in linears], dim=1).detach()
            state[f"h.{i}.{name}.bias"] = torch.cat([linear.bias for linear in linears]).detach()
    for name, module in modules.items():
        state |= module.state_dict(prefix=f"{name}.")
    return state


@pytest.fixture
def original():
    return widen(GPT(CONFIG))


@pytest.fixture
def state(original):
    return in_gpt2_layout(original)


def assert_same(loaded, original):
    assert loaded.config == original.config
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_the_model_is_a_trainable_copy(original, state):
    loaded = load_gpt2(state, n_heads=4)
    assert_same(loaded, original)
    given = {tensor.untyped_storage().data_ptr() for tensor in state.values()}
    for parameter in loaded.parameters():
        assert parameter.requires_grad and parameter.is_contiguous()
        assert parameter.untyped_storage().data_ptr() not in given


def test_a_language_model_with_its_prefix_output_and_stored_masks(original, state):
    state |= {"h.0.attn.bias": torch.ones(1, 1, 7, 7).bool(), "h.1.attn.masked_bias": torch.tensor(-1e4)}
    state = {f"transformer.{name}": tensor for name, tensor in state.items()}
    state["lm_head.weight"] = state["transformer.wte.weight"].clone()
    names = list(state)
    assert_same(load_gpt2(state, 4), original)
    assert list(state) == names


def test_a_file(original, state, tmp_path):
    safetensors.torch.save_file(state, path := tmp_path / "model.safetensors")
    assert_same(load_gpt2(str(path), 4), original)


@pytest.mark.parametrize(("given", "kept"), [(torch.float16, torch.float32), (torch.float64, torch.float64)])
def test_dtypes(original, state, given, kept):
    loaded = load_gpt2({name: tensor.to(given) for name, tensor in state.items()}, 4)
    assert_same(loaded, original.to(given).to(kept))


@pytest.mark.parametrize("d_model", [768, 1024, 1280, 1600])
def test_a_published_width_has_heads_of_64(d_model):
    with torch.device("meta"):
        state = in_gpt2_layout(GPT(GPTConfig(3, 2, d_model, 1, 1, 5)))
    assert load_gpt2(state).config.n_heads * 64 == d_model
    assert load_gpt2(state, 2).config.n_heads == 2


def test_no_weights_are_drawn_only_to_be_replaced(state, monkeypatch):
    devices = []
    monkeypatch.setattr(gpt2_weights, "GPT", lambda c: devices.append(torch.empty(1).device.type) or GPT(c))
    load_gpt2(state, 4)
    assert devices == ["meta"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ln_f.bias": None, "h.1.ln_2.bias": None}, "2 missing, such as h.1.ln_2.bias"),
        ({"score.weight": torch.ones(2, 8)}, "1 unexpected, such as score.weight"),
        ({"transformer.ln_f.bias": torch.ones(8)}, "twice"),
        ({"lm_head.weight": torch.ones(11, 8)}, "lm_head.weight differs"),
        ({"h.1.mlp.c_fc.weight": torch.ones(12, 8)}, r"c_fc.weight must have shape \[8, 12\], not \[12, 8\]"),
        ({"wpe.weight": torch.ones(7, 4)}, r"wpe.weight must have shape \[7, 8\], not \[7, 4\]"),
        ({"wte.weight": torch.ones(11, 1, 8)}, r"wte.weight must have shape \[11, 8\]"),
        ({"ln_f.bias": torch.ones(8, dtype=torch.int8)}, "ln_f.bias must be a vector or matrix of floats"),
        ({"wte.weight": torch.tensor(1.0)}, "wte.weight must be a vector or matrix"),
        ({"ln_f.bias": [0.0] * 8}, "as a tensor"),
    ],
)
def test_refusals(state, change, message):
    with pytest.raises(ValueError, match=message):
        load_gpt2({name: value for name, value in (state | change).items() if value is not None}, 4)


def test_refuses_no_blocks(state):
    with pytest.raises(ValueError, match=r"12 missing, such as h\.0\."):
        load_gpt2({name: tensor for name, tensor in state.items() if not name.startswith("h.")}, 4)


@pytest.mark.parametrize(("n_heads", "message"), [(None, "width 8: give n_heads"), (3, "must divide")])
def test_refuses_to_guess_the_heads(state, n_heads, message):
    with pytest.raises(ValueError, match=message):
        load_gpt2(state, n_heads)


def test_a_bad_file_is_named(state, tmp_path, monkeypatch):
    path, whole = tmp_path / "model.safetensors", safetensors.torch.save(state)
    with pytest.raises(ValueError, match=r"model\.safetensors: missing"):
        load_gpt2(path, 4)
    for data in (b"", whole[:-1], b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"model\.safetensors: cut short, or not a safetensors file"):
            load_gpt2(path, 4)
    path.write_bytes(whole)
    with pytest.raises(ValueError, match=r"model\.safetensors: no published"):
        load_gpt2(path)

    def unreadable(path):
        raise PermissionError("Permission denied")

    monkeypatch.setattr(safetensors.torch, "load_file", unreadable)
    with pytest.raises(ValueError, match=r"model\.safetensors: Permission denied"):
        load_gpt2(path, 4)

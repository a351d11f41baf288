"""What the reference `encoder` does beyond its contract."""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from headcheck.impl import encoder, files
from headcheck.properties.strategies import widen

IDS = torch.tensor([[5, 4, 0, 9], [1, 2, 10, 3]])


def config(**changes):
    sizes = {"vocab": 11, "max_len": 7, "d_model": 8, "n_heads": 2, "n_layers": 2, "d_ff": 12}
    return encoder.EncoderConfig(**sizes | changes)


@pytest.fixture
def saved(tmp_path):
    encoder.save_mlm(encoder.MaskedLM(config()), tmp_path / "model")
    return tmp_path / "model"


def test_a_config_cannot_change_under_a_model():
    with pytest.raises(dataclasses.FrozenInstanceError):
        config().pad_id = 1


def test_numpy_numbers_in_a_config_survive_the_file(tmp_path):
    given = config(vocab=np.int64(11), dropout=np.float32(0.25))
    encoder.save_mlm(encoder.MaskedLM(given), tmp_path / "model")
    assert encoder.load_mlm(tmp_path / "model").config == given


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model([[11]]), "^ids must be from 0 to 10"),
        (
            lambda model: model([[1]], [[1, 1]]),
            r"^attn_mask must have the shape of ids, \[1, 1\], not \[1, 2\]",
        ),
        (lambda model: model([[1]], None, [1]), "^positions must have the shape of ids"),
        (lambda model: model([[1, 2]], [[0.0, -np.inf]]), "bool or 0/1"),
        (lambda model: model([[1, 2, 3]], None, [[0, 1, 2]]), "bool or 0/1"),
        (lambda model: config(n_layers=1025), "1024"),
        (lambda model: config(n_layers=-1), "at least 1"),
        (lambda model: encoder.EncoderConfig.from_dict({"n_layer": 2}), "'n_layer'.*n_layers"),
    ],
)
def test_a_refusal_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(encoder.MaskedLM(config()))


@pytest.mark.parametrize(
    ("checkpointing", "training", "runs"), [(True, True, 2), (True, False, 1), (False, True, 1)]
)
def test_only_checkpointed_training_runs_each_layer_twice(checkpointing, training, runs):
    model, calls = encoder.Encoder(config(checkpointing=checkpointing)).train(training), []
    for i, layer in enumerate(model.layers):
        layer.ff_in.register_forward_hook(lambda *_, i=i: calls.append(i))
    model(IDS).sum().backward()
    assert sorted(calls) == [0] * runs + [1] * runs


def test_attention_stays_in_float32_under_autocast():
    model = widen(encoder.Encoder(config())).eval()
    with torch.autocast("cpu", torch.bfloat16):
        _, attention = model(IDS, return_attention=True)
    assert attention.dtype == torch.float32
    torch.testing.assert_close(attention.sum(dim=-1), torch.ones(2, 2, 4))


def test_a_pad_row_that_was_written_to_is_used_and_not_trained():
    model = widen(encoder.MaskedLM(config())).eval()
    untied = encoder.MaskedLM(config(tied=False)).eval()
    untied.load_state_dict(model.state_dict() | {"decoder.weight": model.encoder.tok_emb.weight})
    torch.testing.assert_close(model(IDS), untied(IDS))
    model(IDS).sum().backward()
    assert not model.encoder.tok_emb.weight.grad[0].any()


def test_a_save_that_cannot_reach_the_disk_leaves_the_old_file(saved, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        encoder.save_mlm(encoder.MaskedLM(config()), saved)
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == {saved: before}


def test_a_file_past_the_limit_is_neither_written_nor_read(saved, monkeypatch):
    monkeypatch.setattr(files, "MAX_WEIGHTS_BYTES", saved.stat().st_size - 1)
    with pytest.raises(ValueError, match="over the limit"):
        encoder.load_mlm(saved)
    with pytest.raises(ValueError, match="over the limit"):
        encoder.save_mlm(encoder.MaskedLM(config()), saved)


def rewrite(path, tensors=(), **changes):
    settings = json.dumps(dataclasses.asdict(config()) | changes)
    state = safetensors.torch.load(path.read_bytes()) | dict(tensors)
    path.write_bytes(safetensors.torch.save(state, {"format": "masked-lm/1", "config": settings}))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (Path.unlink, "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(safetensors.torch.save({})), "save_mlm did not write it"),
        (lambda path: rewrite(path, vocab=2**40), r"vocab_bias must have shape \[1099511627776\]"),
        (lambda path: rewrite(path, vocab=2**62), "overflow"),
        (lambda path: rewrite(path, vocab=2**70), "[Oo]verflow"),
        (lambda path: rewrite(path, tied=False), r"missing \['decoder.weight'\]"),
        (lambda path: rewrite(path, n_layers=9), r"missing \[.*\] and 79 more, unexpected \[\]$"),
        (lambda path: rewrite(path, rotary=True), "unknown settings"),
        (lambda path: rewrite(path, {"vocab_bias": torch.zeros(11).long()}), "floating point"),
    ],
)
def test_a_refused_file_is_named_with_its_cause_on_one_line(saved, spoil, cause):
    spoil(saved)
    with pytest.raises(ValueError, match=cause) as refusal:
        encoder.load_mlm(saved)
    assert str(refusal.value).startswith(f"{saved}: ")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("keys", "more"), [("abcde", ""), ("abcdef", " and 1 more")])
def test_a_refusal_lists_five_keys_and_counts_the_rest(keys, more):
    model = encoder.Encoder(config())
    with pytest.raises(ValueError) as refusal:
        encoder.load_encoder(model, model.state_dict() | dict.fromkeys(keys, IDS), prefix="")
    assert str(refusal.value).endswith(f"unexpected ['a', 'b', 'c', 'd', 'e']{more}")


def test_loading_draws_no_random_numbers(saved):
    before = torch.get_rng_state()
    encoder.load_mlm(saved)
    assert torch.equal(torch.get_rng_state(), before)

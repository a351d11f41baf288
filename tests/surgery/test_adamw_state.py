"""What AdamW really allocates and moves when parameters are frozen: the table in docs/guides/gpt2.md."""

import copy

import pytest
import torch

from headcheck.impl.surgery import GPT, GPTClassifier, GPTConfig, audit, freeze, moment_bytes

IDS = [[3, 1, 4], [1, 5, 9]]


@pytest.fixture
def model():
    return GPTClassifier(GPT(GPTConfig(11, 7, 8, 4, 2, 12)), 2)


def step(model, optimizer, set_to_none=True):
    model(IDS).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none)


@pytest.mark.parametrize("regime", ["head", "tail", "full"])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_frozen_parameters_get_no_state_even_when_passed(model, regime, options):
    freeze(model, regime)
    twin = copy.deepcopy(model)
    everything = torch.optim.AdamW(model.parameters(), **options)
    filtered = torch.optim.AdamW([p for p in twin.parameters() if p.requires_grad], **options)
    assert moment_bytes(everything) == 0
    step(model, everything)
    step(twin, filtered)
    assert moment_bytes(everything) == moment_bytes(filtered) == audit(model)["optimizer_bytes"]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_freezing_after_a_step_frees_nothing(model):
    optimizer, full = torch.optim.AdamW(model.parameters()), audit(model)
    step(model, optimizer)
    freeze(model, "head")
    before = copy.deepcopy(model.backbone.state_dict())
    step(model, optimizer)
    assert moment_bytes(optimizer) == full["optimizer_bytes"] > audit(model)["optimizer_bytes"]
    torch.testing.assert_close(model.backbone.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_stale_gradient_gets_state_and_moves_a_parameter_frozen_by_hand(model, by_hand):
    full = audit(model)
    model(IDS).square().sum().backward()
    model.backbone.requires_grad_(False) if by_hand else freeze(model, "head")
    optimizer, before = torch.optim.AdamW(model.parameters()), model.backbone.tok_emb.weight.clone()
    step(model, optimizer)
    assert moment_bytes(optimizer) == (full if by_hand else audit(model))["optimizer_bytes"]
    assert torch.equal(model.backbone.tok_emb.weight, before) != by_hand


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_zeroed_gradient_keeps_a_parameter_frozen_by_hand_moving(model, set_to_none):
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer, set_to_none)
    model.backbone.requires_grad_(False)
    for _ in range(3):
        before = model.backbone.tok_emb.weight.clone()
        step(model, optimizer, set_to_none)
        assert torch.equal(model.backbone.tok_emb.weight, before) == set_to_none


def test_one_optimizer_serves_gradual_unfreezing_and_a_filtered_one_does_not(model):
    freeze(model, "head")
    twin, head = copy.deepcopy(model), audit(model)
    everything = torch.optim.AdamW(model.parameters())
    filtered = torch.optim.AdamW([p for p in twin.parameters() if p.requires_grad])
    for stage in range(4):
        for each, optimizer in [(model, everything), (twin, filtered)]:
            freeze(each, "gradual", stage=stage)
            step(each, optimizer)
        assert moment_bytes(everything) == audit(model)["optimizer_bytes"]
        assert moment_bytes(filtered) == head["optimizer_bytes"]

"""What the `surgery` reference does beyond its contract."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from headcheck.impl import BertConfig, BertEncoder, surgery


def test_a_new_head_is_normal_and_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    head = surgery.new_head(4, 3, rng=7)
    assert torch.equal(torch.get_rng_state(), before)
    generator = torch.Generator().manual_seed(surgery.PCG32(7).next_u32())
    torch.testing.assert_close(head.weight * 100, torch.randn(3, 4, generator=generator))


def test_the_regimes_suit_an_encoder():
    backbone = BertEncoder(BertConfig(11, 7, 8, 4, 2, 12))
    model = torch.nn.ModuleDict({"backbone": backbone, "classifier": surgery.new_head(8, 2)})
    surgery.freeze(model, "tail")
    trainable = {p for p in model.parameters() if p.requires_grad}
    assert trainable == {*backbone.layers[1].parameters(), *model.classifier.parameters()}


def test_a_figure_exactly_at_its_bound_passes():
    assert surgery.step_zero(torch.zeros(1, 2), [0], tolerance=0)["loss_ok"]
    labels = torch.arange(400) % 2
    guesses = torch.cat([labels[:300], 1 - labels[300:]])
    assert surgery.step_zero(torch.eye(2)[guesses], labels)["accuracy_ok"]


def test_an_additive_mask_is_refused():
    with pytest.raises(ValueError, match="bool or 0/1"):
        surgery.last_token(torch.ones(1, 2, 3), [[0.0, -torch.inf]])


def test_receptive_field_builds_no_graph_and_ignores_a_move_of_exactly_its_bound():
    def hidden(ids):
        assert not torch.is_grad_enabled()
        return ids[:, :, None].double() * 1e-6

    backbone = SimpleNamespace(hidden=hidden, config=SimpleNamespace(vocab=2))
    assert surgery.receptive_field(backbone, [0]).tolist() == [[False]]


class Far(torch.Tensor):
    """Values that can be read here, but claim to be on another device."""

    device = torch.device("meta")


class TwoDevices(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and args[1:] == (Far.device,):
            return args[0].as_subclass(Far)
        assert len({type(x) for x in args if isinstance(x, torch.Tensor)}) < 2, f"{func} mixes devices"
        return func(*args, **kwargs or {})


def test_lists_follow_the_logits_to_their_device():
    logits = torch.zeros(1, 3, 2).as_subclass(Far)
    with TwoDevices():
        assert isinstance(surgery.instruction_loss(logits, [[0, 1, 0]], [1], [[1, 1, 0]]), Far)
        assert surgery.step_zero(logits[0], [0, 1, 0])["passed"]

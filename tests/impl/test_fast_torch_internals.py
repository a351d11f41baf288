"""A torch that has lost one of the private names gets the plain path, and the same result."""

from types import SimpleNamespace as Names

import pytest
import torch

from headcheck.impl.fast import dispatch, pool, torch_internals

from .without_numba import interpreted

H, MASK = torch.arange(6.0).view(1, 3, 2), torch.tensor([[1, 1, 0]])
ASKED = ("_is_tracing", "_are_functorch_transforms_active", "_len_torch_dispatch_stack", "_functorch")


def mean_and_gradient():
    h = H.clone().requires_grad_()
    with interpreted():
        (mean := pool(h, MASK, "mean")).sum().backward()
    return mean.tolist(), h.grad.tolist()


@pytest.mark.parametrize("name", ASKED)
@pytest.mark.parametrize("change", ["gone", "another kind"])
def test_the_pool_falls_back(monkeypatch, name, change):
    private = {each: getattr(torch._C, each) for each in ASKED if each != name}
    private |= {name: Names(is_legacy_batchedtensor=None)} if change == "another kind" else {}
    monkeypatch.setattr(torch_internals, "torch", Names(_C=Names(**private), autograd=torch.autograd))
    assert torch_internals.is_batched(H) is (name == "_functorch")
    assert bool(dispatch._kernel(H, MASK, None)) is (name == "_functorch")
    assert mean_and_gradient() == ([[1, 2]], [[[0.5, 0.5], [0.5, 0.5], [0, 0]]])


def test_forward_mode_is_assumed_where_its_level_cannot_be_read(monkeypatch):
    monkeypatch.delattr(torch.autograd.forward_ad, "_current_level")
    assert torch_internals.is_differentiated_forward()


def test_todays_torch_has_every_name():
    assert (torch_internals.is_transformed(), torch_internals.is_batched(H)) == (False, False)

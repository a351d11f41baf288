"""The properties of `pool`, on the Triton kernel: with its own geometry, and with every row split."""

import importlib.util
import sys
from types import ModuleType

import pytest
import torch

from headcheck.impl import fast
from headcheck.properties.profiles import PROFILES

from ..impl.without_a_card import cut_small, gpu

hypothesis = pytest.importorskip("hypothesis")
heads = ModuleType("heads")


def properties(examples):
    """A private copy, which checks our `heads` whether or not headcheck's pytest plugin is there."""
    spec = importlib.util.find_spec("headcheck.properties.heads.test_pooling")
    module, before = importlib.util.module_from_spec(spec), hypothesis.settings()
    hypothesis.settings.register_profile("gpu", max_examples=examples, derandomize=True, deadline=None)
    hypothesis.settings.load_profile("gpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "heads", heads)
        spec.loader.exec_module(module)
    hypothesis.settings.register_profile("gpu", before)
    hypothesis.settings.load_profile("gpu")
    return {name: test for name, test in vars(module).items() if name.startswith("test_pool_")}


# The interpreter takes 10 ms for each program, so there the default run draws one example beside the pinned
# corners, and splits rows only for the properties that are about the sum. `-m full` splits for all.
BRIEF, WHOLE = properties(1), properties(PROFILES["default"])
ABOUT_THE_SUM = [
    "test_pool_mean_is_over_real_positions",
    "test_pool_ignores_what_stands_in_padding",
    "test_pool_reads_real_positions_whatever_they_hold",
    "test_pool_takes_states_in_any_memory_layout",
    "test_pool_mean_of_float16_is_finite",
    "test_pool_sums_half_precision_in_float32",
    "test_pool_gradients_reach_only_what_was_read",
]


@pytest.fixture(autouse=True)
def pool_on_device(device):
    heads.pool = lambda h, mask, how: fast.pool(h.to(device), mask, how, triton=True).cpu()


@pytest.fixture
def split(monkeypatch):
    cut_small(monkeypatch, block_t=2, block_d=64, span=2)


@pytest.mark.parametrize("name", WHOLE)
def test_property(name, device):
    (WHOLE if device == "cuda" else BRIEF)[name]()


@pytest.mark.parametrize("name", ABOUT_THE_SUM)
def test_property_with_rows_split(name, device, split):
    (WHOLE if device == "cuda" else BRIEF)[name]()


@pytest.mark.full
@pytest.mark.parametrize("name", WHOLE)
def test_property_with_rows_split_and_every_example(name, split):
    WHOLE[name]()


def test_the_properties_notice_a_wrong_kernel(monkeypatch):
    mean = gpu.mean
    monkeypatch.setattr(gpu, "mean", lambda h, mask, *rest: mean(h, torch.ones_like(mask), *rest))
    with pytest.raises(AssertionError, match="expected"):
        BRIEF["test_pool_worked_example"]()

"""Every patch that the audit of a model makes to torch, and a check that each still takes effect."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn


def without_dropout() -> contextlib.AbstractContextManager[Any]:
    """Turn off dropout that `eval()` does not reach."""
    return mock.patch("torch.nn.functional.dropout", lambda x, *_, **__: x)


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    """Run torch's transformer layers as in training. Their fast path zeroes the padding, hiding leaks."""
    was = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was)


@contextlib.contextmanager
def watching_loads() -> Iterator[dict[int, bool]]:
    """Record, by each parameter's `id`, whether any `load_state_dict` that covered it had a value for it."""
    restored: dict[int, bool] = {}
    kept = []  # so that no id is used twice
    plain_load = nn.Module.load_state_dict

    def load(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = plain_load(module, *args, **kwargs)
        missing = set(result.missing_keys)
        for name, p in module.named_parameters():
            restored[id(p)] = restored.get(id(p), False) or name not in missing
            kept.append(p)
        return result

    with mock.patch.object(nn.Module, "load_state_dict", load):
        yield restored


def broken_patches() -> list[str]:
    """The patches that have no effect on the installed torch."""
    layer, ones = nn.Linear(1, 1), torch.ones(64)
    with without_dropout(), watching_loads() as restored:
        layer.load_state_dict({"bias": ones[:1]}, strict=False)
        works = {
            "torch.nn.functional.dropout": torch.equal(nn.Dropout()(ones), ones),
            "torch.nn.Module.load_state_dict": restored == {id(layer.weight): False, id(layer.bias): True},
        }
    return [name for name, effective in works.items() if not effective]

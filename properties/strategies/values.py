"""Seeded values, and the containers that a caller may hand them over in."""

from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def seeds() -> st.SearchStrategy[int]:
    """One draw stands for a whole array, which is far quicker than a draw for each element."""
    return st.integers(0, 2**32 - 1)


def normal(seed: int, *shape: int) -> Floats:
    """Normal values of two decimals, none of them zero: short to print, yet inexact in every dtype."""
    values = np.random.default_rng(seed).normal(size=shape).round(2)
    return np.where(values == 0, 0.01, values)


def as_array(value: Any) -> Floats:
    """A float64 copy of a tensor of any dtype, an array, a list or a number."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if value is None:  # NumPy would make it NaN
        raise TypeError("None is not a number")
    return np.array(value, dtype=np.float64)


def forms(values: ArrayLike) -> list[Any]:
    """The same values as a list, an array and a tensor; 64-bit integers also as 32-bit ones."""
    array = np.array(values)
    arrays = [array, array.astype(np.int32)] if array.dtype == np.int64 else [array]
    return [array.tolist(), *arrays, *map(torch.tensor, arrays)]


def mask_forms(mask: ArrayLike) -> list[Any]:
    """The same mask as bool and as 0/1, in lists, arrays and tensors."""
    real = np.array(mask, dtype=np.bool_)
    others = [torch.tensor(real, dtype=dtype) for dtype in (torch.uint8, torch.float32)]
    return [*forms(real), *forms(real.astype(np.int64)), *others]

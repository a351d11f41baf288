"""Tensors, NumPy arrays and lists, turned into the one form that a computation wants."""

from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Array: TypeAlias = Tensor | ArrayLike
Floats: TypeAlias = NDArray[np.float64]


def as_tensor(x: Array) -> Tensor:
    """NumPy's copy keeps Python floats in float64, and is writable with positive strides as torch needs."""
    return x if isinstance(x, Tensor) else torch.from_numpy(np.array(x))


def as_int64(x: Array) -> Tensor:
    """Refuses a value that the conversion would change."""
    given = as_tensor(x)
    whole = given.long()
    if not torch.equal(whole.to(given.dtype), given):
        raise ValueError("ids and labels must be whole numbers")
    return whole


def as_bool(x: Array) -> Tensor:
    """Refuses anything but 0 and 1: an additive mask of 0 and -inf would otherwise be read inside out."""
    given = as_tensor(x)
    flags = given.bool()
    if not torch.equal(flags.to(given.dtype), given):
        raise ValueError("masks and binary labels must be bool or 0/1")
    return flags


def as_float64(x: Array) -> Floats:
    """A NumPy array, which may share memory with `x`."""
    return x.double().numpy(force=True) if isinstance(x, Tensor) else np.asarray(x, dtype=np.float64)

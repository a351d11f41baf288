"""What both backbones ask of their config and their ids."""

import numpy as np
from torch import Tensor

from headcheck.impl.arrays import Array, as_int64

MAX_LAYERS = 1024


def check_sizes(n_layers: int, **sizes: int) -> None:
    """Refuse a config from which no transformer can be built."""
    if n_layers not in range(MAX_LAYERS + 1):
        raise ValueError(f"n_layers must be from 0 to {MAX_LAYERS}, not {n_layers!r}")
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")
    if sizes["d_model"] % sizes["n_heads"]:
        raise ValueError(f"n_heads ({sizes['n_heads']}) must divide d_model ({sizes['d_model']})")


def checked_ids(name: str, ids: Array, count: int, max_len: int) -> Tensor:
    """`ids` as int64 `[B, T]`, each naming one of an embedding's `count` rows."""
    ids = as_int64(ids)
    if ids.ndim != 2 or not 1 <= ids.shape[1] <= max_len:
        raise ValueError(f"{name} must be [B, T] with T from 1 to {max_len}, not {list(ids.shape)}")
    if ((ids < 0) | (ids >= count)).any():
        raise ValueError(f"{name} must be from 0 to {count - 1}, in padding too")
    return ids

"""The array types of the oracles, and the few elementary functions that several of them share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def floats(values: ArrayLike) -> Floats:
    """A float64 copy, so that no oracle can change what it was given."""
    return np.asarray(values, dtype=np.float64).copy()  # `np.array` would warn about a tensor


def real_mask(attn_mask: ArrayLike | None, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Which of the `[B, T]` positions hold a real token; `None` means all of them."""
    if attn_mask is None:
        return np.ones(shape, dtype=np.bool_)
    mask = np.asarray(attn_mask).astype(np.bool_)
    if mask.shape != shape:
        raise ValueError(f"the mask has shape {mask.shape}, not {shape}")
    return mask


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Floats:
    """`x Wᵀ + b`, with the weight stored `[out, in]`."""
    out: Floats = floats(x) @ floats(weight).T
    return out if bias is None else out + floats(bias)


def log_softmax(logits: ArrayLike) -> Floats:
    """Over the last axis. Shifting first keeps the gaps between huge logits from being rounded away."""
    z = floats(logits)
    z -= z.max(axis=-1, keepdims=True)
    return floats(z - np.logaddexp.reduce(z, axis=-1, keepdims=True))


def softmax(logits: ArrayLike) -> Floats:
    """Over the last axis. Equal logits give exactly `1 / C`, which matters for a score at the threshold."""
    z = floats(logits)
    odds = np.exp(z - z.max(axis=-1, keepdims=True))
    return floats(odds / odds.sum(axis=-1, keepdims=True))


def sigmoid(z: ArrayLike) -> Floats:
    """The softmax of `(0, z)`, read at `z`."""
    margin = floats(z)
    return softmax(np.stack([np.zeros_like(margin), margin], axis=-1))[..., 1]

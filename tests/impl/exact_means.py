"""States whose sums are exact in float32, so that a kernel is held to the oracle with no tolerance."""

import math

import numpy as np
import torch

from headcheck.impl import fast
from headcheck.oracles import pooling as oracle


def _whole_numbers(*shape):
    return torch.randint(-99, 128, shape, generator=torch.Generator().manual_seed(0))


def states(mask, width, dtype=torch.float32):
    """Small whole numbers, and NaN in the padding, on the mask's device."""
    h = _whole_numbers(*mask.shape, width).to(mask.device, dtype)
    return h.masked_fill(mask[:, :, None] == 0, math.nan)


def spaced(values):
    """The same values with the order of the strides reversed, none of them 1, and NaN or true in between."""
    room = torch.full([2 * size for size in reversed(values.shape)], math.nan).to(values)
    view = room[(slice(None, None, 2),) * values.ndim].permute(*reversed(range(values.ndim)))
    return view.copy_(values)


def addresses(tensor):
    """Where each element lies, in the tensor's shape."""
    offsets = np.tensordot(tensor.stride(), np.indices(tensor.shape), 1)
    return tensor.data_ptr() + offsets * tensor.itemsize


def on_triton(h, mask):
    return fast.pool(h, mask, "mean", triton=True)


def packed(h, mask, **options):
    """The same rows, laid end to end."""
    offsets = torch.nn.functional.pad((mask != 0).sum(dim=1).cumsum(0), (1, 0)).int()
    return fast.pool_packed(h[mask != 0], offsets, "mean", **options)


def check(h, mask, mean=on_triton, layout=spaced, how="mean"):
    """The mean and its gradient are the oracle's, rounded to at least float32 and then to `h`'s dtype."""
    h = h.detach().requires_grad_()
    upstream = _whole_numbers(h.shape[0], h.shape[2])
    pooled = mean(h, mask)
    (grad,) = torch.autograd.grad(pooled, h, layout(upstream.to(h)))
    given = h.double().numpy(force=True), mask.numpy(force=True), how
    for actual, expected in (
        (pooled, oracle.pool(*given)),
        (grad, oracle.pool_grad(*given, upstream.numpy())),
    ):
        rounded = torch.from_numpy(expected).to(torch.promote_types(h.dtype, torch.float32)).to(h.dtype)
        torch.testing.assert_close(actual.cpu(), rounded, rtol=0, atol=0)

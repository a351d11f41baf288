"""The masked mean as a custom op on the Triton kernels, which `torch.compile` keeps whole."""

from typing import Any

import torch
from torch import Tensor

from . import gpu, torch_internals


def _refuse_forward_mode() -> None:
    if torch_internals.is_differentiated_forward():  # torch would take the tangent for zero
        raise NotImplementedError("this op has no forward-mode gradient: call pool, which has")


@torch.library.custom_op("headcheck::masked_mean", mutates_args=())
def forward(h: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    _refuse_forward_mode()
    return gpu.masked_mean(h, mask, check=False)


@torch.library.custom_op("headcheck::masked_mean_backward", mutates_args=())
def backward(grad: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
    _refuse_forward_mode()
    return gpu.gradient(grad, mask, counts)


@forward.register_fake
def _results_like(h: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    batch, _, width = h.shape
    return h.new_empty(batch, width), h.new_empty(batch, dtype=torch.int32)


@backward.register_fake
def _gradient_like(grad: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
    return grad.new_empty(*mask.shape, grad.shape[1])


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[1], output[1])  # the mask and the counts, and never `h`


def _keep_mask(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[1])


# Both are linear, and each is the other's transpose.
forward.register_autograd(
    lambda ctx, grad, _: (backward(grad, *ctx.saved_tensors), None), setup_context=_keep
)
backward.register_autograd(
    lambda ctx, grad: (masked_mean(grad, *ctx.saved_tensors), None, None), setup_context=_keep_mask
)


def masked_mean(h: Tensor, mask: Tensor) -> Tensor:
    mean: Tensor = forward(h, mask)[0]
    return mean

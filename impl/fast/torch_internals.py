"""Ask what only torch's private names can tell. Where a name has gone, the answer is the safe one."""

import torch
from torch import Tensor


def is_differentiated_forward() -> bool:
    """Whether forward-mode gradients may be being taken, as `torch.func.jvp` takes them."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def is_transformed() -> bool:
    """Whether tracing, `torch.func`, a dispatch mode or forward-mode gradients may be watching operations."""
    try:
        return bool(
            torch._C._is_tracing()
            or torch._C._are_functorch_transforms_active()
            or torch._C._len_torch_dispatch_stack()
            or is_differentiated_forward()
        )
    except (AttributeError, TypeError):
        return True


def is_batched(gradient: Tensor) -> bool:
    """Whether this may be one of several gradients at once, as `is_grads_batched` passes them."""
    try:
        return torch._C._functorch.is_legacy_batchedtensor(gradient)
    except (AttributeError, TypeError):
        return True

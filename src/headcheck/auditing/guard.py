"""Leave a caller's model, and the process, as they were found."""

import contextlib
import copy
import ctypes
import gc
import logging
import random
import sys
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headcheck.auditing.portable.stepping import checksum
from headcheck.support.hub import no_progress_bars


def _attributes(holder: Any) -> list[tuple[Any, Any]]:
    """An object's dict and the plain containers in it, each with a copy."""
    inner = [value for value in vars(holder).values() if type(value) in (dict, OrderedDict, list, set)]
    return [(container, copy.copy(container)) for container in (vars(holder), *inner)]


def _configs(module: nn.Module) -> Iterator[Any]:
    for name, value in vars(module).items():
        for config in (value.values() if isinstance(value, dict) else [value]) if "config" in name else []:
            if hasattr(config, "__dict__"):
                yield config
                yield from (
                    part
                    for key, part in vars(config).items()
                    if "config" in key and hasattr(part, "__dict__")
                )


def _bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Put back modes, attributes, configs, gradients and weights, whatever the model's own code did to them.

    The weights wait in a temporary file, not in memory, and only those that changed are read back.
    """
    holders = {id(h): h for module in model.modules() for h in (module, *_configs(module))}
    containers = [pair for holder in holders.values() for pair in _attributes(holder)]
    tensors = [
        t for t in (*model.parameters(), *model.buffers()) if t.layout == torch.strided and not t.is_meta
    ]
    tensors += [v for m in model.modules() for v in vars(m).values() if type(v) is Tensor and v.is_leaf]
    states = [(t, t.data, t.requires_grad, t.grad if t.is_leaf else None, checksum(t)) for t in tensors]
    with tempfile.TemporaryFile() as spill:
        for tensor in tensors:
            spill.write(_bytes(tensor))
        try:
            for p in model.parameters():
                p.grad = None
            yield
        finally:
            for container, contents in containers:
                container.clear()
                container.extend(contents) if isinstance(container, list) else container.update(contents)
            offset = 0
            for tensor, data, requires_grad, grad, before in states:
                tensor.data = data
                if tensor.is_leaf:
                    tensor.requires_grad, tensor.grad = requires_grad, grad
                if checksum(data) != before:
                    spill.seek(offset)
                    stored = torch.frombuffer(bytearray(spill.read(data.nbytes)), dtype=data.dtype)
                    data.copy_(stored.view(data.shape))
                offset += data.nbytes


def release_memory() -> None:
    """Give freed gradients and copies back to the system, or each check's would pile on the last one's."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Quiet libraries, exact float32 and gradients on; afterwards, every generator's state as it was."""
    python, numpy, level = random.getstate(), np.random.get_state(), logging.root.manager.disable
    path, precision = list(sys.path), torch.get_float32_matmul_precision()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with (
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        try:
            logging.disable(logging.ERROR)
            if precision != "highest":
                torch.set_float32_matmul_precision("highest")
            with no_progress_bars():
                yield
        finally:
            if precision != "highest":
                torch.set_float32_matmul_precision(precision)
            logging.disable(level)
            random.setstate(python)
            np.random.set_state(numpy)
            sys.path[:] = path

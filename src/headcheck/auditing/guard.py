"""Leave the process as it was found."""

import contextlib
import ctypes
import gc
import logging
import random
import sys
import warnings
from collections.abc import Iterator

import numpy as np
import torch

from headcheck.support.hub import no_progress_bars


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

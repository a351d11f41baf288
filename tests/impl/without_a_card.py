"""Two stand-ins for a card: Triton's interpreter, and its compiler aimed at an H100."""

import dataclasses
import platform
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

if (sys.platform, platform.machine()) != ("linux", "x86_64"):  # there, a missing Triton is an error
    pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, interpreter

from headcheck.impl.fast import gpu  # now, so that the kernels are defined while the interpreter is off

from .exact_means import addresses

CONVERT = interpreter._convert_float


def convert_as_a_card_does(values, source, target, rounding):
    """The interpreter truncates to bfloat16 and garbles its subnormals. A card rounds to nearest even."""
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    if (source, target) == (tl.bfloat16, tl.float32):
        return values.astype(np.uint32) << 16
    return CONVERT(values, source, target, rounding)


def cut_small(patch, block_t, block_d, span):
    """Give short rows the many tiles and parts that long ones have. Long rows keep their own."""
    tile, mean = gpu.tile, gpu.mean

    def small_mean(h, rows, kind, usual, dtype):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(gpu, "SPAN", span if usual <= 64 else usual_span)
            return mean(h, rows, kind, usual, dtype)

    usual_span = gpu.SPAN
    patch.setattr(gpu, "mean", small_mean)
    patch.setattr(
        gpu, "tile", lambda length, size: gpu.Tile(block_t, block_d) if length <= 64 else tile(length, size)
    )


@contextmanager
def interpreted():
    """TRITON_INTERPRET=1, for a while.

    Triton reads that variable as each function is defined, its own too, and torch may have imported it
    long ago. So functions that were defined for the compiler are handed to the interpreter as well.
    """

    def launch(kernel, *args, **options):
        return interpreter.InterpretedFunction(kernel.fn).run(*args, **options)

    def call(function, *args, **options):
        rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
        return (rewritten or interpreter.InterpretedFunction(function.fn).rewrite())(*args, **options)

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(JITFunction, "run", launch)
        patch.setattr(JITFunction, "__call__", call)
        patch.setattr(interpreter, "_convert_float", convert_as_a_card_does)
        builder = interpreter.interpreter_builder  # it works out overflow checks, and then ignores them
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        language = interpreter._patch_lang(tl.sum.fn)  # what Triton's own functions are written in
        try:
            yield
        finally:
            language.restore()


@contextmanager
def watched():
    """The interpreter, with a list of launches: `grid`, `options`, `tensors`, addresses `read` and `written`.

    An access outside the tensors fails before it is made, and what a card leaves undefined is not 0.
    """
    launches, builder = [], interpreter.InterpreterBuilder
    load, store, run = (
        builder.create_masked_load,
        builder.create_masked_store,
        interpreter.InterpretedFunction.run,
    )

    def launch(kernel, *args, grid, warmup, **options):
        tensors = [arg for arg in args if torch.is_tensor(arg)]
        seen = SimpleNamespace(grid=grid, options=options, tensors=tensors, read=[], written=[], steps=0)
        seen.words = [arg for arg in args if isinstance(arg, str)]
        seen.allowed = {address for tensor in tensors for address in addresses(tensor).flat}
        launches.append(seen)
        return run(kernel, *args, grid=grid, warmup=warmup, **options)

    def note(log, pointers, mask):
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].tolist()
        assert launches[-1].allowed.issuperset(touched), "out of bounds"
        launches[-1].steps += 1
        assert launches[-1].steps < 20 * launches[-1].grid[0], "a loop does not end"
        log += touched

    def loading(self, pointers, mask, other, *rest, **named):
        note(launches[-1].read, pointers, mask)
        loaded = load(self, pointers, mask, other, *rest, **named)
        if other is None:
            loaded.data[~np.broadcast_to(mask.data, loaded.data.shape)] = 77
        return loaded

    def storing(self, pointers, value, mask, *rest, **named):
        note(launches[-1].written, pointers, mask)
        return store(self, pointers, value, mask, *rest, **named)

    def dividing(self, left, right):
        assert left.data.dtype == np.float64, "on a card, `/` is only approximate in float32"
        return self.binary_op(left, right, np.divide)

    with interpreted(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "run", launch)
        patch.setattr(builder, "create_masked_load", loading)
        patch.setattr(builder, "create_masked_store", storing)
        patch.setattr(builder, "create_fdiv", dividing)
        yield launches


@contextmanager
def compiled_for_sm_90(cache):
    """Each launch is specialised and compiled as on an H100, and is added to a list in place of running."""
    run, compiled = JITFunction.run, []
    card = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def launch(kernel, *args, **options):
        compiled.append(run(kernel, *args, **options | {"warmup": True}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(cache))
        patch.setattr(triton.runtime.driver, "_active", card)
        patch.setattr(JITFunction, "run", launch)
        patch.setattr(torch.Tensor, "is_cuda", True)
        patch.setattr(torch.cuda, "device_of", lambda tensor: torch.cuda.device(-1))
        yield compiled

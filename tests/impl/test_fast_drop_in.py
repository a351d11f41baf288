"""The fast pool wherever the reference can stand in a model, and what it promises about memory."""

import ctypes
import importlib
import mmap
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from headcheck.impl import fast
from headcheck.impl import heads as reference
from headcheck.impl.fast import cpu, plain
from headcheck.properties.strategies import DTYPES

H = torch.linspace(-3, 5, 24).reshape(2, 3, 4)
MASK = torch.tensor([[1, 1, 0], [0, 1, 1]])
every_pool = pytest.mark.parametrize("how", reference.POOLS)


class Wrapper(torch.Tensor):
    """A subclass that, like a distributed or a quantised tensor, has no memory of its own."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.wrapped = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return function(*(a.wrapped if isinstance(a, cls) else a for a in args), **kwargs or {})


STATES = {
    "time first": lambda: H.transpose(0, 1).contiguous().transpose(0, 1),
    "channels first": lambda: H.mT.contiguous().mT,
    "every other column": lambda: H[:, :, ::2],
    "one row repeated": lambda: H[:1].expand(2, 3, 4),
    "one column repeated": lambda: H[:, :, :1].expand(2, 3, 4),
    "lazily negated": lambda: torch._neg_view(H),
    "parameter": lambda: torch.nn.Parameter(H),
    "subclass": lambda: Wrapper(H),
    "integers": H.long,
    "complex": H.cfloat,
    "no columns": lambda: H[:, :, :0],
}


@every_pool
@pytest.mark.parametrize("kind", STATES)
def test_any_tensor(kind, how):
    h = STATES[kind]()
    assert_close(fast.pool(h, MASK, how), reference.pool(H if kind == "subclass" else h, MASK, how))


@every_pool
def test_a_mask_without_memory_of_its_own(how):
    assert_close(fast.pool(H, Wrapper(MASK), how), reference.pool(H, MASK, how))


@every_pool
def test_empty_and_misshapen_batches(how):
    assert fast.pool(H[:0], None, how).shape == (0, 4)
    for h in (H[:, :0], H[0], H[None]):
        with pytest.raises(ValueError, match=r"real token|h must be"):
            fast.pool(h, None, how)


@every_pool
@pytest.mark.parametrize("mask", [None, MASK, MASK.tolist(), MASK.to("meta")], ids=type)
def test_another_device_needs_no_values_when_the_mask_is_trusted(mask, how):
    h = H.to("meta", torch.float16).requires_grad_()
    pooled = fast.pool(h, mask, how, check=False)
    assert (pooled.shape, pooled.dtype, pooled.device) == ((2, 4), h.dtype, h.device)


@every_pool
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_modes_change_neither_result_nor_gradient(mode, dtype, how):
    h = H.to(dtype, copy=True).requires_grad_()
    expected = reference.pool(h, MASK, how)
    with mode():
        actual = fast.pool(h, MASK, how)
        gradient = torch.autograd.grad(actual.sum(), h)
    assert_close((actual, gradient), (expected, torch.autograd.grad(expected.sum(), h)))


@every_pool
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(mode, how):
    with mode():
        pooled = fast.pool(torch.nn.Parameter(H), MASK, how)
    assert not pooled.requires_grad
    assert_close(pooled, reference.pool(H, MASK, how))


@every_pool
def test_the_mask_may_be_changed_before_the_backward_pass(how):
    h, mask = H.clone().requires_grad_(), MASK.bool()
    pooled = fast.pool(h, mask, how)
    mask.fill_(True)
    assert_close(*(torch.autograd.grad(p.sum(), h) for p in (pooled, reference.pool(h, MASK, how))))


def tangent(function):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(H, H + 1))).tangent


TRANSFORMS = {
    "vmap": lambda function: torch.vmap(function)(torch.stack([H, H + 1])),
    "jacrev": lambda function: torch.func.jacrev(function)(H),
    "batched gradients": lambda function: torch.autograd.functional.jacobian(function, H, vectorize=True),
    "forward mode": tangent,
    "jit.trace": lambda function: torch.jit.trace(function, H, check_trace=False)(H + 1),
    "make_fx": lambda function: make_fx(function)(H)(H + 1),
}


@every_pool
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, how):
    actual = TRANSFORMS[name](lambda h: fast.pool(h, MASK, how, check=False))
    expected = TRANSFORMS[name](lambda h: plain.pool(h, MASK.bool(), how))
    assert_close(actual, expected)


@every_pool
def test_the_triton_switch_concerns_only_the_mean(monkeypatch, how):
    op = SimpleNamespace(masked_mean=lambda h, mask: (h is H, mask.dtype, mask.tolist()))
    monkeypatch.setitem(sys.modules, f"{fast.__name__}.op", op)
    assert_close(fast.pool(H, MASK, how), reference.pool(H, MASK, how))
    if how == "mean":
        assert fast.pool(H, MASK, how, triton=True) == (True, torch.bool, MASK.tolist())
        assert fast.pool(H, MASK, how, check=False, triton=True)[1] == torch.int64
        assert fast.pool(H, 2.0 * MASK, how, check=False, triton=True)[1] == torch.bool
        with pytest.raises(ValueError, match="real token"):
            fast.pool(H, 0 * MASK, how, triton=True)
    else:
        assert_close(fast.pool(H, MASK, how, triton=True), reference.pool(H, MASK, how))


def test_a_copy_of_the_folder_works_under_another_name(tmp_path, monkeypatch):
    shutil.copytree(Path(fast.__file__).parent, tmp_path / "our_pooling")
    monkeypatch.syspath_prepend(tmp_path)
    copy = importlib.import_module("our_pooling")
    assert copy.cpu is not cpu
    assert_close(copy.pool(H, MASK, "mean"), reference.pool(H, MASK, "mean"))


# Memory


def allocations(call):
    """The size of each block that torch allocates, inside its operations too."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    sizes = [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [size for size in sizes if size > 0]


@every_pool
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_forward_pass_copies_the_states(monkeypatch, dtype, how):
    h, mask = torch.ones(2, 72, 256, dtype=dtype), torch.ones(2, 72, dtype=torch.int64)
    strided, learning = h.mT.contiguous().mT, h.clone().requires_grad_()
    time_first = h.transpose(0, 1).contiguous().transpose(0, 1)
    result = h[:, 0].nbytes

    assert max(allocations(lambda: reference.pool(h, mask, "mean"))) >= h.nbytes
    for states in (h, time_first, torch.nn.Parameter(h, requires_grad=False)):
        assert allocations(partial(fast.pool, states, mask, how)) == [result]
    assert allocations(lambda: fast.pool(h, None, how)) == [mask.numel(), result]
    assert max(allocations(lambda: fast.pool(learning, mask, how))) == result
    pooled = fast.pool(learning, mask, how).sum()
    assert allocations(pooled.backward) == [dtype.itemsize, result, h.nbytes]
    gradient = partial(torch.autograd.grad, fast.pool(learning, mask, how).sum(), learning, create_graph=True)
    assert max(allocations(gradient)) == h.nbytes
    # An eighth of the positions, which torch widens to float32 for a sum.
    block = h.numel() // 8 * max(4, dtype.itemsize)
    assert max(allocations(lambda: fast.pool(strided, mask, how))) <= block
    assert how != "mean" or block in allocations(lambda: fast.pool(strided, mask, how))
    monkeypatch.setattr(cpu, "kernel", lambda: None)
    assert max(allocations(lambda: fast.pool(time_first, mask, how))) <= block
    assert max(allocations(lambda: fast.pool(h, mask, how))) <= (block if dtype.itemsize == 2 else result)


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux which pages have been touched")
@pytest.mark.parametrize(
    ("how", "read", "path"),
    [
        *(
            (how, read, path)
            for how, read in [("cls", [1, 10]), ("last", [4, 15])]
            for path in ("cpu", "plain")
        ),
        ("mean", [1, 2, 4, 10, 15], "cpu"),
    ],
)
def test_only_the_tokens_that_count_are_read(monkeypatch, how, read, path):
    """Each token is one page of fresh memory, which the system maps when it is first read."""
    memory = mmap.mmap(-1, 16 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    h = torch.frombuffer(memory, dtype=torch.float32).view(2, 8, -1)
    monkeypatch.setattr(cpu, "takes", lambda h, mask: path == "cpu")
    fast.pool(h, [[0, 1, 1, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 0, 0, 1]], how)
    mapped = ctypes.create_string_buffer(16)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(h.data_ptr()), ctypes.c_size_t(h.nbytes), mapped) == 0
    assert [token for token, flags in enumerate(mapped.raw) if flags & 1] == read


# Compiling


def test_a_compiler_is_given_one_selection_to_fuse(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    h = torch.ones(2, 64, 128)
    assert max(allocations(lambda: fast.pool(h, None, "mean"))) == h.nbytes


@every_pool
def test_torch_compile_makes_one_graph_of_a_trusted_mask(how):
    torch.compiler.reset()
    compiled = torch.compile(fast.pool, fullgraph=True, backend="eager")
    assert_close(compiled(H, MASK, how, check=False), reference.pool(H, MASK, how))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_under_torch_compile_it_still_learns_and_refuses(backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda h, mask: fast.pool(2 * h, mask, "mean"), backend=backend)
    h = H.clone().requires_grad_()
    actual, expected = compiled(h, MASK), reference.pool(2 * h, MASK, "mean")
    assert_close(*((pooled, torch.autograd.grad(pooled.sum(), h)) for pooled in (actual, expected)))
    with pytest.raises(ValueError, match="real token"):
        compiled(h, 0 * MASK)


def test_the_kernel_is_told_torchs_threads_and_to_give_each_128_kib():
    call = cpu.CALL.unpack(cpu._call(H, MASK, H, "mean"))
    assert call[-2:] == (torch.get_num_threads(), 128 * 1024)

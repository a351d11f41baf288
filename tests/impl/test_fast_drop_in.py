"""The fast pool wherever the reference can stand in a model."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from headcheck.impl import fast
from headcheck.impl import heads as reference
from headcheck.impl.fast import plain
from headcheck.properties.strategies import DTYPES

from .without_numba import interpreted

H = torch.linspace(-3, 5, 24).reshape(2, 3, 4)
MASK = torch.tensor([[1, 1, 0], [0, 1, 1]])
every_pool = pytest.mark.parametrize("how", reference.POOLS)


@pytest.fixture(autouse=True)
def kernel():
    with interpreted() as run:
        yield run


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
def test_a_gradient_without_memory_of_its_own(how):
    h, upstream = H.clone().requires_grad_(), H[:, 0]
    expected = torch.autograd.grad(reference.pool(h, MASK, how), h, -upstream)
    assert_close(torch.autograd.grad(fast.pool(h, MASK, how), h, torch._neg_view(upstream)), expected)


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


def test_a_backward_pass_that_is_traced_alone_is_seen():
    h = H.clone().requires_grad_()
    pooled = fast.pool(h, MASK, "mean")
    traced = make_fx(lambda upstream: torch.autograd.grad(pooled, h, upstream)[0])(torch.zeros(2, 4))
    assert_close(traced(torch.full((2, 4), 2.0)), MASK[:, :, None].expand_as(h).float())


# Compiling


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

"""What the CPU kernel and plain torch compute and touch. The kernel runs compiled in tests/fast."""

import ctypes
import inspect
import math
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from headcheck.impl import fast
from headcheck.impl.fast import cpu, cpu_kernel, dispatch, plain
from headcheck.impl.fast.cpu_kernel import COPY, SPREAD, SUM
from headcheck.oracles import pooling as oracle

from .exact_means import addresses, check, packed, spaced, states
from .without_numba import interpreted

# Three turns of four streams and one token over; a gap in each place; one token; the two ends.
MASK = torch.tensor(
    [
        [1] * 13 + [0] * 2,
        [0, 1, 1, 0, 0, 1, 1, 1, 0, 1, 0, 1, 1, 0, 0],
        [0, 1] + [0] * 13,
        [1] + [0] * 13 + [1],
    ]
)
mean = partial(fast.pool, how="mean")
every_pool = pytest.mark.parametrize("how", oracle.POOLS)
every_dtype = pytest.mark.parametrize("dtype", dispatch.DTYPES, ids=str)


@pytest.fixture
def run():
    with interpreted() as seen:
        yield seen


@pytest.fixture(params=["kernel", "parts", "plain"])
def path(request, run, monkeypatch):
    if request.param == "parts":
        monkeypatch.setattr(cpu, "THREAD_BYTES", 4)
        monkeypatch.setattr(cpu, "HUGE_BYTES", 1)
    elif request.param == "plain":
        monkeypatch.setattr(dispatch, "_cpu", lambda: None)
    yield request.param
    assert request.param != "plain" or not run.jobs


def window(h):
    """The same states inside a larger tensor."""
    return torch.full([size + 2 for size in h.shape], math.nan).to(h)[1:-1, 1:-1, 1:-1].copy_(h)


@every_pool
@every_dtype
def test_each_pool_and_gradient_is_the_oracles(path, how, dtype):
    check(window(states(MASK, 2, dtype)), spaced(MASK), partial(fast.pool, how=how), how=how)


@every_pool
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mask", [MASK, MASK.bool(), MASK.int()], ids=["int64", "bool", "int32"])
def test_only_the_tokens_that_count_are_read_and_each_result_is_written_once(run, how, transposed, mask):
    h = window(states(MASK, 3).mT).mT if transposed else states(MASK, 3)
    pooled = fast.pool(h, mask, how)
    read = torch.from_numpy(oracle.pool_grad(h.numpy(), MASK.numpy(), how, np.ones((4, 3))) != 0)
    in_h = set(addresses(h).flat)
    assert Counter(address for address in run.read if address in in_h) == Counter(addresses(h)[read].flat)
    assert run.written == list(addresses(pooled).flat)
    assert (run.jobs, run.threads) == ([(SUM, 1) if how == "mean" else (COPY, 0)], [range(0, 4, 4)])
    check(h, mask, partial(fast.pool, how=how), how=how)


def test_four_distant_tokens_are_read_side_by_side(run):
    h = torch.ones(1, 13, 1)
    fast.pool(h, None, "mean")
    tokens = list(addresses(h).flat)
    assert [tokens.index(a) for a in run.read if a in tokens] == [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, 12]


def test_a_transposed_run_of_tokens_is_read_along_memory(run):
    h = torch.ones(1, 2, 4).mT
    fast.pool(h, [[1, 0, 1, 1]], "mean")
    cells = sorted(addresses(h).flat)
    assert [cells.index(a) for a in run.read if a in cells] == [0, 4, 2, 3, 6, 7]


@every_dtype
def test_packed_rows(path, dtype):
    check(states(MASK, 2, dtype), MASK, packed)


@every_pool
def test_packed_rows_in_any_layout(path, how):
    h, offsets = torch.arange(14.0).view(7, 2), [0, 1, 4, 7]
    expected = oracle.pool_packed(h.numpy(), offsets, how).tolist()
    for laid_out in (h, h.T.contiguous().T, spaced(h)):
        for bounds in (offsets, spaced(torch.tensor(offsets)), np.array(offsets, np.int32)):
            assert fast.pool_packed(laid_out, bounds, how).tolist() == expected
    assert fast.pool_packed(h[:0], [0], how).shape == (0, 2)


def test_the_offsets_may_be_changed_before_the_backward_pass(run):
    h, offsets = torch.ones(3, 1, requires_grad=True), torch.tensor([0, 1, 3])
    pooled = fast.pool_packed(h, offsets, "mean").sum()
    offsets[1] = 2
    pooled.backward()
    assert h.grad.tolist() == [[1], [0.5], [0.5]] and run.jobs == [(SUM, 1), (SPREAD, 0)]


@pytest.mark.parametrize(
    ("offsets", "said"),
    [
        *(
            (wrong, "^offsets must rise from 0 to the number of tokens, 4$")
            for wrong in ([1, 4], [0, 3], [0, 5])
        ),
        ([0, 3, 2, 4], "must rise"),
        ([0, 2, 2, 4], "^every row needs"),
        *((wrong, "^offsets must be int32") for wrong in ([0.0, 4.0], [[0, 4]], np.zeros(0, int), 4)),
    ],
    ids=str,
)
def test_other_offsets_are_refused(offsets, said):
    with pytest.raises(ValueError, match=said):
        fast.pool_packed(torch.ones(4, 2), offsets, "mean")


def test_trusted_offsets_lead_to_no_memory_outside_the_states(run):
    pooled = fast.pool_packed(torch.arange(4.0)[:, None], [-9, 2, 2, 99], "mean", check=False)
    np.testing.assert_equal(pooled.tolist(), [[0.5], [math.nan], [2.5]])


def test_another_pool_or_rank_is_refused():
    with pytest.raises(ValueError, match=r"h must be \[N, d\], not \[1, 2, 3\]"):
        fast.pool_packed(torch.ones(1, 2, 3), [0, 2], "mean")
    with pytest.raises(ValueError, match=r"h must be \[B, T, d\], not \[2, 3\]"):
        fast.pool(torch.ones(2, 3), None, "mean")
    with pytest.raises(ValueError, match="how must be"):
        fast.pool_packed(torch.ones(2, 3), [0, 2], "max")
    with pytest.raises(ValueError, match="attn_mask must have shape"):
        fast.pool(torch.ones(1, 2, 3), [[1]], "mean")


@pytest.mark.parametrize("how", oracle.POOLS)
@pytest.mark.parametrize("mask", [[[2, 1]], [[0, -1]], [[256, 0]], [[0.5, 1.0]], [[0.0, -math.inf]]], ids=str)
def test_a_mask_of_other_values_is_refused(path, mask, how):
    with pytest.raises(ValueError, match=r"^attn_mask must be bool or 0/1$"):
        fast.pool(torch.ones(1, 2, 3), mask, how)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("learning", [False, True])
def test_an_empty_row_is_refused_unless_the_mask_is_trusted(path, dtype, learning):
    h = torch.arange(4.0).reshape(2, 2, 1).requires_grad_(learning)
    mask = torch.tensor([[0, 0], [0, 1]], dtype=dtype)
    with pytest.raises(ValueError, match=r"^every row needs at least one real token$"):
        fast.pool(h, mask, "mean")
    pooled = fast.pool(h, 2 * mask if dtype.is_floating_point else mask, "mean", check=False)
    np.testing.assert_equal(pooled.tolist(), [[math.nan], [3]])
    assert [fast.pool(h, mask, how, check=False)[1].item() for how in ("cls", "last")] == [3, 3]
    if learning:
        assert torch.autograd.grad(pooled.sum(), h)[0].flatten().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("how", oracle.POOLS)
def test_the_result_may_be_changed_in_place(path, how):
    h = torch.ones(1, 1, 2, requires_grad=True)
    fast.pool(h, None, how).mul_(3).sum().backward()
    assert (h.tolist(), h.grad.tolist()) == ([[[1, 1]]], [[[3, 3]]])


@pytest.mark.parametrize("how", oracle.POOLS)
def test_second_derivatives(path, how):
    h = torch.linspace(1, 2, 12, dtype=torch.float64).reshape(2, 3, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda h: fast.pool(h, [[1, 1, 0], [0, 1, 1]], how) ** 2, h)


def test_packed_second_derivatives(path):
    h = torch.linspace(1, 2, 6, dtype=torch.float64).reshape(3, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda h: fast.pool_packed(h, [0, 2, 3], "mean") ** 2, h)
    (gradient,) = torch.autograd.grad(fast.pool_packed(h, [0, 2, 3], "mean").sum(), h, create_graph=True)
    assert gradient.tolist() == [[0.5, 0.5], [0.5, 0.5], [1, 1]]


def test_a_float16_sum_does_not_overflow(path):
    assert mean(torch.full((1, 2, 1), 2.0**15, dtype=torch.float16), None) == 2**15


def test_offsets_are_compared_exactly():
    assert fast.pool_packed(torch.ones(2049, 1), [0, 2048, 2049], "cls").shape == (2, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_sums_keep_their_precision(path, dtype):
    big = 2.0**40 if dtype == torch.float64 else 4096.0
    h, mask = torch.tensor([big, 1, 1, -big, 1], dtype=dtype).reshape(1, 5, 1), torch.ones(1, 5).bool()
    check(h, mask, mean)
    check(h, mask, packed)


def test_plain_gradients_count_more_tokens_than_float16_can():
    # Two rows, as torch divides by a single number in float32 whatever its dtype.
    upstream, tokens = torch.ones(2, 1, dtype=torch.float16), 2049
    padded = plain.gradient(upstream, torch.ones(2, tokens, dtype=torch.bool), "mean")
    end_to_end = plain.packed_gradient(upstream, torch.arange(3) * tokens, 2 * tokens)
    for gradient in (padded, end_to_end):
        assert gradient.dtype == torch.float16 and (gradient.float() == 2**-11 - 2**-22).all()


@every_pool
def test_plain_torch_never_waits_for_a_device(how):
    h, offsets = torch.empty(5, 2, device="meta", requires_grad=True), torch.tensor([0, 2, 5])
    pooled = fast.pool_packed(h, offsets, how)
    assert pooled.shape == (2, 2) and plain.packed_gradient(pooled, offsets.to("meta"), 5).shape == h.shape
    assert plain.gradient(pooled, torch.empty(2, 3, dtype=torch.bool, device="meta"), how).is_meta


def test_bfloat16_is_rounded_to_nearest_and_ties_to_even():
    ties = [0x3F808000, 0x3F818000, 0x7F7F8000]
    bits = [*(tie + step for tie in ties for step in (-1, 0, 1)), 0x7F800001, 0x7FFFFFFF]
    narrowed = [cpu_kernel._narrow(x, np.uint16) for x in np.array(bits, np.uint32).view(np.float32)]
    assert narrowed == [0x3F80] * 2 + [0x3F81] * 2 + [0x3F82] * 2 + [0x7F7F] + [0x7F80] * 2 + [0x7FC0] * 2


@pytest.mark.parametrize(
    ("rows", "kib", "parts"),
    [(1, 255, 1), (1, 1023, 1), (1, 1024, 2), (2, 2**14, 4), (1, 2**20, 32), (3, 2**20, 11), (32, 2**20, 1)],
)
def test_few_long_rows_are_cut_into_parts(rows, kib, parts):
    assert repr(cpu._parts(rows, kib * 1024)) == repr(parts)


@pytest.mark.parametrize(
    ("least", "threads"), [(8, [2, 8, 4]), (16, [1, 8, 4]), (17, [1, 8, 1]), (32, [1, 8, 1]), (33, [1, 1, 1])]
)
def test_torchs_threads_share_a_job_that_moves_enough(run, monkeypatch, least, threads):
    monkeypatch.setattr(cpu, "THREAD_BYTES", least)
    h = torch.ones(1, 8, 1, requires_grad=True)
    fast.pool(h, None, "mean").backward(torch.ones(1, 1))
    fast.pool(h.detach().view(4, 2, 1), None, "last")
    assert [job for job, _ in run.jobs] == [SUM, SPREAD, COPY] and list(map(len, run.threads)) == threads


@pytest.mark.parametrize(
    ("dtype", "room"), [(torch.float16, 4), (torch.float32, 4), (torch.float64, 8)], ids=str
)
def test_the_parts_of_a_row_are_joined_once(run, monkeypatch, dtype, room):
    monkeypatch.setattr(cpu, "_parts", lambda *_: 3)
    h = torch.ones(2, 3, 5, dtype=dtype)
    pooled = fast.pool(h, None, "mean")
    results = list(addresses(pooled).flat)
    assert [address for address in run.written if address in results] == results
    assert run.summed == [0, 0, 0, 1, 1, 1] and len(run.written) == 30 + 10
    assert sorted(end - start for start, end in run.blocks) == sorted([6, pooled.nbytes, h.nbytes, 30 * room])


@pytest.mark.parametrize("offsets", [None, [0, 1, 3, 9]], ids=["padded", "packed"])
def test_each_thread_writes_its_own_stretch_of_a_gradient(run, monkeypatch, offsets):
    monkeypatch.setattr(cpu, "THREAD_BYTES", 1)
    upstream = torch.ones(3, 1)
    if offsets:
        gradient = cpu.packed_gradient(upstream, torch.tensor(offsets), 9)
    else:
        gradient = cpu.gradient(upstream, torch.ones(3, 3, dtype=torch.bool), "mean")
    cells, rows = list(addresses(gradient).flat), list(addresses(upstream).flat)
    assert run.written == cells[4:] + cells[:4]
    assert [rows.index(a) for a in run.read if a in rows] == ([2, 0, 1, 2] if offsets else [1, 2, 0, 1])


def test_each_thread_copies_its_own_rows(run, monkeypatch):
    monkeypatch.setattr(cpu, "THREAD_BYTES", 1)
    cells = list(addresses(fast.pool(torch.ones(4, 2, 1), None, "cls")).flat)
    assert run.written == cells[2:] + cells[:2]


def test_an_empty_row_gets_no_share(run):
    upstream = torch.ones(2, 1)
    assert cpu.packed_gradient(upstream, torch.tensor([0, 0, 1]), 1) == 1
    assert upstream.data_ptr() not in run.read


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float64])
def test_the_kernels_own_arrays_start_a_cache_line(monkeypatch, dtype):
    memory = np.empty(256, dtype)
    for start in range(64):
        empty = SimpleNamespace(empty=lambda count, _, start=start: memory[start:][:count], int64=np.int64)
        monkeypatch.setattr(cpu_kernel, "np", empty)
        array = cpu_kernel._aligned(5, dtype)
        assert (len(array), array.ctypes.data % 64) == (5, 0)
        assert array.ctypes.data - memory[start:].ctypes.data < 64


def test_inference_converts_no_mask_and_keeps_nothing(run, monkeypatch):
    for step in ("masks.as_bool", "dispatch._Pool", "dispatch._PackedMean"):
        monkeypatch.delattr(f"{fast.__name__}.{step}")
    h = torch.ones(1, 2, 1)
    assert [mean(h, mask) for mask in (None, [[1, 0]], [[True, False]])] == [1] * 3
    assert fast.pool(h, None, "last", triton=True) == fast.pool_packed(h[0], [0, 2], "mean") == 1


def test_a_transposed_row_is_not_cut(run, monkeypatch):
    monkeypatch.setattr(cpu, "THREAD_BYTES", 1)
    fast.pool(torch.ones(1, 2, 3).mT, None, "mean")
    assert run.jobs == [(SUM, 1)] and len(run.blocks) == 3  # the states, the mask and the result


@pytest.mark.parametrize(("rows", "turns"), [(127, [1] * 128), (128, [2] * 65), (129, [2] * 66)])
def test_many_rows_are_taken_several_at_a_time(run, rows, turns):
    fast.pool(torch.ones(rows, 1, 1), None, "mean")
    assert (run.taken, len(run.written)) == (turns, rows)


@pytest.mark.parametrize(("width", "numpys"), [(2**22 - 1, False), (2**22, True)])
def test_a_gradient_of_32_mib_is_on_numpys_pages(monkeypatch, width, numpys):
    monkeypatch.setattr(cpu, "_run", lambda *arguments: None)
    gradient = cpu.gradient(torch.empty(1, width), torch.ones(1, 2, dtype=torch.bool), "mean")
    assert gradient.untyped_storage().resizable() != numpys


@pytest.mark.parametrize(
    ("capability", "machine", "target", "converts"),
    [
        ("AVX2", "x86_64", None, True),
        ("AVX512", "x86_64", None, True),
        ("DEFAULT", "arm64", None, True),
        ("DEFAULT", "aarch64", None, True),
        ("DEFAULT", "x86_64", None, False),
        ("AVX2", "x86_64", "generic", False),
    ],
)
def test_float16_needs_a_processor_that_converts_it(monkeypatch, capability, machine, target, converts):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(cpu.platform, "machine", lambda: machine)
    monkeypatch.setattr(numba.config, "CPU_NAME", target)
    monkeypatch.setattr(cpu, "_converts_float16", cpu._converts_float16.__wrapped__)
    h = torch.ones(2, 2, 2)
    assert (cpu.takes(h.half()), cpu.takes(h), cpu.takes(spaced(h))) == (converts, True, False)


def test_without_numba_there_is_no_kernel(monkeypatch):
    monkeypatch.delattr(fast, "cpu")
    monkeypatch.setitem(sys.modules, f"{fast.__name__}.cpu", None)
    assert dispatch._cpu.__wrapped__() is None


def test_numba_is_found():
    assert dispatch._cpu.__wrapped__() is cpu


@pytest.mark.parametrize(
    ("system", "library"), [("win32", "torch_cpu.dll"), ("linux", torch._C.__file__)], ids=["win32", "linux"]
)
def test_torchs_threads_are_found_in_its_library(monkeypatch, system, library):
    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(ctypes, "CDLL", {library: SimpleNamespace(torch_parallel_for=SimpleNamespace())}.get)
    for function in (cpu._parallel_for, cpu._load_parallel_for()):
        assert function.argtypes == [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2


@pytest.mark.parametrize("writable", [True, False])
def test_the_kernel_is_kept_on_disk_where_it_can_be_and_under_its_modules_name(monkeypatch, writable):
    def cfunc(signature, cache=False):
        if cache and not writable:
            raise RuntimeError("cannot cache function")
        return lambda function: (signature, cache, function)

    calls = []
    monkeypatch.setattr(numba, "cfunc", cfunc)
    monkeypatch.setattr(cpu_kernel, "work", lambda *arguments: calls.append(arguments))
    *asked, thread = cpu._kernel.__wrapped__(torch.bfloat16)
    thread(1, 2, 64)
    assert (asked, calls) == (["void(int64, int64, int64)", writable], [(1, 2, 64, np.uint16, np.float32)])
    assert cpu_kernel.__name__ in inspect.getclosurevars(thread).nonlocals["known"]


def test_what_numba_has_no_words_for():
    @cpu_kernel.loop
    def divide(x, count):
        return x / count

    @numba.njit
    def use(counter, bits):
        half = cpu_kernel._at(bits, np.int16)
        half[1] = cpu_kernel._to_float16(np.float32(3) * cpu_kernel._from_float16(half[0]))
        return cpu_kernel._fetch_and_add(cpu_kernel._at(counter, np.int64), counter), divide(1.0, 0.0)

    counter, halves = np.array([5]), np.array([1.5, 0], np.float16)
    assert use(counter.ctypes.data, halves.ctypes.data) == (5, math.inf)
    assert (counter[0], halves[1]) == (5 + counter.ctypes.data, 4.5)

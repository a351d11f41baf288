"""What the compiled CPU kernel allocates, and that its folder can be copied out."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from headcheck.impl import fast
from headcheck.impl import heads as reference
from headcheck.properties.strategies import DTYPES


def allocations(call):
    """The size of each block that torch allocates, inside its operations too."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    sizes = [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [size for size in sizes if size > 0]


@pytest.mark.parametrize("how", reference.POOLS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_forward_pass_copies_the_states(dtype, how):
    h, mask = torch.ones(2, 72, 256, dtype=dtype), torch.ones(2, 72, dtype=torch.int64)
    transposed, learning = h.mT.contiguous().mT, h.clone().requires_grad_()
    time_first = h.transpose(0, 1).contiguous().transpose(0, 1)
    result = h[:, 0].nbytes

    assert max(allocations(lambda: reference.pool(h, mask, "mean"))) >= h.nbytes
    for states in (h, time_first, transposed, torch.nn.Parameter(h, requires_grad=False)):
        assert allocations(partial(fast.pool, states, mask, how)) == [result]
    assert allocations(lambda: fast.pool(h, None, how)) == [mask.numel(), result]
    assert max(allocations(lambda: fast.pool(learning, mask, how))) == result
    assert max(allocations(lambda: fast.pool_packed(h.flatten(0, 1), [0, 9, 144], how))) == result
    pooled = fast.pool(learning, mask, how).sum()
    assert allocations(pooled.backward) == [dtype.itemsize, h.nbytes, result]
    gradient = partial(torch.autograd.grad, fast.pool(learning, mask, how).sum(), learning, create_graph=True)
    assert max(allocations(gradient)) == h.nbytes


USE = """
import sys, torch
sys.modules.update(headcheck=None{})
from our_pooling import dispatch, pool
print(pool(torch.arange(3.0).view(1, 3, 1), [[1, 1, 0]], "mean").item(), bool(dispatch._cpu()))
"""


@pytest.mark.parametrize(("absent", "printed"), [("", "0.5 True"), (", numba=None", "0.5 False")])
def test_a_copy_of_the_folder_works_without_headcheck(tmp_path, absent, printed):
    fast.pool(torch.ones(1, 1, 1), None, "mean")  # so that the copy has the original's compiled code in it
    shutil.copytree(Path(fast.__file__).parent, tmp_path / "our_pooling")
    command = [sys.executable, "-W", "error::UserWarning", "-c", USE.format(absent)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == printed

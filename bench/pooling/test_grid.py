"""Every case on every device, beside its peers and the limit: `pytest bench/pooling/test_grid.py -q -s`."""

import pytest
import torch

from .contenders import contenders
from .gate import judge
from .grid import GRIDS
from .measuring import Trial, table

needs = {
    "cpu": (),
    "cuda": pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device"),
}
CASES = [
    pytest.param(device, case, id=f"{device}-{case}{'-tiny' * case.is_tiny}", marks=needs[device])
    for device, cases in GRIDS.items()
    for case in cases
]


@pytest.mark.parametrize(("device", "case"), CASES)
def test_pool(benchmark, results, device, case):
    trial = Trial(case, device, contenders(case, device))
    # pytest-benchmark's own time is that of the whole comparison; the figures go to `extra_info`.
    figures, missed = benchmark.pedantic(judge, (trial,), rounds=1)
    result = {"case": case._asdict(), "large": case.is_large, "figures": figures, "missed": list(missed)}
    benchmark.extra_info.update(result)
    results[device].append(result)
    print(f"\n{table(case, figures)}")
    assert not missed, "\n".join(missed.values())

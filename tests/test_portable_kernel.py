"""pool.c gives the same float16 means whether the processor or its own code converts them."""

import torch

from headcheck.impl.fast import cpu, pool


def test_both_conversions_agree_on_every_float16(monkeypatch):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    h = torch.stack([torch.stack([every, other, every]) for other in (shuffled, every.roll(1), every)])
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 1, 0]])
    here = pool(h, mask, "mean")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    portable = cpu.kernel.__wrapped__()
    monkeypatch.setattr(cpu, "kernel", lambda: portable)
    torch.testing.assert_close(pool(h, mask, "mean"), here, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(here[2], every, rtol=0, atol=0, equal_nan=True)

"""Time calls in interleaved rounds, so that whatever else the machine does falls on all of them alike."""

import random
import time
from functools import cache
from itertools import zip_longest

import numpy as np
import torch

ROUNDS, FEWEST_ROUNDS = 21, 3
SLOW_SECONDS = 0.15  # a call leaves the rounds once it has used this much
SAMPLE_SECONDS = 0.001  # a quicker call is repeated for about this long
EVICT_BYTES = {"cpu": 2**27, "cuda": 2**28}
QUEUE_CYCLES = 2_000_000  # about a millisecond


@cache
def _ballast(device):
    return torch.ones(EVICT_BYTES[device] // 8, dtype=torch.int64, device=device)


def evict(device):
    """Empty the caches by reading. Writing would leave dirty lines, for the timed call to write back."""
    _ballast(device).sum()


def _on_cuda(call, queued):
    """From call to result. If `queued`, the card is busy while Python launches: only its time counts."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    evict("cuda")
    if queued:
        torch.cuda._sleep(QUEUE_CYCLES)
    else:
        torch.cuda.synchronize()
    start.record()
    call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1000


def _on_cpu(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _after_evicting(call, primer):
    evict("cpu")
    primer()  # the data stays out of the caches, and the code comes back
    return _on_cpu(call)


def _sampler(call, device, primer, queued):
    """Warm a call up, and return what times it once."""
    first = _on_cpu(call)
    if device == "cuda":
        _on_cuda(call, queued)
        return lambda: _on_cuda(call, queued)
    if primer:
        return lambda: _after_evicting(call, primer)
    repeats = 1 if first > 10 * SAMPLE_SECONDS else max(1, round(SAMPLE_SECONDS / _on_cpu(call, 2)))
    return lambda: _on_cpu(call, repeats)


def race(calls, device, primers=(), queued=False):
    """Seconds for each call: the lower quartile of its rounds, as noise only ever adds time.

    With `primers`, the same calls on other and tiny data, the CPU's caches are emptied before each sample.
    """
    samplers = [(_sampler(call, device, primer, queued), []) for call, primer in zip_longest(calls, primers)]
    order = random.Random(0)
    for done in range(ROUNDS):
        for sample, seconds in order.sample(samplers, len(samplers)):
            if done < FEWEST_ROUNDS or done * min(seconds) < SLOW_SECONDS:
                seconds.append(sample())
    return [float(np.quantile(seconds, 0.25)) for _, seconds in samplers]

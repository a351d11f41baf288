"""One case: check every contender against the oracle, then time them beside the limit."""

from functools import partial

import torch

from headcheck.oracles import pooling as oracle

from .contenders import OURS
from .limits import limits
from .timing import race

CORRECT, LEAKS, WRONG = "correct", "leaks NaN", "wrong"


def _call(case, pool, h, mask, upstream):
    """What is timed. For the backward pass, the forward one is already done."""
    h, mask = case.laid_out(h, mask)
    if case.direction == "forward":
        return partial(pool, h, mask)
    h = h.detach().requires_grad_()
    pooled = pool(h, mask)
    return lambda: torch.autograd.grad(pooled, h, upstream, retain_graph=True)[0]


def _expected(case, h, mask, upstream):
    """A row at a time, as the oracle works in float64."""
    for row, flags, incoming in zip(h.split(1), mask.cpu().split(1), upstream.split(1), strict=True):
        states = row.cpu().double().numpy()
        if case.direction == "forward":
            wanted = oracle.pool(states, flags.numpy(), case.how)
        else:
            wanted = oracle.pool_grad(states, flags.numpy(), case.how, incoming.cpu().double().numpy())
            if case.layout == "packed":
                wanted = wanted[:, flags[0].numpy() == 1]
        yield torch.from_numpy(wanted[0]).to(h.device, torch.float32)


class Trial:
    """The contenders of a case, checked and ready to be timed any number of times."""

    def __init__(self, case, device, contenders):
        self.case, self.device = case, device
        h, mask, upstream = case.batch(device)
        self._h, expected = h, list(_expected(case, h, mask, upstream))
        spoiled = h.clone()
        spoiled[mask == 0] = torch.nan
        # Wider than the contract's one rounding, so that a peer that rounds twice still has to be beaten.
        rtol, atol = 2 * torch.finfo(h.dtype).eps, 1e-5 if case.direction == "forward" else 1e-7

        def agrees(result):
            if (case.layout, case.direction) == ("packed", "backward"):
                result = result.split(mask.sum(dim=1).tolist())
            rows = zip(result, expected, strict=True)
            return all(a.shape == b.shape and torch.allclose(a.float(), b, rtol, atol) for a, b in rows)

        self._primers = []
        if device == "cpu" and case.is_large:
            tiny = case._replace(rows=1, length=8)
            batch = self._tiny_batch = tiny.batch(device)  # the limits hold only its address
            self._primers = [_call(tiny, pool, *batch) for pool in contenders.values()] + limits(
                tiny, batch[0]
            )[0]

        self.calls, self.verdicts = {}, {}
        for name, pool in contenders.items():
            self.calls[name] = _call(case, pool, h, mask, upstream)
            if agrees(_call(case, pool, spoiled, mask, upstream)()):
                self.verdicts[name] = CORRECT
            else:
                self.verdicts[name] = LEAKS if agrees(self.calls[name]()) else WRONG
            assert name not in OURS or self.verdicts[name] == CORRECT, (
                f"{name} differs from the oracle: {case}"
            )

    def measure(self):
        """The figures of each contender, and of "limit", by name."""
        bare, moved = limits(self.case, self._h)
        calls = [*self.calls.values(), *bare]
        times = on_device = race(calls, self.device, self._primers)
        if self.device == "cuda":
            on_device = race(calls, "cuda", queued=True)
        limit = min(on_device[len(self.calls) :]) * self.case.bytes / moved
        timed = dict(zip(self.calls, zip(times, on_device, strict=True), strict=False))
        return {
            name: {
                "verdict": self.verdicts.get(name),
                "seconds": seconds,
                "device_seconds": device_seconds,
                "tokens_per_second": self.case.tokens / seconds,
                "gb_per_second": self.case.bytes / seconds / 1e9,
                "share_of_limit": limit / seconds,
            }
            for name, (seconds, device_seconds) in (timed | {"limit": (limit, limit)}).items()
        }


def table(case, figures):
    lines = [f"{case!s:<56}{'ms':>10}{'M tokens/s':>12}{'GB/s':>9}{'of limit':>10}"]
    for name, row in figures.items():
        speed = (
            f"{row['seconds'] * 1e3:10.4f}{row['tokens_per_second'] / 1e6:12.2f}{row['gb_per_second']:9.1f}"
        )
        note = f"  {row['verdict']}" if row["verdict"] in (LEAKS, WRONG) else ""
        lines.append(f"  {name:<54}{speed}{row['share_of_limit']:10.0%}{note}")
    return "\n".join(lines)

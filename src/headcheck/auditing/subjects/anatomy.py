"""Find, by running it, where a model's backbone ends and its head begins, and what the head reads."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from headcheck.auditing.comparison import HALF, epsilon, gap
from headcheck.auditing.standalone.calling import Batch, Call, changing, hidden, outputs
from headcheck.auditing.standalone.measurements import random_states, with_states
from headcheck.oracles import pooling as oracle

K = TypeVar("K")
MAX_HEAD_LAYERS = 12
_SCALES: dict[str, list[Callable[[int], float]]] = {
    "mean": [lambda n: 1.0],
    "sum": [float, lambda n: float(n**0.5)],
    "miscounted": [lambda n: n / (n + 1), lambda n: n / (n - 1)],
}


@dataclass
class Anatomy:
    """The parts of a model. The site is the module whose output is all that the head sees."""

    site: Call = field(default_factory=dict)  # its name, width and spread, to be added to the call
    head: list[str] = field(default_factory=list)  # layers with weights that affect the output, last first
    own_head: bool = False  # some lie outside the backbone
    causal: bool = False
    ran: list[str] = field(default_factory=list)  # modules, in the order in which they end


def states_at(model: nn.Module, call: Call, batch: Batch) -> Tensor:
    """The hidden states that the head is given."""
    seen: list[Tensor] = []

    def keep(h: Tensor) -> Tensor:
        seen.append(h.detach().cpu().double().clone())
        return h

    with changing(model.get_submodule(call["site"]), keep):
        outputs(model, call, batch)
    return seen[-1]


def trace_of(model: nn.Module, call: Call, batch: Batch) -> list[tuple[str, Tensor | None, bool]]:
    """Each module as it ends: its name, its output if `[1, T, d]`, and whether that is a backbone's."""
    names = {module: name for name, module in model.named_modules()}
    trace, shape = [], (1, len(batch["mask"][0]))

    def note(module: nn.Module, _inputs: Any, output: Any) -> None:
        h = hidden(output)
        h = h.detach().clone() if h is not None and h.ndim == 3 and h.shape[:2] == shape else None
        if module in names:
            trace.append((names[module], h, isinstance(output, Mapping) and h is not None))

    with nn.modules.module.register_module_forward_hook(note):
        outputs(model, call, batch)
    return trace


def _cuts(model: nn.Module, call: Call, batch: Batch, other: Batch) -> bool:
    """Whether states put in at the site decide the output, whatever the words."""
    h, h2 = (random_states(call, len(batch["mask"][0]), seed) for seed in (0, 1))
    try:
        out = with_states(model, call, batch, h)
        change = gap(out, with_states(model, call, batch, h2))
        return change > 0 and gap(out, with_states(model, call, other, h)) <= 1e-5 * change < float("inf")
    except Exception:
        return False


def _affects(model: nn.Module, call: Call, batch: Batch, name: str) -> bool:
    before = outputs(model, call, batch)[0]
    with changing(model.get_submodule(name), lambda h: h + torch.randn_like(h)):
        return gap(outputs(model, call, batch)[0], before) > 0


def dissect(model: nn.Module, call: Call, batch: Batch, other: Batch, same_start: Batch) -> Anatomy:
    """Find the site and the head.

    `other` has different words of the same length, and `same_start` differs only after the first word.
    """
    trace = trace_of(model, call, batch)
    runs = Counter(name for name, _, _ in trace)
    found = Anatomy(ran=list(runs))
    states = [(i, h) for i, (_, h, _) in enumerate(trace) if h is not None]
    width = next((h.shape[2] for _, h in states), 0)
    # A backbone's declared output is the best guess; then the latest states as wide as the embeddings.
    guesses = [(i, h) for i, h in states if trace[i][2]][-1:]
    guesses += [(i, h) for i, h in reversed(states) if h.shape[2] == width][:6] + states[::-1][:3]
    end = None
    for _, h in guesses:
        same = (i for i, g in states if g.shape == h.shape and runs[trace[i][0]] == 1 and torch.equal(g, h))
        if (first := next(same, None)) is not None:
            spread = float(f"{float(h.float().abs().median()) or 1.0:.2g}")
            site = {"site": trace[first][0], "width": h.shape[2], "spread": spread}
            if _cuts(model, call | site, batch, other):
                found.site, end = site, first
                break
    if found.site:
        h, g = (states_at(model, call | found.site, b)[0] for b in (batch, same_start))
        found.causal = gap(h[0], g[0]) <= 1e-6 * gap(h[-1], g[-1]) and gap(h[-1], g[-1]) > 0

    backbones = [i for i, (_, _, declared) in enumerate(trace) if declared]
    end = backbones[-1] if end is None and backbones else end
    layers = [(i, name, model.get_submodule(name)) for i, (name, _, _) in enumerate(trace) if name]
    weighted = [(i, name) for i, name, m in layers if any(p.ndim > 1 for p in m.parameters(recurse=False))]
    late = [(i, name) for i, name in weighted if i > end] if end is not None else weighted[1:][-1:]
    found.head = [name for _, name in late[::-1][:MAX_HEAD_LAYERS] if _affects(model, call, batch, name)]
    found.own_head = any("pooler" not in name for name in found.head)
    return found


class Head:
    """A head as a function of hidden states `[1, T, d]` and a mask `[T]`.

    Whatever it does after pooling, it gives the same output for states `h` as for their pooled vector put at
    every position. So the pool that it computes is the oracle for which those two agree.
    """

    def __init__(
        self,
        apply: Callable[[Tensor, list[int]], Tensor],
        states: Callable[[int, int], Tensor],
        length: int,
        dtype: str,
    ) -> None:
        self.apply, self.length = apply, length
        self.states = states  # random ones, by length and seed
        first, *others = (apply(states(length, seed), [1] * length) for seed in (0, 1, 2))
        spread = max(gap(first, other) for other in others)
        self.close = spread * (4 * epsilon(dtype) if dtype in HALF else 1e-4)

    def among(self, mask: list[int], vectors: Callable[[Tensor], Mapping[K, Tensor]]) -> K | None:
        """The one candidate that, put everywhere, gives the same output for two draws of the states."""
        ruled_out = set()
        for seed in (0, 1):
            h = self.states(len(mask), seed)
            out, candidates = self.apply(h, mask), vectors(h)
            for name, vector in candidates.items():
                if name in ruled_out or gap(self.apply(vector.expand_as(h).clone(), mask), out) > self.close:
                    ruled_out.add(name)
        left = [name for name in candidates if name not in ruled_out]
        return left[0] if len(left) == 1 else None

    def reads(self) -> str:
        """Without padding: an oracle's pool, "max", "sum", "miscounted", "other", or a position from 0."""
        n = self.length
        whole = [1] * n

        def oracles(h: Tensor) -> dict[str, Tensor]:
            return {how: torch.tensor(oracle.pool(h, None, how)).to(h) for how in oracle.POOLS}

        def others(h: Tensor) -> dict[str, Tensor]:
            return {"max": h.amax(dim=1), **{str(t): h[:, t] for t in range(1, n - 1)}}

        found, m = self.among(whole, oracles) or self.among(whole, others), n - 3
        if found != "mean" or m <= 1:
            return found or "other"
        vector = self.states(1, 0)
        out = self.apply(vector.repeat(1, n, 1), whole)
        for name, scales in _SCALES.items():
            for scale in scales:
                if gap(self.apply(vector.repeat(1, m, 1) * scale(n) / scale(m), [1] * m), out) <= self.close:
                    return name
        return "other"

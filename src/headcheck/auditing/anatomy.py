"""Find, by running it, where a model's backbone ends and its head begins."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from headcheck.auditing.portable.calling import Batch, Call, changing, gap, hidden, outputs
from headcheck.auditing.portable.measurements import random_states, with_states

MAX_HEAD_LAYERS = 12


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

    backbones = [i for i, (name, _, declared) in enumerate(trace) if declared]
    end = backbones[-1] if end is None and backbones else end
    weighted = [
        (i, name)
        for i, (name, _, _) in enumerate(trace)
        if name and any(p.ndim > 1 for p in model.get_submodule(name).parameters(recurse=False))
    ]
    late = [(i, name) for i, name in weighted if i > end] if end is not None else weighted[1:][-1:]
    late = [(i, name) for i, name in late[::-1][:MAX_HEAD_LAYERS] if _affects(model, call, batch, name)]
    found.head = [name for _, name in late]
    found.own_head = any("pooler" not in name for name in found.head)
    return found

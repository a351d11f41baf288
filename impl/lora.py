"""Low-rank adapters: a frozen weight `W` is used as `W + (alpha / r) B A`, and only `A` and `B` train."""

import copy
import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from headcheck.impl.layers import new_linear
from headcheck.impl.rng import Rng, as_rng

INITS = ("default", "pissa")
Target: TypeAlias = Callable[[str, nn.Module], bool]


class LoRALinear(nn.Module):
    """A Linear, kept as `base`, with an adapter beside it. At first it computes what the Linear did."""

    def __init__(self, base: nn.Linear, r: int, alpha: float, init: str = "default", rng: Rng = None) -> None:
        super().__init__()
        if r < 1 or not 0 < alpha < math.inf:
            raise ValueError(f"r must be at least 1 and alpha positive and finite, not {r} and {alpha}")
        if init not in INITS:
            raise ValueError(f"init must be one of {INITS}, not {init!r}")
        rng = as_rng(rng)
        self.scale = alpha / r
        self.base = base.requires_grad_(False)
        self.lora_A = new_linear(base.in_features, r, rng, bias=False).to(base.weight)
        self.lora_B = new_linear(r, base.out_features, rng, bias=False).to(base.weight)
        nn.init.zeros_(self.lora_B.weight)
        if init == "pissa":
            self._take_principal_part(min(r, *base.weight.shape))
        self.train(base.training)

    @torch.no_grad()
    def _take_principal_part(self, rank: int) -> None:
        """PiSSA: move the weight's largest singular directions out of the base and into the adapter."""
        U, S, Vh = torch.linalg.svd(self.base.weight.double(), full_matrices=False)
        root = (S[:rank] / self.scale).sqrt()
        self.lora_A.weight[:rank] = root[:, None] * Vh[:rank]
        self.lora_B.weight[:, :rank] = U[:, :rank] * root
        self.base = self.folded(-self.scale)

    @torch.no_grad()
    def folded(self, scale: float) -> nn.Linear:
        """The base with `scale · B A` added. It is a copy, since another layer may share the weight."""
        linear = copy.deepcopy(self.base)
        linear.weight.addmm_(self.lora_B.weight, self.lora_A.weight, alpha=scale)
        return linear.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.base(x) + self.scale * self.lora_B(self.lora_A(x))
        return out


def inject_lora(
    model: nn.Module, target: Target, r: int, alpha: float, init: str = "default", rng: Rng = None
) -> list[str]:
    """Freeze `model` and adapt each Linear for which `target(name, module)` holds; return their names."""
    if any(isinstance(module, LoRALinear) for module in model.modules()):
        raise ValueError("the model already has adapters: call merge_lora first")
    rng = as_rng(rng)
    adapters = {
        name: LoRALinear(module, r, alpha, init, rng)
        for name, module in model.named_modules()
        if name and isinstance(module, nn.Linear) and target(name, module)
    }
    if not adapters:
        raise ValueError("the target matches no Linear inside the model")
    model.requires_grad_(False)
    for name, adapter in adapters.items():
        model.set_submodule(name, adapter)
    return list(adapters)


def merge_lora(model: nn.Module) -> None:
    """Fold every adapter into a plain, frozen Linear, in place."""
    for name, module in list(model.named_modules()):
        if isinstance(module, LoRALinear):
            model.set_submodule(name, module.folded(module.scale))


def trainable_fraction(model: nn.Module) -> float:
    """The share of the model's numbers that require grad."""
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return trainable / sum(p.numel() for p in model.parameters())

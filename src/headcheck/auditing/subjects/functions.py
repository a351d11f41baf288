"""Plain functions as subjects: one that pools hidden states, and a loss of preference pairs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

from headcheck.auditing.check import ModelError
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.options import AuditOptions, names_in
from headcheck.auditing.standalone.measurements import pair_loss, pooled, pooled_and_alone
from headcheck.auditing.subjects.anatomy import Head
from headcheck.auditing.subjects.arguments import pair_role, parameters, takes_rewards
from headcheck.auditing.subjects.calls import question
from headcheck.auditing.subjects.checkpoints import Loaded
from headcheck.auditing.subjects.meter import Measured, ModelMeter, device_of
from headcheck.oracles import pooling as oracle
from headcheck.properties.strategies import hidden_batch, masks, normal, seeds
from headcheck.support.errors import UsageError

LENGTH = 7  # of the rows by which a pool is told
BETA, MARGIN = 0.3, 0.7
Pairs = dict[str, list[float]]


class Pooling(Measured):
    """A function that pools hidden states, with the width and the mask's dtype that suit it."""

    def __init__(self, loaded: Loaded, options: AuditOptions) -> None:
        super().__init__(loaded, options)
        self.side = options.padding_side or "right"
        self.model.eval()
        sizes = [m.in_features for m in self.model.modules() if isinstance(m, nn.Linear)]
        sizes += [p.shape[-1] for p in self.model.parameters() if p.ndim]
        usable: list[tuple[int, int, ModelMeter]] = []
        first = None
        for width in dict.fromkeys([*sizes[:3], 3, 384, 768]):
            for mask_dtype in ("int64", "bool", "float32"):
                call = {"device": device_of(self.model, options), "mask_dtype": mask_dtype, "width": width}
                self.meter = ModelMeter(self.model, call | {"dtype": self.dtype}, self.dtype)
                try:
                    self.meter.run(pooled, **self.states([[1] * 5] * 2))
                    # `h[mask]` runs on integers too, with another meaning: take the form that suits it.
                    flaws = [self.compare(self.states(m, seed=1)).wrong for m in self.corners(self.side)]
                    flaws.append(self.head().reads() not in oracle.POOLS)
                    usable.append((flaws.count(True), len(usable), self.meter))
                except ModelError as error:
                    first = first or error
            if usable:
                self.meter = min(usable)[2]
                return
        raise UsageError(f"{loaded.name}: cannot be called with h [B, T, d] and a mask [B, T] ({first})")

    def states(self, mask: Any, fill: float | None = None, seed: int = 0) -> dict[str, Any]:
        """Random states for a mask, with `fill` in the padding, as a measurement's arguments."""
        h, real = hidden_batch(mask, torch.float64, fill, self.meter.call["width"], seed)
        return {"h": h.tolist(), "mask": real.astype(int).tolist(), "dtype": self.meter.dtype}

    def drawn(
        self, layouts: Sequence[str], rows: int, fills: Sequence[float | None] = (None,)
    ) -> st.SearchStrategy[Any]:
        """States for masks of those layouts."""
        return st.builds(self.states, masks(layouts, rows), st.sampled_from(fills), seeds())

    @staticmethod
    def corners(side: str) -> list[list[list[int]]]:
        """Masks with little text in much padding, and much text in little."""
        rows = ([1, 0], [1, 1, 1, 0, 0], [1] * 5 + [0] * 40, [1] * 300 + [0] * 3)
        return [[row if side == "right" else row[::-1]] for row in rows]

    def compare(self, arguments: dict[str, Any]) -> Comparison:
        """The rows pooled together against each pooled alone."""
        try:
            return self.meter.measure(pooled_and_alone, scale=2.0, **arguments)
        except ModelError as error:
            return self.meter.raising(pooled_and_alone, error, **arguments)

    def head(self) -> Head:
        """The function as a head."""

        def states(length: int, seed: int) -> torch.Tensor:
            return torch.tensor(normal(seed, 1, length, self.meter.call["width"]))

        def apply(h: torch.Tensor, mask: list[int]) -> torch.Tensor:
            return self.meter.run(pooled, h=h, mask=[mask], dtype=self.meter.dtype).detach()  # type: ignore[no-any-return]

        return Head(apply, states, LENGTH, self.meter.dtype)

    @functools.cached_property
    def pool(self) -> str:
        """What the function reads: see `Head.reads`."""
        return self.head().reads()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"kind": "pooling"}


def _arguments(target: Any, rewards: str) -> str:
    """The arguments by their names. `rewards` is appended to those values, to shape them."""
    values = []
    for p in parameters(target):
        role, plain = pair_role(p.name), isinstance(p.default, int | float) or "float" in str(p.annotation)
        if role == "beta" or (role == "margin" and plain):
            value = str(BETA if role == "beta" else MARGIN)
        elif role == "margin" or (role and (p.default is p.empty or p.default is None)):
            value = role if role == "margin" else role + rewards
        else:
            continue
        values.append(value if p.kind is p.POSITIONAL_ONLY else f"{p.name}={value}")
    return ", ".join(values)


class PairLoss(Measured):
    """A function of chosen and rejected values. `columns` says whether rewards are `[B, 1]`, if known."""

    def __init__(
        self, loaded: Loaded, options: AuditOptions, method: str = "", columns: bool | None = None
    ) -> None:
        super().__init__(loaded, options)
        target, callee = (getattr(self.model, method), f"model.{method}") if method else (self.model, "model")
        shapes = {True: ["[:, None]"], False: [""], None: ["", "[:, None]"]}[columns]
        given = [_arguments(target, shape) for shape in shapes]
        if not takes_rewards(target):
            given = [f"chosen{shapes[0]}, rejected{shapes[0]}"]
        stated = [text for text in options.call if "chosen" in names_in(text)]
        self.expressions: list[str] = []
        failure, device = None, device_of(self.model, options)
        for expression in stated or [f"{callee}({arguments})" for arguments in given]:
            self.meter = ModelMeter(self.model, {"device": device, "loss": expression}, "float32")
            try:
                self.meter.run(pair_loss, pairs=self.pairs([1.0], [0.0]))
            except ModelError as error:
                failure = failure or f"{expression} raises {error}"
            else:
                self.expressions.append(expression)
        if not self.expressions:
            raise question(self.name, f"{failure}.", ["model(chosen, rejected)"])
        self.meter.call["loss"] = self.expressions[0]
        # A head gives [B] or [B, 1], and a margin from the data is [B]. Without one, the shape cannot matter.
        self.expressions = self.expressions[: 2 if "margin" in self.inputs and not self.is_dpo else 1]

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"kind": "pairwise-loss"}

    @property
    def inputs(self) -> set[str]:
        """The names in the call."""
        return names_in(self.meter.call["loss"])

    @property
    def is_dpo(self) -> bool:
        """Whether it takes a reference model's log-probabilities too."""
        return "reference_chosen" in self.inputs

    def pairs(self, chosen: list[float], rejected: list[float], alike: bool = False) -> Pairs:
        """The pairs with margins and references, if it takes those. Those favour neither side if `alike`."""
        rng = np.random.default_rng(len(chosen))
        margin, good, bad = rng.uniform(0.1, 3, (3, len(chosen))).round(2)
        more = {"margin": margin, "reference_chosen": -good, "reference_rejected": -(good if alike else bad)}
        taken = {role: values.tolist() for role, values in more.items() if role in self.inputs}
        return {"chosen": chosen, "rejected": rejected, **taken}

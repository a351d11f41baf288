"""Try a call on a padded batch, to see whether the model treats its arguments as the call means them."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.anatomy import trace_of
from headcheck.auditing.meter import magnitude
from headcheck.auditing.portable.calling import Call, alone, gap, outputs
from headcheck.auditing.portable.measurements import together_and_alone
from headcheck.auditing.vocabulary import Vocabulary


@dataclass(frozen=True)
class Trial:
    """What a call did. A mask that is read in the wrong sense hides the text and shows the padding."""

    heeded: int = -1  # of the first and the last word, how many reach the output; -1 if it is not finite
    safe: bool = False  # padding changes no output
    clean_layers: int = 0  # how many layers' states padding leaves alone
    output: Tensor | None = None

    @property
    def rank(self) -> tuple[int, bool, int]:
        """Higher is likelier to be what the author meant."""
        return self.heeded, self.safe, 0 if self.safe else self.clean_layers

    def same_as(self, other: "Trial") -> bool:
        """Whether both calls gave the same output."""
        return self.output is not None and other.output is not None and gap(self.output, other.output) == 0


def _heeded(model: Any, call: Call, words: Vocabulary) -> int:
    row, donor = (words.sized(words.usual_length, start, 3) for start in (0, 1))
    before, count = outputs(model, call, words.batch([row]))[0], 0
    if not before.isfinite().all():
        return -1
    for changed, far in ((words.prefix, -1), (len(row.ids) - words.suffix - 1, 0)):
        ids = [*row.ids[:changed], donor.ids[changed], *row.ids[changed + 1 :]]
        after = outputs(model, call, words.batch([words.from_ids(ids, row.types)]))[0]
        parts = 1 if call["token_axis"] is None else len(ids)  # of outputs for each token, the other end's
        count += gap(after.view(parts, -1)[far], before.view(parts, -1)[far]) > 0
    return count


def _clean_layers(model: Any, call: Call, words: Vocabulary, close: float) -> int:
    batch = words.batch([words.sized(words.usual_length - 3)], width=words.usual_length)
    real = torch.tensor(batch["mask"][0]).bool()
    padded, bare = (
        {n: h for n, h, _ in trace_of(model, call, b) if h is not None} for b in (batch, alone(batch, 0))
    )
    return sum(gap(padded[n][:, real], h) <= close * magnitude(h) for n, h in bare.items() if n in padded)


def try_out(model: Any, call: Call, words: Vocabulary) -> Trial:
    """Run a call whose output and layout are known."""
    call, length = call | {"without_dropout": True}, words.usual_length
    half = any(p.element_size() == 2 for p in model.parameters())
    heeded, safe, clean, output = -1, False, 0, None
    with contextlib.suppress(Exception):
        heeded = _heeded(model, call, words)
        batch = words.batch([words.sized(length - 2 * i, 5 * i, 3) for i in range(3)])
        output, expected = together_and_alone(model, call, batch)
        first, second = (outputs(model, call, words.level(length, 1, start))[0] for start in (0, 1))
        rounding = (0.02 if half else 2e-6) * magnitude(expected)
        safe = gap(output, expected) <= max(1e-3 * gap(first, second), rounding)
    with contextlib.suppress(Exception):
        clean = 0 if safe else _clean_layers(model, call, words, 0.02 if half else 1e-5)
    return Trial(heeded, safe, clean, output)

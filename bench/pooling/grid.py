"""What is measured: the cases, and the batch of each."""

from itertools import product
from typing import NamedTuple

import torch

LARGE_BYTES = 16 * 2**20  # of real tokens
TINY_TOKENS = 64


class Case(NamedTuple):
    rows: int
    length: int
    width: int
    dtype: str = "float32"
    padding: float = 0.5
    how: str = "mean"
    direction: str = "forward"
    layout: str = "padded"  # or "transposed", as a convolution leaves the states, or "packed"

    def __str__(self):
        size = f"{self.rows}x{self.length}x{self.width}"
        return f"{self.how}-{self.direction}-{size}-{self.dtype}-pad{self.padding * 100:.0f}-{self.layout}"

    @property
    def lengths(self):
        """Spread evenly, as widely as the share of padding allows."""
        spread = (
            min(self.padding, 1 - self.padding) * (2 * torch.arange(self.rows) + 1 - self.rows) / self.rows
        )
        return (self.length * (1 - self.padding + spread)).round().clamp(min=1).long()

    @property
    def tokens(self):
        return int(self.lengths.sum())

    @property
    def bytes(self):
        """What cannot be avoided: reading the tokens that count, or writing the whole gradient."""
        read = self.tokens if self.how == "mean" else self.rows
        written = self.tokens if self.layout == "packed" else self.rows * self.length
        tokens = read if self.direction == "forward" else written
        return tokens * self.width * getattr(torch, self.dtype).itemsize

    @property
    def is_large(self):
        return self.bytes >= LARGE_BYTES

    @property
    def is_tiny(self):
        return self.rows * self.length <= TINY_TOKENS

    def laid_out(self, h, mask):
        """What a pool takes: the states with their mask, or with int32 offsets."""
        if self.layout == "packed":
            return h[mask.bool()], torch.nn.functional.pad(mask.sum(dim=1).cumsum(0), (1, 0)).int()
        return (h.mT.contiguous().mT if self.layout == "transposed" else h), mask

    def batch(self, device):
        """States, a right-padded int64 mask as tokenizers give it, and a gradient for the pooled vectors."""
        generator = torch.Generator(device).manual_seed(0)
        options = {"generator": generator, "device": device}
        h = torch.rand(self.rows, self.length, self.width, **options).mul_(4).sub_(1)
        upstream = torch.randn(self.rows, self.width, **options)
        lengths = self.lengths.to(device)[torch.randperm(self.rows, **options)]
        mask = torch.arange(self.length, device=device) < lengths[:, None]
        return h.to(getattr(torch, self.dtype)), mask.long(), upstream.to(getattr(torch, self.dtype))


TINY, SMALL, MEDIUM, LARGE = (1, 8, 384), (8, 128, 384), (32, 128, 768), (64, 512, 768)
MAIN_DTYPES = ("float32", "bfloat16")


def _grid(sizes, backward_sizes):
    return [
        *(Case(*size, *rest) for size, *rest in product(sizes, MAIN_DTYPES, (0.0, 0.5, 0.9))),
        *(Case(*size, "float16") for size in sizes),
        *(Case(*size, how=how) for size, how in product((TINY, MEDIUM, LARGE), ("cls", "last"))),
        *(Case(*size, dtype, direction="backward") for size, dtype in product(backward_sizes, MAIN_DTYPES)),
        *(Case(*LARGE, how=how, direction="backward") for how in ("cls", "last")),
        *(
            Case(*size, dtype, layout=layout)
            for size, dtype, layout in product((SMALL, LARGE), MAIN_DTYPES, ("transposed", "packed"))
        ),
        *(Case(*size, direction="backward", layout="packed") for size in (SMALL, LARGE)),
    ]


_SIZES = [TINY, SMALL, MEDIUM, (1, 8192, 1024), (8, 1024, 2048), LARGE]
GRIDS = {
    "cpu": _grid([*_SIZES, (4, 16, 768), (512, 32, 128)], [TINY, SMALL, MEDIUM, LARGE]),
    "cuda": _grid([*_SIZES, (256, 512, 1024)], [*_SIZES[1:], (256, 512, 1024)]),
}
# One case for each kind of target.
GATE = [
    *(Case(*LARGE, dtype) for dtype in MAIN_DTYPES),
    *(Case(*TINY, how=h) for h in ("cls", "mean", "last")),
]

"""PCG XSH-RR 64/32: a small generator that gives the same numbers in every language."""

import operator
from typing import TypeAlias

import numpy as np

SUBSTREAMS = ("init", "dropout", "shuffle", "sample", "mutation")


def _mix(z: int) -> int:
    """SplitMix64's mixer."""
    z %= 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


class PCG32:
    """The stream `seq` of the generator seeded with `seed`."""

    def __init__(self, seed: int, seq: int = 54) -> None:
        self.seed = operator.index(seed)  # a Python int, where a NumPy one would overflow
        self.increment = 2 * operator.index(seq) + 1
        self.state = self.increment + self.seed
        self._step()

    def _step(self) -> None:
        self.state = (self.state * 6364136223846793005 + self.increment) % 2**64

    def next_u32(self) -> int:
        """The next 32 bits."""
        word = ((self.state ^ (self.state >> 18)) >> 27) % 2**32
        turn = self.state >> 59
        self._step()
        return ((word >> turn) | (word << (32 - turn))) % 2**32

    def below(self, n: int) -> int:
        """Uniform on 0 to `n - 1`. The few draws that would favour small results are redrawn."""
        n = operator.index(n)
        if not 1 <= n <= 2**32:
            raise ValueError(f"n must be from 1 to 2**32, not {n}")
        while (draw := self.next_u32()) < 2**32 % n:
            pass
        return draw % n

    def uniform(self) -> float:
        """53 random bits in [0, 1)."""
        return ((self.next_u32() >> 5) * 2**26 + (self.next_u32() >> 6)) / 2**53

    def substream(self, name: str) -> "PCG32":
        """A generator for one purpose. It depends on the seed alone, and leaves this one as it is."""
        if name not in SUBSTREAMS:
            raise ValueError(f"substream must be one of {SUBSTREAMS}, not {name!r}")
        purpose = SUBSTREAMS.index(name) + 1
        return PCG32(_mix(self.seed + purpose * 0x9E3779B97F4A7C15), seq=purpose)


Rng: TypeAlias = PCG32 | int | None


def as_rng(rng: Rng) -> PCG32:
    """A generator as it is, a new one for a seed, and seed 0 for `None`."""
    if rng is None:
        return PCG32(0)
    return PCG32(rng) if isinstance(rng, int | np.integer) else rng

"""PCG XSH-RR 64/32 in whole-number arithmetic, with the rotation done on a string of bits."""

SUBSTREAMS = ("init", "dropout", "shuffle", "sample", "mutation")
MULTIPLIER = 6364136223846793005
GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def splitmix_mix(z: int) -> int:
    """SplitMix64's output mixer."""
    z %= 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ (z // 2**shift)) * factor % 2**64
    return z


class PCG32:
    """The generator behind initial weights and batch draws."""

    def __init__(self, seed: int, seq: int = 54) -> None:
        self.seed = seed
        self.increment = (2 * seq + 1) % 2**64
        # Seeding steps from zero, adds the seed and steps again; this is the three in one.
        self.state = ((self.increment + seed) * MULTIPLIER + self.increment) % 2**64

    def next_u32(self) -> int:
        old, self.state = self.state, (self.state * MULTIPLIER + self.increment) % 2**64
        bits = f"{(old ^ (old // 2**18)) // 2**27 % 2**32:032b}"
        cut = 32 - old // 2**59
        return int(bits[cut:] + bits[:cut], 2)

    def below(self, n: int) -> int:
        """Uniform on 0 to `n - 1`: the lowest draws, which would favour small results, are redrawn."""
        draw = self.next_u32()
        while draw < 2**32 % n:
            draw = self.next_u32()
        return draw % n

    def uniform(self) -> float:
        """In [0, 1), from the top 27 bits of one draw and the top 26 of the next."""
        return (self.next_u32() // 2**5) / 2**27 + (self.next_u32() // 2**6) / 2**53

    def substream(self, name: str) -> "PCG32":
        """A generator for one purpose, which depends on the seed alone."""
        purpose = SUBSTREAMS.index(name) + 1
        return PCG32(splitmix_mix(self.seed + purpose * GOLDEN_GAMMA), seq=purpose)

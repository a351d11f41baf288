"""Generated review sentences with negation and contrast, model-labelled by construction.

"not" flips a clause, and in "A but B" the clause B decides, so counting words does not get the labels.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NOUNS = ("film", "plot", "cast", "score", "ending", "script", "pacing", "dialogue")
ADJECTIVES = (
    ("dull", "awful", "clumsy", "tedious", "bland", "weak"),  # label 0
    ("wonderful", "moving", "sharp", "charming", "superb", "fresh"),  # label 1
)
ADVERBS = ("very", "really", "quite")
WORDS = ("[PAD]", "[CLS]", "the", "is", "not", "but", *NOUNS, *ADJECTIVES[0], *ADJECTIVES[1], *ADVERBS)
MAX_LEN = 12
SIZE = 2000


class Corpus(NamedTuple):
    """Right-padded rows that start with `[CLS]`."""

    ids: NDArray[np.int64]  # [n, MAX_LEN]
    mask: NDArray[np.bool_]
    labels: NDArray[np.int64]  # [n], 1 for praise


def _clause(rng: np.random.Generator, label: int, negated: bool) -> list[str]:
    def pick(words: tuple[str, ...]) -> str:
        return words[int(rng.random() * len(words))]

    modifier = []
    if negated:
        modifier = ["not"]
    elif rng.random() < 0.5:
        modifier = [pick(ADVERBS)]
    return ["the", pick(NOUNS), "is", *modifier, pick(ADJECTIVES[label ^ negated])]


def sentences() -> list[tuple[str, int]]:
    """The 2,000 distinct sentences with their labels, half of them of each, always in the same order."""
    rng = np.random.default_rng(0)
    found: dict[str, int] = {}
    while len(found) < SIZE:
        label = len(found) % 2
        words = _clause(rng, label, negated=rng.random() < 0.4)
        if rng.random() < 0.4:
            words = [*_clause(rng, 1 - label, negated=False), "but", *words]
        found[" ".join(words)] = label
    pairs = list(found.items())
    return [pairs[i] for i in np.argsort(rng.random(SIZE))]


def corpus() -> Corpus:
    """The sentences as ids into `WORDS`."""
    pairs = sentences()
    ids = np.zeros((SIZE, MAX_LEN), dtype=np.int64)
    for row, (text, _) in zip(ids, pairs, strict=True):
        tokens = [WORDS.index(word) for word in ["[CLS]", *text.split()]]
        row[: len(tokens)] = tokens
    return Corpus(ids, ids != 0, np.array([label for _, label in pairs], dtype=np.int64))

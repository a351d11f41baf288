"""A fixed exported head, probe embeddings, and the probabilities that any scorer must give them.

The files are plain JSON, so that a scorer in another language can be held to the same numbers. The
probabilities were worked out in 60-digit decimal arithmetic and then rounded to float64.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from headcheck.oracles.arrays import Floats, floats

GOLDEN_HEAD = Path(__file__).with_name("golden-head.json")
GOLDEN_PROBES = Path(__file__).with_name("golden-probes.json")


class Golden(NamedTuple):
    """The head as exported, and for each probe its name, its embedding and its probabilities."""

    head: dict[str, Any]
    names: list[str]
    embeddings: Floats  # [n, dim]
    probs: Floats  # [n, C]


def load_golden() -> Golden:
    """A fresh copy each time."""
    probes = json.loads(GOLDEN_PROBES.read_text(encoding="utf-8"))
    return Golden(
        head=json.loads(GOLDEN_HEAD.read_text(encoding="utf-8")),
        names=[probe["name"] for probe in probes],
        embeddings=floats([probe["embedding"] for probe in probes]),
        probs=floats([probe["probs"] for probe in probes]),
    )

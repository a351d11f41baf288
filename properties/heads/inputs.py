"""The corner inputs and the model-building lines that several files of properties share."""

import itertools

import numpy as np
import torch

from headcheck.properties.strategies import LabelledBatch, TokenBatch, hidden_batch

POOLS = ("cls", "mean", "last")

# Every row of four positions that has a real token.
EVERY_ROW = list(itertools.product([0, 1], repeat=4))[1:]
RIGHT = [[1, 1, 0], [1, 0, 0], [1, 1, 1]]
MIXED = [[1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 1, 0], [0, 0, 1, 0], [1, 1, 1, 1]]

# No two sizes are equal, so that none can stand in for another.
BERT = "heads.BertEncoder(heads.BertConfig(11, 7, 8, 4, 2, 12))"
GPT = "heads.GPT(heads.GPTConfig(11, 7, 8, 4, 2, 12))"
FIXED = "FixedEncoder(h)"

# The id 0 is real in one place and pads in another, and other ids pad too.
TOKENS = TokenBatch(
    ids=np.array([[3, 0, 7, 10], [5, 2, 0, 9], [1, 4, 6, 0]]),
    token_type_ids=np.array([[0, 0, 1, 1], [0, 1, 1, 0], [1, 0, 0, 1]]),
    mask=np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]], dtype=np.bool_),
)
# For the same ids: only left padding, only gaps, one padded position in the last row, and every layout.
TOKEN_MASKS = [
    np.array(mask, dtype=np.bool_)
    for mask in (TOKENS.mask[:, ::-1], [[1, 0, 1, 1]] * 3, [[1] * 4, [1] * 4, [1, 1, 1, 0]], MIXED[:3])
]


def each_head(backbone: str, d_model: int | str, options: str = "") -> list[str]:
    """An expression for each of the three heads."""
    return [
        f"heads.SequenceClassifier({backbone}, {d_model}, 3{options})",
        f"heads.TokenClassifier({backbone}, {d_model}, 3{options})",
        f"heads.RewardHead({backbone}, {d_model}{options})",
    ]


def labelled(
    mask: list[list[int]],
    labels: list[int] | list[list[int]],
    n_classes: int = 3,
    dtype: torch.dtype = torch.float64,
) -> LabelledBatch:
    """Seeded states of width 2 for this mask and these labels."""
    return LabelledBatch(*hidden_batch(mask, dtype), np.array(labels), n_classes)


def build(head: str, h: torch.Tensor, options: str = "", backbone: str = FIXED) -> list[str]:
    """Lines that make `clf`, a head of this class over the input `h` with wide weights, and its `ids`."""
    double = ".double()" if h.dtype == torch.float64 else ""
    return [
        f"clf = widen(heads.{head}({backbone}, {h.shape[-1]}{options}){double})",
        "ids = clf.backbone.ids",
    ]

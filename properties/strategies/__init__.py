"""Hypothesis strategies and test backbones that reach the places where heads go wrong.

This package is public, and knows no implementation and no expected value: it only makes inputs.
"""

from headcheck.properties.strategies.backbones import Call, FixedDecoder, FixedEncoder, widen
from headcheck.properties.strategies.batches import (
    DTYPES,
    FILLS,
    LAYOUTS,
    HiddenBatch,
    LabelledBatch,
    RewardPairs,
    TokenBatch,
    batch_splits,
    hidden_batch,
    hidden_batches,
    labelled_batches,
    masks,
    reward_pairs,
    token_batches,
)
from headcheck.properties.strategies.policy import (
    LENGTHS,
    PolicyBatch,
    embeddings,
    linear_head,
    linear_heads,
    policy_batches,
    threshold_batches,
)
from headcheck.properties.strategies.shapes import Arguments, arguments
from headcheck.properties.strategies.values import as_array, forms, mask_forms, normal, seeds

__all__ = [
    "DTYPES",
    "FILLS",
    "LAYOUTS",
    "LENGTHS",
    "Arguments",
    "Call",
    "FixedDecoder",
    "FixedEncoder",
    "HiddenBatch",
    "LabelledBatch",
    "PolicyBatch",
    "RewardPairs",
    "TokenBatch",
    "arguments",
    "as_array",
    "batch_splits",
    "embeddings",
    "forms",
    "hidden_batch",
    "hidden_batches",
    "labelled_batches",
    "linear_head",
    "linear_heads",
    "mask_forms",
    "masks",
    "normal",
    "policy_batches",
    "reward_pairs",
    "seeds",
    "threshold_batches",
    "token_batches",
    "widen",
]

"""What is held fixed for every head. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Any, TypeAlias

Report: TypeAlias = dict[str, Any]
Scores: TypeAlias = dict[str, float]
Results: TypeAlias = dict[str, dict[str, Scores]]  # of one seed: table, row, column

MULTI, SINGLE, LINEAR = CLASSIFIERS = "multi-head", "single-head", "linear"
SCALAR, BAR, QUANTILE = REGRESSORS = "scalar", "bar", "quantile"
BASELINE, TRUTH = "baseline", "true rule"

LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)  # the outer two bound the interval
COPIES = (1, 2, 8)
THIRDS = ("low", "middle", "high")
OUTLIER = 10  # context standard deviations
SUM_TOLERANCE = 1e-5
LEARNED = 0.1  # of the way from the baseline to the true rule; an untrained head can tie with the baseline


@dataclass(frozen=True)
class Protocol:
    """The sizes, seeds and training settings that every head shares."""

    seed: int = 0
    seeds: int = 3
    steps: int = 400
    context: int = 32
    classes: int = 4
    buckets: int = 64
    queries: int = 16
    batch: int = 16
    test_tasks: int = 256
    calibration_tasks: int = 256
    learning_rate: float = 0.004
    d_model: int = 32
    n_heads: int = 2
    n_layers: int = 2
    d_ff: int = 64
    bar_limit: float = 4.0  # the buckets span this many context standard deviations each way

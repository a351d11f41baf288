"""Reproduce the learning property's bar: the reference's mean accuracy minus 3 sd over 5 seeds.

Exits 1 when the bar in properties/learning.py is not the measured one.
"""

import math
import statistics
import sys

import numpy as np
import torch

from headcheck.impl import heads
from headcheck.oracles.heads import logistic_predict_proba, logistic_regression_fit
from headcheck.properties import learning
from headcheck.properties.case import Case
from headcheck.properties.strategies import sentiment


def accuracy(seed: int) -> float:
    with Case(heads) as case:
        learning.train(case, seed)
        return float(case.value(learning.ACCURACY))


def bag_of_words() -> float:
    """What logistic regression on word counts reaches; the bar means little unless it is well above."""
    ids, _, labels = sentiment.corpus()
    counts = np.eye(len(sentiment.WORDS))[ids].sum(axis=1)
    split = learning.TRAIN_ROWS
    weights = logistic_regression_fit(counts[:split], labels[:split], l2=1.0)
    return float(np.mean((logistic_predict_proba(counts[split:], weights) >= 0.5) == labels[split:]))


def main() -> int:
    torch.set_num_threads(1)
    scores = [accuracy(seed) for seed in learning.SEEDS]
    for seed, score in zip(learning.SEEDS, scores, strict=True):
        print(f"seed {seed}: accuracy {score:.4f}")
    mean, sd = statistics.mean(scores), statistics.stdev(scores)
    bar = math.floor((mean - 3 * sd) * 1000) / 1000
    print(f"mean {mean:.4f}, sd {sd:.4f}, bar {bar:.3f}; bag of words {bag_of_words():.4f}")
    if bar != learning.BAR:
        print(f"properties/learning.py has BAR = {learning.BAR}; set it to {bar}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

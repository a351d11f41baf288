"""The faults that the checks found in current releases, each shown without headcheck.

    PYTHONPATH=WORK python bench/functions/confirm.py

WORK is where `run.py` installed the libraries. Exit 1 if a fault no longer holds.
"""

import math
import sys

import torch
import torch.nn.functional as F
import torchmetrics.functional as metrics
from pytorch_metric_learning import losses
from trl.trainer.utils import nanstd

ROWS = torch.tensor([[1.0, 0.0], [-1.0, 0.1], [1.0, 0.1]])


def slope(function, x):
    """The first entry of the gradient of the function's sum."""
    x = x.clone().requires_grad_()
    function(x).sum().backward()
    return x.grad.flatten()[0]


def among_rows(distance):
    return slope(lambda x: distance(x, ROWS), ROWS)


# By name: what the library gives, and what is right.
FAULTS = {
    "pairwise_euclidean_distance, the gradient at equal rows": (
        among_rows(metrics.pairwise_euclidean_distance),
        among_rows(torch.cdist),
    ),
    "pairwise_minkowski_distance, the gradient at equal rows": (
        among_rows(metrics.pairwise_minkowski_distance),
        among_rows(torch.cdist),
    ),
    "pairwise_cosine_similarity of a zero vector": (
        metrics.pairwise_cosine_similarity(0 * ROWS[:1], ROWS[:1]),
        F.cosine_similarity(0 * ROWS[:1], ROWS[:1]),
    ),
    "log_cosh_error for an error of 90": (
        metrics.log_cosh_error(torch.tensor([90.0]), torch.tensor([0.0])),
        math.log(math.cosh(90)),
    ),
    "NTXentLoss in float16": (
        losses.NTXentLoss()(ROWS.half(), torch.tensor([0, 0, 1])),
        losses.NTXentLoss()(ROWS, torch.tensor([0, 0, 1])),
    ),
    "NCALoss when no label occurs twice": (
        losses.NCALoss()(ROWS, torch.arange(3)),
        losses.NTXentLoss()(ROWS, torch.arange(3)),
    ),
    "nanstd, the gradient beside a NaN": (
        slope(nanstd, torch.tensor([1.0, 3.0, math.nan])),
        slope(torch.std, torch.tensor([1.0, 3.0])),
    ),
}

if __name__ == "__main__":
    assert "headcheck" not in sys.modules
    gone = [name for name, (got, right) in FAULTS.items() if abs(got - right) < 0.1]
    for name, (got, right) in FAULTS.items():
        print(f"{name:58} {float(got):8.4g}, where {float(right):.4g} is right")
    sys.exit(f"No longer so: {'; '.join(gone)}" if gone else 0)

"""Every oracle that the `heads` assignment needs, under the contract's name where it has one."""

from headcheck.oracles.adamw import adamw_step
from headcheck.oracles.arrays import linear, sigmoid, softmax
from headcheck.oracles.golden import GOLDEN_HEAD, GOLDEN_PROBES, Golden, load_golden
from headcheck.oracles.logistic import logistic_gradient, logistic_predict_proba, logistic_regression_fit
from headcheck.oracles.lora import lora_forward, lora_merge
from headcheck.oracles.losses import (
    counted_positions,
    cross_entropy,
    cross_entropy_grad,
    pairwise_reward_loss,
    pairwise_reward_loss_grad,
    token_loss,
    token_loss_grad,
)
from headcheck.oracles.metrics import ece, roc_auc, threshold_metrics
from headcheck.oracles.policy import fit_linear_head, head_metrics, head_probs, unit_rows
from headcheck.oracles.pooling import POOLS, pool, pool_grad, read_positions
from headcheck.oracles.rng import PCG32, SUBSTREAMS
from headcheck.oracles.training import Trained, batch_rows, train_linear
from headcheck.oracles.transformer import bert_hidden, gpt_hidden, gpt_logits

__all__ = [
    "GOLDEN_HEAD",
    "GOLDEN_PROBES",
    "PCG32",
    "POOLS",
    "SUBSTREAMS",
    "Golden",
    "Trained",
    "adamw_step",
    "batch_rows",
    "bert_hidden",
    "counted_positions",
    "cross_entropy",
    "cross_entropy_grad",
    "ece",
    "fit_linear_head",
    "gpt_hidden",
    "gpt_logits",
    "head_metrics",
    "head_probs",
    "linear",
    "load_golden",
    "logistic_gradient",
    "logistic_predict_proba",
    "logistic_regression_fit",
    "lora_forward",
    "lora_merge",
    "pairwise_reward_loss",
    "pairwise_reward_loss_grad",
    "pool",
    "pool_grad",
    "read_positions",
    "roc_auc",
    "sigmoid",
    "softmax",
    "threshold_metrics",
    "token_loss",
    "token_loss_grad",
    "train_linear",
    "unit_rows",
]

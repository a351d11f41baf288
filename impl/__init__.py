"""The provided blocks, which a solution imports and does not write. The references sit beside them."""

from headcheck.impl.bert import BertConfig, BertEncoder
from headcheck.impl.gpt import GPT, GPTConfig
from headcheck.impl.incontext import InContextConfig, InContextEncoder
from headcheck.impl.logistic import logistic_predict_proba, logistic_regression_fit
from headcheck.impl.lora import LoRALinear, inject_lora, merge_lora, trainable_fraction
from headcheck.impl.metrics import ece, roc_auc
from headcheck.impl.rng import PCG32
from headcheck.impl.tasks import Tasks, sample_classification, sample_regression

__all__ = [
    "GPT",
    "PCG32",
    "BertConfig",
    "BertEncoder",
    "GPTConfig",
    "InContextConfig",
    "InContextEncoder",
    "LoRALinear",
    "Tasks",
    "ece",
    "inject_lora",
    "logistic_predict_proba",
    "logistic_regression_fit",
    "merge_lora",
    "roc_auc",
    "sample_classification",
    "sample_regression",
    "trainable_fraction",
]

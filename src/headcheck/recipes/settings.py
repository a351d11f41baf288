"""The defaults and ranges of the recipes' keywords and flags. Nothing here imports torch."""

from headcheck.recipes.comparing.protocol import Protocol
from headcheck.recipes.finetuning.recipe import (
    BACKBONE,
    EPOCHS,
    FREEZES,
    LEARNING_RATES,
    MAX_LENGTH,
    MIN_STEPS,
    parse_lora,
)
from headcheck.support.choices import SEEDS, Range

__all__ = [
    "BACKBONE",
    "EPOCHS",
    "FREEZES",
    "LEARNING_RATES",
    "MAX_LENGTH",
    "MIN_STEPS",
    "Protocol",
    "parse_lora",
]

POOLS = ("cls", "mean", "last")
BATCH_SIZE, HELD_OUT = 32, 0.2
CLASSIFIER_FILES = ("tokenizer.json", "config.json", "model.safetensors")  # the largest last

FINETUNE = {
    "held_out": Range(float, 0.001, 0.9),
    "min_accuracy": Range(float, 0, 1),
    "blocks": Range(int, 1, 1024),
    "max_length": Range(int, 1, 2**20),
    "epochs": Range(float, 0.001, 10_000),
    "steps": Range(int, 1, 10**7),
    "batch_size": Range(int, 1, 65536),
    "lr": Range(float, 1e-9, 10),
    "seed": SEEDS,
    "threads": Range(int, 1, 1024),
}
POLICY = {
    "threshold": Range(float, 0, 1),
    "l2": Range(float, 1e-12, 1e9),
    "held_out": Range(float, 0.01, 0.9),
    "timeout": Range(float, 0.1, 86400),
    "seed": SEEDS,
}
COMPARE = {
    "seed": SEEDS,
    "seeds": Range(int, 1, 100),
    "steps": Range(int, 1, 100_000),
    "context": Range(int, 8, 256),
    "classes": Range(int, 2, 160),
    "buckets": Range(int, 2, 5000),
}

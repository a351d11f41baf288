"""The audit of a training run: a Trainer, a plain loop, a collator or a Lightning module."""

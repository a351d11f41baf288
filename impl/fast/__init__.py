"""A drop-in for `pool` that reads each real token once. Copy the folder: it needs only torch and NumPy."""

from .dispatch import pool

__all__ = ["pool"]

"""A drop-in for `pool` that reads each real token once. The folder needs only torch and NumPy: copy it freely."""

from .dispatch import pool

__all__ = ["pool"]

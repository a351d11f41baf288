"""A drop-in for `pool` that reads each real token once. Copy the folder: it needs only torch and NumPy."""

from .dispatch import pool, pool_packed

__all__ = ["pool", "pool_packed"]

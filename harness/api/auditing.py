"""Audit a real model."""

from typing import Any

__all__ = ["audit"]


def audit(*arguments: Any, **options: Any) -> Any:
    """Look for known faults in a model."""
    from headcheck.auditing import api

    return api.audit(*arguments, **options)

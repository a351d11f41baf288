"""Import the libraries of an optional extra, or say how to install them."""

import importlib

from headcheck.support.errors import UsageError


def need(extra: str, *packages: str) -> None:
    """Import each package, or say which extra brings it."""
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            advice = f"install headcheck's `{extra}` extra; in a clone, pip install '.[{extra}]'"
            raise UsageError(f"this needs {package} ({error}): {advice}") from None

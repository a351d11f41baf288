"""Say how to install a library that an extra brings, or that the light install leaves out."""

import importlib
import importlib.util

from headcheck.support.errors import UsageError

_NOT_IN_THE_LIGHT_INSTALL = ("dateutil", "nbformat", "numpy", "safetensors", "torch", "wheel", "yaml")


def need(extra: str, *packages: str) -> None:
    """Import each package, or say which extra brings it."""
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            advice = f"install headcheck's `{extra}` extra; in a clone, pip install '.[{extra}]'"
            raise UsageError(f"this needs {package} ({error}): {advice}") from None


def need_whole_install(*modules: str) -> None:
    """Refuse if one of these modules is missing because this is the light install. Nothing is imported."""
    for package in (module.partition(".")[0] for module in modules):
        if package in _NOT_IN_THE_LIGHT_INSTALL and importlib.util.find_spec(package) is None:
            advice = "install it, or the whole of headcheck; in a clone, pip install ."
            raise UsageError(f"this needs {package}, which the light install leaves out: {advice}")

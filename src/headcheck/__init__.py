"""Property-based verification and mutation testing for fine-tuning heads.

`headcheck.api` is the Python interface, with one function for each command.
"""

import importlib

TYPE_CHECKING = False  # as typing's, which takes longer to import than all of this
if TYPE_CHECKING:
    from headcheck.api import audit

__all__ = ["__version__", "audit"]
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    """Import `api` and `audit` when they are first asked for, as every pytest run imports this."""
    if name not in ("api", "audit"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    api = importlib.import_module("headcheck.api")
    return api if name == "api" else api.audit

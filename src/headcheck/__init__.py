"""Property-based verification and mutation testing for fine-tuning heads.

`headcheck.api` is the Python interface, with one function for each command.
"""

import importlib

TYPE_CHECKING = False  # as typing's, which takes longer to import than all of this
if TYPE_CHECKING:
    from headcheck.api import audit, tests
    from headcheck.properties.strategies import arguments

__all__ = ["__version__", "arguments", "audit", "tests"]
__version__ = "0.2.0"
_HOMES = {"api": "api", "audit": "api", "tests": "api", "arguments": "properties.strategies"}


def __getattr__(name: str) -> object:
    """Import each name when it is first asked for, as every pytest run imports this."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"headcheck.{_HOMES[name]}")
    return home if name == "api" else getattr(home, name)

"""Property-based verification and mutation testing for fine-tuning heads."""

TYPE_CHECKING = False  # as typing's, which takes longer to import than all of this
if TYPE_CHECKING:
    from headcheck.auditing.api import audit

__all__ = ["__version__", "audit"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """`audit` needs torch, so it is imported when it is first asked for."""
    if name != "audit":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from headcheck.auditing.api import audit

    return audit

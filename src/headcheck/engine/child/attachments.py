"""Let code inside a run send text to the judge, which may be on another machine."""

from collections.abc import Callable

_emit: list[Callable[..., None]] = []


def connect(emit: Callable[..., None] | None) -> None:
    """Send later attachments through a run's `emit`, or with None drop them."""
    _emit[:] = [emit] if emit else []


def attach(text: str) -> None:
    """Add `text` to the run's `Record.attachments`. It does nothing unless the plan asks for attachments."""
    for emit in _emit:
        emit("attach", text=text)

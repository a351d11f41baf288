"""Replace a private name of another library, after checking that it is still there."""

from importlib import metadata
from typing import Any

from headcheck.support.errors import HarnessError


class Internals:
    """The private names of one library that the engine uses."""

    def __init__(self, library: str) -> None:
        self._library = library
        self.skipped: list[str] = []  # the names that `speed_up` did not find

    def require(self, owner: object, *names: str) -> None:
        """Raise HarnessError unless these exist, since verdicts depend on them."""
        for name in names:
            if not hasattr(owner, name):
                place = getattr(owner, "__name__", type(owner).__name__)
                raise HarnessError(
                    f"{self._library} {metadata.version(self._library)} has no {place}.{name}, which "
                    f"headcheck needs: upgrade headcheck, or install an earlier {self._library}"
                )

    def replace(self, owner: object, name: str, value: Any) -> None:
        """Make a patch that verdicts depend on."""
        self.require(owner, name)
        setattr(owner, name, value)

    def speed_up(self, owner: object, name: str, value: Any) -> None:
        """Make a patch that only saves time. A version without the name has nothing to patch."""
        if hasattr(owner, name):
            setattr(owner, name, value)
        else:
            self.skipped.append(name)

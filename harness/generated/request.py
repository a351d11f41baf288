"""Everything that a caller may choose about a run of the gate, checked before any work."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from headcheck.generated.settings import ORIGINS, fraction
from headcheck.support.errors import UsageError

MAX_SHARDS = 1000
_RANGES: dict[str, tuple[type | tuple[type, ...], float, float]] = {
    "seed": (int, 0, 2**63),
    "jobs": (int, 1, 256),
    "timeout": ((int, float), 0.5, 86400),
}


@dataclass(frozen=True)
class Request:
    """The keywords of `headcheck.api.gate`, which describes them. What is left empty comes from settings."""

    suite: tuple[Path, ...] = ()
    source: tuple[Path, ...] = ()
    config: Path | None = None
    assignment: str = "heads"
    trusted: bool = False
    profile: str = "default"
    operators: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    since: str | None = None
    shard: tuple[int, int] | None = None
    fail_under: float | None = None
    equivalents: Path | None = None
    recheck_equivalents: bool = False
    baseline: Path | None = None
    update_baseline: bool = False
    no_explain: bool = False
    write_tests: Path | None = None
    allow_uncontained: bool = False
    seed: int = 0
    jobs: int | None = None
    scheduler: str | None = None
    timeout: float | None = None
    no_cache: bool = False
    outputs: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        for name, (kinds, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, kinds) and low <= value <= high):  # type: ignore[operator]
                raise UsageError(f"{flag(name)} must be a number from {low} to {high}, not {value!r}")
        if unknown := [name for name in self.operators if name not in ORIGINS]:
            raise UsageError(f"--operators has no {unknown[0]!r}: choose among {', '.join(ORIGINS)}")
        if self.update_baseline and self.shard:
            raise UsageError("--update-baseline cannot be used with --shard")
        if self.allow_uncontained and not self.write_tests:
            raise UsageError("--allow-uncontained needs --write-tests")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """A request from plain values, such as `{"source": "src", "shard": "1/4", "fail_under": "80%"}`."""
        fields = {field.name for field in dataclasses.fields(cls)}
        given = {name: value for name, value in values.items() if name in fields and value is not None}
        for name, value in given.items():
            try:
                given[name] = _READERS[name](value) if name in _READERS else value
            except (TypeError, ValueError) as error:
                raise UsageError(f"{flag(name)}: {error}") from None
        return cls(**given)


def flag(name: str) -> str:
    """The flag for a keyword: `flag("fail_under")` is "--fail-under"."""
    return f"--{name.replace('_', '-')}"


def paths(value: Any) -> tuple[Path, ...]:
    """One path or several, as a tuple."""
    return tuple(map(Path, value)) if isinstance(value, list | tuple) else (Path(value),)


def _names(value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    return tuple(name.strip() for item in items for name in str(item).split(","))


def _shard(value: Any) -> tuple[int, int]:
    text = value if isinstance(value, str) else "/".join(map(str, value))
    found = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise ValueError(f"{text!r} is not K/N, with K from 1 to N and N at most {MAX_SHARDS}")
    return int(found[1]), int(found[2])


_READERS: dict[str, Any] = {
    **dict.fromkeys(("suite", "source", "outputs"), paths),
    **dict.fromkeys(("config", "equivalents", "baseline", "write_tests"), Path),
    **dict.fromkeys(("operators", "only"), _names),
    "assignment": str,
    "shard": _shard,
    "fail_under": fraction,
}

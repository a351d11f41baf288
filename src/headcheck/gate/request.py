"""Everything that a caller may choose about a run of the gate, checked before any work."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from headcheck.gate.settings import ORIGINS, check_operators, fraction
from headcheck.support.choices import SEEDS, Range, flag, require_choice, require_numbers
from headcheck.support.errors import UsageError

MAX_SHARDS = 1000
_RANGES = {"seed": SEEDS, "jobs": Range(int, 1, 256), "timeout": Range(float, 0.5, 86400)}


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
    ignore_operators: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    since: str | None = None
    shard: tuple[int, int] | None = None
    fail_under: float | None = None
    equivalents: Path | None = None
    recheck_equivalents: bool = False
    baseline: Path | None = None
    update_baseline: bool = False
    allow_import_errors: bool = False
    quick: bool = False
    matrix: bool = False
    time_budget: float | None = None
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
        require_numbers(_RANGES, vars(self))
        for name in self.operators:
            require_choice("operators", name, ORIGINS)
        if self.ignore_operators:
            check_operators(self.ignore_operators, "--ignore-operators")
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


def _seconds(value: Any) -> float:
    found = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]*)?) ?(s|m|min|h)?", str(value).strip())
    if not found or not float(found[1]):
        raise ValueError(f"{value!r} is not a time such as 90 (seconds), 10m or 1.5h")
    return min(float(found[1]) * {"m": 60, "min": 60, "h": 3600}.get(found[2], 1), 10**7)


_READERS: dict[str, Any] = {
    **dict.fromkeys(("suite", "source", "outputs"), paths),
    **dict.fromkeys(("config", "equivalents", "baseline", "write_tests"), Path),
    **dict.fromkeys(("operators", "ignore_operators", "only"), _names),
    "assignment": str,
    "shard": _shard,
    "time_budget": _seconds,
    "fail_under": fraction,
}

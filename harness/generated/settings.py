"""A project's settings: `[tool.headcheck]` of its pyproject.toml, and what pytest's own settings add."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headcheck.support.errors import UsageError
from headcheck.support.files import read_toml
from headcheck.support.pytest_settings import find_settings

ORIGINS = ("mutmut", "tensor")

# Options that report, spread out, repeat or cut short a run. True where a value may follow as the next word.
_NOT_FOR_MUTANTS = {
    r"--cov(-report|-config|-fail-under|-context)?|-n|--numprocesses|--dist|--maxprocesses": True,
    r"--junit-?xml|--html|--reruns(-delay)?|--maxfail|--durations|--timeout|--basetemp|--report-log": True,
    r"--cov-.*|--no-cov.*|-n\w+|-x|--exitfirst|--[lfn]f|--last-failed|--failed-first|--sw|--stepwise": False,
    r"--pdb|--forked|--self-contained-html|--random-order.*|--randomly.*|--testmon|--cache-clear": False,
}


@dataclass(frozen=True)
class Config:
    """Paths and patterns are relative to the project's root."""

    source: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    do_not_copy: tuple[str, ...] = ()
    operators: tuple[str, ...] = ORIGINS
    equivalents: str | None = None
    baseline: str | None = None
    fail_under: float | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    pytest_args: tuple[str, ...] = ()
    preload: tuple[str, ...] | None = None
    repeats: int = 2
    timeout: float = 60.0
    memory_mib: int = 4096
    examples: int | None = None


def fraction(value: object) -> float:
    """A score from 0 to 1. A percentage is taken too: 80 and "80%" both mean 0.8."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = -1
    if not 0 <= number <= 100:
        raise ValueError(f"must be a score such as 0.8 or 80%, not {value!r}")
    return number / 100 if number > 1 or text.endswith("%") else number


def _text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"must be a path in quotes, not {value!r}")
    return value


def _texts(value: object) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"must be a list of strings, not {value!r}")
    return tuple(items)


def _origins(value: object) -> tuple[str, ...]:
    if not _texts(value) or not set(_texts(value)) <= set(ORIGINS):
        raise ValueError(f"must list one or both of {' and '.join(ORIGINS)}, not {value!r}")
    return _texts(value)


def _names(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value.values()):
        raise ValueError(f'must be a table such as {{ short = "package.module" }}, not {value!r}')
    return value


def _positive(*kinds: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) not in kinds or not 0 < value < 10**6:
            raise ValueError(f"must be a positive {'number' if float in kinds else 'integer'}, not {value!r}")
        return value

    return check


_READERS: dict[str, Callable[[Any], Any]] = {field.name: _texts for field in dataclasses.fields(Config)} | {
    "operators": _origins,
    "equivalents": _text,
    "baseline": _text,
    "fail_under": fraction,
    "aliases": _names,
    "repeats": _positive(int),
    "timeout": _positive(int, float),
    "memory_mib": _positive(int),
    "examples": _positive(int),
}


def table(path: Path, *keys: str) -> dict[str, Any]:
    """A table of a TOML file; empty if the file or the table is missing."""
    found: Any = read_toml(path) if path.is_file() else {}
    for depth, key in enumerate(keys, 1):
        found = found.get(key, {})
        if not isinstance(found, dict):
            raise UsageError(f"{path}: {'.'.join(keys[:depth])} must be a table")
    return dict(found)


def read_config(root: Path, file: Path | None = None) -> Config:
    """The settings in `file`, by default the project's pyproject.toml."""
    path, values = file or root / "pyproject.toml", {}
    if file and not table(file, "tool", "headcheck"):
        raise UsageError(
            f"{file}: {'it has no [tool.headcheck] settings' if file.is_file() else 'no such file'}"
        )
    for key, value in table(path, "tool", "headcheck").items():
        if key == "audit":  # `headcheck audit` reads that table
            continue
        name = key.replace("-", "_")
        if name not in _READERS:
            known = [known.replace("_", "-") for known in _READERS]
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
            raise UsageError(f"{path}: [tool.headcheck] has no setting {key!r}: {advice}")
        try:
            values[name] = _READERS[name](value)
        except ValueError as error:
            raise UsageError(f"{path}: [tool.headcheck] {key} {error}") from None
    return Config(**values)


def pytest_setting(root: Path, name: str) -> list[str]:
    """The words of one of pytest's settings, from the first file that pytest itself would take."""
    return find_settings([root]).words(name)


def scored_options(addopts: list[str]) -> list[str]:
    """The options that say which tests run and how, without coverage, xdist, reruns or reports."""
    kept: list[str] = []
    awaits_value = False
    for word in addopts:
        name, equals, _ = word.partition("=")
        dropped = [valued for pattern, valued in _NOT_FOR_MUTANTS.items() if re.fullmatch(pattern, name)]
        if not dropped and (word.startswith("-") or not awaits_value):
            kept.append(word)
        awaits_value = bool(dropped) and dropped[0] and not equals
    return kept

"""A project's settings: `[tool.headcheck]` of its pyproject.toml, and what pytest's own settings add."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headcheck.support.errors import UsageError
from headcheck.support.files import read_toml
from headcheck.support.schema import require

ORIGINS = ("mutmut", "tensor", "structural")

# Options that report, spread out, reorder or cut short a run. True where a value may follow as the next word.
_NOT_FOR_MUTANTS = {
    r"--cov(-report|-config|-fail-under|-context)?|-n|--numprocesses|--dist|--maxprocesses": True,
    r"--junit-?xml|--html|--maxfail|--durations|--basetemp|--report-log": True,
    r"--cov-.*|--no-cov.*|-n\w+|-x|--exitfirst|--[lfn]f|--last-failed|--failed-first|--sw|--stepwise": False,
    r"--pdb|--forked|--self-contained-html|--random-order.*|--randomly.*|--testmon|--cache-clear": False,
}


@dataclass(frozen=True)
class Config:
    """The table `[tool.headcheck]`. Paths and patterns are relative to the project's root."""

    source: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    do_not_copy: tuple[str, ...] = ()
    operators: tuple[str, ...] = ORIGINS
    ignore_operators: tuple[str, ...] = ()
    ignore_calls: tuple[str, ...] = ()
    ignore_patterns: tuple[str, ...] = ()
    equivalents: str | None = None
    baseline: str | None = None
    fail_under: float | None = None
    allow_import_errors: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)
    pytest_args: tuple[str, ...] = ()
    preload: tuple[str, ...] | None = None
    repeats: int = 2
    timeout: float | None = None
    memory_mib: int | None = None
    allow: tuple[str, ...] = ()
    examples: int | None = None


_LISTS = {field.name for field in dataclasses.fields(Config) if "tuple" in str(field.type)}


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


def is_named(operator: str, names: Iterable[str]) -> bool:
    """Whether an operator such as "mutmut.string.lower" is named, itself or by its family."""
    return f"{operator}.".startswith(tuple(f"{name}." for name in names))


def check_operators(names: Iterable[str], where: str) -> None:
    """Refuse a name that stands for no operator."""
    from headcheck.gate.finding import adapter
    from headcheck.mutants import operators
    from headcheck.mutants.operators import structure

    tables: list[Iterable[str]] = [adapter.OPERATORS, operators.OPERATORS, structure.OPERATORS]
    known = [f"{origin}.{name}" for origin, table in zip(ORIGINS, tables, strict=True) for name in table]
    for name in names:
        if not any(is_named(operator, [name]) for operator in known):
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
            advice = f"did you mean {close[0]}?" if close else "--list shows each mutant's"
            raise UsageError(f"{where}: no operator is named {name!r}: {advice}")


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
    path = file or root / "pyproject.toml"
    written = table(path, "tool", "headcheck")
    if file and not written:
        raise UsageError(
            f"{file}: {'it has no [tool.headcheck] settings' if file.is_file() else 'no such file'}"
        )
    # `headcheck audit` reads its own table.
    given = {key.replace("_", "-"): value for key, value in written.items() if key != "audit"}
    if not given:
        return Config()
    require(given, "gate-settings", path, table="tool.headcheck")
    values = {key.replace("-", "_"): value for key, value in given.items()}
    for name in values.keys() & _LISTS:
        values[name] = (values[name],) if isinstance(values[name], str) else tuple(values[name])
    values |= {name: int(values[name]) for name in values.keys() & {"repeats", "memory_mib", "examples"}}
    for pattern in values.get("ignore_patterns", ()):
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise UsageError(
                f"{path}: [tool.headcheck] ignore-patterns: {pattern!r} is not a regular expression: {error}"
            ) from None
    if ignored := values.get("ignore_operators"):
        check_operators(ignored, f"{path}: [tool.headcheck] ignore-operators")
    if "fail_under" in values:
        try:
            values["fail_under"] = fraction(values["fail_under"])
        except ValueError as error:
            raise UsageError(f"{path}: [tool.headcheck] fail-under {error}") from None
    return Config(**values)


def scored_options(addopts: list[str]) -> list[str]:
    """The options that say which tests run and how, without coverage, xdist or reports."""
    kept: list[str] = []
    awaits_value = False
    for word in addopts:
        name, equals, _ = word.partition("=")
        dropped = [valued for pattern, valued in _NOT_FOR_MUTANTS.items() if re.fullmatch(pattern, name)]
        if not dropped and (word.startswith("-") or not awaits_value):
            kept.append(word)
        awaits_value = bool(dropped) and dropped[0] and not equals
    return kept

"""Read `[tool.headcheck.audit]` of a pyproject.toml: required checks, and waivers with their reasons."""

import fnmatch
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headcheck.auditing.catalog import FAULTS, known_checks
from headcheck.support import schema
from headcheck.support.errors import UsageError
from headcheck.support.files import read_toml

TABLE = "tool.headcheck.audit"


@dataclass(frozen=True)
class Waiver:
    """Leave to pass with the findings of a check, or with a fault, in the models that match a pattern."""

    reason: str
    check: str | None = None
    fault: str | None = None
    model: str = "*"

    def is_for(self, model: str) -> bool:
        """Whether the pattern matches this model's name."""
        return fnmatch.fnmatchcase(
            model.rstrip("/").removeprefix("./"), self.model.rstrip("/").removeprefix("./")
        )

    def covers(self, check: str, fault: str) -> bool:
        """Whether it waives this fault when this check finds it."""
        return self.check in (None, check) and self.fault in (None, fault)


@dataclass(frozen=True)
class Settings:
    """The table's contents."""

    require: tuple[str, ...] = ()
    waivers: tuple[Waiver, ...] = ()


def _waivers(given: Any) -> list[Waiver]:
    """From a list of tables, one table, or the short form `check = "reason"`."""
    if isinstance(given, list):
        return [Waiver(**entry) for entry in given]
    return [Waiver(**given)] if "reason" in given else [Waiver(why, check) for check, why in given.items()]


def read_settings(path: str | Path | None) -> Settings:
    """Read `path`, or the nearest pyproject.toml at or above the working folder."""
    nearest = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if not (file := Path(path) if path else next((file for file in nearest if file.is_file()), None)):
        return Settings()
    table: Any = read_toml(file)
    for key in TABLE.split("."):
        table = table.get(key, {}) if isinstance(table, dict) else table
    if table == {}:
        return Settings()
    schema.require(table, "audit-settings", file, TABLE)
    where, waivers = f"{file}: [{TABLE}]", _waivers(table.get("waivers", []))
    known_checks([waiver.check for waiver in waivers if waiver.check is not None], f"{where} waivers")
    if unknown := [waiver.fault for waiver in waivers if waiver.fault not in (None, *FAULTS)]:
        raise UsageError(f"{where} waivers: there is no fault {unknown[0]!r}: use the name in the report")
    return Settings(known_checks(table.get("require", []), f"{where} require"), tuple(waivers))

"""`[tool.headcheck.audit]` of a pyproject.toml: required checks, and waivers with their reasons."""

import fnmatch
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headcheck.auditing.faults import FAULTS
from headcheck.auditing.options import known_checks
from headcheck.support.errors import UsageError
from headcheck.support.files import read_toml


@dataclass(frozen=True)
class Waiver:
    reason: str
    check: str | None = None
    fault: str | None = None
    model: str = "*"

    def is_for(self, model: str) -> bool:
        return fnmatch.fnmatchcase(
            model.rstrip("/").removeprefix("./"), self.model.rstrip("/").removeprefix("./")
        )

    def covers(self, check: str, fault: str) -> bool:
        return self.check in (None, check) and self.fault in (None, fault)


@dataclass(frozen=True)
class Settings:
    require: tuple[str, ...] = ()
    waivers: tuple[Waiver, ...] = ()


def _waiver(entry: Any, where: str) -> Waiver:
    keys = ("check", "fault", "model", "reason")
    if not isinstance(entry, dict) or not all(key in keys and isinstance(v, str) for key, v in entry.items()):
        raise UsageError(
            f"{where}: a waiver has only {', '.join(keys)}, each a text in quotes, not {entry!r}"
        )
    if not (name := entry.get("check") or entry.get("fault")):
        raise UsageError(f"{where}: a waiver must name a check or a fault")
    if not entry.get("reason", "").strip():
        raise UsageError(f"{where}: the waiver of {name} needs a reason")
    if "check" in entry and len(known_checks(entry["check"], where)) > 1:
        raise UsageError(f"{where}: a waiver names one check, not {entry['check']!r}")
    if "fault" in entry and entry["fault"] not in FAULTS:
        raise UsageError(f"{where}: there is no fault {entry['fault']!r}: use the name that the report gives")
    return Waiver(**entry)


def read_settings(path: str | Path | None) -> Settings:
    """From `path`, or from the nearest pyproject.toml at or above the working folder."""
    nearest = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    file = Path(path) if path else next((file for file in nearest if file.is_file()), None)
    table: Any = read_toml(file) if file else {}
    where = f"{file}: [tool.headcheck.audit]"
    for key in ("tool", "headcheck", "audit"):
        if not isinstance(table := table.get(key, {}), dict):
            raise UsageError(f"{where} must be a table")
    if unknown := sorted(set(table) - {"require", "waivers"}):
        raise UsageError(f"{where} has no setting {unknown[0]!r}: the settings are require and waivers")
    require, waivers = table.get("require", []), table.get("waivers", [])
    if not isinstance(require, list | str) or not all(isinstance(name, str) for name in require):
        raise UsageError(f"{where} require must be a list of checks, not {require!r}")
    if isinstance(waivers, dict):  # the short form: check = "reason"
        waivers = (
            [waivers] if "reason" in waivers else [{"check": k, "reason": v} for k, v in waivers.items()]
        )
    if not isinstance(waivers, list):
        raise UsageError(f"{where} waivers must be a list of tables, not {waivers!r}")
    return Settings(
        known_checks(require, f"{where} require"), tuple(_waiver(w, f"{where} waivers") for w in waivers)
    )

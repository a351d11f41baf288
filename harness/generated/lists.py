"""The two files that a project commits: equivalents, with reasons, and the baseline of known survivors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from headcheck.generated.report import Entry, Report, is_alive
from headcheck.generated.summary import short_form
from headcheck.support.errors import UsageError
from headcheck.support.files import read_text, read_toml, write_atomic

_ID = re.compile(r"[^\s:#]+:[0-9a-f]{8}")
_EXAMPLE = '"module.function:0123abcd" = "why no input can tell it from the original"'
_HEADER = (
    "# Mutants that survived when this file was written. `headcheck mutate --generated` fails only on others."
)


def read_equivalents(path: Path) -> dict[str, str]:
    """A TOML file of `"ID" = "reason"` lines."""
    listed = read_toml(path)
    for mutant, reason in listed.items():
        if not _ID.fullmatch(mutant):
            raise UsageError(f"{path}: {mutant!r} is not a mutant's id. Write each line as {_EXAMPLE}")
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError(f"{path}: {mutant} needs a reason that a reader can check, as in {_EXAMPLE}")
    return {mutant: " ".join(reason.split()) for mutant, reason in listed.items()}


def read_baseline(path: Path) -> dict[str, str]:
    """Each id with its line. What follows a `#` is for the reader."""
    if not path.exists():
        raise UsageError(f"{path}: there is no baseline yet. Write it with --update-baseline, and commit it")
    lines = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if mutant := line.partition("#")[0].strip():
            if not _ID.fullmatch(mutant):
                raise UsageError(f"{path}:{number}: {mutant[:60]!r} is not a mutant's id")
            lines[mutant] = line.strip()
    return lines


def baseline_line(entry: Entry) -> str:
    """With the mutated code but no line number, so that the file changes only when a survivor does."""
    return f"{entry['id']}  # {short_form(entry)}"


@dataclass(frozen=True)
class Lists:
    equivalents: dict[str, str]
    baseline: Path | None
    accepted: dict[str, str]  # the baseline's ids, each with its line

    @classmethod
    def read(cls, equivalents: Path | None, baseline: Path | None, updating: bool) -> Self:
        if updating and not baseline:
            raise UsageError(
                "--update-baseline needs a file: give --baseline, or baseline in [tool.headcheck]"
            )
        accepted = read_baseline(baseline) if baseline and (baseline.exists() or not updating) else {}
        return cls(read_equivalents(equivalents) if equivalents else {}, baseline, accepted)

    def has(self, mutant: str) -> bool:
        return mutant in self.equivalents or mutant in self.accepted

    def updated(self, report: Report, is_gone: Callable[[str], bool]) -> Self:
        """Write the baseline anew for the mutants that ran, and keep its lines for those that did not."""
        if self.baseline is None or not any(test["valid"] for test in report["tests"]):
            return self
        ran = {entry["id"] for entry in report["mutants"]}
        lines = {
            mutant: line
            for mutant, line in self.accepted.items()
            if mutant not in ran and not is_gone(mutant)
        }
        alive = (
            entry for entry in report["mutants"] if is_alive(entry) and entry["id"] not in self.equivalents
        )
        lines |= {entry["id"]: self.accepted.get(entry["id"]) or baseline_line(entry) for entry in alive}
        write_atomic(self.baseline, "\n".join([_HEADER, *sorted(lines.values())]) + "\n")
        return replace(self, accepted=lines)

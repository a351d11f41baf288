"""The two files that a project commits: equivalents, with reasons, and the baseline of known survivors."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from headcheck.gate.finding.plan import Planned
from headcheck.gate.finding.selection import renumbered
from headcheck.gate.reporting.report import GateDocument
from headcheck.gate.reporting.summary import short_form
from headcheck.support.errors import UsageError
from headcheck.support.files import read_text, read_toml, write_atomic

_ID = re.compile(r"[^\s:#]+:[0-9a-f]{8}")
_FINGERPRINT = re.compile(r"\s+~([0-9a-f]{8})$")
_EXAMPLE = '"module.function:0123abcd" = "why no input can tell it from the original"'
_HEADER = (
    "# Mutants that survived when this file was written. `headcheck mutate --generated` fails only on others."
)


def read_equivalents(path: Path) -> dict[str, str]:
    """Each id with its reason, from a TOML file of `"ID" = "reason"` lines."""
    listed = read_toml(path)
    for mutant, reason in listed.items():
        if not _ID.fullmatch(mutant):
            raise UsageError(f"{path}: {mutant!r} is not a mutant's id. Write each line as {_EXAMPLE}")
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError(f"{path}: {mutant} needs a reason that a reader can check, as in {_EXAMPLE}")
    return {mutant: " ".join(reason.split()) for mutant, reason in listed.items()}


def read_baseline(path: Path) -> dict[str, str]:
    """Each id with its line: `ID  # the mutated code  ~FINGERPRINT`, where only the id is required."""
    if not path.exists():
        raise UsageError(f"{path}: there is no baseline yet. Write it with --update-baseline, and commit it")
    lines = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if mutant := line.partition("#")[0].strip():
            if not _ID.fullmatch(mutant):
                raise UsageError(f"{path}:{number}: {mutant[:60]!r} is not a mutant's id")
            lines[mutant] = line.strip()
    return lines


def _baseline_line(mutant: Planned, earlier: str = "") -> str:
    """With no line number, so that the file changes only when a survivor does. A user's comment stays."""
    comment = _FINGERPRINT.sub("", earlier).partition("#")[2].strip() or short_form(mutant.entry())
    return f"{mutant.id}  # {comment}  ~{mutant.candidate.fingerprint}"


@dataclass(frozen=True)
class Lists:
    """What a project has said of its survivors."""

    equivalents: dict[str, str] = field(default_factory=dict)
    baseline: Path | None = None
    accepted: dict[str, str] = field(default_factory=dict)  # the baseline's ids, each with its line

    @classmethod
    def read(cls, equivalents: Path | None, baseline: Path | None, updating: bool) -> Self:
        """Read the files that are given. When `updating`, the baseline need not exist yet."""
        if updating and not baseline:
            raise UsageError(
                "--update-baseline needs a file: give --baseline, or baseline in [tool.headcheck]"
            )
        reasons = read_equivalents(equivalents) if equivalents else {}
        if baseline is None or (updating and not baseline.exists()):
            return cls(reasons, baseline)
        return cls(reasons, baseline, read_baseline(baseline))

    def has(self, mutant: str) -> bool:
        """Whether either list names this id."""
        return mutant in self.equivalents or mutant in self.accepted

    def following_renames(self, planned: Sequence[Planned]) -> Self:
        """With each baseline entry under the id that its mutant has now that variables are renamed."""
        by_likeness = {(m.id.partition(":")[0], m.candidate.fingerprint): m for m in planned}
        ids, accepted = {mutant.id for mutant in planned}, renumbered(self.accepted, planned)
        for old, line in list(accepted.items()):
            found = None if old in ids else _FINGERPRINT.search(line)
            if found and (mutant := by_likeness.get((old.partition(":")[0], found[1]))):
                del accepted[old]
                accepted.setdefault(mutant.id, _baseline_line(mutant))
        return replace(self, accepted=accepted, equivalents=renumbered(self.equivalents, planned))

    def updated(
        self, report: GateDocument, planned: Sequence[Planned], is_gone: Callable[[str], bool]
    ) -> Self:
        """Write the baseline anew for the mutants that got a verdict, and keep its lines for the others."""
        if self.baseline is None or not any(test["valid"] for test in report["tests"]):
            return self
        by_id = {mutant.id: mutant for mutant in planned}
        judged = {entry["id"]: entry["status"] for entry in report["mutants"] if entry["status"] != "error"}
        kept = {id: line for id, line in self.accepted.items() if id not in judged and not is_gone(id)}
        lines = kept | {
            id: _baseline_line(by_id[id], self.accepted.get(id, ""))
            for id, status in judged.items()
            if status in ("survived", "uncovered") and id not in self.equivalents
        }
        write_atomic(self.baseline, "\n".join([_HEADER, *sorted(lines.values())]) + "\n")
        return replace(self, accepted=lines)

"""GitHub Actions: annotations on the survivors' lines, and the step's summary page."""

from pathlib import Path

from headcheck.generated import summary
from headcheck.generated.git import folder_in_repository
from headcheck.generated.report import Report, explanation, left_out, new_survivors
from headcheck.support.reporting.markup import printable

MAX_SHOWN = 50
MAX_DIFF = 2000  # characters; GitHub drops a summary of more than 1 MiB


def _escaped(value: str, characters: str = "%\r\n") -> str:
    return "".join(f"%{ord(char):02X}" if char in characters else char for char in printable(value))


def _command(level: str, message: str, **properties: object) -> str:
    given = ",".join(f"{name}={_escaped(str(value), '%:,' + chr(10))}" for name, value in properties.items())
    return f"::{level} {given}::{_escaped(message)}\n"


def annotations(report: Report) -> str:
    """The report as workflow commands."""
    folder = report["scope"].get("folder", folder_in_repository(Path.cwd()))
    level = "warning" if report["passed"] else "error"
    commands = [
        _command(
            level,
            "\n".join([entry["diff"][:MAX_DIFF], *explanation(entry)]),
            file=folder + entry["file"],
            line=entry["location"]["start"]["line"],
            endLine=entry["location"]["end"]["line"],
            title=f"Mutant {entry['status']}: {entry['id']}",
        )
        for entry in new_survivors(report)[:MAX_SHOWN]
    ]
    commands += [
        _command("warning", f"{t['id']}: {t['reason']}", title="Test left out") for t in left_out(report)
    ]
    stale = [entry for entry in report["stale"] if entry["list"] == "equivalents"]
    commands += [_command("error", summary.stale_line(entry), title="Stale equivalent") for entry in stale]
    return "".join(commands)

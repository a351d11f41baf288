"""GitHub Actions: annotations on the survivors' lines, and the step's summary page."""

from headcheck.generated.report import Report, explanation, left_out, new_survivors, place, tally
from headcheck.generated.reports import text
from headcheck.support.reporting.markup import fenced, plain_markdown, printable

MAX_SHOWN = 50
MAX_DIFF = 2000  # characters; GitHub drops a summary of more than 1 MiB


def _escaped(value: str, characters: str = "%\r\n") -> str:
    return "".join(f"%{ord(char):02X}" if char in characters else char for char in printable(value))


def _command(level: str, message: str, **properties: object) -> str:
    given = ",".join(f"{name}={_escaped(str(value), '%:,' + chr(10))}" for name, value in properties.items())
    return f"::{level} {given}::{_escaped(message)}\n"


def annotations(report: Report, folder: str = "") -> str:
    """Workflow commands. `folder` leads from the repository's root to the project's, with a closing slash."""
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
    commands += [_command("error", text.stale_line(entry), title="Stale equivalent") for entry in stale]
    return "".join(commands)


def summary(report: Report) -> str:
    lines = ["## Mutation testing", "", f"**{plain_markdown(text.verdict(report))}**", ""]
    if report["mutants"]:
        lines += [
            "| Outcome | Mutants |",
            "|---|--:|",
            *(f"| {n} | {c:,} |" for n, c in tally(report).items()),
            "",
        ]
    remarks = [*text.notes(report), *(f"Left out: {t['id']}: {t['reason']}" for t in left_out(report))]
    remarks += [text.stale_line(entry) for entry in report["stale"] if entry["list"] == "equivalents"]
    lines += [*(f"- {plain_markdown(remark)}" for remark in remarks[:MAX_SHOWN]), ""]
    alive = new_survivors(report)
    for entry in alive[:MAX_SHOWN]:
        lines += [
            f"### {plain_markdown(place(entry))} {entry['status']}",
            "",
            plain_markdown(entry["id"]),
            "",
        ]
        lines += [
            fenced(entry["diff"][:MAX_DIFF], "diff"),
            *(f"- {plain_markdown(line)}" for line in explanation(entry)),
            "",
        ]
    if len(alive) > MAX_SHOWN:
        lines.append(f"And {len(alive) - MAX_SHOWN:,} more.")
    return "\n".join(lines).rstrip() + "\n"

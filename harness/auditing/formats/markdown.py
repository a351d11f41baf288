"""Markdown, for a pull request or a job's summary."""

from headcheck.auditing.formats import wording
from headcheck.support.reporting.markup import fenced, plain_markdown

MAX_SCRIPT = 30_000  # characters; GitHub drops a summary of more than 1 MiB


def render(report: wording.Report) -> str:
    text = plain_markdown
    lines = [f"## Audit of {text(report['model']['name'])}", ""]
    lines += [f"**{text(report['verdict'])}** ({wording.tally(report)})", ""]
    lines += [f"- {label.capitalize()}: {text(value)}" for label, value in wording.overview(report)]
    lines += [
        *(f"- {text(note)}" for note in report["notes"]),
        "",
        "| Check | Status | Detail |",
        "|---|---|---|",
    ]
    lines += [f"| {c['check']} | {c['status']} | {text(c['detail'])} |" for c in report["checks"]]
    for status, entry in wording.entries(report):
        lines += [
            "",
            f"### {status.capitalize()}: {entry['fault']} ({entry['check']})",
            "",
            text(entry["message"]),
            "",
        ]
        lines += [f"- **{text(label)}**: {text(value)}" for label, value in wording.details(entry)]
        if len(entry["script"]) <= MAX_SCRIPT:
            lines += ["", "<details><summary>Reproduction script</summary>", ""]
            lines += [fenced(entry["script"].rstrip(), "python"), "", "</details>"]
    return "\n".join(lines) + "\n"

"""Write the audit's checks and faults into the manual and the report's schema, from their declarations."""

import json
import re
from pathlib import Path

from headcheck.auditing.catalog import check_names, declarations

ROOT = Path(__file__).parents[1]
PAGES = ("docs/guides/audit.md", "docs/guides/functions.md", "docs/guides/training.md")
TABLE = re.compile(r"(<!-- tools/audit_lists.py: (\w+)(?: - (\w+))? -->\n).*?(?=<!-- end -->)", re.DOTALL)


def table(marker: re.Match[str]) -> str:
    """The checks of a marker's subject, less those of its second. A long list of faults is given once."""
    rows, listed = ["| Check | Holds when | Faults |", "|---|---|---|"], {}
    for one in declarations():
        if marker[2] in one.on and marker[3] not in one.on:
            like = [name for name, faults in listed.items() if len(faults) > 4 and faults <= set(one.faults)][
                :1
            ]
            own = [fault for fault in one.faults if not like or fault not in listed[like[0]]]
            cells = [*(f"those of `{name}`" for name in like), *(f"`{fault}`" for fault in own)]
            rows.append(f"| `{one.name}` | {one.summary.removesuffix('.')} | {', '.join(cells)} |")
            listed[one.name] = set(one.faults)
    return marker[1] + "\n" + "\n".join(rows) + "\n\n"


def updated() -> dict[Path, str]:
    """Each file, with the text that it should have."""
    texts = {ROOT / page: TABLE.sub(table, (ROOT / page).read_text("utf-8")) for page in PAGES}
    path = ROOT / "src/headcheck/schemas/audit.json"
    schema = path.read_text("utf-8")
    faults = list(dict.fromkeys(fault for one in declarations() for fault in one.faults))
    for kind, names in {"check": check_names(), "fault": faults}.items():
        schema = re.sub(
            rf'(The name of a {kind}\..*\n *"examples": )\[.*\]', rf"\1{json.dumps(names)}", schema
        )
    return texts | {path: schema}


if __name__ == "__main__":
    for path, text in updated().items():
        path.write_text(text, "utf-8")

"""The audit on training scripts rebuilt from public reports, and on their fixed twins.

    python bench/training/reports.py [NAME ...]

A fault counts as found if the audit fails and names it. Exit 1 if one that `reports.toml` names is missed, or
if a twin fails.
"""

import sys
import tomllib
from pathlib import Path

import headcheck
from headcheck.api import UsageError

HERE = Path(__file__).parent
SCRIPTS = tomllib.loads((HERE / "reports.toml").read_text())
REPORTS = {name: one | {"script": script} for script, some in SCRIPTS.items() for name, one in some.items()}


def audited(name, side):
    """The faults that fail the audit and those that it warns of. The scripts are ours, so they run here."""
    try:
        report = headcheck.audit(HERE / f"{REPORTS[name]['script']}.py", args=[name, side], workspace=False)
    except UsageError as error:
        return [str(error).partition(": ")[2]], []
    return [entry["fault"] for entry in report.findings], [entry["fault"] for entry in report.warnings]


def main(names):
    print("| Report | Slip | Fails with | Warns of | The twin fails with | and is warned of |")
    print("|---" * 6 + "|")
    found, missed, blamed = 0, 0, 0
    for name in names:
        (faults, warnings), twin = audited(name, "faulty"), audited(name, "fixed")
        expected = REPORTS[name].get("fault")
        found += expected in faults and not twin[0]
        missed += expected is not None and expected not in faults
        blamed += bool(twin[0])
        cells = [REPORTS[name]["report"], name, *map(", ".join, (faults, warnings, *twin))]
        print("|", " | ".join(cells), "|", flush=True)
    print(f"\nOf {len(names)} faults the audit named {found}. It failed {blamed} twins.")
    return 1 if missed or blamed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(REPORTS)))

"""Compare a grade that was made again with the one on record."""

from headcheck.grading.points import Report
from headcheck.grading.run import changed_inputs


def _verdicts(check: Report) -> dict[str, str]:
    mutate, verify = check["mutate"], check["verify"] or {"properties": []}
    return {
        "score": f"{mutate['score']:.4g}",
        "passed": "yes" if check["passed"] else "no",
        **{f"mutant {mutant['id']}": mutant["status"] for mutant in mutate["mutants"]},
        **{f"test {test['id']}": "counted" if test["valid"] else "dropped" for test in mutate["tests"]},
        **{f"property {found['name']}": found["status"] for found in verify["properties"]},
    }


def changed_verdicts(recorded: Report, replayed: Report) -> list[str]:
    """A line for each verdict that differs between two reports."""
    old, new = _verdicts(recorded["check"]), _verdicts(replayed["check"])
    return [
        f"{what}: was {old.get(what, 'absent')}, is now {new.get(what, 'absent')}"
        for what in old | new
        if old.get(what) != new.get(what)
    ]


def changed_conditions(recorded: Report, replayed: Report) -> list[str]:
    """A line for each way in which the replay is not the recorded run."""
    lines = []
    for key in changed_inputs(recorded, replayed):
        old, new = recorded["inputs"].get(key), replayed["inputs"][key]
        if key == "versions":
            lines += [
                f"{name} was {old.get(name, 'absent')}, and is {new.get(name, 'absent')} here"
                for name in old | new
                if old.get(name) != new.get(name)
            ]
        elif key == "files":
            lines.append("the submission's files have changed")
        elif key in ("assignment", "wording"):
            lines.append(f"the {key} has changed")
        else:
            old, new = (", ".join(v) or "none" if isinstance(v, list) else v for v in (old, new))
            lines.append(f"{key}: was {old}, is now {new}")
    return lines

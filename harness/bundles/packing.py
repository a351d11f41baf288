"""An assignment as one folder that stands alone, wherever its files were and whatever it extends."""

import glob
import json
import tempfile
from pathlib import Path
from typing import Any

from headcheck.course.assignment import Assignment, load_assignment
from headcheck.course.assignment_file import FILENAME, settings_of
from headcheck.support.errors import HarnessError
from headcheck.support.files import read_bytes, write_atomic


def _toml(settings: dict[str, Any]) -> str:
    """The values are strings, numbers, booleans and lists, which JSON spells as TOML does."""

    def lines(table: dict[str, Any]) -> list[str]:
        plain = {key: value for key, value in table.items() if not isinstance(value, dict)}
        return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in plain.items()]

    tables = [["", f"[{key}]", *lines(value)] for key, value in settings.items() if isinstance(value, dict)]
    return "\n".join([*lines(settings), *(line for table in tables for line in table), ""])


def pack(assignment: Assignment, held_out: bool) -> dict[str, bytes]:
    """The folder's files. Without `held_out`, not even the names of the held-out parts are in them."""
    settings = settings_of(assignment.path)
    for key in ("extends", "files", "contract", "example"):
        settings.pop(key, None)
    files = {f"properties/{name}": data for name, data in assignment.suite.files.items()}
    files["reference.py"] = assignment.reference.encode()
    place = "properties" if assignment.properties.is_dir() else f"properties/{assignment.properties.name}"
    settings |= {"reference": "reference.py", "properties": place, "held_out": {}}
    for kind in ("mutants", "decoys"):
        public, secret = settings[kind], settings.pop(f"held_out.{kind}")
        files |= {f"{kind}/{path.name}": read_bytes(path) for path in public + secret * held_out}
        settings[kind] = [f"{kind}/{path.name}" for path in public]
        if held_out and secret:
            settings["held_out"][kind] = [f"{kind}/{path.name}" for path in secret]
    if not held_out:
        kept = [mutant for mutant in assignment.mutants if not mutant.held_out]
        settings["rule"] = settings.get("rule", {}) | {
            "graded": [glob.escape(mutant.id) for mutant in kept if mutant.graded],
            "required": [glob.escape(mutant.id) for mutant in kept if mutant.required],
        }
    files[FILENAME] = _toml({key: value for key, value in settings.items() if value not in ({}, [])}).encode()
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            write_atomic(Path(folder, name), data)
        copy = load_assignment(folder)
        if copy.suite.files != assignment.suite.files or (
            held_out and copy.fingerprint != assignment.fingerprint
        ):
            raise HarnessError(f"{assignment.path}: its copy in the bundle would not grade as it does")
    return files

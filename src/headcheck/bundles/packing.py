"""Copy an assignment into one folder that stands alone, wherever its files were and whatever it extends."""

import glob
import tempfile
from pathlib import Path
from typing import Any

import tomli_w

from headcheck.course.assignment import HELD_OUT, Assignment, load_assignment
from headcheck.course.assignment_file import FILENAME, settings_of
from headcheck.course.parts import matches
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.files import read_toml, write_atomic

Files = dict[str, bytes]
Settings = dict[str, Any]


def _reference(assignment: Assignment) -> tuple[str, Files]:
    """The path that names the reference, and its files."""
    if not assignment.reference_files:
        return "reference.py", {"reference.py": assignment.reference.encode()}
    entry = f"solution/{assignment.module}{'' if assignment.is_package else '.py'}"
    return entry, {f"solution/{path}": text.encode() for path, text in assignment.files.items()}


def _decoy(assignment: Assignment, name: str) -> tuple[str, Files]:
    """The path that names a decoy, and its files. A folder is read as a list of decoys, so it holds one."""
    if name not in assignment.decoy_files:
        return f"decoys/{name}.py", {f"decoys/{name}.py": assignment.decoys[name].encode()}
    files = assignment.decoy_files[name]
    return f"decoys/{name}", {f"decoys/{name}/{name}/{path}": text.encode() for path, text in files.items()}


def _mutant(assignment: Assignment, original: Path) -> tuple[str, Files]:
    """The path of a mutant, and its file, in which each edit names its target as the copy has it."""
    document = read_toml(original)
    files = next(mutant.files for mutant in assignment.mutants if mutant.id == original.stem)
    document["edits"] = [edit | {"file": file} for edit, file in zip(document["edits"], files, strict=True)]
    return f"mutants/{original.name}", {f"mutants/{original.name}": tomli_w.dumps(document).encode()}


def _without_held_out(assignment: Assignment, settings: Settings) -> None:
    """Spell out each pattern as the public things that it matches, so that none names a held-out one."""
    kept = [mutant for mutant in assignment.mutants if not mutant.held_out]
    settings["rule"] = settings.get("rule", {}) | {
        "graded": [glob.escape(mutant.id) for mutant in kept if mutant.graded],
        "required": [glob.escape(mutant.id) for mutant in kept if mutant.required],
    }
    if assignment.held_out_suite is None:
        return
    public = [(file, name) for file, name in assignment.sentences if file in assignment.suite.targets]

    def fitting(patterns: list[str]) -> list[str]:
        return [pattern for pattern in patterns if any(matches([pattern], *each) for each in public)]

    points = settings["points"] = dict(settings.get("points", {}))
    points["unscored"] = fitting(points.get("unscored", []))
    settings["feedback"] = settings.get("feedback", {}) | {"first": fitting(list(assignment.first))}
    owners = {assignment.points.part_of(*each) for each in public if assignment.points.scores(*each)}
    if parts := [part for part in assignment.points.parts if part in owners]:
        points["parts"] = {
            part.name: {"points": part.points, "properties": fitting(list(part.properties))} for part in parts
        }
        points["implementation"] = sum(part.points for part in parts)


def _require_alike(files: Files, assignment: Assignment, held_out: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            write_atomic(Path(folder, name), data)
        try:
            copy = load_assignment(folder)
        except UsageError as error:
            cause = str(error).replace(f"{Path(folder, FILENAME)}: ", "")
            which = "its copy in the bundle" if held_out else "without its held-out parts, it"
            raise UsageError(f"{assignment.path}: {which} cannot be used: {cause}") from None
        if copy.suite.files != assignment.suite.files or (
            held_out and copy.fingerprint != assignment.fingerprint
        ):
            raise HarnessError(f"{assignment.path}: its copy in the bundle would not grade as it does")


def pack(assignment: Assignment, held_out: bool) -> Files:
    """The folder's files. Without `held_out`, not even the names of the held-out parts are in them."""
    original = settings_of(assignment.path)
    dropped = ("extends", "files", "contract", "example", "held_out")
    settings = {key: value for key, value in original.items() if key.partition(".")[0] not in dropped}
    settings["reference"], files = _reference(assignment)
    files |= {f"properties/{name}": data for name, data in assignment.suite.files.items()}
    whole = assignment.properties.is_dir()
    settings["properties"] = "properties" if whole else f"properties/{assignment.properties.name}"
    settings |= {"mutants": [], "decoys": []}
    secret: Settings = {"mutants": [], "decoys": []}
    parts = [
        ("mutants", path in original["held_out.mutants"], _mutant(assignment, path))
        for path in original["mutants"] + original["held_out.mutants"]
    ]
    parts += [
        ("decoys", name in assignment.held_out_decoys, _decoy(assignment, name)) for name in assignment.decoys
    ]
    for kind, is_secret, (path, content) in parts:
        if held_out or not is_secret:
            (secret if is_secret else settings)[kind].append(path)
            files |= content
    if held_out and assignment.held_out_suite and (place := assignment.held_out_properties):
        theirs = assignment.held_out_suite.files
        files |= {name: data for name, data in theirs.items() if name.startswith(f"{HELD_OUT}/")}
        secret["properties"] = HELD_OUT if place.is_dir() else f"{HELD_OUT}/{place.name}"
    if not held_out:
        _without_held_out(assignment, settings)
    settings["held_out"] = {key: value for key, value in secret.items() if value}
    files[FILENAME] = tomli_w.dumps({k: v for k, v in settings.items() if v not in ({}, [])}).encode()
    _require_alike(files, assignment, held_out)
    return files

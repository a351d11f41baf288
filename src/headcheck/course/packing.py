"""Copy an assignment into one folder that stands alone, wherever its files were and whatever it extends."""

import glob
import tempfile
from pathlib import Path
from typing import Any, Literal

import tomli_w

from headcheck.course.assignment import HELD_OUT, Assignment, load_assignment
from headcheck.course.assignment_file import FILENAME, settings_of
from headcheck.course.modules import encoded
from headcheck.course.points import matches
from headcheck.course.repository import carried
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.files import read_bytes, read_toml, write_atomic

# A kit has stubs for the reference, and no mutant or decoy. Only the whole has what is held out.
Contents = Literal["kit", "public", "whole"]


def left_out_of_a_kit(assignment: Assignment) -> dict[str, int]:
    """How many graded mutants and held-out properties there are."""
    secret = [file for file, _ in assignment.sentences if file in assignment.held_out_files]
    return {"mutants": sum(mutant.graded for mutant in assignment.mutants), "properties": len(secret)}


class _Copy:
    """The settings and the files of the new folder."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.original = assignment, settings_of(assignment.path)
        dropped = ("extends", "files", "mutants", "decoys", "held_out")
        self.settings = {k: v for k, v in self.original.items() if k.partition(".")[0] not in dropped}
        self.settings["held_out"] = {}
        self.files: dict[str, bytes] = {}

    def add(self, folder: str, files: dict[str, bytes]) -> None:
        self.files |= {f"{folder}/{path}": data for path, data in files.items()}

    def list_as(self, kind: str, path: str, held_out: bool) -> None:
        table = self.settings["held_out"] if held_out else self.settings
        table.setdefault(kind, []).append(path)

    def add_code(self, folder: str, code: dict[str, bytes], everything: bool) -> None:
        """Add the reference, or what stands for it, with the properties and what students are given."""
        assignment, place = self.assignment, self.assignment.properties
        if repository := assignment.repository:
            course = carried(repository.suite).files if everything else repository.to_hand_out()
            self.add("repository", {**course, **code})
            self.settings |= {
                "reference": "repository",
                "properties": f"repository/{repository.layout.tests}",
            }
            self.settings |= {"name": assignment.name, "student_files": list(repository.layout.student_files)}
            del self.settings["module"]
        else:
            self.add(folder, code)
            self.settings["reference"] = f"{folder}/{assignment.handed_in_as}"
            self.add("properties", dict(assignment.suite.files))
            self.settings["properties"] = "properties" if place.is_dir() else f"properties/{place.name}"
        for key, path in (("contract", assignment.contract), ("example", assignment.example)):
            if path:
                self.settings[key] = key + path.suffix
                self.files[key + path.suffix] = read_bytes(path)

    def add_mutants_and_decoys(self, held_out: bool) -> None:
        assignment = self.assignment
        patches = {path.stem: path for path in self.original["mutants"] + self.original["held_out.mutants"]}
        for name, path in patches.items():
            mutant, patch = next(each for each in assignment.mutants if each.id == name), read_toml(path)
            if held_out or not mutant.held_out:
                for edit, file in zip(patch["edits"], mutant.files, strict=True):
                    edit["file"] = file  # as the copy has it
                self.add("mutants", {path.name: tomli_w.dumps(patch).encode()})
                self.list_as("mutants", f"mutants/{path.name}", mutant.held_out)
        for name in assignment.decoys:
            if held_out or name not in assignment.held_out_decoys:
                # A folder is read as a list of decoys, hence the second level.
                self.add(f"decoys/{name}/{name}", assignment.work(name))
                self.list_as("decoys", f"decoys/{name}", name in assignment.held_out_decoys)

    def add_held_out_properties(self) -> None:
        assignment, table = self.assignment, self.settings["held_out"]
        if not ((suite := assignment.held_out_suite) and (place := assignment.held_out_properties)):
            return
        secret = {name: data for name, data in suite.files.items() if name not in assignment.suite.files}
        if repository := assignment.repository:
            self.add(
                HELD_OUT,
                {name.removeprefix(f"{repository.layout.tests}/"): data for name, data in secret.items()},
            )
        else:
            self.files |= secret
        table["properties"] = HELD_OUT if place.is_dir() or repository else f"{HELD_OUT}/{place.name}"

    def forget_what_is_held_out(self) -> None:
        """Keep only the patterns that match something public, so that none names a held-out thing."""
        assignment, settings = self.assignment, self.settings
        kept = [mutant for mutant in assignment.mutants if not mutant.held_out]
        settings["rule"] = settings.get("rule", {}) | {
            "graded": [glob.escape(mutant.id) for mutant in kept if mutant.graded],
            "required": [glob.escape(mutant.id) for mutant in kept if mutant.required],
        }
        if assignment.held_out_suite is None:
            return
        public = [(file, name) for file, name in assignment.sentences if file in assignment.test_files]

        def fitting(patterns: tuple[str, ...]) -> list[str]:
            return [pattern for pattern in patterns if any(matches([pattern], *each) for each in public)]

        points = settings["points"] = settings.get("points", {}) | {
            "unscored": fitting(assignment.points.unscored)
        }
        settings["feedback"] = {"first": fitting(assignment.first)}
        owners = {assignment.points.part_of(*each) for each in public if assignment.points.scores(*each)}
        if parts := [part for part in assignment.points.parts if part in owners]:
            points["parts"] = {
                p.name: {"points": p.points, "properties": fitting(p.properties)} for p in parts
            }
            points["implementation"] = sum(part.points for part in parts)

    def make_a_kit(self) -> None:
        assignment, settings = self.assignment, self.settings
        del settings["rule"]
        settings["points"] = {
            k: v for k, v in settings.get("points", {}).items() if v and k not in ("tests", "cap")
        }
        settings["imports"] = settings.get("imports", {}) | {"preload": list(assignment.slow_imports)}
        settings["server"] = left_out_of_a_kit(assignment)


def _require_alike(files: dict[str, bytes], assignment: Assignment, contents: Contents) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            write_atomic(Path(folder, name), data)
        try:
            copy = load_assignment(folder)
        except UsageError as error:
            cause = str(error).replace(f"{Path(folder, FILENAME)}: ", "")
            which = "its copy" if contents == "whole" else "without its held-out parts, it"
            raise UsageError(f"{assignment.path}: {which} cannot be used: {cause}") from None
        if assignment.repository:  # its large files are carried now, and what nothing names may be left out
            differs = contents == "whole" and (copy.files, copy.sentences) != (
                assignment.files,
                assignment.sentences,
            )
        else:
            differs = contents == "whole" and copy.fingerprint != assignment.fingerprint
            differs = differs or copy.suite.files != assignment.suite.files
        if differs:
            raise HarnessError(f"{assignment.path}: its copy would not grade as it does")


def pack(assignment: Assignment, contents: Contents) -> dict[str, bytes]:
    """The folder's files, by path."""
    copy = _Copy(assignment)
    if contents == "whole":
        copy.add_held_out_properties()
    else:
        copy.forget_what_is_held_out()
    if contents == "kit":
        copy.add_code("stubs", encoded(assignment.stubs), everything=False)
        copy.make_a_kit()
    else:
        copy.add_code("solution", assignment.work(), everything=contents == "whole")
        copy.add_mutants_and_decoys(held_out=contents == "whole")
    settings: dict[str, Any] = {key: value for key, value in copy.settings.items() if value != {}}
    files = copy.files | {FILENAME: tomli_w.dumps(settings).encode()}
    _require_alike(files, assignment, contents)
    return files

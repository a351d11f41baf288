"""Lay out a platform's bundle, and write it without replacing anything that is not an earlier bundle."""

import html
import json
import shutil
import sys
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

from headcheck import __version__
from headcheck.bundles import scripts, shipping
from headcheck.bundles.platforms import PLATFORMS, SETTINGS, Platform
from headcheck.bundles.results import failure, out_of_time, result_file
from headcheck.course.assignment import Assignment
from headcheck.course.assignment_file import built_in
from headcheck.course.packing import Contents, pack
from headcheck.support.errors import UsageError
from headcheck.support.files import write_atomic
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Code, Paragraph

RESERVE_SECONDS = 6  # of the platform's limit, to start up, stop and write the result
MAX_CLASSROOM50_BYTES = 10 * 2**20  # its runner fetches no larger bundle
_INSTRUCTORS = ("question/info.json", "question/question.html")  # theirs to edit once written


class BundleReport(Report):
    """Where a bundle was written, what it holds, and what to do with it."""

    def blocks(self) -> Iterator[Block]:
        yield Code(f"Wrote {self['out']}, for the assignment {self['assignment']}.")
        if counts := [f"{kind} ({count})" for kind, count in self["held_out"].items() if count]:
            fate = "Included" if self["includes_held_out"] else "Left out, as students can read the bundle"
            yield Paragraph(f"{fate}: the held-out {' and '.join(counts)}.")
        if not self["includes_answers"]:
            yield Paragraph("It has no reference, mutant or decoy.")
        yield from map(Paragraph, self["next_step"].replace(". ", ".\n").split("\n"))


def _json(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _question(assignment: Assignment, image: str, seconds: int) -> bytes:
    grading = {"enabled": True, "image": image, "timeout": seconds}
    about = {"uuid": str(uuid.uuid4()), "title": assignment.name, "topic": "Testing", "type": "v3"}
    return _json(
        about | {"singleVariant": True, "gradingMethod": "External", "externalGradingOptions": grading}
    )


def lay_out(
    name: str,
    assignment: Assignment,
    seed: int,
    seconds: int | None,
    packages: list[str],
    image: str,
    contents: Contents,
) -> dict[str, bytes]:
    """The bundle's files, by their paths in it."""
    platform, pins = PLATFORMS[name], shipping.requirements()
    seconds = seconds or platform.seconds
    torch = next((pin.removeprefix("torch==") for pin in pins if pin.startswith("torch==")), None)
    if torch is None:
        raise UsageError("torch is not installed here, so its version cannot be pinned: install it first")
    values = platform.shell | {
        "PYTHON": f"{sys.version_info.major}.{sys.version_info.minor}",
        "TORCH": torch,
        "SECONDS": str(seconds - RESERVE_SECONDS),
        "WORK": html.escape(assignment.handed_in_as),
    }
    pinned = [f"{pin}+cpu" if pin.startswith("torch==") else pin for pin in pins]
    programs = {
        "setup.sh": scripts.fill(scripts.SETUP, values),
        "run_autograder": scripts.fill(scripts.RUN, values),
        "not-graded.txt": result_file(name, failure("the grader could not run, or was stopped")).encode(),
        "out-of-time.txt": result_file(name, out_of_time(seconds - RESERVE_SECONDS)).encode(),
        "pinned.txt": "".join(f"{line}\n" for line in pinned).encode(),
        "requirements.txt": "".join(f"{line}\n" for line in ["# Further packages.", *packages]).encode(),
        "headcheck.zip": shipping.package(),
    }
    ours = next((key for key, path in built_in().items() if path.samefile(assignment.path)), None)
    settings = {"platform": name, "built_in": ours, "seed": seed, "jobs": platform.jobs}
    data = {SETTINGS: _json(settings)}
    if ours is None:
        packed = pack(assignment, contents)
        data |= {f"assignment/{path}": content for path, content in packed.items()}
    files = {platform.programs + path: content for path, content in programs.items()}
    files |= {platform.data + path: content for path, content in data.items()}
    if name == "classroom50":
        files["autograder.py"] = scripts.fill(scripts.AUTOGRADER, values)
    elif name == "prairielearn":
        files["image/Dockerfile"] = scripts.fill(scripts.DOCKERFILE, values)
        files["question/info.json"] = _question(assignment, image, seconds)
        files["question/question.html"] = scripts.fill(scripts.QUESTION, values)
    return files


def _write_zip(files: dict[str, bytes], out: Path, mark: str) -> None:
    if out.is_file() and out.stat().st_size:
        try:
            with zipfile.ZipFile(out) as earlier:
                earlier.getinfo(mark)
        except (OSError, KeyError, zipfile.BadZipFile):
            raise UsageError(f"{out}: exists, and is not an earlier bundle; choose another --out") from None
    write_atomic(out, shipping.zipped(files))


def _write_folder(files: dict[str, bytes], out: Path, platform: Platform, assignment: Assignment) -> None:
    mark, packed = platform.data + SETTINGS, out / platform.data / "assignment"
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out}: not a folder; choose another --out")
    if not (out / mark).is_file():
        for path in (packed, *(out / name for name in files)):
            if path.exists():
                raise UsageError(f"{path}: exists, and is not from an earlier bundle; move it away first")
    if any(path.is_relative_to(packed.resolve()) for path in assignment.answers):
        raise UsageError(f"{assignment.path}: this is the bundle's own copy; name the original")
    write_atomic(out / mark, files[mark])  # first, so that a run that was cut short can be repeated
    shutil.rmtree(packed, ignore_errors=True)
    for name, content in files.items():
        if name not in _INSTRUCTORS or not (out / name).exists():
            write_atomic(out / name, content)
        if name.endswith(shipping.EXECUTABLE):
            (out / name).chmod(0o755)


def write(name: str, files: dict[str, bytes], out: Path, assignment: Assignment) -> Path:
    """Write the bundle, and return where: as a zip for Gradescope or if `out` names one, else as a folder."""
    platform = PLATFORMS[name]
    if name == "gradescope" and out.is_dir():
        out /= "autograder.zip"
    if name == "gradescope" or out.suffix.lower() == ".zip":
        _write_zip(files, out, platform.data + SETTINGS)
    else:
        _write_folder(files, out, platform, assignment)
    return out


def _require_allowed(name: str, assignment: Assignment, seconds: int | None, packages: list[str]) -> None:
    """Refuse what the platform would reject, or change in silence."""
    if name not in PLATFORMS:
        raise UsageError(f"{name!r} is not a platform; choose from {', '.join(PLATFORMS)}")
    platform, least = PLATFORMS[name], RESERVE_SECONDS + 2
    if seconds is not None and not (isinstance(seconds, int) and least <= seconds <= platform.most_seconds):
        raise UsageError(
            f"--time-limit {seconds}: {platform.title} allows at most {platform.most_seconds} seconds, "
            f"and grading needs at least {least}"
        )
    for text in packages:
        if not text.isprintable() or not text[:1].isalnum():
            raise UsageError(f"--with {text!r}: not a requirement, such as pandas==2.3.0")
    if name == "classroom50" and (assignment.points.tests % 1 or assignment.points.implementation % 1):
        raise UsageError(f"{assignment.path}: Classroom 50 takes whole points only; change [points]")


def _contents(name: str, assignment: Assignment, publish_answers: bool) -> Contents:
    """A bundle that students can read has no answers, unless those are public already or are asked for."""
    if PLATFORMS[name].private:
        return "whole"
    if publish_answers or any(map(assignment.path.samefile, built_in().values())):
        return "public"
    if assignment.points.tests:
        raise UsageError(
            f"{assignment.path}: tests earn points, and grading those on {PLATFORMS[name].title} "
            "publishes the reference and the mutants. Add --publish-answers if students may read them, "
            "or set tests = 0 in [points]"
        )
    return "kit"


def make_bundle(
    name: str,
    out: Path,
    assignment: Assignment,
    seed: int,
    seconds: int | None,
    packages: list[str],
    image: str,
    publish_answers: bool,
) -> BundleReport:
    """Write the bundle for the platform `name`."""
    _require_allowed(name, assignment, seconds, packages)
    platform, contents = PLATFORMS[name], _contents(name, assignment, publish_answers)
    files = lay_out(name, assignment, seed, seconds, packages, image, contents)
    if name == "classroom50" and len(shipping.zipped(files)) > MAX_CLASSROOM50_BYTES:
        raise UsageError(f"{assignment.path}: its bundle is past Classroom 50's limit of 10 MiB")
    held_out = {
        "mutants": sum(mutant.held_out for mutant in assignment.mutants),
        "decoys": len(assignment.held_out_decoys),
        "files of properties": len(assignment.held_out_files),
    }
    return BundleReport(
        {
            "format": "headcheck.bundle",
            "version": 1,
            "headcheck": __version__,
            "assignment": assignment.name,
            "passed": True,
            "platform": name,
            "out": str(write(name, files, out, assignment)),
            "files": sorted(files),
            "time_limit": seconds or platform.seconds,
            "held_out": held_out,
            "includes_held_out": platform.private,
            "includes_answers": contents != "kit",
            "next_step": platform.next_step.format(image=image),
        }
    )

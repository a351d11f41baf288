"""Lay out a platform's bundle, and write it without replacing anything that is not an earlier bundle."""

import html
import json
import shutil
import sys
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from headcheck.bundles import scripts, shipping
from headcheck.bundles.platforms import PLATFORMS, SETTINGS, Platform
from headcheck.bundles.results import failure, out_of_time, result_file
from headcheck.course.assignment import Assignment
from headcheck.course.assignment_file import built_in_name
from headcheck.course.packing import Contents, pack
from headcheck.support.errors import UsageError
from headcheck.support.files import write_atomic
from headcheck.support.reporting import Report, heading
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


@dataclass(frozen=True)
class Bundle:
    """The autograder that an instructor asks for."""

    name: str  # of the platform
    assignment: Assignment
    seed: int
    time_limit: int | None
    packages: list[str]
    image: str
    publish_answers: bool

    @property
    def _platform(self) -> Platform:
        return PLATFORMS[self.name]

    @property
    def _seconds(self) -> int:
        return self.time_limit or self._platform.seconds

    @property
    def _built_in(self) -> str | None:
        return built_in_name(self.assignment.path)

    def _require_allowed(self) -> None:
        """Refuse what the platform would reject, or change in silence."""
        if self.name not in PLATFORMS:
            raise UsageError(f"{self.name!r} is not a platform; choose from {', '.join(PLATFORMS)}")
        seconds, least, most = self.time_limit, RESERVE_SECONDS + 2, self._platform.most_seconds
        if seconds is not None and not (isinstance(seconds, int) and least <= seconds <= most):
            raise UsageError(
                f"--time-limit {seconds}: {self._platform.title} allows at most {most} seconds, "
                f"and grading needs at least {least}"
            )
        for text in self.packages:
            if not text.isprintable() or not text[:1].isalnum():
                raise UsageError(f"--with {text!r}: not a requirement, such as pandas==2.3.0")
        points = self.assignment.points
        if self.name == "classroom50" and (points.tests % 1 or points.implementation % 1):
            raise UsageError(f"{self.assignment.path}: Classroom 50 takes whole points only; change [points]")

    def _contents(self) -> Contents:
        """A bundle that students can read has no answers, unless those are public or are asked for."""
        if self._platform.private:
            return "whole"
        if self.publish_answers or self._built_in:
            return "public"
        if self.assignment.points.tests:
            raise UsageError(
                f"{self.assignment.path}: tests earn points, and grading those on {self._platform.title} "
                "publishes the reference and the mutants. Add --publish-answers if students may read them, "
                "or set tests = 0 in [points]"
            )
        return "kit"

    def _question(self) -> bytes:
        grading = {"enabled": True, "image": self.image, "timeout": self._seconds}
        about = {"uuid": str(uuid.uuid4()), "title": self.assignment.name, "topic": "Testing", "type": "v3"}
        how = {"singleVariant": True, "gradingMethod": "External", "externalGradingOptions": grading}
        return _json(about | how)

    def _files(self, contents: Contents) -> dict[str, bytes]:
        """By their paths in the bundle."""
        name, platform, pins = self.name, self._platform, shipping.requirements()
        torch = next((pin.removeprefix("torch==") for pin in pins if pin.startswith("torch==")), None)
        if torch is None:
            raise UsageError("torch is not installed here, so its version cannot be pinned: install it first")
        values = platform.shell | {
            "PYTHON": f"{sys.version_info.major}.{sys.version_info.minor}",
            "TORCH": torch,
            "SECONDS": str(self._seconds - RESERVE_SECONDS),
            "WORK": html.escape(self.assignment.handed_in_as),
        }
        pinned = [f"{pin}+cpu" if pin.startswith("torch==") else pin for pin in pins]
        programs = {
            "setup.sh": scripts.fill(scripts.SETUP, values),
            "run_autograder": scripts.fill(scripts.RUN, values),
            "not-graded.txt": result_file(name, failure("the grader could not run, or was stopped")).encode(),
            "out-of-time.txt": result_file(name, out_of_time(self._seconds - RESERVE_SECONDS)).encode(),
            "pinned.txt": "\n".join([*pinned, ""]).encode(),
            "requirements.txt": "\n".join(["# Further packages.", *self.packages, ""]).encode(),
            "headcheck.zip": shipping.package(),
        }
        settings = {"platform": name, "built_in": self._built_in, "seed": self.seed, "jobs": platform.jobs}
        data = {SETTINGS: _json(settings)}
        if self._built_in is None:
            data |= {f"assignment/{path}": each for path, each in pack(self.assignment, contents).items()}
        files = {platform.programs + path: content for path, content in programs.items()}
        files |= {platform.data + path: content for path, content in data.items()}
        if name == "classroom50":
            files["autograder.py"] = scripts.fill(scripts.AUTOGRADER, values)
            if len(shipping.zipped(files)) > MAX_CLASSROOM50_BYTES:
                raise UsageError(f"{self.assignment.path}: its bundle is past Classroom 50's limit of 10 MiB")
        elif name == "prairielearn":
            files["image/Dockerfile"] = scripts.fill(scripts.DOCKERFILE, values)
            files["question/info.json"] = self._question()
            files["question/question.html"] = scripts.fill(scripts.QUESTION, values)
        return files

    def make(self, out: Path) -> BundleReport:
        """Write it: as a zip for Gradescope or if `out` names one, and else as a folder."""
        self._require_allowed()
        assignment, platform, contents = self.assignment, self._platform, self._contents()
        files = self._files(contents)
        if self.name == "gradescope" and out.is_dir():
            out /= "autograder.zip"
        if self.name == "gradescope" or out.suffix.lower() == ".zip":
            _write_zip(files, out, platform.data + SETTINGS)
        else:
            _write_folder(files, out, platform, assignment)
        about = {
            "platform": self.name,
            "out": str(out),
            "files": sorted(files),
            "time_limit": self._seconds,
            "held_out": {
                "mutants": sum(mutant.held_out for mutant in assignment.mutants),
                "decoys": len(assignment.held_out_decoys),
                "files of properties": len(assignment.held_out_files),
            },
            "includes_held_out": platform.private,
            "includes_answers": contents != "kit",
            "next_step": platform.next_step.format(image=self.image),
        }
        return BundleReport(heading("bundle", assignment=assignment.name) | about)

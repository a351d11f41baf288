"""Lay out a platform's bundle, and write it without replacing anything that is not an earlier bundle."""

import json
import shutil
import sys
import uuid
import zipfile
from dataclasses import dataclass
from pathlib import Path

from headcheck.bundles import scripts, wheel
from headcheck.bundles.packing import pack
from headcheck.bundles.results import WRITERS, failure, out_of_time
from headcheck.course.assignment import Assignment
from headcheck.course.assignment_file import built_in
from headcheck.support.errors import UsageError
from headcheck.support.files import write_atomic

SETTINGS = "bundle.json"
RESERVE_SECONDS = 6  # of the platform's limit, to start up, stop and write the result
_EXECUTABLE = ("setup.sh", "run_autograder")
_INSTRUCTORS = ("question/info.json", "question/question.html")  # theirs to edit once written


@dataclass(frozen=True)
class Platform:
    seconds: int  # the time limit, unless another is chosen
    jobs: int  # the most runs at a time that its memory has room for
    private: bool  # whether students are kept from the bundle's files
    programs: str  # where the scripts and the wheel go in the bundle
    data: str  # where the settings and the assignment go
    shell: dict[str, str]  # where things are on the platform, as the scripts say it


PLATFORMS = {
    "gradescope": Platform(
        seconds=600,
        jobs=1,
        private=True,
        programs="",
        data="",
        shell={
            "HOME": "/opt/headcheck",
            # Gradescope runs a copy of run_autograder, from the folder above.
            "HERE": "$root/autograder/source",
            "SETTINGS": f'"$here/{SETTINGS}"',
            "SUBMISSION": '"$root/autograder/submission"',
            "RESULTS": "$root/autograder/results/results.json",
        },
    ),
    "classroom": Platform(
        seconds=600,
        jobs=2,
        private=False,
        programs=".github/headcheck/",
        data=".github/headcheck/",
        shell={
            "HOME": "${RUNNER_TEMP:-/tmp}/headcheck",
            "HERE": scripts.BESIDE,
            "SETTINGS": f'"$here/{SETTINGS}"',
            "SUBMISSION": '"$here/../.."',
            "RESULTS": "${GITHUB_OUTPUT:?}",
        },
    ),
    "prairielearn": Platform(
        seconds=120,
        jobs=2,
        private=True,
        programs="image/",
        data="question/tests/",
        shell={
            "HOME": "/opt/headcheck",
            "HERE": scripts.BESIDE,
            "SETTINGS": f'"$root/grade/tests/{SETTINGS}"',
            "SUBMISSION": '"$root/grade/student"',
            "RESULTS": "$root/grade/results/results.json",
        },
    ),
}


def _json(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _question(assignment: Assignment, image: str, seconds: int) -> bytes:
    grading = {"enabled": True, "image": image, "timeout": seconds}
    about = {"uuid": str(uuid.uuid4()), "title": assignment.name, "topic": "Testing", "type": "v3"}
    return _json(
        about | {"singleVariant": True, "gradingMethod": "External", "externalGradingOptions": grading}
    )


def lay_out(
    name: str, assignment: Assignment, seed: int, seconds: int | None, packages: list[str], image: str
) -> dict[str, bytes]:
    platform, pins = PLATFORMS[name], wheel.pins()
    seconds = seconds or platform.seconds
    torch = next((pin.removeprefix("torch==") for pin in pins if pin.startswith("torch==")), None)
    if torch is None:
        raise UsageError("torch is not installed here, so its version cannot be pinned: install it first")
    values = platform.shell | {
        "PYTHON": f"{sys.version_info.major}.{sys.version_info.minor}",
        "TORCH": torch,
        "WHEEL": wheel.NAME,
        "SECONDS": str(seconds - RESERVE_SECONDS),
        "MINUTES": str(seconds // 60 + 10),  # the job installs, too
        "MODULE": assignment.module,
    }
    constraints = [f"{pin}+cpu" if pin.startswith("torch==") else pin for pin in pins]
    programs = {
        "setup.sh": scripts.fill(scripts.SETUP, values),
        "run_autograder": scripts.fill(scripts.RUN, values),
        "not-graded.txt": WRITERS[name](failure("the grader could not run, or was stopped")).encode(),
        "out-of-time.txt": WRITERS[name](out_of_time(seconds - RESERVE_SECONDS)).encode(),
        "constraints.txt": "".join(f"{line}\n" for line in constraints).encode(),
        "requirements.txt": "".join(f"{line}\n" for line in ["# Further packages.", *packages]).encode(),
        wheel.NAME: wheel.wheel(),
    }
    ours = next((key for key, path in built_in().items() if path.samefile(assignment.path)), None)
    settings = {"platform": name, "built_in": ours, "seed": seed, "jobs": platform.jobs}
    data = {SETTINGS: _json(settings)}
    if ours is None:
        data |= {
            f"assignment/{path}": content for path, content in pack(assignment, platform.private).items()
        }
    files = {platform.programs + path: content for path, content in programs.items()}
    files |= {platform.data + path: content for path, content in data.items()}
    if name == "classroom":
        files[".github/workflows/classroom.yml"] = scripts.fill(scripts.WORKFLOW, values)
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
    write_atomic(out, wheel.zipped(files, {path for path in files if path.endswith(_EXECUTABLE)}))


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
    for stale in (out / platform.programs).glob("headcheck-*.whl"):
        stale.unlink()
    for name, content in files.items():
        if name not in _INSTRUCTORS or not (out / name).exists():
            write_atomic(out / name, content)
        if name.endswith(_EXECUTABLE):
            (out / name).chmod(0o755)


def write(name: str, files: dict[str, bytes], out: Path, assignment: Assignment) -> Path:
    """Gradescope takes a zip. The others take a folder, unless `out` names a zip."""
    platform = PLATFORMS[name]
    if name == "gradescope" and out.is_dir():
        out /= "autograder.zip"
    if name == "gradescope" or out.suffix.lower() == ".zip":
        _write_zip(files, out, platform.data + SETTINGS)
    else:
        _write_folder(files, out, platform, assignment)
    return out

"""Mutation tools that make mutants of their own, each run cold as its manual says.

They share one new environment with the light install of headcheck. moonbuggy needs Python 3.12 or later,
which HEADCHECK_BENCH_PYTHON names if this one is older.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from mutmut.stats import status_by_exit_code

from headcheck.engine.local import available_cores

from .packages import PIP, Cost, timed

PYTHON = os.environ.get("HEADCHECK_BENCH_PYTHON", sys.executable)
NEEDS = (
    "moonbuggy==0.2.0; python_version >= '3.12'",
    "fermut==0.6.1",
    "irradiate==0.4.3",
    "pytest-cov",
    "ty",
)
JOBS = str(available_cores())


def install(folder: Path) -> Path:
    """Make the environment, and return the folder of its programs."""
    subprocess.run([PYTHON, "-m", "venv", folder], check=True)
    gate = Path(__file__).parents[1] / "packaging" / "gate"
    subprocess.run([folder / "bin" / "python", *PIP[1:], "install", *NEEDS, gate], check=True)
    return folder / "bin"


@dataclass
class Job:
    """One tool's copy of a project, and what its commands have cost so far."""

    programs: Path
    tree: Path
    source: Path  # the file to mutate
    tests: str
    cost: Cost = field(default=Cost(0, 0))

    @property
    def importable(self) -> dict[str, str]:
        """The variable that stands for an editable install, for the tools that expect one."""
        return {"PYTHONPATH": str(self.source.parent.parent)}

    def run(self, program: str, *arguments: object, **variables: str) -> None:
        spent = timed(
            self.tree,
            list(map(str, arguments)),
            codes=(0, 1),
            program=self.programs / program,
            PATH=os.pathsep.join([str(self.programs), os.environ["PATH"]]),
            VIRTUAL_ENV=str(self.programs.parent),
            **variables,
        )
        self.cost = Cost(self.cost.seconds + spent.seconds, self.cost.cpu_seconds + spent.cpu_seconds)

    def read(self, name: str):
        return json.loads((self.tree / name).read_bytes())


# Each function runs one tool, and returns the status of each of its mutants.


def headcheck(job: Job, *options: str) -> list[str]:
    options = ("--no-cache", "--no-explain", "--json=report.json", *options)
    job.run("headcheck", "mutate", "--generated", "--source", job.source, *options)
    return [entry["status"] for entry in job.read("report.json")["mutants"]]


def headcheck_quick(job: Job) -> list[str]:
    return headcheck(job, "--quick")


def mutmut(job: Job) -> list[str]:
    job.run("mutmut", "run", f"--max-children={JOBS}")
    codes = job.read(f"mutants/{job.source}.meta")["exit_code_by_key"]
    return [status_by_exit_code[code] for code in codes.values()]


def moonbuggy(job: Job) -> list[str]:
    options = ("--include", job.source, "--no-cache", "--jobs", JOBS)
    job.run("moonbuggy", "--source", job.source.parent, *options, **job.importable)
    lines = (job.tree / ".moonbuggy" / "results.jsonl").read_bytes().splitlines()
    return [json.loads(line)["status"].lower() for line in lines]


def fermut(job: Job) -> list[str]:
    job.run(
        "pytest", "-q", f"--cov={job.source.parent}", "--cov-context=test", "--cov-report=", **job.importable
    )
    options = ("--no-cache", "--jobs", JOBS, "--json", "report.json")
    job.run("fermut", "run", job.source, "--tests", job.tests, *options, **job.importable)
    return [entry["status"] for entry in job.read("report.json")["outcomes"]]


def irradiate(job: Job) -> list[str]:
    options = ("--no-cache", "--workers", JOBS, "--report", "json", "--output", "report.json")
    # Given one file of a package, it cannot import the others.
    others = [
        file.name for file in (job.tree / job.source.parent).glob("*.py") if file.name != job.source.name
    ]
    ignored = [f"--ignore=**/{name}" for name in others]
    job.run("irradiate", "run", job.source.parent, "--tests-dir", job.tests, *options, *ignored)
    files = job.read("report.json")["files"].values()
    return [entry["status"].lower() for file in files for entry in file["mutants"]]

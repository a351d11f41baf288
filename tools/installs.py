"""Install headcheck as a user would, in a new environment outside the checkout, and use it there.

python tools/installs.py light    # the gate alone, with no torch
python tools/installs.py wheel    # a wheel of the whole
python tools/installs.py oldest   # every dependency and extra at its lower bound, but for torch and Triton
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "tests" / "released" / "data" / "project"
OLDEST_TESTS = [
    *(f"tests/{name}" for name in ("audit", "finetuning", "gate", "grading", "harness", "policy")),
    *(f"tests/{name}" for name in ("fast", "released", "support", "test_distributed.py")),
]


class Environment:
    """A new virtual environment in `folder`, beside a copy of the checkout's tracked files."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.source = folder, folder / "source"
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (self.source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(ROOT / name, self.source / name)

    def run(self, program: str, *words: object, cwd: Path | None = None, expect: int = 0) -> None:
        """Run one of the environment's programs, and stop unless it exits with `expect`."""
        scripts = self.folder / "venv" / "bin"
        variables = {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
        variables["HEADCHECK_CACHE_DIR"] = str(self.folder / "cache")
        command = [str(scripts / program), *map(str, words)]
        print("$", program, *words, flush=True)
        code = subprocess.run(command, cwd=cwd or self.folder, env=os.environ | variables).returncode
        if code != expect:
            sys.exit(f"{program} exited with {code}, not {expect}")

    def borrow_torch(self) -> None:
        """Link in the torch that runs this script, which spares a download of gigabytes."""
        variables = os.environ | {"HEADCHECK_VENV": str(self.folder / "venv")}
        code = "import run, sys; sys.exit(not run.install_torch())"
        subprocess.run([sys.executable, "-B", "-c", code], cwd=ROOT / "tools", env=variables, check=True)

    def gate(self) -> None:
        """The sample project passes once its baseline is updated, and fails a higher bar."""
        project = shutil.copytree(SAMPLE, self.folder / "project")
        self.run("headcheck", "mutate", "--generated", "--update-baseline", cwd=project)
        self.run("headcheck", "mutate", "--generated", "--html", "mutants.html", cwd=project)
        self.run("headcheck", "mutate", "--generated", "--fail-under", "1", cwd=project, expect=1)


def light(environment: Environment) -> None:
    environment.run("pip", "install", "--quiet", environment.source / "packaging" / "gate")
    for heavy in ("torch", "numpy"):
        environment.run("pip", "show", "--quiet", heavy, expect=1)
    environment.gate()
    environment.run("headcheck", "check", expect=2)
    environment.run("headcheck", "compare", expect=2)
    environment.run("headcheck", "audit", "model.py:make", expect=2)


def wheel(environment: Environment) -> None:
    environment.borrow_torch()
    environment.run("pip", "wheel", "--quiet", "--no-deps", environment.source)
    shutil.rmtree(environment.source)
    environment.run("pip", "install", "--quiet", *environment.folder.glob("*.whl"))
    environment.run("headcheck", "check", "--html", "check.html")
    environment.run("headcheck", "start", "work")
    environment.run("headcheck", "bundle", "gradescope", "--out", "autograder.zip")
    environment.gate()


def oldest(environment: Environment) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name not in ("dev", "gpu")]
    bounds = (line for lines in (project["dependencies"], *extras) for line in lines)
    pins = {re.sub(r">=([\w.]+)[^;]*", r"==\1", line) for line in bounds if not line.startswith("torch")}
    tools = ["check-jsonschema", "jaxtyping", "pytest-xdist", "scikit-learn", "tox", "trl"]
    tools.append("pyarrow<21")  # for trl: the newest cannot be imported with NumPy 1
    environment.borrow_torch()
    environment.run("pip", "install", "--quiet", "--editable", environment.source, *sorted(pins), *tools)
    environment.run("headcheck", "check")
    tests = sys.argv[2:] or OLDEST_TESTS
    environment.run("pytest", "-q", "-n", "auto", "--dist", "loadfile", *tests, cwd=environment.source)


if __name__ == "__main__":
    trials = {"light": light, "wheel": wheel, "oldest": oldest}
    if len(sys.argv) < 2 or sys.argv[1] not in trials:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        trials[sys.argv[1]](Environment(Path(scratch)))

"""Run a command in the project's one environment, .venv, setting that up first if need be.

    python3 tools/run.py headcheck check
    python3 tools/run.py --dev tox

A CPU build of torch that is already on the machine is used before any download: one installed for this
Python, or a wheel where pip is told to look. HEADCHECK_TORCH names another, such as "torch" for CUDA.
"""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(os.environ.get("HEADCHECK_VENV") or ROOT / ".venv").absolute()
PLACES = (
    sysconfig.get_paths("venv", {"base": str(VENV), "platbase": str(VENV)})
    if sys.version_info >= (3, 11)
    else {}
)
OLDEST_TORCH = (2, 11)
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def pip(*arguments: str, quiet: bool = False) -> bool:
    command = [str(Path(PLACES["scripts"], "python")), "-m", "pip", "install", "--quiet", *arguments]
    return subprocess.run(command, capture_output=quiet, check=False).returncode == 0


def borrow_torch() -> bool:
    """Link this interpreter's torch into the environment, unless it is too old or needs CUDA's libraries."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return False
    old = tuple(map(int, torch.version.split(".")[:2])) < OLDEST_TORCH
    cuda = sys.platform == "linux" and any(
        need.startswith(("nvidia", "cuda")) for need in torch.requires or ()
    )
    if old or (cuda and "+cpu" not in torch.version) or not torch.files:
        return False
    try:
        for name in {file.parts[0] for file in torch.files} - {".."}:
            Path(PLACES["purelib"], name).symlink_to(str(torch.locate_file(name)))
    except OSError:  # Windows may not allow links
        return False
    return True


def install_torch() -> bool:
    wanted = "torch>={}.{}".format(*OLDEST_TORCH)
    if chosen := os.environ.get("HEADCHECK_TORCH"):
        return pip(chosen)
    if borrow_torch() or pip("--no-deps", "--no-index", wanted, quiet=True):
        return True
    if sys.platform != "linux":  # where the default build has no CUDA
        return pip("--no-deps", wanted)
    return pip("--no-deps", "--index-url", CPU_INDEX, wanted)


def set_up(dev: bool) -> None:
    stamp, digest = VENV / "installed.txt", hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    done = stamp.read_text() if stamp.exists() else ""
    extra = "[dev]" if dev else ""
    if done in (f"{digest} [dev]", f"{digest} {extra}"):
        return
    print(f"Setting up {VENV} ...", file=sys.stderr, flush=True)
    if not (VENV / "pyvenv.cfg").exists():
        venv.create(VENV, with_pip=True, symlinks=os.name == "posix")
    if not Path(PLACES["purelib"], "torch").exists() and not install_torch():
        sys.exit("No CPU build of torch could be installed. Set HEADCHECK_TORCH to a wheel or a requirement.")
    if not pip("--editable", f"{ROOT}{extra}"):
        sys.exit("pip could not install headcheck.")
    stamp.write_text(f"{digest} {extra}")


def main(arguments: list[str]) -> int:
    dev = arguments[:1] == ["--dev"]
    command = arguments[dev:]
    if not PLACES:
        sys.exit("headcheck needs Python 3.11 or later.")
    if not command or command[0].startswith("-"):
        sys.exit(__doc__)
    set_up(dev)
    path = os.pathsep.join([PLACES["scripts"], os.environ.get("PATH", "")])
    if (program := shutil.which(command[0], path=path)) is None:
        sys.exit(f"{command[0]}: no such command{'' if dev else '; development tools need --dev'}")
    variables = os.environ | {"PATH": path, "VIRTUAL_ENV": str(VENV)}
    if os.name == "posix":
        os.execve(program, [program, *command[1:]], variables)
    return subprocess.run([program, *command[1:]], env=variables, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

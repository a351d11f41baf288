"""Run `mypy --strict` on the source, then prove that it looked at every folder.

mypy cannot follow the `package-dir` mapping, and given nothing to read it reports success. So the
folders are laid out as they are installed, and a second run must find an error planted in each.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONFIG = ROOT / "pyproject.toml"
MAPPING: dict[str, str] = tomllib.loads(CONFIG.read_text())["tool"]["setuptools"]["package-dir"]
FOLDERS = {package: folder for package, folder in MAPPING.items() if any((ROOT / folder).glob("*.py"))}


def mypy(tree: Path) -> tuple[int, str]:
    """Check the laid-out package, and name files as the checkout does."""
    options = ["--strict", f"--config-file={CONFIG}", f"--cache-dir={ROOT / '.mypy_cache'}"]
    command = [sys.executable, "-m", "mypy", *options, "-p", "headcheck"]
    done = subprocess.run(command, cwd=tree, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output = done.stdout.replace("\\", "/")
    for package in sorted(FOLDERS, key=len, reverse=True):
        output = output.replace(package.replace(".", "/") + "/", FOLDERS[package] + "/")
    return done.returncode, output


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        places = {folder: tree.joinpath(*package.split(".")) for package, folder in sorted(FOLDERS.items())}
        for folder, place in places.items():
            shutil.copytree(ROOT / folder, place, ignore=shutil.ignore_patterns("__pycache__"))
        status, output = mypy(tree)
        print(output, end="")
        if status:
            return status
        for place in places.values():
            (place / "planted.py").write_text('count: int = "text"\n')
        _, output = mypy(tree)
    missed = [folder for folder in places if f"{folder}/planted.py:1: error" not in output]
    if missed:
        print(f"mypy missed an error planted in: {', '.join(missed)}")
        return 1
    print(f"mypy found the error planted in each of: {', '.join(places)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

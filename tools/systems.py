"""Run tests/systems on another system than this one, which is set up in a folder the first time.

python tools/systems.py windows FOLDER [PYTEST ARGUMENTS]   # CPython for Windows, under Wine
python tools/systems.py newest FOLDER [PYTEST ARGUMENTS]    # the newest CPython

Both Pythons come from conda-forge, through micromamba. They get the gate's dependencies, and no torch.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WINDOWS_PYTHON, NEWEST_PYTHON = "3.12", "3.14"
GATE = tomllib.loads((ROOT / "packaging/gate/pyproject.toml").read_text())["project"]["dependencies"]


# Wine 8 lacks CopyFile2 and a process's name, and answers GetProcessTimes for the caller, whoever is meant.
FOR_WINE = """
import _winapi, psutil

del _winapi.CopyFile2
psutil.Process.name = lambda process: process.cmdline()[0]

def cpu_times(process):
    threads = process.threads()
    return sum(each.user_time for each in threads), sum(each.system_time for each in threads), 0, 0

psutil.Process.cpu_times = cpu_times
psutil.Process.cpu_times.cache_activate = psutil.Process.cpu_times.cache_deactivate = id
"""


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def create(prefix: Path, version: str, *options: str) -> None:
    run("micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", *options, f"python={version}")


def install(site: Path, *arguments: str) -> None:
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", site, *arguments)


def copy_headcheck(site: Path) -> None:
    """As a wheel would lay it out. A wheel cannot be installed for another Python than pip's."""
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    shutil.rmtree(site / "headcheck", ignore_errors=True)
    for package, folder in folders.items():
        place = site.joinpath(*package.split("."))
        shutil.copytree(ROOT / folder, place, ignore=shutil.ignore_patterns("__pycache__"))


def windows(folder: Path) -> list[str]:
    prefix = folder / "python"
    site = prefix / "Lib" / "site-packages"
    if not (site / "pytest").exists():
        create(prefix, WINDOWS_PYTHON, "--platform", "win-64")
        shutil.rmtree(prefix / "lib", ignore_errors=True)  # Windows would take it for Lib
        (prefix / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)  # it crashes Wine, and `platform` does without
        # pip reads markers as if for this machine. A later rpds needs a DLL that Wine 8 lacks.
        needed = [*(line for line in GATE if "linux" not in line), "colorama", "rpds-py==0.18.0"]
        target = ["--platform", "win_amd64", "--python-version", WINDOWS_PYTHON, "--only-binary", ":all:"]
        install(site, *target, *needed)
    copy_headcheck(site)
    (site / "sitecustomize.py").write_text(FOR_WINE)
    os.environ["WINEPREFIX"], os.environ["WINEDEBUG"] = str(folder / "wine"), "-all"
    os.environ["WINEDLLOVERRIDES"] = "mscoree=;mshtml=;winemenubuilder.exe=;ucrtbase=n,b"
    run("wine", "winecfg", "-v", "win10")
    return ["wine", str(prefix / "python.exe")]


def newest(folder: Path) -> list[str]:
    prefix = folder / "python"
    site = prefix / "lib" / f"python{NEWEST_PYTHON}" / "site-packages"
    if not (site / "pytest").exists():
        create(prefix, NEWEST_PYTHON)
        install(site, "--python-version", NEWEST_PYTHON, "--only-binary", ":all:", *GATE)
    copy_headcheck(site)
    return [str(prefix / "bin" / "python")]


def main(system: str, folder: str, *arguments: str) -> int:
    python = {"windows": windows, "newest": newest}[system](Path(folder).resolve())
    command = [*python, "-m", "pytest", "-pno:cacheprovider", "-m", "", "tests/systems", *arguments]
    # Python under Wine starts only with a pipe on each stream.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        while output := process.stdout.read1():
            os.write(1, output)
    return process.returncode


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("windows", "newest"):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))

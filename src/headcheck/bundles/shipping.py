"""Put the headcheck that is running into a bundle: its files as they are installed, and its requirements."""

import io
import re
import stat
import zipfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from headcheck.engine.cache import package_folder
from headcheck.support.errors import HarnessError
from headcheck.support.files import read_toml
from headcheck.support.trees import walk

EXECUTABLE = ("setup.sh", "run_autograder")


def zipped(files: Mapping[str, bytes]) -> bytes:
    """A zip with no time in it, so that the same files always give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system = 3  # Unix, or the modes are ignored when the zip was made on Windows
            entry.external_attr = (stat.S_IFREG | (0o755 if name.endswith(EXECUTABLE) else 0o644)) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _checkout() -> tuple[Path, dict[str, Any]]:
    """The checkout that we run from, and its pyproject.toml, which is empty for an installed wheel."""
    root = (package_folder("headcheck") / "__init__.py").resolve().parents[2]
    recipe = read_toml(root / "pyproject.toml") if (root / "pyproject.toml").is_file() else {}
    return root, recipe if recipe.get("project", {}).get("name") == "headcheck" else {}


def requirements() -> list[str]:
    """Our direct dependencies, at the versions installed here, so that the platform grades alike."""
    _, recipe = _checkout()  # an editable install's metadata is only as new as the day it was made
    try:
        lines = recipe["project"]["dependencies"] if recipe else metadata.requires("headcheck") or []
    except metadata.PackageNotFoundError:
        raise HarnessError("headcheck is not installed, so it cannot be packed: use pip install") from None
    found = []
    for line in (line for line in lines if "extra ==" not in line):
        name = re.split(r"[^\w.-]", line)[0]
        try:
            found.append(f"{name}=={metadata.version(name).partition('+')[0]}")
        except metadata.PackageNotFoundError:  # for Linux only
            found.append(line)
    return found


def package() -> bytes:
    """A zip to unpack into site-packages."""
    root, recipe = _checkout()
    folders = {"headcheck": package_folder("headcheck")}
    if recipe:
        folders = {name: root / path for name, path in recipe["tool"]["setuptools"]["package-dir"].items()}
    paths = {
        f"{name.replace('.', '/')}/{path.relative_to(folder).as_posix()}": path
        for name, folder in folders.items()
        for path in walk(folder)
        if path.suffix != ".png"
    }
    return zipped({name: path.read_bytes() for name, path in sorted(paths.items())})

"""Make a wheel of the headcheck that is running from its own files, with no network or build tool."""

import re
import stat
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from wheel.wheelfile import WheelFile

from headcheck import __version__
from headcheck.engine.cache import package_folder
from headcheck.support.errors import HarnessError
from headcheck.support.files import read_toml

NAME = f"headcheck-{__version__}-py3-none-any.whl"
_INFO = f"headcheck-{__version__}.dist-info"
_PACKAGES = ("headcheck", "headcheck.impl", "headcheck.mutants", "headcheck.oracles", "headcheck.properties")


def undated(name: str, executable: bool = False) -> zipfile.ZipInfo:
    """An entry for a zip that has no time in it, so that the same files always give the same bytes."""
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.create_system = 3  # Unix, or the modes are ignored when the zip was made on Windows
    entry.external_attr = (stat.S_IFREG | (0o755 if executable else 0o644)) << 16
    return entry


class _UndatedWheel(WheelFile):  # type: ignore[misc]
    def writestr(self, name: Any, data: Any, *_: Any) -> None:
        super().writestr(undated(name), data)


def _project() -> tuple[list[str], str]:
    """Our requirements and licence. An editable install's metadata is only as new as the day it was made."""
    root = (package_folder("headcheck") / "__init__.py").resolve().parents[2]
    if (root / "pyproject.toml").is_file():
        project = read_toml(root / "pyproject.toml").get("project", {})
        if project.get("name") == "headcheck":
            return project["dependencies"], (root / "LICENSE").read_text("utf-8")
    try:
        installed = metadata.distribution("headcheck")
    except metadata.PackageNotFoundError:
        raise HarnessError("headcheck is not installed, so it cannot be packed: use pip install") from None
    needed = [line for line in installed.requires or () if "extra ==" not in line]
    return needed, installed.read_text("licenses/LICENSE") or ""


def pins() -> list[str]:
    """Our direct dependencies at the versions installed here, so that the platform grades alike."""
    found = []
    for line in _project()[0]:
        name = re.split(r"[^\w.-]", line)[0]
        try:
            found.append(f"{name}=={metadata.version(name).partition('+')[0]}")
        except metadata.PackageNotFoundError:  # for Linux only
            continue
    return found


def _sources() -> Iterator[tuple[str, Path]]:
    for package in _PACKAGES:
        folder = package_folder(package)
        for path in folder.rglob("*"):
            parts = path.relative_to(folder).parts
            if path.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in parts):
                yield "/".join([*package.split("."), *parts]), path
    # The built-in contracts. In a checkout and in an install alike, they lie beside the mutants.
    docs = (package_folder("headcheck.mutants") / "__init__.py").resolve().parent.with_name("docs")
    yield from (
        (f"headcheck/{path.relative_to(docs.parent).as_posix()}", path) for path in docs.rglob("*.md")
    )


def wheel() -> bytes:
    """The content of the wheel called NAME."""
    requirements, licence = _project()
    header = [
        "Metadata-Version: 2.1",
        "Name: headcheck",
        f"Version: {__version__}",
        "Requires-Python: >=3.11",
    ]
    about = {
        "METADATA": "\n".join([*header, *(f"Requires-Dist: {line}" for line in requirements), ""]),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: headcheck\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nheadcheck = headcheck.cli:main\n",
        "licenses/LICENSE": licence,
    }
    files = {name: path.read_bytes() for name, path in sorted(dict(_sources()).items())}
    files |= {f"{_INFO}/{name}": text.encode() for name, text in about.items()}
    with tempfile.TemporaryDirectory() as folder:
        with _UndatedWheel(Path(folder, NAME), "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return Path(folder, NAME).read_bytes()

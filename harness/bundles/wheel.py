"""A wheel of the headcheck that is running, made from its own files, with no network or build tool."""

import hashlib
import io
import re
import stat
import zipfile
from base64 import urlsafe_b64encode
from collections.abc import Container, Iterator, Mapping
from importlib import metadata
from pathlib import Path

from headcheck import __version__
from headcheck.engine.cache import package_folder
from headcheck.support.errors import HarnessError
from headcheck.support.files import read_toml

NAME = f"headcheck-{__version__}-py3-none-any.whl"
_INFO = f"headcheck-{__version__}.dist-info"
_PACKAGES = ("headcheck", "headcheck.impl", "headcheck.mutants", "headcheck.oracles", "headcheck.properties")


def zipped(files: Mapping[str, bytes], executable: Container[str] = ()) -> bytes:
    """The same files always give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system = 3  # Unix, or the modes are ignored when the zip was made on Windows
            entry.external_attr = (stat.S_IFREG | (0o755 if name in executable else 0o644)) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _project() -> tuple[list[str], str]:
    """Our requirements and licence. An editable install's metadata is only as new as the day it was made."""
    root = (package_folder("headcheck") / "__init__.py").resolve().parent.parent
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
    record = [
        f"{name},sha256={urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for name, data in files.items()
    ]
    return zipped({**files, f"{_INFO}/RECORD": "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()})

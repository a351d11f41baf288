"""Make `headcheck` importable from a checkout in which nothing is installed."""

import importlib.util
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS: dict[str, str] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
    "package-dir"
]


class _Folders:
    """Finds each package where `package-dir` puts it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in FOLDERS and (file := ROOT / FOLDERS[name] / "__init__.py").exists():
            return importlib.util.spec_from_file_location(name, file)
        return None


def load() -> None:
    """Does nothing where headcheck is installed."""
    if importlib.util.find_spec("headcheck") is None:
        sys.meta_path.append(_Folders)

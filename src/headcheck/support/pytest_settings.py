"""Read pytest's settings from the file that pytest itself would take, without starting pytest."""

import configparser
import contextlib
import itertools
import os
import shlex
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headcheck.support.files import read_text

GRADED = "HEADCHECK_GRADED"  # a variable that is set in every run of an assignment
# In the order in which pytest looks for them.
INI_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
_NOT_SETTINGS = (
    tomllib.TOMLDecodeError,
    configparser.Error,
    KeyError,
    TypeError,
    AttributeError,
    RecursionError,
)


@dataclass(frozen=True)
class PytestSettings:
    """pytest's settings, and the file that holds them, if there is one."""

    file: Path | None = None
    values: dict[str, Any] = field(default_factory=dict)
    rootdir: Path | None = None  # given by `settings_for`

    def words(self, name: str) -> list[str]:
        """A setting that is a list, as in `words("testpaths")`. Empty if it is absent."""
        setting = self.values.get(name)
        with contextlib.suppress(ValueError):
            return list(map(str, setting)) if isinstance(setting, list) else shlex.split(str(setting or ""))
        return []

    @property
    def test_files(self) -> Sequence[str]:
        """The patterns of the names of test files."""
        return self.words("python_files") or ("test_*.py", "*_test.py")


def _section(path: Path) -> dict[str, Any] | None:
    """What an ini or TOML file tells pytest, or None if it has no section for pytest."""
    text = read_text(path)
    with contextlib.suppress(*_NOT_SETTINGS):
        if path.suffix == ".toml":
            document = tomllib.loads(text)
            table = (
                document["tool"]["pytest"] if path.name == "pyproject.toml" else document.get("pytest", {})
            )
            return dict(table.get("ini_options", table))
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        parser.read_string(text)
        section = "tool:pytest" if path.suffix == ".cfg" else "pytest"
        return dict(parser[section]) if section in parser or "pytest" not in path.name else {}
    return None


def find_settings(folders: Iterable[Path]) -> PytestSettings:
    """The settings of the first of these folders that has any."""
    for path in (folder / name for folder in folders for name in INI_FILES):
        if path.is_file() and (values := _section(path)) is not None:
            return PytestSettings(path, values)
    return PytestSettings()


def settings_for(paths: Sequence[Path], options: Sequence[str] = ()) -> PytestSettings:
    """The settings and the root that `pytest OPTIONS PATHS` takes. The paths are absolute, and exist."""
    words = [part for word in options for part in word.split("=", 1)]
    for word, value in itertools.pairwise(words):
        if word in ("-c", "--config-file") and (file := Path(value).absolute()).is_file():
            return PytestSettings(file, _section(file) or {}, file.parent)
    common = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    folders = (common, *common.parents)
    if (found := find_settings(folders)).file:
        return replace(found, rootdir=found.file.parent)
    for name in ("pyproject.toml", "setup.py"):
        if rootdir := next((folder for folder in folders if (folder / name).is_file()), None):
            return PytestSettings(rootdir=rootdir)
    return PytestSettings(rootdir=Path.cwd() if common.is_relative_to(Path.cwd()) else common)

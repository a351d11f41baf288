"""Where a project begins, and the name under which each of its files is imported."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from headcheck.gate.settings import table
from headcheck.support.errors import UsageError
from headcheck.support.files import decode_source
from headcheck.support.imports import imported_names

_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "pytest.toml", "tox.ini", ".git")


def find_root(paths: Sequence[Path]) -> Path:
    """The nearest folder above all `paths` that looks like a project, or else the one that holds them."""
    resolved = [path.resolve() for path in paths]
    common = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in resolved]))
    while (common / "__init__.py").is_file() and not (common / "pyproject.toml").is_file():
        common = common.parent
    for folder in (common, *common.parents):
        if folder != Path.home() and any((folder / marker).exists() for marker in _MARKERS):
            return folder
    return Path.cwd() if common.is_relative_to(Path.cwd()) and Path.cwd() != Path.home() else common


def relative(path: Path, root: Path) -> str:
    """The POSIX path from the project's root. One that is missing or outside is refused."""
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder")
    for form in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100 (keeps links within the project)
        with contextlib.suppress(ValueError):
            return form.relative_to(root).as_posix()
    raise UsageError(f"{path}: outside the project at {root}")


class Layout:
    """Gives each file of a project its module name.

    It knows flat and `src/` layouts, single files, namespace packages and setuptools' `package-dir`.
    """

    def __init__(self, root: Path, files: Mapping[str, bytes]) -> None:
        self._files = files
        mapping = table(root / "pyproject.toml", "tool", "setuptools", "package-dir")
        self._mapped = {PurePosixPath(str(folder)): package for package, folder in mapping.items() if package}
        self.sources = {path: decode_source(data) for path, data in files.items() if path.endswith(".py")}
        self.imported = {name for text in self.sources.values() for name in imported_names(text, path="")}

    def _base(self, file: PurePosixPath) -> PurePosixPath:
        """The folder that must be on `sys.path` for the file to be imported."""
        packages = [folder for folder in file.parents[:-1] if f"{folder}/__init__.py" in self._files]
        top = packages[-1] if packages else file.with_suffix("")
        # A folder with no __init__.py is a package too, if the project imports through it.
        for base in reversed(top.parents):
            if ".".join(top.relative_to(base).parts) in self.imported:
                return base
        for base in reversed(top.parents[1:]):
            if top.relative_to(base).parts[0] in self.imported:
                return base
        return top.parent

    def locate(self, path: str) -> tuple[str, str | None]:
        """The module's name, and the folder that it needs on `sys.path`, if any."""
        file = PurePosixPath(path)
        mapped = next((folder for folder in file.parents if folder in self._mapped), None)
        base = mapped or self._base(file)
        parts = [*([self._mapped[mapped]] if mapped else []), *file.relative_to(base).with_suffix("").parts]
        name = ".".join(parts[:-1] if parts[-1] == "__init__" and len(parts) > 1 else parts)
        return name, None if mapped else str(base)

    def packages_above(self, path: str) -> list[str]:
        """The `__init__.py` files that run before this one."""
        name = self.locate(path)[0]
        files = (str(folder / "__init__.py") for folder in PurePosixPath(path).parents)
        return [file for file in files if file in self._files and name.startswith(f"{self.locate(file)[0]}.")]

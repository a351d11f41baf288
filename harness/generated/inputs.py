"""Digests of all that a verdict can depend on, cut as finely as is safe."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from headcheck.engine.cache import digest, installed, package_folder
from headcheck.engine.model import file_of
from headcheck.generated.layout import imported_names
from headcheck.generated.snapshot import is_under
from headcheck.generated.target import Target
from headcheck.generated.traces import Units

# Prose and reports change all the time. They count when they lie among the code, or when the code names them.
_PROSE = (".md", ".rst", ".txt", ".html", ".xml", ".json", ".log")
_QUOTED = re.compile(rb"""["']([^"'\n]{1,200})["']""")


def _content(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _on_disk(path: str | Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


class Inputs:
    def __init__(self, target: Target) -> None:
        self._target = target
        code = (data for path, data in target.suite.files.items() if path.endswith(".py"))
        self._quoted = {text.decode(errors="replace") for data in code for text in _QUOTED.findall(data)}

    @cached_property
    def files(self) -> dict[str, str]:
        """The digest of each file of the snapshot that can matter."""
        suite = self._target.suite
        homes = {str(PurePosixPath(path).parent) for path in suite.files if path.endswith(".py")} - {"."}
        named = {part for text in self._quoted for part in re.split(r"[/\\=]", text)}
        doctests = any(option.startswith("--doctest") for option in suite.options)

        def matters(path: PurePosixPath) -> bool:
            if path.suffix not in _PROSE or doctests or is_under(str(path), homes):
                return True
            return not named.isdisjoint((*path.parts, path.stem, path.suffix, f"*{path.suffix}"))

        return {path: _content(data) for path, data in suite.files.items() if matters(PurePosixPath(path))}

    @cached_property
    def setting(self) -> str:
        """The machinery and its options, and the variables of the environment that the code names."""
        target, suite = self._target, self._target.suite
        own = [
            path
            for folder in ("engine", "generated")
            for path in sorted((package_folder("headcheck") / folder).rglob("*.py"))
        ]
        variables = sorted(
            item
            for item in os.environ.items()
            if item[0] in self._quoted and item[0] != "PYTEST_CURRENT_TEST"
        )
        options = (
            suite.targets,
            suite.options,
            suite.import_roots,
            sorted(suite.executable),
            target.config.repeats,
        )
        run = target.environment, target.settings, target.limits, target.decoys, target.subject.aliases
        return digest(
            [_on_disk(path) for path in own],
            installed(),
            variables,
            options,
            run,
            sorted(target.subject.modules),
        )

    @cached_property
    def everything(self) -> str:
        return digest(self.setting, self.files, self._target.subject.modules)

    def parts(self, units: Units, tests: Iterable[str], outside: Iterable[str]) -> dict[str, str]:
        """A digest for each unit of the code and each test file; "" for the rest, and "*" for everything."""
        files, mutable = self._target.suite.files, set(self._target.subject.paths.values())
        imported = {
            name.rpartition(".")[2]
            for path in files
            if path.endswith(".py")
            for name in imported_names(files[path])
        }
        imported |= {text.rpartition(".")[2] for text in self._quoted}
        # A test file that no other file imports bears on its own tests alone.
        apart = {
            file
            for file in map(file_of, tests)
            if file in self.files and PurePosixPath(file).stem not in imported
        }
        shared = {path: found for path, found in self.files.items() if path not in apart | mutable}
        beyond = [(path, _on_disk(path)) for path in sorted(set(outside))]
        whole = {"": digest(self.setting, shared, beyond), "*": digest(self.everything, beyond)}
        return whole | {file: self.files[file] for file in apart} | units.digests

"""Guess which skipped tests would have covered a mutant, by following names from each test into the code."""

import ast
import functools
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from headcheck.engine.compiling import parse
from headcheck.engine.model import file_of
from headcheck.gate.finding.plan import Planned
from headcheck.gate.project.target import Target
from headcheck.mutants.operators.source import Function
from headcheck.support.files import decode_source

Uses = Mapping[str, set[str]]  # each function's or class's name, with the names that it uses
_WHOLE_FILE = ""


def _is_special(name: str) -> bool:
    """Whether Python calls it without its name being written."""
    return (name.startswith("__") and name.endswith("__")) or name in ("forward", "setUp", "setup_method")


def _names(node: ast.AST) -> set[str]:
    found: set[str] = set()
    for part in ast.walk(node):
        for field in ("id", "attr", "arg", "name", "module", "value"):
            if isinstance(text := getattr(part, field, None), str):
                found.update(text.split("."))
    return found


def _uses(sources: Iterable[str]) -> Uses:
    found: dict[str, set[str]] = defaultdict(set)
    for source in sources:
        try:
            tree = parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        found[_WHOLE_FILE] |= _names(tree)
        for node in ast.walk(tree):
            if isinstance(node, Function) and not _is_special(node.name):
                found[node.name] |= _names(node)
            elif isinstance(node, ast.ClassDef):
                special = [
                    part for part in node.body if isinstance(part, Function) and _is_special(part.name)
                ]
                found[node.name].update(*map(_names, [*node.bases, *special]))
    return dict(found)


class SkippedTests:
    """The tests, and whole files, that were skipped on the unchanged code."""

    def __init__(self, target: Target, tests: Iterable[str]) -> None:
        self._target, self._tests = target, list(tests)
        self._test_code = functools.cache(self._read)
        self._reach = functools.cache(self._follow)
        self._of_function = functools.cache(self._naming)

    @functools.cached_property
    def _project(self) -> Uses:
        return _uses(self._target.subject.modules.values())

    def _read(self, file: str) -> Uses:
        files = self._target.suite.files
        paths = [file, *(str(folder / "conftest.py") for folder in PurePosixPath(file).parents)]
        return _uses(decode_source(files[path]) for path in paths if path in files)

    def _follow(self, file: str, start: tuple[str, ...]) -> set[str]:
        uses = ChainMap(dict(self._test_code(file)), dict(self._project))
        pending = list(start or self._test_code(file).get(_WHOLE_FILE, ()))
        reached = {_WHOLE_FILE, *pending}
        while pending:
            if name := pending.pop():
                pending += (new := uses.get(name, set()) - reached)
                reached |= new
        return reached

    def _naming(self, module: str, function: str) -> list[str]:
        wanted = {name for name in function.split(".") if name and not _is_special(name)}
        packages = {module.partition(".")[0], *self._target.subject.aliases}

        def would_cover(test: str) -> bool:
            file, start = file_of(test), tuple(re.findall(r"\w+", test.partition("::")[2].partition("[")[0]))
            imported = self._test_code(file).get(_WHOLE_FILE, set())
            named = wanted <= self._reach(file, start) if wanted else module.rpartition(".")[2] in imported
            return named and not packages.isdisjoint(imported)

        return list(filter(would_cover, self._tests))

    def covering(self, mutant: Planned) -> list[str]:
        """Those that name the mutant's function, directly or through fixtures, helpers and its callers."""
        return self._of_function(mutant.module, mutant.candidate.function)

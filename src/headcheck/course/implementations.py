"""Find and read an implementation: a module or a package, with its helpers; or a repository's modules."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from headcheck.course.modules import Imported, imported_by, top_of
from headcheck.course.repository import Repository
from headcheck.course.snapshot import MAX_FILES, is_part_of_package
from headcheck.engine.compiling import parse
from headcheck.support.errors import UsageError
from headcheck.support.files import read_source
from headcheck.support.imports import imported_names
from headcheck.support.trees import walk


@dataclass(frozen=True)
class Implementation:
    """An instructor's reference or decoy."""

    place: Path  # its entry: a file, or a package's folder
    sources: dict[str, str]  # by POSIX path, with the entry under the module's name
    origins: dict[str, Path]  # the file that each was read from


def entry_in(folder: Path, module: str) -> Path | None:
    """The package or the file in a folder that `import module` would find."""
    package, file = folder / module, folder / f"{module}.py"
    if (package / "__init__.py").is_file():
        return package
    if file.is_file():
        return file
    return package if package.is_dir() and any(package.glob("*.py")) else None


def entry_at(place: Path, module: str) -> Path | None:
    """The entry that a path stands for: itself if it is a file or a package, or else the one inside it."""
    if not place.is_dir():
        return place
    start = place / "__init__.py"
    if start.is_file() and start.stat().st_size:
        return place
    named = place.resolve().name == module and any(place.glob("*.py"))
    return entry_in(place, module) or (place if named or start.is_file() else None)


def _is_package(folder: Path, module: str, bare: bool) -> bool:
    """A folder that is merely named after the assignment, and holds its file, is no package."""
    return entry_at(folder, module) == folder and (bare or (folder / "__init__.py").is_file())


def find_solution(folder: Path, module: str, bare_package: bool = False) -> Path | None:
    """The least deeply nested file or package with the module's name.

    With `bare_package`, a folder of that name needs no `__init__.py`.
    """
    inside = folder.resolve()
    files = [path for path in walk(folder) if path.suffix == ".py" and path.resolve().is_relative_to(inside)]
    named = {
        path.parent
        for path in files
        if path.parent.name == module and path.parent != folder and is_part_of_package(path.name)
    }
    found = [path for path in sorted(named) if _is_package(path, module, bare_package)]
    found += [path for path in files if path.name == f"{module}.py"]
    return min(found, key=lambda path: (len(path.parts), entry_in(path.parent, module) != path), default=None)


def _python_files(entry: Path, name: str) -> Iterator[tuple[str, Path]]:
    if not entry.is_dir():
        yield f"{name}.py", entry
        return
    for file in walk(entry):
        path = file.relative_to(entry).as_posix()
        importable = file.suffix == ".py" and all(map(str.isidentifier, path[:-3].split("/")))
        if importable and is_part_of_package(path) and file.name != "__main__.py":
            yield f"{name}/{path}", file


def _read_python(path: Path) -> str:
    source = read_source(path)
    try:
        parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid Python: {error}") from None
    return source


def read_implementation(place: Path, module: str, also: Collection[str] = ()) -> Implementation:
    """Read the entry at `place`, the modules beside it that `also` names, and those that they import."""
    if (entry := entry_at(place, module)) is None:
        raise UsageError(f"{place}: it is no package, and there is no {module}.py or {module}/ in it")
    # The other files of a package are not importable by their bare names.
    has_neighbours = not (entry.parent / "__init__.py").is_file()
    sources: dict[str, str] = {}
    origins: dict[str, Path] = {}
    wanted = [module, *also]
    for name in wanted:
        found = entry if name == module else has_neighbours and entry_in(entry.parent, name)
        if not found or (found == entry and name != module):
            continue
        for path, file in _python_files(found, name):
            sources[path], origins[path] = _read_python(file), file
            wanted += sorted({top_of(imported) for imported in imported_names(sources[path])} - {*wanted})
            if len(sources) > MAX_FILES:
                raise UsageError(f"{place}: it has more than the limit of {MAX_FILES} files")
    for path in list(sources):  # a folder without an __init__.py is a package all the same
        for folder in Path(path).parents[:-1]:
            sources.setdefault(f"{folder.as_posix()}/__init__.py", "")
    return Implementation(entry, sources, origins)


def read_student_files(
    repository: Repository, work: Mapping[str, bytes], root: Path
) -> tuple[Implementation, Imported]:
    """The modules of one version of a repository's student files that its tests reach."""
    files = {**repository.suite.files, **repository.held_out, **work}
    starts = [*repository.test_files, *(path for path in repository.held_out if path.endswith(".py"))]
    found = imported_by(starts, files, repository.layout.tests)
    origins = {
        PurePosixPath(path).relative_to(found.roots[path]).as_posix(): root / path
        for path in found.paths.values()
        if path in work
    }
    if not origins:
        raise UsageError(f"{root}: the tests import none of student_files")
    return Implementation(root, {name: _read_python(path) for name, path in origins.items()}, origins), found

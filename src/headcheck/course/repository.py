"""An assignment that is a repository: the course's files, over which a student's are laid."""

import ast
import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path, PurePosixPath

from headcheck.course.handin.syntax import parsed
from headcheck.course.modules import imported_by
from headcheck.course.snapshot import is_test_file
from headcheck.engine.mirror import MAX_BYTES, mirror
from headcheck.engine.model import Suite
from headcheck.support.errors import UsageError
from headcheck.support.files import decode_source, read_bytes, read_toml
from headcheck.support.pytest_settings import INI_FILES, PytestSettings, find_settings
from headcheck.support.trees import is_junk, is_under, is_work, walk

MAX_DEPTH = 4  # of the folders that are searched for a copy of the work
# These may hold a solution, or a class's work. They are left out unless some code names them.
_DOUBTFUL = (
    ".zip",
    ".tar",
    ".gz",
    ".tgz",
    ".7z",
    ".rar",
    ".ipynb",
    ".pdf",
    ".patch",
    ".diff",
    ".orig",
    ".bak",
)
_MARKS = ("assignment.toml", "headcheck-grades.json", "bundle.json")  # of a kit, grades and a bundle
_SELECTING = ("-m", "-k", "-W", "--deselect", "--ignore", "--ignore-glob", "--import-mode")
_NEVER_LOADED = re.compile("cov|xdist|random|hypothesis|headcheck|sugar")


@dataclass(frozen=True)
class RepositoryLayout:
    """Whose each path of the repository is."""

    student_files: tuple[str, ...]
    tests: str  # the folder of the properties

    def is_students(self, path: str) -> bool:
        """The narrowest name decides, and pytest's own files are the course's unless they are named."""
        if path in self.student_files:
            return True
        named = max((len(entry) for entry in self.student_files if is_under(path, [entry])), default=0)
        in_tests = is_under(path, [self.tests]) and len(self.tests) > named
        return bool(named) and not in_tests and path.rpartition("/")[2] not in ("conftest.py", *INI_FILES)

    def count_in(self, folder: Path) -> int:
        """How many of the student's files and folders this one has."""
        return sum(os.path.lexists(folder / entry) for entry in self.student_files)

    def paths_in(self, root: Path) -> dict[str, Path]:
        """The student's files in a repository. A link that leads out of it is not followed."""
        found = [root / entry for entry in self.student_files if (root / entry).is_file()]
        found += [path for entry in self.student_files for path in walk(root / entry)]
        named = {path.relative_to(root).as_posix(): path for path in found}
        inside = root.resolve()
        return {
            n: path
            for n, path in named.items()
            if self.is_students(n) and path.resolve().is_relative_to(inside)
        }


def layout_of(root: Path, properties: Path, student_files: Iterable[str], path: Path) -> RepositoryLayout:
    """Check the three settings against each other. `path` is the file that gave them."""
    if not properties.is_dir() or root.resolve() not in properties.resolve().parents:
        raise UsageError(
            f"{path}: with student_files, reference is a repository and properties a folder in it"
        )
    tests = properties.resolve().relative_to(root.resolve()).as_posix()
    entries = tuple(
        dict.fromkeys(PurePosixPath(entry.replace("\\", "/")).as_posix() for entry in student_files)
    )
    for entry in entries:
        if entry in (".", tests) or entry.startswith("/") or ".." in entry.split("/") or "\0" in entry:
            raise UsageError(
                f"{path}: student_files has {entry!r}: name paths in the repository, but not {tests}"
            )
        if not os.path.lexists(root / entry):
            raise UsageError(f"{path}: student_files names {entry!r}, which is not in {root}")
    return RepositoryLayout(entries, tests)


def _sources(files: Mapping[str, bytes]) -> str:
    return "\n".join(decode_source(data) for name, data in files.items() if name.endswith(".py"))


def _is_named(name: str, code: str) -> bool:
    """Whether the code imports this, or has it in a path."""
    return bool(re.search(rf"""(["'/]|import |from ){re.escape(name.removesuffix(".py"))}(?![\w-])""", code))


def _holds_other_work(folder: Path, layout: RepositoryLayout, depth: int = 1) -> bool:
    """Whether a submission, a kit, a build or grades are in here."""
    if layout.count_in(folder) or any((folder / mark).exists() for mark in _MARKS):
        return True
    inner = (path for path in folder.iterdir() if path.is_dir() and not path.is_symlink() and is_work(path))
    return depth < MAX_DEPTH and any(_holds_other_work(path, layout, depth + 1) for path in inner)


def _not_the_courses(root: Path, layout: RepositoryLayout, code: str) -> Iterator[str]:
    """The entries at the top that no student may see, and no test needs."""
    for entry in sorted(root.iterdir()):
        if any(is_under(path, [entry.name]) for path in (*layout.student_files, layout.tests)):
            continue
        hidden = entry.name.startswith(".") and entry.name not in INI_FILES
        searched = (
            entry.is_dir()
            and os.access(entry, os.R_OK)
            and not re.search(rf"(import|from) {re.escape(entry.name)}\b", code)
        )
        if hidden or (entry.is_dir() and is_junk(entry)) or (searched and _holds_other_work(entry, layout)):
            yield entry.name


def _spare_solutions(files: Mapping[str, bytes], solution: Mapping[str, bytes], tests: str) -> set[str]:
    """The modules that the tests do not reach, and that define a function or class of the solution's."""

    def defined(tree: ast.Module) -> set[str]:
        return {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)} - {
            "main"
        }

    answers = {name for _, tree in parsed(solution) for name in defined(tree)}
    starts = [path for path in files if path.endswith("conftest.py") or is_test_file(path)]
    reached = imported_by(starts, {**files, **solution}, tests).paths.values()
    others = {path: files[path] for path in files.keys() - {*starts, *reached}}
    having = rf"(def|class)\W+({'|'.join(answers)})\W"  # parsing all of a large repository takes seconds
    alike = {path for path, tree in parsed(others, having) if defined(tree) & answers}
    code = _sources({path: files[path] for path in starts})  # a test may load one by its path
    return {path for path in alike if not re.search(rf"""{re.escape(PurePosixPath(path).name)}["']""", code)}


def _installed_as(root: Path) -> dict[str, bytes]:
    """The metadata that installing the project would write, since a package may ask for its own version."""
    project = (
        read_toml(root / "pyproject.toml").get("project", {}) if (root / "pyproject.toml").is_file() else {}
    )
    if "name" not in project:
        return {}
    name, version = (
        re.sub(r"\W+", "_", str(project["name"])),
        re.sub(r"[^\w.]", "", str(project.get("version", 0))),
    )
    text = f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {version}\n"
    return {f"{name}-{version}.dist-info/METADATA": text.encode()}


def _options(settings: PytestSettings, files: Mapping[str, bytes]) -> tuple[str, ...]:
    """What the repository's addopts say of which tests run, and the installed plugins that it asks for."""
    words, options = settings.words("addopts"), []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in _SELECTING:
            options += [word, following]
        elif word.partition("=")[0] in _SELECTING:
            options.append(word)
    lists = [name for name in files if name in INI_FILES or fnmatchcase(name, "requirements*.txt")]
    asked, code = b"\n".join(files[name] for name in lists).decode(errors="replace"), _sources(files)
    for plugin in metadata.entry_points(group="pytest11"):
        package = plugin.dist.name if plugin.dist else plugin.name
        wanted = package in asked or f"mark.{plugin.name}" in code or plugin.module in code
        if (wanted or (package == "pytest-mock" and "mocker" in code)) and not _NEVER_LOADED.search(package):
            options += ["-p", plugin.name]
    return tuple(options)


@dataclass(frozen=True)
class Repository:
    """The instructor's repository, parted into the course's files and their own solution."""

    root: Path
    layout: RepositoryLayout
    suite: Suite  # without any of the student's files, the answers or what is held out
    test_files: tuple[str, ...]
    solution: dict[str, bytes]  # the instructor's own version of the student's files
    held_out: dict[str, bytes]  # by their places in the tree

    def with_tests(self, tests: Mapping[str, bytes]) -> Suite:
        """The tree with a student's own tests in place of the course's."""
        files = {path: data for path, data in self.suite.files.items() if path not in self.test_files}
        targets = tuple(sorted(path for path in tests if is_test_file(path)))
        return dataclasses.replace(self.suite, files={**tests, **files}, targets=targets, independent=False)

    def to_hand_out(self) -> dict[str, bytes]:
        """The tests, and only what they or the solution name, since a repository may hold anything."""
        files = dict(carried(self.suite).files)
        tops = {path.partition("/")[0] for path in files}
        wanted = {path.partition("/")[0] for path in (self.layout.tests, *self.layout.student_files)}
        wanted |= tops & {"conftest.py", *INI_FILES}
        while True:
            kept = {path: data for path, data in files.items() if path.partition("/")[0] in wanted}
            code = _sources(kept | self.solution)
            if not (more := {name for name in tops - wanted if _is_named(name, code)}):
                return kept
            wanted |= more


def carried(suite: Suite) -> Suite:
    """The suite with its large files and links read in, for a machine that lacks this one's disk."""
    files, root = dict(suite.files), Path(suite.origin or "")
    for name in (*suite.borrowed, *suite.links):
        paths = [root / name] if (root / name).is_file() else walk(root / name)
        for path in paths:
            files[path.relative_to(root).as_posix()] = read_bytes(path, MAX_BYTES)
        if sum(map(len, files.values())) > MAX_BYTES:
            raise UsageError(
                f"{root / name}: with this the repository is past the limit of {MAX_BYTES // 2**20} MiB"
            )
    return dataclasses.replace(suite, files=files, borrowed=(), links={})


def read_repository(
    root: Path, layout: RepositoryLayout, answers: Iterable[Path], held_out: Path | None
) -> Repository:
    """Mirror the repository without the `answers`, which are mutants, decoys and the assignment's files."""
    root = root.resolve()
    secret = [path.resolve() for path in (*answers, *filter(None, [held_out]))]
    omit = [
        path.relative_to(root).as_posix() for path in secret if path.is_relative_to(root) and path != root
    ]
    solution = {name: read_bytes(path, MAX_BYTES) for name, path in layout.paths_in(root).items()}
    tests = {path.name: read_bytes(path) for path in walk(root / layout.tests) if path.suffix == ".py"}
    omit += [*_not_the_courses(root, layout, _sources(tests | solution)), *solution]
    tree = mirror(root, [layout.tests], [glob.escape(path) for path in omit], surroundings=False)
    code, kept = _sources({**tree.files, **solution}), set()
    for path in (*tree.files, *tree.links, *tree.borrowed):
        doubtful = path not in tree.files or path.lower().endswith(_DOUBTFUL)
        real = (root / path).resolve()
        theirs = layout.is_students(path) or any(real.is_relative_to(root / entry) for entry in omit)
        if not theirs and (
            not doubtful
            or is_under(path, [layout.tests])
            or any(_is_named(name, code) for name in path.split("/"))
        ):
            kept.add(path)
    kept -= _spare_solutions(tree.files, solution, layout.tests)
    folders = {up.as_posix() for path in kept - tree.files.keys() for up in PurePosixPath(path).parents}
    folders |= {
        path for path in tree.folders if is_under(path, [layout.tests]) and not layout.is_students(path)
    }
    tree = dataclasses.replace(
        tree,
        files={path: data for path, data in tree.files.items() if path in kept} | _installed_as(root),
        links={path: target for path, target in tree.links.items() if path in kept},
        borrowed=tuple(path for path in tree.borrowed if path in kept),
        folders=tuple(sorted(folders)),
        start=".",
    )

    settings = find_settings([root])
    test_files = tuple(
        path
        for path in sorted(tree.files)
        if is_under(path, [layout.tests])
        and any(fnmatchcase(path.rpartition("/")[2], each) for each in settings.test_files)
    )
    if not test_files:
        raise UsageError(f"{root / layout.tests}: there is no test_*.py file in it")
    roots = (".", "src") if (root / "src").is_dir() else (".",)
    suite = Suite.of(tree, (layout.tests,), options=_options(settings, tree.files), import_roots=roots)
    return Repository(root, layout, suite, test_files, solution, _held_out(held_out, root, layout))


def _held_out(place: Path | None, root: Path, layout: RepositoryLayout) -> dict[str, bytes]:
    """Those within the tests keep their places. Others join the tests, and so import as those do."""
    if place is None:
        return {}
    place, tests = place.resolve(), root / layout.tests
    top = place if place.is_dir() else place.parent
    paths = walk(place) if place.is_dir() else [place]
    start = tests if place.is_relative_to(tests) else top
    found = {
        f"{layout.tests}/{path.relative_to(start).as_posix()}": read_bytes(path, MAX_BYTES) for path in paths
    }
    if start != tests and (taken := [name for name in found if (root / name).exists()]):
        raise UsageError(f"{place}: it has a file of the same name as {taken[0]}; rename one")
    return found

"""What a run works on: the modules to mutate, the tests, and the settings."""

import glob
import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from headcheck.engine.compiling import quiet_compile
from headcheck.engine.mirror import mirror
from headcheck.engine.model import CodeUnderTest, Environment, Limits, Settings, Suite, Tree
from headcheck.engine.preloading import HEAVY, likely_imports, reachable
from headcheck.engine.runner import Variant
from headcheck.gate.finding.depth import refuse_as_too_deep
from headcheck.gate.project.layout import Layout, find_root, relative
from headcheck.gate.settings import Config, read_config, scored_options
from headcheck.support.errors import UsageError
from headcheck.support.files import MAX_TEXT_BYTES, decode_source, read_bytes
from headcheck.support.git import git_ignored
from headcheck.support.pytest_settings import INI_FILES, PytestSettings, settings_for
from headcheck.support.trees import is_under, matches

_RECORDER = "headcheck.gate.explaining.recorder"  # which each explanation would import anew
# With no timeout given: the seconds for a test on the unchanged code, and for a slow one on a mutant.
TEST_SECONDS, PATIENCE_SECONDS = 60.0, 20.0
_NOT_THE_PRODUCT = ("conftest.py", "setup.py", "noxfile.py")


@dataclass(frozen=True)
class Target:
    """The code to mutate, with the tests and the settings that it is run under."""

    root: Path
    config: Config
    suite: Suite
    subject: CodeUnderTest
    environment: Environment
    mutated: Mapping[str, str]  # each module that gets mutants, with the path that reports give it
    settings: Settings = field(default_factory=Settings)
    limits: Limits = field(default_factory=Limits)
    # A test counts only if it passes on these too.
    decoys: Mapping[str, Variant] = field(default_factory=dict)
    # The name that goes into a module's ids, where it is run under another.
    proper_names: Mapping[str, str] = field(default_factory=dict)
    unmutated: frozenset[str] = frozenset()  # last names of the modules that a wider --source would add
    pytest: PytestSettings = field(default_factory=PytestSettings)


def _source(root: Path, path: str, data: bytes) -> str:
    """A module's text. One that is too large or does not compile is refused."""
    if len(data) > MAX_TEXT_BYTES:
        raise UsageError(f"{root / path}: larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB")
    source = decode_source(data)
    try:
        quiet_compile(source, path)
    except (RecursionError, MemoryError):
        refuse_as_too_deep(str(root / path))
    except (SyntaxError, ValueError) as error:
        advice = "Mend it, or list it under exclude in [tool.headcheck]"
        raise UsageError(f"{root / path}: not valid Python: {error}. {advice}") from None
    return source


def _is_test(path: str, tests: Sequence[str], sources: Sequence[str], patterns: Sequence[str]) -> bool:
    file = PurePosixPath(path)
    if "*.py" in patterns:  # pytest looks in every file, so only the usual names tell
        patterns = PytestSettings().test_files
    if file.name in _NOT_THE_PRODUCT or any(map(file.match, patterns)):
        return True
    folders = [*tests, *(str(folder) for folder in file.parents if folder.name in ("test", "tests"))]
    return is_under(path, [folder for folder in folders if not any(is_under(s, [folder]) for s in sources)])


def _test_paths(root: Path, pytest: PytestSettings) -> list[Path]:
    """What pytest collects when it is run in the project's root with no argument."""
    patterns = pytest.words("testpaths") if pytest.rootdir == root else []
    found = [glob.glob(pattern, root_dir=root, recursive=True) for pattern in patterns]  # noqa: PTH207
    return [root / path for paths in found for path in sorted(paths)] or [root]


def _suite(tree: Tree, tests: list[str], pytest: PytestSettings, config: Config) -> Suite:
    """The tests, with pytest's settings and the conftest files that it would load from above the project."""
    root, top = Path(tree.origin or ""), Path(tree.repository or "")
    rootdir = pytest.rootdir if pytest.rootdir and pytest.rootdir.is_relative_to(top) else root

    def from_root(path: Path) -> str:
        return Path(os.path.relpath(path, root)).as_posix() if path.is_relative_to(top) else str(path)

    folders = [folder for folder in root.parents if folder.is_relative_to(rootdir)]
    above = [folder / name for folder in folders for name in ("conftest.py", *INI_FILES)]
    files = {**tree.files, **{from_root(path): read_bytes(path) for path in above if path.is_file()}}
    ini = from_root(pytest.file) if pytest.file else None
    addopts = [*pytest.words("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    return Suite.of(
        replace(tree, files=files),
        tuple(tests),
        options=("-pno:randomly", *scored_options(addopts), *config.pytest_args),
        ini=ini if ini and not matches(ini, config.do_not_copy) else None,
        rootdir=from_root(rootdir),
    )


def limits_for(config: Config, timeout: float | None) -> Limits:
    """A run's limits. `timeout` is the flag, which overrides the setting."""
    timeout = timeout or config.timeout
    seconds, memory = timeout or TEST_SECONDS, config.memory_mib
    return Limits(
        seconds,
        60 * max(seconds, TEST_SECONDS),
        memory or Limits.memory_mib,
        memory_grows=memory is None,
        patience=timeout or PATIENCE_SECONDS,
    )


def _top(root: Path, source: str) -> str:
    """The top-level folder that holds a source."""
    return source.partition("/")[0] if (root / source.partition("/")[0]).is_dir() else "."


def _module_paths(layout: Layout, chosen: list[str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """The chosen files and the packages above them by module name, and the folders to import them from.

    A file whose name is not its alone is known by its path, and is left for the tests to find.
    """
    files = dict.fromkeys([*chosen, *(above for file in chosen for above in layout.packages_above(file))])
    located = {path: layout.locate(path) for path in files}
    counts = Counter(name for name, _ in located.values())
    for path, (name, folder) in located.items():
        if counts[name] > 1 or (name in sys.stdlib_module_names and folder != "."):
            located[path] = path.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None
    paths = {name: path for path, (name, _) in located.items()}
    return paths, tuple(dict.fromkeys([*(folder for _, folder in located.values() if folder), "."]))


def _unmutated(layout: Layout, code: list[str], chosen: list[str], homes: list[str]) -> frozenset[str]:
    """The last names of the modules that are not chosen.

    An id names its module by that alone, so a chosen module's namesake counts only if it is close by.
    """

    def stems(paths: Iterable[str]) -> frozenset[str]:
        return frozenset(layout.locate(path)[0].rpartition(".")[2] for path in paths)

    others = [path for path in code if path not in chosen]
    return stems(path for path in others if is_under(path, homes)) | (stems(others) - stems(chosen))


def _allowed(root: Path, patterns: Sequence[str]) -> tuple[str, ...]:
    """The setting's entries as they are written, and each as a real path, in case it is one."""
    paths = (os.path.realpath(root / os.path.expanduser(pattern)) for pattern in patterns)  # noqa: PTH111
    return (*(pattern.replace("127.0.0.1:", "localhost:") for pattern in patterns), *paths)


def _environment(
    sources: Mapping[str, str], tests: list[str], paths: Mapping[str, str], suite: Suite, config: Config
) -> Environment:
    """With what the warm parent is to import. `tests` are files, and `paths` those of the subject."""
    above = {
        f"{folder}/conftest.py".removeprefix("./") for test in tests for folder in PurePosixPath(test).parents
    }
    nearest = [*tests, *sorted(above & sources.keys()), *paths.values()]
    used = reachable(sources, nearest)
    preload, own = config.preload, {name.partition(".")[0] for name in paths}
    shareable = HEAVY - own if preload is None else ()
    if preload is None:
        preload = likely_imports((sources[path] for path in used), [sources[path] for path in nearest], own)
    text_tables = replace(suite, files={path: suite.files[path] for path in used}).text_tables
    return Environment(
        (*preload, *text_tables, _RECORDER), tuple(sorted(paths)), tuple(sorted(shareable)), native=True
    )


def project(
    sources: Sequence[Path],
    suites: Sequence[Path] = (),
    outputs: Sequence[Path] = (),
    settings: Path | None = None,
    remote: bool = False,
) -> Target:
    """The project that holds `sources`; with none, the one at the working directory, by its settings.

    A `remote` project is to be run on machines that may not have this one's disk.
    """
    if missing := [path for path in (*sources, *suites) if not path.exists()]:
        raise UsageError(f"{missing[0]}: no such file or folder")
    root = find_root([*(sources or [Path.cwd()]), *suites])
    config = read_config(root, settings)
    folders = [relative(path, root) for path in sources or [root / path for path in config.source]]
    given = [relative(path, root) for path in suites or [root / path for path in config.tests]]
    pytest = settings_for([root / path for path in given or ["."]], config.pytest_args)
    tests = given or [relative(path, root) for path in _test_paths(root, pytest)]
    homes = [_top(root, folder) for folder in folders]
    lists = [root / path for path in (config.baseline, config.equivalents) if path]
    written = [path.resolve() for path in (*outputs, *lists) if path.resolve().is_relative_to(root)]
    left_out = [*config.do_not_copy, *(glob.escape(path.relative_to(root).as_posix()) for path in written)]
    tree = mirror(root, [*homes, *folders, *tests], left_out, carry_data=remote)
    files = dict(tree.files)

    layout, patterns = Layout(root, files), pytest.test_files
    built = [path for path in git_ignored(root) if not any(is_under(folder, [path]) for folder in folders)]
    code = [
        path for path in layout.sources if not matches(path, config.exclude) and not is_under(path, built)
    ]
    code = [path for path in code if path in folders or not _is_test(path, tests, folders, patterns)]
    if not (chosen := [path for path in code if is_under(path, folders)]):
        raise UsageError(f"{', '.join(folders)}: no Python file to mutate, tests and excluded files aside")
    paths, import_roots = _module_paths(layout, chosen)
    modules = {name: _source(root, path, files[path]) for name, path in paths.items()}
    # The tests then see the very text that mutants are cut from, whatever its encoding and line ends were.
    files |= {path: modules[name].encode() for name, path in paths.items()}

    suite_files = [p for p in layout.sources if is_under(p, tests) and _is_test(p, tests, folders, patterns)]
    suite = replace(_suite(replace(tree, files=files), tests, pytest, config), import_roots=import_roots)
    return Target(
        root,
        config,
        suite,
        CodeUnderTest(modules, paths, config.aliases),
        _environment(layout.sources, suite_files, paths, suite, config),
        {name: path for name, path in paths.items() if path in chosen},
        Settings(examples=config.examples, allow=_allowed(root, config.allow)),
        limits_for(config, None),
        pytest=pytest,
        unmutated=_unmutated(layout, code, chosen, [*homes, *config.source]),
    )

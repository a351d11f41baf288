"""What a run works on: the modules to mutate, the tests, and the settings."""

import fnmatch
import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from headcheck.engine.compiling import quiet_compile
from headcheck.engine.mirror import mirror
from headcheck.engine.model import TEXT_TABLES, Environment, Limits, Settings, Subject, Suite
from headcheck.engine.runner import Variant
from headcheck.gate.finding.depth import refuse_as_too_deep
from headcheck.gate.project.layout import Layout, find_root, relative
from headcheck.gate.project.preloading import libraries_to_preload
from headcheck.gate.settings import Config, pytest_setting, read_config, scored_options
from headcheck.support.errors import UsageError
from headcheck.support.files import MAX_TEXT_BYTES, decode_source
from headcheck.support.git import git_ignored
from headcheck.support.trees import is_under, matches

_RECORDER = "headcheck.gate.explaining.recorder"  # which each explanation would import anew
_NOT_THE_PRODUCT = ("conftest.py", "setup.py", "noxfile.py")


@dataclass(frozen=True)
class Target:
    """The code to mutate, with the tests and the settings that it is run under."""

    root: Path
    config: Config
    suite: Suite
    subject: Subject
    environment: Environment
    mutated: Mapping[str, str]  # each module that gets mutants, with the path that reports give it
    settings: Settings = field(default_factory=Settings)
    limits: Limits = field(default_factory=Limits)
    decoys: Mapping[str, Variant] = field(
        default_factory=dict
    )  # a test counts only if it passes on these too
    # The name that goes into a module's ids, where it is run under another.
    proper_names: Mapping[str, str] = field(default_factory=dict)
    unmutated: frozenset[str] = frozenset()  # last names of the modules that a wider --source would add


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


def test_patterns(root: Path) -> Sequence[str]:
    """The patterns of the names of the project's test files."""
    return pytest_setting(root, "python_files") or ("test_*.py", "*_test.py")


def _is_test(path: str, tests: Sequence[str], sources: Sequence[str], patterns: Iterable[str]) -> bool:
    file = PurePosixPath(path)
    if file.name in _NOT_THE_PRODUCT or any(fnmatch.fnmatch(file.name, pattern) for pattern in patterns):
        return True
    folders = [*tests, *(str(folder) for folder in file.parents if folder.name in ("test", "tests"))]
    return is_under(path, [folder for folder in folders if not any(is_under(s, [folder]) for s in sources)])


def _tests(root: Path, config: Config, suites: Sequence[Path]) -> list[str]:
    """The test paths: those on the command line, or else in our settings, or else in pytest's."""
    patterns = pytest_setting(root, "testpaths")
    found = [glob.glob(pattern, root_dir=root, recursive=True) for pattern in patterns]  # noqa: PTH207
    usual = config.tests or [path for paths in found for path in sorted(paths)] or ["."]
    return [relative(path, root) for path in suites or [root / path for path in usual]]


def _top(root: Path, source: str) -> str:
    """The top-level folder that holds a source."""
    return source.partition("/")[0] if (root / source.partition("/")[0]).is_dir() else "."


def _module_paths(layout: Layout, chosen: list[str]) -> dict[str, str]:
    """The chosen files and the packages above them, by module name."""
    paths: dict[str, str] = {}
    for path in [*chosen, *(above for file in chosen for above in layout.packages_above(file))]:
        name = layout.locate(path)[0]
        if paths.setdefault(name, path) != path:
            raise UsageError(f"{paths[name]} and {path} are both imported as {name}: exclude one of them")
    return paths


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
    tests, homes = _tests(root, config, suites), [_top(root, folder) for folder in folders]
    lists = [root / path for path in (config.baseline, config.equivalents) if path]
    written = [path.resolve() for path in (*outputs, *lists) if path.resolve().is_relative_to(root)]
    left_out = [*config.do_not_copy, *(glob.escape(path.relative_to(root).as_posix()) for path in written)]
    tree = mirror(root, [*homes, *folders, *tests], left_out, carry_data=remote)
    files = dict(tree.files)

    layout, patterns = Layout(root, files), test_patterns(root)
    built = [path for path in git_ignored(root) if not any(is_under(folder, [path]) for folder in folders)]
    code = [
        path for path in layout.imports if not matches(path, config.exclude) and not is_under(path, built)
    ]
    code = [path for path in code if path in folders or not _is_test(path, tests, folders, patterns)]
    if not (chosen := [path for path in code if is_under(path, folders)]):
        raise UsageError(f"{', '.join(folders)}: no Python file to mutate, tests and excluded files aside")
    paths = _module_paths(layout, chosen)
    modules = {name: _source(root, path, files[path]) for name, path in paths.items()}
    # The tests then see the very text that mutants are cut from, whatever its encoding and line ends were.
    files |= {path: modules[name].encode() for name, path in paths.items()}

    bases = dict.fromkeys([*filter(None, (layout.locate(path)[1] for path in paths.values())), "."])
    options = ("-pno:randomly", *scored_options(pytest_setting(root, "addopts")), *config.pytest_args)
    preload = (
        libraries_to_preload(layout, files, homes + tests, paths)
        if config.preload is None
        else config.preload
    )
    suite = Suite.of(replace(tree, files=files), tuple(tests), options=options, import_roots=tuple(bases))
    return Target(
        root,
        config,
        suite,
        Subject(modules, paths, config.aliases),
        Environment(
            (*preload, *suite.calls_for(TEXT_TABLES), _RECORDER),
            tuple(sorted(paths)) if preload else (),
            native=True,
        ),
        {name: path for name, path in paths.items() if path in chosen},
        Settings(examples=config.examples, allow=_allowed(root, config.allow)),
        Limits(
            config.timeout, 60 * config.timeout, config.memory_mib or 4096, memory_grows=not config.memory_mib
        ),
        unmutated=_unmutated(layout, code, chosen, [*homes, *config.source]),
    )

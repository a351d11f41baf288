"""The data that passes between the engine's stages: what to run, and what a run recorded."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self

from headcheck.support.pytest_settings import INI_FILES

if TYPE_CHECKING:
    from headcheck.sandbox import Policy
    from headcheck.support.redaction import Secrets

Status = Literal["passed", "skipped", "failed", "crashed", "timeout"]
Limit = Literal["time", "memory", "disk", "processes"]
# Where probes record reach: at each statement, of the reference only, or at each function, of any variant.
Probing = Literal["statements", "functions"]
# The number of a module's probe before each statement, by line and column. (0, 0) is the module's own.
ProbePlaces = Mapping[tuple[int, int], int]
# The id of a failure that belongs to no test and no file, such as a broken top-level conftest.py.
SESSION = "(suite)"
# The id of a failure after the last test: a hook that raises, or that sets pytest's exit status.
SESSION_END = "(end of the session)"
SOLUTION = ".solution"  # where an implementation and its helpers go in a suite's tree
# Begins the name of an implementation's helper module, where the tests may have one of the same name.
HELPER = "_own_"
TEXT_TABLES = ("headcheck.engine.child.text_tables",)  # to preload
# Each branch begins with a literal, which makes the search four times as fast.
_USES_HYPOTHESIS = re.compile(rb"import hypothesis|from hypothesis|@given\b|st\.(?<!\wst\.)")
_DRAWS_TEXT = re.compile(rb"\b(text\(|characters|from_regex|from_type|emails)")
FLAGS = "__headcheck_reach__"  # the Flags that probes write to, which the child puts in builtins
_EARLY_HOOK = re.compile(rb"\bpytest_(?!runtest_|generate_tests|collection_modifyitems)|import\s+\*|specname")


class Trait(enum.StrEnum):
    """Something that a test was seen to do, and that probes cannot follow."""

    SPAWNS = "spawns"  # it starts a process
    BYPASSES = "bypasses"  # that process may import the installed code, and not the variant
    READS_SOURCE = "reads-source"  # it opens a file of the code under test
    RANDOM = "random"  # it draws random numbers that it has not seeded
    DRAWN_EARLY = "drawn-early"  # it may use numbers that were drawn unseeded while its file was imported
    LEANS = "leans"  # it may find a variable or a random generator as an earlier test left it
    SHUNS_PROBES = "shuns-probes"  # it passes only without them, as when code is pickled by value or compiled
    UNSTEADY = "unsteady"  # it uses what no seed fixes, or leaves files outside its folder


# The traits of a test that can use the code where no probe sees it: in another process, or as text.
UNPROBED = frozenset({Trait.SPAWNS, Trait.READS_SOURCE, Trait.SHUNS_PROBES})


class Flags:
    """The probes that have been passed.

    Probe N sets the attribute `pN`. torch.compile can trace that, and repeats it on each compiled call.
    """

    def __call__(self) -> list[int]:
        """The probes passed since the last call. torch.compile also needs a builtin to be callable."""
        passed, self.__dict__ = self.__dict__, {}
        return sorted(int(name[1:]) for name in list(passed))


@dataclass(frozen=True)
class Edit:
    """Replace characters `start` to `end` of a module's source."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Mutant:
    """Edits to one module of the subject. A fault that spans modules has the rest in `others`."""

    id: str
    module: str
    edits: tuple[Edit, ...]
    others: tuple[Mutant, ...] = field(default=(), kw_only=True)

    def changed(self, modules: Mapping[str, str]) -> dict[str, str]:
        """The new source of each module that it changes."""
        return {part.module: part.apply(modules[part.module]) for part in (self, *self.others)}

    def apply(self, source: str) -> str:
        for edit in sorted(self.edits, key=lambda edit: edit.start, reverse=True):
            source = source[: edit.start] + edit.text + source[edit.end :]
        return source


@dataclass(frozen=True)
class Tree:
    """A folder as a workspace is to hold it. Paths are POSIX, from its root. `mirror` makes one."""

    files: Mapping[str, bytes]
    _: KW_ONLY
    executable: frozenset[str] = frozenset()
    links: Mapping[str, str] = field(default_factory=dict)  # with what each points to
    folders: tuple[str, ...] = ()  # so that an empty one stays
    origin: str | None = None  # the user's folder
    borrowed: tuple[str, ...] = ()  # what is taken from there as it is laid out, by a copy or a link
    repository: str | None = None  # the folder around `origin` whose other entries are borrowed too
    start: str = "."  # where commands run
    taken: int = field(default=0, repr=False)  # when, since what it borrows may change

    @property
    def read_in_place(self) -> tuple[str, ...]:
        """The user's paths that the copy's links may lead to. A contained run must be let read them."""
        outside = (target for target in self.links.values() if Path(target).is_absolute())
        return (*(str(Path(self.origin or "", path)) for path in self.borrowed), *outside)

    @property
    def version(self) -> str:
        """What a workspace must have been laid out for, to be used again."""
        return f"{self.digest} {self.taken}"

    @cached_property
    def digest(self) -> str:
        """Of all that it is, but for the content of what it borrows."""
        hashed = hashlib.sha256(repr(dataclasses.replace(self, files={}, executable=frozenset())).encode())
        for path, data in sorted(self.files.items()):
            hashed.update(repr((path, len(data), path in self.executable)).encode() + data)
        return hashed.hexdigest()


@dataclass(frozen=True)
class Suite(Tree):
    """Tests and what they need. Every run gets a private copy."""

    targets: tuple[str, ...]  # the files and folders that pytest is given
    options: tuple[str, ...] = ()  # further pytest arguments; the ini file's addopts are not read
    import_roots: tuple[str, ...] = (".",)
    # No test leans on another, so the files may be surveyed side by side.
    independent: bool = False
    # For a project: the file that pytest takes its settings from, and the folder that its ids start at.
    ini: str | None = None
    rootdir: str = "."

    @classmethod
    def of(cls, tree: Tree, targets: tuple[str, ...], **others: Any) -> Self:
        """The tests at `targets` in a tree."""
        same = {each.name: getattr(tree, each.name) for each in dataclasses.fields(Tree)}
        return cls(targets=targets, **same, **others)

    @cached_property
    def configures_pytest(self) -> bool:
        """Might it change how pytest starts?"""
        hooks = any(b"pytest_" in data for path, data in self.files.items() if path.endswith("conftest.py"))
        return hooks or bool(self.options) or any(path.rpartition("/")[2] in INI_FILES for path in self.files)

    @cached_property
    def hooks_the_start(self) -> bool:
        """Must its conftest files be loaded, or Hypothesis be seeded, before pytest is configured?"""
        targets = [PurePosixPath(target) for target in self.targets]
        above = {folder for target in targets for folder in (target, *target.parents)}

        def loads_first(folder: PurePosixPath) -> bool:
            is_above = folder in above or folder.name == ".."
            return is_above or (folder.parent in targets and folder.name.startswith("test"))

        return any(option.startswith("--hypothesis") for option in self.options) or any(
            loads_first(PurePosixPath(path).parent) and _EARLY_HOOK.search(data)
            for path, data in self.files.items()
            if path.endswith("conftest.py")
        )

    @property
    def text_tables(self) -> tuple[str, ...]:
        """TEXT_TABLES, if the code seems to have Hypothesis draw text. They take a second to build."""
        sources = (data for path, data in self.files.items() if path.endswith(".py"))
        draws_text = any(_USES_HYPOTHESIS.search(data) and _DRAWS_TEXT.search(data) for data in sources)
        return TEXT_TABLES if draws_text else ()


@dataclass(frozen=True)
class CodeUnderTest:
    """The code under test. A variant is `modules` with some of the sources replaced."""

    modules: Mapping[str, str]  # the reference: module name to source
    # Modules that are files of the suite's tree. The others exist in memory alone.
    paths: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # a further name for a module
    blocks: str | None = None  # a package whose `__all__` fills the gaps of `entry`
    entry: str | None = None  # imported before any test, so that its failure is told from theirs
    packages: tuple[str, ...] = ()  # modules that are packages, even if they have no submodule here
    banned: tuple[str, ...] = ()  # dotted names that the implementation may not call
    # The implementation's files and folders in the suite's tree, where those are not all in SOLUTION.
    student_files: tuple[str, ...] = ()
    uninstalled: tuple[str, ...] = ()  # modules that must come from the tree, though a copy is installed


@dataclass(frozen=True)
class Environment:
    """What a warm parent is started with."""

    preload: tuple[str, ...] = ()
    under_test: tuple[str, ...] = ()  # modules that preloading must not import, even through a library
    shareable: tuple[str, ...] = ()  # libraries whose other parts a parent may import, if the tests do
    # A project's own run: its variables and pytest plugins are kept, and so is its copy between runs.
    native: bool = False
    policies: tuple[Policy, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()  # environment variables to set, by name and value

    def serves(self, other: Environment) -> bool:
        """A parent that has imported more than is asked will do."""
        same = dataclasses.replace(self, preload=other.preload) == other
        return same and (
            self.preload == other.preload or (not self.native and {*self.preload} >= {*other.preload})
        )


class Role(StrEnum):
    """Which side of a run is a student's code. The value is the folder that holds it, in the suite's tree."""

    TESTS = "."
    IMPLEMENTATION = SOLUTION


class DisallowedImport(str):
    """A violation that is only an import outside the assignment's list, and no reach for the answers."""


@dataclass(frozen=True)
class Guard:
    """What student code may touch."""

    role: Role
    importable: tuple[str, ...]  # of headcheck
    hidden: tuple[str, ...]  # real paths of the files and folders that it may not open
    allowed: tuple[str, ...] | None = None  # other modules that it may import; None is all
    public: tuple[str, ...] = ()  # all that their tests may see of the module under test
    # The other modules under test that their tests may import, each with the names that they may see.
    modules: tuple[tuple[str, tuple[str, ...]], ...] = ()


@dataclass(frozen=True)
class Settings:
    """What is the same for every run of a suite: its seed, and the rules for student code."""

    seed: int = 0
    examples: int | None = None  # Hypothesis's default max_examples
    guard: Guard | None = None
    policy: Policy | None = None
    excused: frozenset[str] = frozenset()  # subtests whose failure does not count, as "TEST, row N"
    allow: tuple[str, ...] = ()  # patterns of what mutants may reach, though the unchanged code does not


@dataclass(frozen=True)
class Limits:
    """Seconds are CPU time plus time spent asleep, so a loaded machine changes no verdict."""

    test_seconds: float = 20.0
    suite_seconds: float = 300.0
    memory_mib: int = 4096
    per_test: Mapping[str, float] = field(default_factory=dict)  # replaces test_seconds for these ids
    memory_grows: bool = False  # beyond `memory_mib`, with what the unchanged code needs
    patience: float = 0.0  # a test that is overdue, and not seen to be stuck, goes on for this long in all


class Usage(NamedTuple):
    """What a whole run uses, or may use."""

    memory: int = 0  # bytes
    disk: int = 0
    processes: int = 0


@dataclass(frozen=True)
class Fork:
    """A point in the reference's run of the whole suite, up to which a variant is known to do the same."""

    exclude: frozenset[str]  # what that run leaves out
    prefix: tuple[str, ...] = ()  # the tests that have run, after the import and the collection
    salt: int = 0  # of the draws during those
    imports: tuple[str, ...] = ()  # parts of libraries that its tests would import, which it does first


@dataclass(frozen=True)
class Swap:
    """New code for one function of an imported module."""

    module: str
    line: int  # where the function begins, with its decorators
    code: bytes  # marshalled
    defaults: Mapping[int | str, object]  # those that change, by place in __defaults__ or __kwdefaults__


@dataclass(frozen=True)
class Plan:
    """Which tests to run, and how."""

    select: tuple[str, ...] | None = None  # these ids in this order; None is the suite in its own order
    exclude: frozenset[str] = frozenset()  # ids of tests, files and folders
    stop: bool = True  # at the first failure
    salt: int = 0  # varies the global random generators, but not Hypothesis
    probes: Probing | None = None
    unprobed: bool = False  # not even the cache may add probes
    redraw: bool = False  # if its first test fails on unseeded draws, try whether it passes on others
    trace: bool = False  # note what each test reads and starts
    observe: bool = False  # record what the run depends on, for the cache
    explain: bool = False  # give failures their full reason
    shrink: bool = False  # let Hypothesis shrink a failing example, and report it
    collect_only: bool = False  # name the tests, and run none
    fork: Fork | None = None  # where the run may begin. Its record then says `forked`
    imports: tuple[str, ...] = ()  # for a parent that is only to import these, and then wait
    attachments: bool = False  # keep what the code sends through `child.attachments.attach`
    # In a forked run, each swap in turn gets its tests until one fails. The reference then gets those.
    batch: tuple[tuple[Swap | None, tuple[str, ...]], ...] = ()


@dataclass(frozen=True)
class Job:
    """All that an executor needs for one run. Its record depends on nothing else."""

    environment: Environment
    suite: Suite
    subject: CodeUnderTest
    settings: Settings
    plan: Plan
    limits: Limits
    compiled: Mapping[str, bytes]  # module name to marshalled code
    overlay: Mapping[str, bytes]  # files that replace the suite's for this run
    swap: Swap | None = None  # with a plan that forks, `compiled` is the reference and this is the change
    places: Mapping[str, ProbePlaces] = field(default_factory=dict)  # by module, in a project's survey
    unchanged: bool = False  # it runs no mutant, so what it does outside its workspace is allowed
    control: Job | None = None  # is run first, so that the machine knows what the unchanged code does
    alone: bool = False  # nothing else is to run beside it


@dataclass(frozen=True)
class Outcome:
    """What became of a test, or of a file that could not be collected."""

    # Its place: file, class, function and position among the function's cases, as in "test_a.py::test_b[#2]".
    # pytest's own id may hold a path, a clock or a result of the code under test, so it is only a name.
    id: str
    status: Status
    reason: str = ""
    error: str = ""  # the exception's class
    assertion: bool = False  # a check failed, rather than the code raising or dying
    seconds: float = 0.0
    reach: frozenset[int] = frozenset()
    traits: frozenset[str] = frozenset()  # of Trait
    details: Mapping[str, str] = field(default_factory=dict)
    limit: Limit | None = None  # the one that stopped it
    timed: bool = False  # it missed a deadline of the suite's own, or met a probe, so the fault may be ours
    draws: frozenset[str] = frozenset()  # the states that it left the generators in which the suite seeds
    by_chance: bool = False  # it failed, and then passed on other draws

    @property
    def bad(self) -> bool:
        return self.status not in ("passed", "skipped")


@dataclass
class Record:
    """All that the judge learns from one run."""

    collected: list[str] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    finished: bool = False  # no crash or timeout cut the run short
    unimportable: str | None = None  # why the entry module could not be imported
    violation: str | None = None  # a rule that student code broke, with its line
    import_reach: frozenset[int] = frozenset()
    import_seconds: float = 0.0
    dependencies: list[str] = field(default_factory=list)  # under `observe`: see caching/dependencies.py
    late_imports: list[str] = field(default_factory=list)  # of `shareable` libraries, by a survey's tests
    names: dict[str, str] = field(default_factory=dict)  # pytest's ids, where they differ from ours
    # What the code sent, in order, each with the id of what was running. A crash or timeout loses none.
    attachments: list[tuple[str, str]] = field(default_factory=list)
    secrets: Secrets | None = field(default=None, compare=False)  # which the attachments may hold
    forked: bool = False  # it began at its plan's fork, with the whole suite collected
    swaps: list[int] = field(default_factory=list)  # in a batch, where each variant's outcomes begin
    declined: bool = False  # it could not begin there, and nothing was run
    obstacle: str | None = None  # what the import does that rules out a fork after it
    out_of_space: bool = False  # a failure may be the disk's fault
    refused: tuple[str, ...] = ()  # what it tried outside its workspace, as in "delete /home/a/notes.txt"
    disturbed: bool = False  # a failure may be the fault of another run, or of the supervisor
    unsupervised: bool = False  # only the Python guard held it

    def name(self, test: str) -> str:
        """pytest's id of a test in this run. It may quote what the variant returned."""
        return self.names.get(test, test)

    @property
    def failure(self) -> Outcome | None:
        return next((outcome for outcome in self.outcomes if outcome.bad), None)

    @property
    def capped(self) -> bool:
        """Was it stopped for its memory, its disk or its processes?"""
        return any(outcome.limit not in (None, "time") for outcome in self.outcomes)


class Executor(Protocol):
    """Runs jobs. `run` blocks, may be called from many threads, and raises HarnessError for our failures."""

    slots: int

    def run(self, job: Job) -> Record: ...

    def close(self) -> None: ...


def file_of(test: str) -> str:
    """The file in a test's id."""
    return test.partition("::")[0]


def is_test(place: str) -> bool:
    """Is this the id of a test or a class, and not of a file, a folder or the session?"""
    return "::" in place


@functools.lru_cache(maxsize=2**16)
def enclosing(test: str) -> tuple[str, ...]:
    """An id, and then those of the function, classes, file and folders that hold it, innermost first."""
    return test, *(test[: found.start()] for found in reversed(list(re.finditer(r"/|::|\[#", test))))


def is_within(test: str, ids: Collection[str]) -> bool:
    """Is this id among `ids`, or inside a function, class, file or folder that is?"""
    return bool(ids) and any(place in ids for place in enclosing(test))

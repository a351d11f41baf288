"""Find the mutants that a change puts in doubt: on changed lines, or killed by a changed or deleted test.

No earlier report is needed. The old tests are taken from git and run on today's code.
"""

import ast
import dataclasses
import difflib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from headcheck.engine.compiling import parse
from headcheck.engine.hunt import Hunter
from headcheck.engine.model import Plan, file_of, is_within
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import REFERENCE, Runner
from headcheck.engine.validation import Cause, Drop, Validation, validate
from headcheck.gate.finding.plan import Planned
from headcheck.gate.project.target import Target
from headcheck.support.errors import UsageError
from headcheck.support.files import decode_source
from headcheck.support.git import GitError, git, git_paths, repository_of
from headcheck.support.trees import is_under, matches


@dataclasses.dataclass(frozen=True)
class Lines:
    """The numbers of one file's changed lines."""

    written: set[int] = dataclasses.field(default_factory=set)  # new or altered
    beside_deletion: set[int] = dataclasses.field(default_factory=set)

    def touch(self, lines: range) -> bool:
        """Whether any of these lines is of either kind."""
        return not (self.written.isdisjoint(lines) and self.beside_deletion.isdisjoint(lines))


class Changes:
    """The changes from where HEAD and `ref` parted to the working tree, committed or not."""

    def __init__(self, root: Path, ref: str) -> None:
        try:
            git(root, "rev-parse", "--git-dir")
        except GitError as error:
            outside = "" if repository_of(root) else f", and {root} is not in a repository"
            raise UsageError(f"--since needs git{outside}: {error}") from None
        try:
            base = git(root, "merge-base", "--end-of-options", ref, "HEAD")
        except GitError as error:
            advice = "It needs a commit that it shares with HEAD: in CI, fetch the history (fetch-depth: 0)"
            raise UsageError(f"--since {ref}: {error}. {advice}") from None
        self._root, self.base = root, base.decode().strip()
        self.earlier: dict[str, str | None] = {}  # each changed path, with its path at the base
        diff = "diff", "-z", "--name-status", "--relative", "-M", "--no-ext-diff", self.base, "--"
        fields = iter(git_paths(root, *diff))
        for status in fields:
            old = next(fields)
            self.earlier[next(fields) if status[0] in "RC" else old] = None if status == "A" else old
        self._known = set(git_paths(root, "ls-tree", "-z", "-r", "--name-only", self.base))

    def old(self, path: str) -> bytes | None:
        """The file's content at the base, or None if it is new."""
        earlier = self.earlier.get(path, path)
        return git(self._root, "show", f"{self.base}:./{earlier}") if earlier in self._known else None

    def lines(self, path: str, source: str) -> Lines:
        """What has changed in this file, whose text is now `source`."""
        lines = Lines()
        if path in self.earlier or path not in self._known:
            before = decode_source(self.old(path) or b"").split("\n")
            matcher = difflib.SequenceMatcher(None, before, source.split("\n"), False)
            for kind, _, _, start, end in matcher.get_opcodes():
                if kind == "delete":
                    lines.beside_deletion.update((start, start + 1))
                elif kind != "equal":
                    lines.written.update(range(start + 1, end + 1))
        return lines


def _statements(body: list[ast.stmt], within: str) -> Iterator[tuple[str, str]]:
    """Each statement's syntax, with the id of what changes with it: a test itself, or else its whole file."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            yield f"{within}::{node.name}", ast.dump(node)
        elif isinstance(node, ast.ClassDef) and not any(
            "Test" in ast.unparse(b).replace("TestCase", "") for b in node.bases
        ):
            yield from _statements(node.body, f"{within}::{node.name}")
            yield file_of(within), repr([node.name, *map(ast.dump, node.bases + node.decorator_list)])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield "import", f"{getattr(node, 'module', '')} {ast.dump(alias)}"
        else:
            yield file_of(within), ast.dump(node)


def changed_tests(path: str, old: bytes, new: bytes | None) -> set[str]:
    """Ids of the old tests that may no longer do what they did. New tests and imports weaken none."""
    try:
        before, after = (
            set(_statements(parse(decode_source(data)).body, path)) for data in (old, new or b"")
        )
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {path}
    owners = {owner for owner, _ in before} | {path}
    changed = {path if owner == "import" else owner for owner, _ in before - after}
    return changed | {owner for owner, _ in after - before if owner in owners and owner != "import"}


def _old_suite(target: Target, changes: Changes, validation: Validation) -> tuple[dict[str, bytes], set[str]]:
    """The tree with the tests and their helpers as they were, and the ids of the tests in doubt."""
    files, doubted = dict(target.suite.files), set()
    patterns = target.pytest.test_files
    homes = {str(PurePosixPath(file_of(test)).parent) for test in validation.order} - {"."}
    homes |= set(target.suite.targets) - {"."}
    for path in dict.fromkeys([*changes.earlier, *(path for path in files if path.endswith("conftest.py"))]):
        test = matches(PurePosixPath(path).name, patterns) and is_under(path, target.suite.targets)
        helper = PurePosixPath(path).name == "conftest.py" or is_under(path, homes)
        if path in target.subject.paths.values() or path.startswith("../") or not (test or helper):
            continue
        old, new = changes.old(path), files.get(path)
        if old == new or (old is None and not path.endswith("conftest.py")):
            continue
        files[path] = old or b""
        doubted |= changed_tests(path, old or b"", new) if test else {"."}
    return files, doubted


def _among(test: str, doubted: set[str]) -> bool:
    return "." in doubted or is_within(test, doubted) or test.partition("[")[0] in doubted


def lost_killers(
    target: Target, changes: Changes, runner: Runner, validation: Validation, mutants: Sequence[Planned]
) -> set[str]:
    """Ids of the mutants that a test killed before it was changed or deleted."""
    files, doubted = _old_suite(target, changes, validation)
    if not doubted or not mutants:
        return set()
    targets = target.suite.targets if "." in doubted else tuple(sorted(set(map(file_of, doubted))))
    old = dataclasses.replace(runner, suite=dataclasses.replace(target.suite, files=files, targets=targets))
    then = validate(old, repeats=0)
    # An old test that fails on today's code cannot say what it killed.
    # So all is taken that it, or its successor, reaches.
    broken = {test for test, drop in then.dropped.items() if drop.cause is not Cause.SKIPPED}
    outcomes = old.sweep(REFERENCE, Plan(probes="statements")).outcomes if broken else []
    unsure = (o for o in (*outcomes, *validation.tests.values()) if is_within(o.id, broken))
    reach = frozenset().union(*(o.reach for o in unsure if _among(o.id, doubted)))
    then.dropped |= {
        test: Drop(Cause.UNSELECTED, "unchanged") for test in then.tests if not _among(test, doubted)
    }
    hunter = Hunter(old, then, import_error_kills=True)

    def in_doubt(mutant: Planned) -> bool:
        site = old.probes.site(mutant.mutant)
        return bool(site.probes & reach or hunter.hunt(mutant.mutant, whole=not site.certain).killed_by)

    return {m.id for m in itertools.compress(mutants, thread_map(in_doubt, mutants, old.executor.slots))}

"""Prove drafted tests with pytest itself: each must pass on the original and fail on its mutants."""

import ast
import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headcheck.engine.compiling import parse
from headcheck.engine.model import Plan, Record, Status, is_within
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import REFERENCE, Runner
from headcheck.gate.finding.plan import Planned
from headcheck.gate.reporting.summary import short_form
from headcheck.gate.writing.drafts import Draft, distinct_names, file_source
from headcheck.support.redaction import Secrets

# The engine fixes the hash seed, and plain pytest does not. So a test that may have pinned the order of a
# set of strings also runs in new interpreters with other seeds.
_OTHER_HASH_SEEDS = """
import functools, os, pathlib, subprocess, sys, tempfile
from xml.etree import ElementTree
from headcheck.engine.child.attachments import attach

@functools.cache
def once():
    for seed in "12345":
        report = pathlib.Path(tempfile.mkdtemp(), "report.xml")
        command = [sys.executable, "-m", "pytest", "-oaddopts=", f"--junitxml={{report}}", *{arguments!r}]
        subprocess.run(command, env=os.environ | {{"PYTHONHASHSEED": seed}}, capture_output=True)
        for case in ElementTree.parse(report).iterfind(".//testcase[failure]"):
            attach(case.get("name").partition("[")[0])

def test_hash_seeds():
    once()
"""
# A test that fails once the secrets are others has pinned something that was made from one. And no test
# may change the project's files, which a C library can do unseen by the search.
_STRICTER = """
import codecs, os, pathlib, pytest

@pytest.fixture(autouse=True)
def stricter(monkeypatch):
    def files():
        found = [path for path in pathlib.Path().rglob("*") if "__pycache__" not in path.parts]
        return {{path: path.stat().st_mtime_ns for path in found if path.is_file()}}

    digits, before = str.maketrans("0123456789", "1234567890"), files()
    for name in os.environ.keys() & {names!r}:
        monkeypatch.setenv(name, codecs.encode(os.environ[name], "rot13").translate(digits))
    yield
    assert files() == before
"""
_NO_SELECTION = ("-k", "", "-m", "")  # the project's own would leave out the tests that are added here


@dataclass(frozen=True)
class Test:
    """A draft under its final name, and the mutants that it is meant to kill."""

    draft: Draft
    mutants: tuple[Planned, ...]


def with_files(runner: Runner, files: Mapping[str, str], tests: str) -> Runner:
    """A runner whose tree also has `files`, and whose only tests are those of the file `tests`."""
    added = {path: text.encode() for path, text in files.items()}
    options = (*runner.suite.options, *_NO_SELECTION)
    suite = dataclasses.replace(
        runner.suite, files={**runner.suite.files, **added}, targets=(tests,), start=".", options=options
    )
    return dataclasses.replace(runner, suite=suite)


def named_tests(drafts: Mapping[str, Draft], mutants: Sequence[Planned]) -> list[Test]:
    """One test for each distinct draft, with a name of its own. `drafts` is by mutant id.

    The drafts that each check one default of the same object become one.
    """
    merged: dict[tuple[str, ...], Test] = {}
    for mutant in (mutant for mutant in mutants if mutant.id in drafts):
        draft = drafts[mutant.id]
        owner, is_default, _ = draft.name.partition("_default_")
        key = (owner, *draft.lines[:-1]) if is_default else tuple(draft.lines)
        known = merged.get(key, Test(draft, ()))
        if draft.lines[-1] not in known.draft.lines:
            lines, imports = [*known.draft.lines, draft.lines[-1]], [*known.draft.imports, *draft.imports]
            draft = dataclasses.replace(draft, name=f"{owner}_defaults", lines=lines, imports=imports)
            known = Test(draft, known.mutants)
        merged[key] = Test(known.draft, (*known.mutants, mutant))
    names = distinct_names([test.draft for test in merged.values()])
    return [Test(dataclasses.replace(test.draft, name=next(names)), test.mutants) for test in merged.values()]


def source_of(module: str, tests: Sequence[Test]) -> str:
    """The file of these tests, with a comment on each mutant that a test kills."""
    about = [[f"{mutant.id}: {short_form(mutant.entry())}" for mutant in test.mutants] for test in tests]
    return file_source(module, [(test.draft, lines) for test, lines in zip(tests, about, strict=True)])


def _uses_sets(source: str) -> bool:
    return any(
        isinstance(node, ast.Set | ast.SetComp) or getattr(node, "id", None) in ("set", "frozenset", "hash")
        for node in ast.walk(parse(source))
    )


def _order_dependent(runner: Runner, module: str, path: str, tests: Sequence[Test]) -> set[str]:
    """The names of the tests that fail under another hash seed."""
    texts = [test.draft.name for test in tests if re.search("['\"]", "".join(test.draft.lines))]
    if not (texts and _uses_sets(runner.subject.modules[module])):
        return set()
    arguments = [*runner.suite.options, *_NO_SELECTION, *(f"{path}::{name}" for name in texts)]
    driver = path.removesuffix(".py") + "_hash_seeds.py"
    files = {path: source_of(module, tests), driver: _OTHER_HASH_SEEDS.format(arguments=arguments)}
    limits = dataclasses.replace(runner.limits, test_seconds=runner.limits.suite_seconds)
    record = with_files(runner, files, driver).run(REFERENCE, Plan(attachments=True), limits)
    return {name for _, name in record.attachments}


def _statuses(record: Record, place: str) -> set[Status]:
    """Of the cases of a test that ran. It has several if an autouse fixture has parameters."""
    return {outcome.status for outcome in record.outcomes if is_within(outcome.id, {place})} - {"skipped"}


def _passing_together(
    runner: Runner, module: str, path: str, tests: Sequence[Test], footer: str = ""
) -> list[Test]:
    """The tests whose file, as it will be saved or with a `footer`, passes on the original."""
    for _ in range(3):
        if not tests:
            break
        together = with_files(runner, {path: source_of(module, tests) + footer}, path)
        record = together.run(REFERENCE, Plan(stop=False))
        kept = [test for test in tests if _statuses(record, f"{path}::{test.draft.name}") == {"passed"}]
        if len(kept) == len(tests):
            return kept
        tests = kept
    return []


def prove(runner: Runner, module: str, path: str, tests: Sequence[Test], secrets: Secrets) -> list[Test]:
    """The tests that hold, each with only the mutants that it was seen to kill.

    A test runs alone on the original and on each mutant, with the file at `path` in the project's copy.
    """
    trial = with_files(runner, {path: source_of(module, tests)}, path)
    places = frozenset(f"{path}::{test.draft.name}" for test in tests)

    def run_alone(pair: tuple[Test, Planned | None]) -> set[Status]:
        test, mutant = pair
        place = f"{path}::{test.draft.name}"
        variant = trial.variant(mutant.mutant) if mutant else REFERENCE
        record = trial.run(variant, Plan(exclude=places - {place}, salt=1))
        return set() if record.refused else _statuses(record, place)  # a refusal proves nothing

    pairs = [(test, mutant) for test in tests for mutant in (None, *test.mutants)]
    statuses = iter(thread_map(run_alone, pairs, runner.executor.slots))
    proven = []
    for test in tests:
        passes = next(statuses) == {"passed"}
        killed = tuple(mutant for mutant in test.mutants if "failed" in next(statuses))
        if passes and killed:
            proven.append(Test(test.draft, killed))
    fragile = _order_dependent(runner, module, path, proven)
    proven = [test for test in proven if test.draft.name not in fragile]
    stricter = _STRICTER.format(names=sorted({name for name, _ in secrets.values}))
    proven = _passing_together(runner, module, path, proven, stricter)
    return _passing_together(runner, module, path, proven)

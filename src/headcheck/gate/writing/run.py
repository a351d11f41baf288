"""The judge's side of `--write-tests`: capture the tests' calls, search, prove, and save the files."""

import dataclasses
import fnmatch
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from headcheck import sandbox
from headcheck.engine.model import Edit, Limits, Mutant, Plan, Record
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import REFERENCE, Runner
from headcheck.engine.validation import Validation
from headcheck.gate.explaining.explain import recording_limits
from headcheck.gate.finding.plan import Planned
from headcheck.gate.project.target import Target
from headcheck.gate.reporting.report import Written
from headcheck.gate.writing import proof
from headcheck.gate.writing.drafts import Draft
from headcheck.gate.writing.secrets import with_decoys, without_secrets
from headcheck.gate.writing.tasks import SearchTask, task_for
from headcheck.support.errors import UsageError
from headcheck.support.files import check_writable, write_atomic
from headcheck.support.notes import note
from headcheck.support.progress import Progress

BATCH = 40  # survivors to a process, or more where one function has more
SECONDS_EACH = 30  # after which the engine ends a search that cannot be interrupted from within
_CAPTURE = '\n__import__("headcheck.gate.writing.capture", fromlist=["_"]).start(globals(), {tests!r})\n'
_DRIVER = """
import functools
from headcheck.gate.writing.search import serve

once = functools.cache(serve)  # an autouse fixture may give the test several cases

def test_search():
    once("headcheck-tasks.json")
"""


def _search_policy(memory_mib: int, allow_uncontained: bool) -> sandbox.Policy | None:
    """Every protection that works here. One that is missing is an error, unless the user allows it."""
    protections = sandbox.available()
    if missing := [protection for protection in protections if not protection.on]:
        names = ", ".join(protection.name for protection in missing)
        if not allow_uncontained:
            raise UsageError(
                f"--write-tests runs your code on new inputs, and these protections are missing: {names} "
                f"({missing[0].detail}). {sandbox.cure(missing)} Or add --allow-uncontained"
            )
        note(f"The search for tests runs without these protections: {names}")
    working = frozenset(protection.name for protection in protections if protection.on)
    return sandbox.Policy(memory_mib=memory_mib, protections=working) if working else None


def _contained(runner: Runner, policy: sandbox.Policy | None) -> Runner:
    """A runner like this one, whose runs enter the sandbox."""
    preload, suite = runner.environment.preload, runner.suite
    if policy:  # the copy has links to what is large
        readable = (*suite.read_in_place, *filter(None, [suite.repository]))
        policy = dataclasses.replace(policy, readable=readable)
    if "torch" in preload:  # `assert_close` imports it on first use, which takes a second
        preload += ("torch.distributed.tensor",)
    policies = (policy,) if policy else ()
    environment = dataclasses.replace(runner.environment, preload=preload, policies=policies)
    settings = dataclasses.replace(runner.settings, policy=policy)
    return dataclasses.replace(runner, environment=environment, settings=settings)


def _batches(tasks: Sequence[SearchTask]) -> list[list[SearchTask]]:
    """A function's survivors stay together, since they can share tests. The split ignores `--jobs`."""
    batches: list[list[SearchTask]] = []
    for _, group in itertools.groupby(tasks, lambda task: task["function"]):
        if not batches or len(batches[-1]) >= BATCH:
            batches.append([])
        batches[-1] += group
    return batches


class Writer:
    """Writes tests for a project's survivors into `folder`. Making one checks that it can."""

    def __init__(self, target: Target, folder: Path, allow_uncontained: bool, progress: Progress) -> None:
        if not target.environment.native:
            raise UsageError(
                "--write-tests is for a project of your own: give --source. "
                "It writes no tests for an assignment, where that is the student's work"
            )
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder}: --write-tests needs a folder, and this is a file")
        check_writable(folder / "test.py")
        self._target, self._folder, self._progress = target, folder, progress
        self._policy = _search_policy(target.limits.memory_mib, allow_uncontained)
        self._patterns = target.pytest.test_files
        root, place = target.root.resolve(), folder.resolve()
        # Where the tests stand in the project's copy, so that they meet the conftest files that they will.
        self._home = PurePosixPath(place.relative_to(root).as_posix() if place.is_relative_to(root) else ".")

    def _free_name(self, module: str) -> str:
        """A file name that pytest collects, and that neither the folder nor any test of the project has."""
        pattern = next((p for p in self._patterns if re.fullmatch(r"\w*\*\w*\.py", p)), "test_*.py")
        stem = re.sub(r"\W", "_", module.partition(".")[2] or module).strip("_") + "_survivors"
        taken = {PurePosixPath(path).name for path in self._target.suite.files}
        names = (pattern.replace("*", stem if n == 1 else f"{stem}_{n}") for n in itertools.count(1))
        return next(name for name in names if name not in taken and not os.path.lexists(self._folder / name))

    def _test_code(self) -> list[str]:
        """The files of tests and of their helpers."""

        def is_test_code(path: PurePosixPath) -> bool:
            named = any(fnmatch.fnmatch(path.name, pattern) for pattern in [*self._patterns, "conftest.py"])
            return named or not {"test", "tests"}.isdisjoint(path.parts)

        code = [path for path in self._target.suite.files if path.endswith(".py")]
        product = set(self._target.subject.paths.values())
        return [path for path in code if path not in product and is_test_code(PurePosixPath(path))]

    def _capture(
        self, runner: Runner, validation: Validation, module: str, tasks: Sequence[SearchTask]
    ) -> Record:
        """A run whose attachments are the calls that the tests make to the survivors' functions."""
        source = runner.subject.modules[module]
        # An edit that changes nothing has the probes of its whole function.
        edits = [Edit(task["edit"][0], task["edit"][0], "") for task in tasks]
        probes = {probe for edit in edits for probe in runner.probes.site(Mutant("", module, (edit,))).probes}
        # A function that no test calls may yet be given the arguments of others.
        reached = frozenset().union(*(outcome.reach for outcome in validation.tests.values()))
        everywhere = not all(task["function"] for task in tasks) or not probes <= reached
        everywhere |= not probes.isdisjoint(validation.import_reach)
        tests = tuple(t for t in validation.valid if everywhere or validation.tests[t].reach & probes)
        if not tests:
            return Record()
        limits = recording_limits(runner, validation)
        variant = {module: source + _CAPTURE.format(tests=self._test_code())}
        return runner.run(variant, Plan(select=tests, stop=False, attachments=True), limits)

    def _search(
        self, runner: Runner, module: str, tasks: Sequence[SearchTask], captured: list[str]
    ) -> dict[str, Any]:
        """By id, the fields of a draft or the reason for none. A task on which the search died is missing."""
        driver = str(self._home / "test_headcheck_search.py")
        answers: dict[str, Any] = {}

        def search(batch: list[SearchTask]) -> None:
            while batch:  # a process that dies costs the task that it was on
                given = json.dumps([module, runner.subject.modules[module], captured, batch])
                searcher = proof.with_files(runner, {driver: _DRIVER, "headcheck-tasks.json": given}, driver)
                seconds = runner.limits.test_seconds + SECONDS_EACH * len(batch)
                limits = Limits(seconds, 2 * seconds, runner.limits.memory_mib)
                record = searcher.run(REFERENCE, Plan(attachments=True), limits)
                answers.update(json.loads(text) for _, text in record.attachments)
                for _ in batch[: len(record.attachments) + 1]:
                    self._progress.step()
                batch = batch[len(record.attachments) + 1 :]

        thread_map(search, _batches(tasks), runner.executor.slots)
        return answers

    def _save(self, module: str, source: str) -> Path:
        """Save under a new name. The name is claimed first, so that nothing can be overwritten."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / self._free_name(module)
            path.touch(exist_ok=False)
        except OSError as error:
            raise UsageError(f"{self._folder}: cannot be written: {error.strerror}") from None
        write_atomic(path, source)
        return path

    def _write_module(
        self, runner: Runner, validation: Validation, module: str, mutants: Sequence[Planned]
    ) -> dict[str, Written]:
        tasks = list(map(task_for, mutants))
        self._progress.stage(f"Searching for tests of {module}", len(tasks))
        written: dict[str, Written] = {
            mutant.id: {"test": None, "style": None, "reason": "no-call"} for mutant in mutants
        }
        record = self._capture(runner, validation, module, tasks)
        searcher = runner = _contained(runner, self._policy)
        if record.secrets and (decoys := record.secrets.decoys()):
            searcher = with_decoys(runner, decoys)  # contained, so that no service sees a wrong password
            record = self._capture(searcher, validation, module, tasks)
        if not (record.attachments and record.secrets):
            return written
        captured = [text for _, text in record.attachments]
        answers = self._search(searcher, module, tasks, captured)
        drafts: dict[str, Draft] = {}
        for mutant, entry in written.items():
            if not isinstance(answer := answers.get(mutant, "unfinished"), dict):
                entry["reason"] = answer
            elif draft := without_secrets(Draft(**answer), record.secrets):
                drafts[mutant], entry["reason"] = draft, "not-proven"
            else:
                entry["reason"] = "secret"
        if not drafts:
            return written
        self._progress.stage(f"Proving the tests of {module}")
        place = str(self._home / self._free_name(module))
        if tests := proof.prove(runner, module, place, proof.named_tests(drafts, mutants), record.secrets):
            path = self._save(module, proof.source_of(module, tests))
            for test in tests:
                name = f"{path.as_posix()}::{test.draft.name}"
                for killed in test.mutants:
                    written[killed.id] = {"test": name, "style": test.draft.style, "reason": None}
        return written

    def write(
        self, runner: Runner, validation: Validation, survivors: Sequence[Planned]
    ) -> dict[str, Written]:
        """Write a file for each module. Returns, by id, each survivor's test or why it has none."""
        written: dict[str, Written] = {}
        for module in dict.fromkeys(mutant.module for mutant in survivors):
            mutants = [mutant for mutant in survivors if mutant.module == module]
            written |= self._write_module(runner, validation, module, mutants)
        return written

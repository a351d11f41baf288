"""Run files of our own making in a project's private copy, inside the sandbox that `grade` uses."""

import dataclasses
from collections.abc import Mapping

from headcheck import sandbox
from headcheck.engine.runner import Runner
from headcheck.support.errors import UsageError
from headcheck.support.notes import note


def search_policy(memory_mib: int, allow_uncontained: bool) -> sandbox.Policy | None:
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


def contained(runner: Runner, policy: sandbox.Policy | None) -> Runner:
    """A runner like this one, whose runs enter the sandbox."""
    preload = runner.environment.preload
    if "torch" in preload:  # `assert_close` imports it on first use, which takes a second
        preload += ("torch.distributed.tensor",)
    return Runner(
        runner.executor,
        dataclasses.replace(runner.environment, preload=preload, policies=(policy,) if policy else ()),
        runner.suite,
        runner.subject,
        dataclasses.replace(runner.settings, policy=policy),
        runner.limits,
    )


def with_files(runner: Runner, files: Mapping[str, str], tests: str) -> Runner:
    """A runner whose tree also has `files`, and whose only tests are those of the file `tests`."""
    added = {path: text.encode() for path, text in files.items()}
    suite = dataclasses.replace(runner.suite, files={**runner.suite.files, **added}, targets=(tests,))
    return dataclasses.replace(runner, suite=suite)

"""A function's checks as pytest items."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from headcheck.auditing.check import Finding, Result, checks_of, run_check
from headcheck.auditing.checks.function_oracle import Recording, record
from headcheck.auditing.options import AuditOptions, Waiver
from headcheck.auditing.subjects.functions import Function, read_line
from headcheck.auditing.subjects.signatures import Pooling, line_of
from headcheck.auditing.subjects.targets import opened
from headcheck.support.errors import UsageError
from headcheck.support.pytest_settings import GRADED


class CheckFailed(AssertionError):
    """A finding. A course's feedback shows its `counterexample`, `expected` and `actual`."""

    def __init__(self, subject: Function, finding: Finding) -> None:
        found, fault = finding.comparison, finding.fault
        self.counterexample = subject.to_paste(found)
        self.actual, self.expected = f"raised {found.raised}", "a result"
        if found.got is not None:
            self.actual, self.expected = (", ".join(f"{v:.6g}" for v in some) for some in found.near_error())
        lines = [f"{fault.name}: {finding.message}", "", self.counterexample, ""]
        lines += [f"got: {self.actual}", f"expected: {self.expected}"]
        super().__init__("\n".join([*lines, f"likely cause: {fault.cause}", f"usual fix: {fault.fix}"]))


@contextlib.contextmanager
def _subject(options: AuditOptions) -> Iterator[Function]:
    """The opened function. One that cannot be called as the line says fails its test."""
    __tracebackhide__ = True
    try:
        with opened(options) as subject:
            assert isinstance(subject, Function)
            yield subject
    except UsageError as error:
        if isinstance(error.__cause__, NotImplementedError):  # a stub
            raise error.__cause__ from None
        raise AssertionError(error) from error.__cause__


def _judge(subject: Function, results: dict[str, Result], check: str, waivers: list[Waiver]) -> str | None:
    """Raise if a check failed. If it did not pass either, give the reason."""
    __tracebackhide__ = True
    result, reasons, required = results[check], [], subject.options.require
    # What could not be checked because of another fault has not passed, and a grader must not count it.
    for name in results if result.skipped and result.applies else [check]:
        for finding in results[name].findings:
            own = (w for w in waivers if w.is_for(subject.name) and w.covers(name, finding.fault.name))
            if waiver := next(own, None):
                reasons.append(f"{finding.fault.name} is waived: {waiver.reason}")
            elif finding.fails or name in required:
                raise CheckFailed(subject, finding)
            elif not finding.usual:
                with warnings.catch_warnings(action="always"):
                    warnings.warn(f"{finding.fault.name}: {finding.message}", stacklevel=1)
    if result.skipped and check in required:
        raise AssertionError(f"required, but skipped: {result.skipped}")
    return result.skipped or next(iter(reasons), None)


def _one_for_each(options: AuditOptions, checks: list[str], waivers: list[Waiver]) -> Callable[..., None]:
    """A test that is parametrised by check. No item leans on another, so each may run alone."""

    @pytest.mark.parametrize("check", checks)
    def test(check: str) -> None:
        __tracebackhide__ = True
        results: dict[str, Result] = {}
        with _subject(options) as subject:
            run_check(subject, check, results, options.seed)
        if reason := _judge(subject, results, check, waivers):
            pytest.skip(reason)

    return test


def _one_for_all(
    options: AuditOptions, checks: list[str], waivers: list[Waiver], recorded: bool
) -> Callable[..., None]:
    """One test of all the checks. If each earned points, a function that returns zeros would get most."""
    plain = dataclasses.replace(options, oracle=None) if recorded else options

    def test(request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        results: dict[str, Result] = {}
        if recorded and request.config.getoption("headcheck_record", False):
            with _subject(plain) as subject:
                recording = record(subject)
            recording.write(request.path.parent / options.oracle)
        with _subject(plain) as subject:
            if recorded:
                subject.oracle = Recording.read(request.path.parent / options.oracle)
            for check in checks:
                run_check(subject, check, results, options.seed)
        for check in checks:
            _judge(subject, results, check, waivers)
        if options.oracle is not None and "oracle" in checks and (reason := results["oracle"].skipped):
            raise AssertionError(f"it could not be compared with the reference: {reason}")

    return test


def items(options: AuditOptions, waivers: list[Waiver]) -> Callable[..., None]:
    """The test function of an audit."""
    if not options.pooling:
        name = getattr(options.model, "__name__", "the module")
        options.shapes = line_of(name, options.model, options.shapes)
        read_line(options.shapes)
    declared = checks_of(Pooling if options.shapes is None else Function, options.model)
    checks = [name for name, one in declared.items() if one.first or options.wants(name)]
    if isinstance(options.oracle, str | Path) and Path(options.oracle).suffix == ".safetensors":
        return _one_for_all(options, [*checks, "oracle"], waivers, recorded=True)
    if GRADED in os.environ:
        return _one_for_all(options, checks, waivers, recorded=False)
    return _one_for_each(options, checks, waivers)

"""A function's checks as pytest items."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path

import pytest

from headcheck.auditing.check import Finding, Result, checks_of, run_check
from headcheck.auditing.checks.function_oracle import Recording, record
from headcheck.auditing.options import AuditOptions, Waiver
from headcheck.auditing.subjects.functions import Function, read_line
from headcheck.auditing.subjects.signatures import Pooling, line_of
from headcheck.auditing.subjects.targets import opened
from headcheck.support.errors import UsageError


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


def _run(
    options: AuditOptions, name: str, reference: Path, records: bool
) -> tuple[Function, dict[str, Result]]:
    is_reference = isinstance(options.oracle, str) and options.oracle == "reference"
    results: dict[str, Result] = {}
    answers = None
    with opened(dataclasses.replace(options, oracle=None if is_reference else options.oracle)) as subject:
        assert isinstance(subject, Function)
        if is_reference and name == "oracle":
            subject.oracle = answers = record(subject) if records else Recording.read(reference)
        run_check(subject, name, results, options.seed)
    if answers and records:
        answers.write(reference)
    return subject, results


def items(options: AuditOptions, waivers: list[Waiver]) -> Callable[..., None]:
    """A test that is parametrised by check. No item leans on another, so each may run alone."""
    if not options.pooling:
        options.shapes = line_of(
            getattr(options.model, "__name__", "the module"), options.model, options.shapes
        )
        read_line(options.shapes)
    checks = checks_of(Pooling if options.shapes is None else Function, options.model)

    @pytest.mark.parametrize(
        "check", [name for name, one in checks.items() if one.first or options.wants(name)]
    )
    def test(check: str, request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        reference = request.path.with_suffix(f".{request.node.originalname}.safetensors")
        try:
            subject, results = _run(
                options, check, reference, request.config.getoption("headcheck_record", False)
            )
        except UsageError as error:
            if isinstance(error.__cause__, NotImplementedError):  # a stub
                raise error.__cause__ from None
            raise AssertionError(error) from error.__cause__
        result, reasons = results[check], []
        # What could not be checked because of another fault has not passed, and a grader must not count it.
        for name in results if result.skipped and result.applies else [check]:
            for finding in results[name].findings:
                own = (w for w in waivers if w.is_for(subject.name) and w.covers(name, finding.fault.name))
                if waiver := next(own, None):
                    reasons.append(f"{finding.fault.name} is waived: {waiver.reason}")
                elif finding.fails or name in options.require:
                    raise CheckFailed(subject, finding)
                elif not finding.usual:
                    with warnings.catch_warnings(action="always"):
                        warnings.warn(f"{finding.fault.name}: {finding.message}", stacklevel=1)
        if result.skipped and check in options.require:
            raise AssertionError(f"required, but skipped: {result.skipped}")
        if result.skipped or reasons:
            pytest.skip(result.skipped or reasons[0])

    return test

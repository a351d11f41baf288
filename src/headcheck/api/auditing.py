"""Audit a real model, a function or a training run for known faults."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from headcheck.auditing.catalog import check_names
from headcheck.auditing.options import AuditOptions, all_waivers
from headcheck.support.decoding import using_encoding

if TYPE_CHECKING:
    from headcheck.auditing.presenting import AuditReport

__all__ = ["AuditOptions", "audit", "check_names", "tests"]

P = ParamSpec("P")
R = TypeVar("R")


def _taking(options: Callable[P, AuditOptions]) -> Callable[[Callable[[AuditOptions], R]], Callable[P, R]]:
    """Give a function of `AuditOptions` their signature, and their help in its docstring."""

    def decorate(function: Callable[[AuditOptions], R]) -> Callable[P, R]:
        def audit(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(options(*args, **kwargs))

        helps = [f"\n    {one.name}: {one.metadata['help']}" for one in dataclasses.fields(AuditOptions)]
        audit.__doc__, audit.__qualname__ = f"{inspect.getdoc(function)}\n\nArgs:{''.join(helps)}", "audit"
        signature = inspect.signature(options).replace(return_annotation="AuditReport")
        audit.__annotations__ = {one.name: one.type for one in dataclasses.fields(AuditOptions)}
        audit.__annotations__["return"], vars(audit)["__signature__"] = "AuditReport", signature
        return audit

    return decorate


@_taking(AuditOptions)
def audit(options: AuditOptions) -> "AuditReport":
    """Look for known faults in a model or a training run, and leave it exactly as it was.

    The report is true if the audit passed, so `assert audit(model, tokenizer)` is a test. The model, the
    tokenizer, the loss and the data may be objects in memory. A run is a script's path, a Trainer, a
    dict of a loop's parts, or a function that builds one of those two. `UsageError` means that the model
    cannot be loaded or called, or that it is in doubt how to call it.
    """
    with using_encoding(options.encoding):
        waivers = all_waivers(options)  # refuse what can be before torch is imported
        if options.in_workspace:
            from headcheck.auditing.isolation import audit_in_workspace

            report = audit_in_workspace(options, waivers)
        else:
            from headcheck.auditing.report import run_audit

            report = run_audit(options, waivers)
    if options.scripts:
        report.write_scripts(options.scripts)
    return report


def tests(function: Any, shapes: str | None = None, **options: Any) -> Callable[..., None]:
    """The audit of a function or a module as pytest items, one for each check: `test_f = tests(f, shapes)`.

    The options are those of `audit`. An oracle such as "attend.safetensors" is a file beside the test's, with
    what the reference gave under `pytest --headcheck-record`. Then, and in an assignment, they are one item.
    """
    from headcheck.auditing.items import items

    asked = AuditOptions(function, shapes=shapes, **options)
    return items(asked, all_waivers(asked))


vars(tests)["__test__"] = False  # `from headcheck import tests` imports no test

"""Describe an exception in one line that says what went wrong, and where in the user's files."""

import doctest
import errno
import os
import re
import shutil
import subprocess
import tempfile
import traceback
import unittest
from pathlib import Path

import hypothesis.errors
import pytest

from headcheck.engine.child.pytest_internals import first_doctest_failure
from headcheck.engine.model import FLAGS
from headcheck.sandbox import refusals

NEARLY_FULL = 16 * 2**20
MAX_REASON, MAX_DETAIL, MAX_CHAIN = 400, 20_000, 20
_DEADLINES = (hypothesis.errors.DeadlineExceeded, TimeoutError, subprocess.TimeoutExpired)
# Addresses differ from run to run, and pytest's own options mean nothing here.
_NOISE = re.compile(r" at 0x[0-9a-f]+|Use -v.*|,? use '-vv' to show.*|^ *\+ +(where|and) .*", re.MULTILINE)
_DETAILS = ("counterexample", "expected", "actual")
# Where `pytest.raises` (in pytest 9, and in 8) and `assertRaises` complain that nothing was raised.
_EXPECTING = {
    ("_pytest.raises", "__exit__"),
    ("_pytest.python_api", "__exit__"),
    ("unittest.case", "_raiseFailure"),
}


def innermost(error: BaseException) -> BaseException:
    """Look through the wrappers of pytest, doctest and Hypothesis."""
    while True:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif (first := first_doctest_failure(error)) is not None:
            error = first
        elif isinstance(error, doctest.UnexpectedException):
            error = error.exc_info[1]
        elif type(error).__name__ in ("CollectError", "ConftestImportFailure") and error.__cause__:
            error = error.__cause__
        else:
            return error


def may_be_a_full_disk(error: BaseException, root: Path) -> bool:
    """Does the error, or one behind it, say that the disk is full, or could it mean that on this disk?

    A library in C reports a failed write as it likes. The judge also looks at the disk before it agrees.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        link = link.__cause__ or link.__context__
    if any(isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT) for link in chain):
        return True
    from_a_library = type(error).__module__.partition(".")[0] not in ("builtins", "_pytest", "doctest")
    vague = (
        from_a_library
        or type(error) is RuntimeError
        or isinstance(error, OSError | subprocess.SubprocessError)
    )
    try:
        return vague and shutil.disk_usage(root).free < NEARLY_FULL
    except OSError:
        return False


def may_be_ours(error: BaseException) -> bool:
    """Did the test miss a deadline, or trip over a probe? It is then run again, alone and without probes."""
    chain = [error]
    for link in chain:
        behind = (link.__cause__, link.__context__, *getattr(link, "exceptions", ()))
        chain += [each for each in behind if isinstance(each, BaseException) and len(chain) < MAX_CHAIN]
    frames = (frame for link in chain for frame, _ in traceback.walk_tb(link.__traceback__))
    if any(
        frame.f_globals.get("__name__") == "pytest_timeout" and frame.f_code.co_name == "timeout_sigalrm"
        for frame in frames
    ):
        return True
    return any(isinstance(link, _DEADLINES) or FLAGS in _text(link, MAX_DETAIL) for link in chain)


def is_assertion(error: BaseException) -> bool:
    """Did a check fail? A check that only wraps another exception reports a crash."""
    checks = (
        AssertionError,
        pytest.fail.Exception,
        unittest.TestCase.failureException,
        doctest.DocTestFailure,
    )
    is_check = isinstance(error, checks) or type(error).__name__ == "GradcheckError"  # a RuntimeError
    return is_check and (error.__cause__ is None or isinstance(error.__cause__, checks))


def _text(value: object, limit: int) -> str:
    try:
        text = str(value)
    except Exception:
        text = "(a message that cannot be printed)"
    return text if len(text) <= limit else text[: limit - 1] + "…"


def place(filename: str, line: int | None, root: Path) -> str | None:
    """A line as "path:number" from `root`, or None if the file is elsewhere."""
    path = Path(filename)
    return f"{path.relative_to(root).as_posix()}:{line}" if path.is_relative_to(root) else None


class Area:
    """The files of one side of a run: these `parts` of a folder, or else all of it."""

    def __init__(self, root: Path, parts: tuple[str, ...] = ()) -> None:
        self.root = root
        self._prefixes = tuple(f"{root / part}{os.sep}" for part in parts or (".",))
        self._start = len(f"{root}{os.sep}")

    def place(self, filename: str, line: int | None = 0) -> str | None:
        """As `place`, or None if the file is not here. This uses no built-in, as any may be banned."""
        path = os.path.normpath(filename)
        if not (path + os.sep).startswith(self._prefixes):
            return None
        return f"{path[self._start :].replace(os.sep, '/')}:{line}"


def reason(error: BaseException, root: Path) -> str:
    """One bounded line: the exception's class, its message, and its innermost place under `root`."""
    places = [place(f.f_code.co_filename, line, root) for f, line in traceback.walk_tb(error.__traceback__)]
    message = _text(error, 4 * MAX_REASON)
    if isinstance(error, doctest.DocTestFailure):
        message = f"{error.example.source.strip()} gave {error.got.strip()}, not {error.example.want.strip()}"
    if isinstance(error, SyntaxError) and (where := place(error.filename or "", error.lineno, root)):
        places, message = [where], error.msg
    message = _NOISE.sub("", message.replace(f"{root}{os.sep}", ""))
    message = _text("; ".join(filter(None, map(str.strip, message.splitlines()))), MAX_REASON)
    where = next(filter(None, reversed(places)), None)
    said = type(error).__name__ + (f": {message}" if message else "") + (f" ({where})" if where else "")
    return "; ".join(filter(None, [said, refusals.explain(error)]))


def _is_missing_refusal(error: BaseException) -> bool:
    """Did the test expect an exception that did not come? A property says so with `expects_refusal`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
    return bool(getattr(error, "expects_refusal", False) or callers & _EXPECTING)


def details(error: BaseException, solution: Area) -> dict[str, str]:
    """What a property attached to its failure, or else Hypothesis's account of the example.

    If no check failed but something was raised, `raised` describes that, and `line` is the innermost line
    of the implementation that it came through. `refusal` is set if the test expected an exception, and
    `obstacle` if an import failed, a file was absent or containment refused something.
    """
    found = {name: _text(value, MAX_DETAIL) for name in _DETAILS if (value := getattr(error, name, None))}
    cause = error.__cause__ if isinstance(error, AssertionError) and error.__cause__ else error
    frames = traceback.walk_tb(cause.__traceback__)
    lines = list(filter(None, (solution.place(frame.f_code.co_filename, line) for frame, line in frames)))
    if lines or not is_assertion(cause):
        message = _NOISE.sub("", _text(cause, MAX_REASON)).replace(f"{solution.root}{os.sep}", "")
        message = re.sub(rf"{re.escape(tempfile.gettempdir())}[/\\][^/\\'\"]*", "tmp", message)
        found["raised"] = ": ".join(filter(None, [type(cause).__name__, " ".join(message.split())]))
    if lines:
        found["line"] = lines[-1]
        if "actual" in found:
            found["actual"] += f" ({lines[-1]})"
    if refusals.explain(cause):
        found["obstacle"] = "refused"
    elif isinstance(cause, ImportError | FileNotFoundError):
        found["obstacle"] = "import" if isinstance(cause, ImportError) else "file"
    if _is_missing_refusal(error):
        found["refusal"] = "expected"
    if "counterexample" not in found and (notes := getattr(error, "__notes__", None)):
        found["counterexample"] = _text("\n".join(map(str, notes)), MAX_DETAIL)
    return found


def passes_through(error: BaseException, area: Area) -> bool:
    """Does the traceback go through a file of this area?"""
    frames = traceback.walk_tb(error.__traceback__)
    return any(area.place(frame.f_code.co_filename, line) for frame, line in frames)

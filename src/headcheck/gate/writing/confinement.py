"""Keep one trial short, quiet and repeatable, and refuse side effects that no written test should have.

The sandbox protects the machine during the search. But a written test will later run in the user's
checkout, so a call that changes files outside the temporary folder, or starts a program, gets no test.
"""

import contextlib
import importlib
import io
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

WALL_FACTOR = 10  # a trial may sleep, or wait for a core, for this many times its CPU limit
_CLOCKS = {  # by module; the methods of `datetime` have none
    "time": ("time", "time_ns", "localtime", "gmtime", "ctime"),
    None: ("now", "utcnow", "today"),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PATHS_CHANGED = {  # how many of an event's arguments are such paths
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "shutil.rmtree"), 1),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 2),
}
_REACHES_OUT = (
    *("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn", "os.kill", "os.chdir"),
    *("socket.connect", "socket.bind", "socket.sendto"),
)


class Refused(BaseException):
    """The trial ran out of time or had a side effect. `except Exception` in the user's code lets it by."""


@dataclass
class SideEffects:
    """What a trial did besides computing its result."""

    namespace: dict[str, Any] = field(default_factory=dict)  # its variables, and stand-ins for fixtures
    printed: io.StringIO = field(default_factory=io.StringIO)
    warned: list[warnings.WarningMessage] = field(default_factory=list)
    refused: bool = False
    seconds: float = 0.0  # its limit


_current: list[SideEffects] = []


def _refuse() -> None:
    _current[-1].refused = True
    raise Refused


def _on_timer(signal_number: int, frame: FrameType | None) -> None:
    """An import is let finish, with the clock set back: cut short, it would spoil every later trial."""
    if _current:
        if not any("importlib" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)):
            _refuse()
        _set_timers(_current[-1].seconds)


def _is_harmless(path: object) -> bool:
    if isinstance(path, int):
        return True
    name = os.path.abspath(os.fsdecode(path))  # type: ignore[arg-type]  # noqa: PTH100
    return name.startswith(tempfile.gettempdir()) or "__pycache__" in name or name == os.devnull


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _current:
        return
    if event == "open":
        paths = arguments[:1] if arguments[2] & _WRITING else ()
    elif event in ("os.remove", "os.rmdir") and arguments[1] != -1:  # within an rmtree that was let by
        return
    else:
        paths = arguments[: _PATHS_CHANGED.get(event, 0)]
    if event in _REACHES_OUT or not all(map(_is_harmless, paths)):
        _refuse()


def install() -> None:
    """Call once, in the main thread of the search."""
    if "numpy" in sys.modules:  # tests compare with this, and NumPy 1.26 starts a program as it imports it
        importlib.import_module("numpy.testing")
    sys.addaudithook(_audit)
    if hasattr(signal, "setitimer"):  # elsewhere only the engine's limit ends a trial
        signal.signal(signal.SIGALRM, _on_timer)
        signal.signal(signal.SIGPROF, _on_timer)


def _set_timers(seconds: float) -> None:
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
        signal.setitimer(signal.ITIMER_REAL, WALL_FACTOR * seconds, seconds)


def in_project(code: CodeType | None) -> bool:
    """Whether the code is the project's own, and not a library's."""
    return code is not None and code.co_filename.startswith(str(Path.cwd()))


def _refuse_the_date(frame: FrameType, event: str, called: Any) -> None:
    """To the project's own code: a test that pins the date or the time soon fails."""
    if _current and event == "c_call" and called.__name__ in _CLOCKS.get(called.__module__, ()):
        _current[-1].refused |= in_project(frame.f_code)


def _seed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def confined(
    seconds: float, seed: int = 0, tmp_path: bool = False, dateless: bool = False
) -> Iterator[SideEffects]:
    """Run the block for at most `seconds` of CPU time, with the global generators seeded."""
    effects = SideEffects(seconds=seconds)
    capsys = SimpleNamespace(readouterr=lambda: SimpleNamespace(out=effects.printed.getvalue()))
    _seed(seed)
    with (
        tempfile.TemporaryDirectory() if tmp_path else contextlib.nullcontext("") as folder,
        contextlib.redirect_stdout(effects.printed),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(record=True, action="always") as effects.warned,
        contextlib.suppress(Refused),
    ):
        effects.namespace = {"__name__": "test", "tmp_path": Path(folder), "capsys": capsys}
        try:
            _current.append(effects)
            _set_timers(seconds)
            sys.setprofile(_refuse_the_date if dateless else None)
            yield effects
        finally:
            sys.setprofile(None)
            _current.clear()
            _set_timers(0)

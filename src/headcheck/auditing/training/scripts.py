"""Write the script that reproduces a finding of a training run without headcheck."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headcheck.auditing.script import standalone
from headcheck.auditing.targets import Target
from headcheck.auditing.training.portable.results import Difference

_MAIN = """
def reproduce(make):
    \"\"\"`make` takes no arguments and returns the trainer.\"\"\"
    with preserved(make), files_kept():
        with quiet_trainers(){shrinking}:
            run = make()
        with contained():
            verdict = {check}(Setup(run, {make}, shrink={shrink}))
    found = [one for one in verdict if not isinstance(one, str) and one.fault == {fault!r}]
    for one in found:
        print(one.message, one.example)
        print(f"error {{one.error:.3g}}, tolerance {{one.tolerance:.3g}}")
    assert not found, {fault!r}


if __name__ == "__main__":
    {start}
"""
_IN_MEMORY = """print("The run was in memory: import this, and call reproduce(make).", file=sys.stderr)
    sys.exit(2)"""


def _place(target: Target) -> tuple[str, str] | None:
    """The file and the name from which a script can build the run."""
    if target.path and target.attribute:
        return target.path, target.attribute
    factory = target.factory
    if not inspect.isfunction(factory) or factory.__module__ == "__main__" or "<" in factory.__qualname__:
        return None
    file = Path(factory.__code__.co_filename)
    return (str(file.resolve()), factory.__qualname__) if file.is_file() else None


def script(target: Target, check: Callable[..., Any], found: Difference, shrink: bool) -> str:
    """A program that runs the check again, and ends in an error for as long as it finds this fault."""
    place = _place(target)
    arguments = ", ".join(map(ascii, (*place, *filter(None, [target.source])))) if place else ""
    main = _MAIN.format(
        shrinking=", small_checkpoints()" * shrink,
        check=check.__name__,
        make="make" if place or target.factory else None,
        shrink=shrink,
        fault=found.fault,
        start=f"reproduce(lambda: run_in_file({arguments}))" if place else _IN_MEMORY,
    )
    return standalone(main, f"{found.fault}: {found.message}", (Path(__file__).parent / "portable",))

"""Run a scenario or a drafted test in this process, and observe all that a test could assert."""

import contextlib
import dis
import functools
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

from headcheck.gate.explaining.differences import numbers, precision_of
from headcheck.gate.explaining.observations import Leaf, Leaves, Observation, gradients, is_ndarray, is_tensor
from headcheck.gate.writing.confinement import Effects, confined, without_the_date
from headcheck.gate.writing.drafts import Draft
from headcheck.gate.writing.scenario import Scenario
from headcheck.gate.writing.values import Array, walk


@dataclass
class Trial:
    """One run of a scenario."""

    scenario: Scenario
    namespace: dict[str, Any]  # the script's variables, and `result`
    effects: Effects = field(default_factory=Effects)
    error: BaseException | None = None
    reached_call: bool = False  # the statements before the call went through
    leaves: Leaves = field(default_factory=dict)  # of the result, then of the variables after the call
    gradients: dict[tuple[str, str], Leaf] = field(default_factory=dict)
    copies: list[str] = field(default_factory=list)  # the variables with which the result shares nothing
    seconds: float = 0.0

    @property
    def precision(self) -> str:
        """The coarsest among the inputs."""
        given = [node.dtype for _, node in walk(self.scenario) if isinstance(node, Array)]
        return precision_of(given)

    @property
    def raised_on_purpose(self) -> bool:
        """Whether the error comes from a `raise` or `assert` in the project, and not from a slip."""
        trace = self.error.__traceback__ if self.error else None
        while trace and trace.tb_next:
            trace = trace.tb_next
        if trace is None or not trace.tb_frame.f_code.co_filename.startswith(str(Path.cwd())):
            return False
        return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"

    @property
    def is_finite(self) -> bool:
        arrays = [leaf for path, leaf in self.leaves.items() if path.startswith("result")]
        return all(math.isfinite(sum(numbers(leaf))) for leaf in [*arrays, *self.gradients.values()])


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<test>", "exec", dont_inherit=True)


@contextlib.contextmanager
def _namespace(uses_tmp_path: bool) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() if uses_tmp_path else contextlib.nullcontext("") as folder:
        yield {"__name__": "test", "tmp_path": Path(folder)}


def _shares(result: Any, given: Any) -> bool:
    if is_tensor(result) and is_tensor(given):
        return bool(result.data_ptr() == given.data_ptr())
    if is_ndarray(result) and is_ndarray(given):
        return bool(result.__array_interface__["data"] == given.__array_interface__["data"])
    return result is given


def run_scenario(scenario: Scenario, seconds: float) -> Trial:
    """Never raises: an error is part of the trial, and running out of time sets `effects.refused`."""
    start = time.process_time()
    script = scenario.written[0]
    with _namespace(script.uses_tmp_path) as namespace:
        trial = Trial(scenario, namespace)
        with confined(seconds) as trial.effects:
            try:
                exec(_compiled("\n".join([*sorted(script.imports), *script.lines])), namespace)
                trial.reached_call = True
                exec(_compiled(scenario.statement()), namespace)
            except (Exception, SystemExit) as error:
                trial.error = error
            else:
                given = {
                    name: namespace[name]
                    for name in [*script.variables, *["tmp_path"] * script.uses_tmp_path]
                }
                result, after = Observation({"result": namespace["result"]}), Observation(given)
                trial.leaves = result.leaves | after.leaves
                trial.gradients = gradients(result.tensors, after.tensors)
                trial.copies = [name for name in given if not _shares(namespace["result"], given[name])]
    trial.seconds = time.process_time() - start
    return trial


def passes(draft: Draft, seconds: float, seed: int = 1, dateless: bool = False) -> bool | None:
    """Whether a drafted test passes. None if it ran out of time or had a side effect.

    With `dateless` it is also None if the project's code reads the date. Watching for that is slow.
    """
    passed = False
    with _namespace("tmp_path" in draft.fixtures) as namespace, confined(seconds, seed) as effects:
        namespace["capsys"] = SimpleNamespace(
            readouterr=lambda: SimpleNamespace(out=effects.printed.getvalue())
        )
        try:
            with without_the_date() if dateless else contextlib.nullcontext():
                exec(_compiled("\n".join([*sorted(draft.imports), *draft.lines])), namespace)
            passed = True
        except BaseException:  # pytest's own failure is no Exception
            passed = False
    return None if effects.refused else passed

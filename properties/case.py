"""Run a property's steps so that a failure can be handed over as the very code that failed.

A property writes its calls to the implementation as lines of source. `Case` runs them and keeps them, so
the counterexample cannot drift from what was checked. Nothing is formatted until somebody reads it.
"""

import copy
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, TracebackType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis.strategies import SearchStrategy

from headcheck.properties import strategies
from headcheck.properties.literals import literal
from headcheck.properties.strategies import as_array
from headcheck.properties.tolerances import EXACT, Tolerance

Text = Callable[[], str]

HELPERS = {name: getattr(strategies, name) for name in ("FixedDecoder", "FixedEncoder", "as_array", "widen")}
GLOBALS = {"json": json, "Path": Path, "np": np, "torch": torch, **HELPERS}
IMPORTS = {
    "json": "import json",
    "tempfile": "import tempfile",
    "Path": "from pathlib import Path",
    "np": "import numpy as np",
    "torch": "import torch",
}


class Broken(AssertionError):
    """A sentence of the contract does not hold."""

    expects_refusal = False

    def __init__(self, source: str, counterexample: Text, expected: Text, actual: Text) -> None:
        super().__init__(source)
        self._counterexample, self._expected, self._actual = counterexample, expected, actual

    @cached_property
    def counterexample(self) -> str:
        """Python that fails on this implementation and passes on a correct one."""
        return self._counterexample()

    @cached_property
    def expected(self) -> str:
        return self._expected()

    @cached_property
    def actual(self) -> str:
        return self._actual()

    def __str__(self) -> str:
        return f"{self.args[0]}\nexpected: {self.expected}\nactual:   {self.actual}"


class NotRefused(Broken):
    """An input that the contract refuses gave no `ValueError`."""

    expects_refusal = True


@cache
def _compiled(source: str, mode: str) -> CodeType:
    return compile(source, "<property>", mode)


def _raised(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {error}"


class Case:
    """One example: the implementation, named inputs, and the lines run on them so far.

    The lines see the module under its own name, such as `heads`, copies of the inputs, `np`, `torch`, `json`,
    `Path` and the test backbones. Only `run` is kept for the counterexample, so whatever a later check
    depends on goes through it.
    """

    def __init__(self, module: object, /, **inputs: Any) -> None:
        self._inputs = inputs
        self._module = getattr(module, "__name__", "heads").rpartition(".")[2]
        self._names: dict[str, Any] = {**GLOBALS, self._module: module}
        self._names |= {
            name: value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
            for name, value in inputs.items()
        }
        self._lines: list[str] = []
        self._folder: str | None = None

    def __enter__(self) -> Self:
        # An example then repeats exactly, and leaves nothing for the next.
        self._torch_state = torch.get_rng_state(), torch.is_grad_enabled()
        torch.default_generator.manual_seed(0)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        torch.set_rng_state(self._torch_state[0])
        torch.set_grad_enabled(self._torch_state[1])
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        if isinstance(error, Exception) and not isinstance(error, Broken | NotImplementedError):
            # A result so odd that the property itself could not work with it.
            self._fail("the result", str, lambda: "a result as the contract describes it", error)

    def make_folder(self) -> Path:
        """An empty folder, which the lines know as `tmp`, removed when the case ends."""
        self._folder = tempfile.mkdtemp(prefix="headcheck-")
        self._names["tmp"] = folder = Path(self._folder)
        self._lines.append("tmp = Path(tempfile.mkdtemp())")
        return folder

    def run(self, *lines: str) -> None:
        """Run statements, which must not raise."""
        for line in lines:
            try:
                exec(_compiled(line, "exec"), self._names)
            except NotImplementedError:
                raise
            except Exception as error:
                self._fail(line, line.__str__, lambda: "no error", error)
            self._lines.append(line)

    def value(self, source: str) -> Any:
        """The value of an expression, which must not raise."""
        return self._evaluate(source, lambda: source, lambda: "no error")

    def equal(self, source: str, expected: Any) -> None:
        """The expression equals a plain value."""

        def check() -> str:
            return f"assert ({source}) == {literal(expected)}"

        actual = self._evaluate(source, check, lambda: literal(expected))
        try:
            same = bool(actual == expected)
        except (ValueError, RuntimeError):  # an array, which has no single truth value
            same = False
        if not same:
            self._fail(source, check, lambda: literal(expected), lambda: literal(actual))

    def holds(self, source: str, meaning: str) -> None:
        """The expression is true; `meaning` says in words what was expected."""

        def check() -> str:
            return f"assert {source}, {meaning!r}"

        if not self._evaluate(f"bool({source})", check, lambda: meaning):
            self._fail(source, check, lambda: meaning, lambda: f"not so: `{source}` is false")

    def close(self, source: str, expected: Any, tolerance: Tolerance = EXACT) -> None:
        """The expression has the shape of `expected`, and its values within the tolerance."""
        wanted = as_array(expected)
        self._compare(source, wanted, lambda: literal(wanted.tolist()), tolerance)

    def agree(self, source: str, other: str, tolerance: Tolerance = EXACT) -> None:
        """As `close`, where a second expression gives the expected value."""
        self._compare(source, self.value(f"as_array({other})"), lambda: f"as_array({other})", tolerance)

    def refuses(self, line: str, valid: str | None = None) -> None:
        """The statement raises `ValueError`.

        `NotImplementedError` means a stub, unless `valid`, a call of the same function, shows it is written.
        """

        def check() -> str:
            return f"with np.testing.assert_raises(ValueError):\n    {line}"

        try:
            exec(_compiled(line, "exec"), self._names)
        except NotImplementedError as error:
            if valid is None:
                raise
            self.value(valid)
            self._fail(line, check, lambda: "ValueError", error, NotRefused)
        except ValueError:
            return
        except Exception as error:
            self._fail(line, check, lambda: "ValueError", error, NotRefused)
        self._fail(line, check, lambda: "ValueError", lambda: "no error", NotRefused)

    def accepts(self, line: str) -> bool:
        """Run a statement whose input the contract leaves an implementation free to refuse."""
        try:
            self.run(line)
        except Broken as broken:
            if isinstance(broken.__cause__, ValueError):
                return False
            raise
        return True

    def unchanged(self, *names: str) -> None:
        """These inputs, and the entries of those that are dicts, still have their type and values."""
        for name in names:
            self._unchanged(name, self._inputs[name])

    def _unchanged(self, source: str, before: Any) -> None:
        self.equal(f"type({source}).__name__", type(before).__name__)
        if isinstance(before, dict):
            self.equal(f"sorted({source})", sorted(before))
            for key, item in before.items():
                self._unchanged(f"{source}[{key!r}]", item)
        elif isinstance(before, torch.Tensor | np.ndarray):
            self.equal(f"str({source}.dtype)", str(before.dtype))
            self.close(source, before)
        else:
            self.equal(source, before)

    def _compare(self, source: str, wanted: Any, written: Text, tolerance: Tolerance) -> None:
        def check() -> str:
            bounds = f"rtol={tolerance.rtol:.6g}, atol={tolerance.atol:.6g}"
            if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
                bounds += ", strict=True"
            call = f"np.testing.assert_allclose(actual, expected, {bounds})"
            return f"expected = {written()}\nactual = as_array({source})\n{call}"

        def expected() -> str:
            return literal(wanted.tolist())

        actual = self._evaluate(f"as_array({source})", check, expected)
        if actual.shape != wanted.shape:
            shapes = f"of shape {actual.shape}, not {wanted.shape}"
            self._fail(source, check, expected, lambda: f"{literal(actual.tolist())} {shapes}")
        if not ((actual == wanted).all() or np.allclose(actual, wanted, *tolerance, equal_nan=True)):
            self._fail(source, check, expected, lambda: literal(actual.tolist()))

    def _evaluate(self, source: str, check: Text, expected: Text) -> Any:
        try:
            return eval(_compiled(source, "eval"), self._names)
        except NotImplementedError:
            raise
        except Exception as error:
            self._fail(source, check, expected, error)

    def _fail(
        self, source: str, check: Text, expected: Text, actual: Text | Exception, kind: type[Broken] = Broken
    ) -> NoReturn:
        lines = list(self._lines)

        def script() -> str:
            return _script(self._module, self._inputs, [*lines, check()])

        if isinstance(actual, Exception):
            raise kind(source, script, expected, lambda: _raised(actual)) from actual
        raise kind(source, script, expected, actual)


def _script(module: str, inputs: dict[str, Any], lines: list[str]) -> str:
    """The lines, after the imports and the inputs that they mention."""

    def mentioned(name: str) -> bool:
        return any(re.search(rf"(?<![\w.]){name}\b", line) for line in lines)

    if mentioned("dropout"):
        lines = ["torch.manual_seed(0)", *lines]  # as the case began
    lines = [f"{name} = {literal(value)}" for name, value in inputs.items() if mentioned(name)] + lines
    imports = [line for name, line in IMPORTS.items() if mentioned(name)] + [f"import {module}"]
    if helpers := [name for name in HELPERS if mentioned(name)]:
        imports.append(f"from headcheck.properties.strategies import {', '.join(helpers)}")
    return "\n".join([*imports, "", *lines]).rstrip() + "\n"


def for_all(
    strategy: SearchStrategy[Any], *corners: Any, share: float = 1.0
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Run a test on each corner in order, then on `share` of the profile's number of drawn examples.

    The corners make detection independent of the seed. They are not shrunk, so the smallest come first.
    """

    def decorate(test: Callable[..., None]) -> Callable[..., None]:
        for corner in reversed(corners):
            test = example(corner)(test)
        return settings(
            max_examples=max(1, round(settings().max_examples * share)),
            report_multiple_bugs=False,  # one exception, with one counterexample
            suppress_health_check=list(HealthCheck),  # a loaded machine changes no verdict
            deadline=None,
        )(given(strategy)(test))

    return decorate

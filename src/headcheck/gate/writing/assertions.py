"""Turn the ways in which two trials differ into tests that pin what the original does.

These are only proposals, the most readable first. The search keeps the first that passes on the original and
fails on the mutant.
"""

import ast
import builtins
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

from headcheck.gate.explaining.calls import Change
from headcheck.gate.explaining.differences import Difference, precision_of
from headcheck.gate.explaining.observations import dtype_name, is_ndarray, is_tensor
from headcheck.gate.writing.confinement import SEED_LINES
from headcheck.gate.writing.drafts import Draft, Style
from headcheck.gate.writing.trial import WARNED, Replay
from headcheck.gate.writing.values import nested_source, number_source

# Relative and absolute, for each precision: well above rounding, so that a test holds on other machines.
TOLERANCES = {
    "float64": ("1e-6", "1e-12"),
    "float32": ("1e-4", "1e-5"),
    "float16": ("2e-2", "2e-3"),
    "bfloat16": ("1e-1", "2e-2"),
}
MAX_PINNED, MAX_LITERAL = 12, 200  # elements of an array, and characters of anything else
MAX_CHANGES = 12  # that are tried for one call
_PRIVATE = re.compile(r"\._(?!_\w+__)")
_LIBRARIES = {"torch.": "import torch", "np.": "import numpy as np", "pytest.": "import pytest"}
_LIBRARIES |= {"math.": "import math", "Path(": "from pathlib import Path", "warnings.": "import warnings"}


def draft(
    trial: Replay,
    name: str,
    claim: str,
    style: Style,
    checks: Sequence[str],
    imports: Sequence[str] = (),
    before: Sequence[str] = (),
    within: str = "",
) -> Draft:
    """A test that makes the trial's call, inside the context manager `within` if any, and then `checks`."""
    scenario = trial.scenario
    script = scenario.written[0]
    seeds = [SEED_LINES[generator] for generator in trial.effects.generators]
    statement = scenario.statement(keep=any(re.search(r"\bresult\b", line) for line in checks))
    lines = [
        *before,
        f"with {within}:\n{textwrap.indent(statement, '    ')}" if within else statement,
        *checks,
    ]
    code = re.sub(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*\"""", "", "\n".join([within, *before, *checks]))
    needed = {line for word, line in _LIBRARIES.items() if re.search(rf"(?<![\w.]){re.escape(word)}", code)}
    return Draft(
        re.sub(r"\W+", "_", f"test_{scenario.title}_{name}").strip("_"),
        claim,
        style,
        sorted({*script.imports, *imports, *needed, *(line for line, _ in seeds)}),
        [*(line for _, line in seeds), *script.lines, *lines],
        ["tmp_path"] * script.uses_tmp_path + ["capsys"] * ("capsys." in code),
    )


def is_public(change: Change) -> bool:
    """Whether a caller would see it without looking at private attributes."""
    return not _PRIVATE.search(change.path)


def _digits(value: Any, precision: str) -> Any:
    return (
        float(f"{value:.{9 if precision == 'float64' else 6}g}") + 0.0 if isinstance(value, float) else value
    )


def _number_check(subject: str, value: Any, precision: str) -> str:
    if not isinstance(value, float):
        return f"assert {subject} {'is' if isinstance(value, bool) else '=='} {value!r}"
    if math.isnan(value):
        return f"assert math.isnan({subject})"
    relative, absolute = TOLERANCES[precision]
    options = "" if precision == "float64" else f", rel={relative}, abs={absolute}"  # pytest's own
    return f"assert {subject} == pytest.approx({number_source(_digits(value, precision))}{options})"


def _array_checks(subject: str, value: Any, found: Difference | None, precision: str) -> Iterator[list[str]]:
    library, dtype, shape = "torch" if is_tensor(value) else "np", dtype_name(value), tuple(value.shape)
    precision, size = precision_of([precision, dtype]), math.prod(shape)
    if found and found.aspect == "shape":
        yield [f"assert {subject}.shape == {shape}"]
    elif found and found.aspect == "dtype":
        yield [f"assert {subject}.dtype == {library}.{dtype}".replace("np.bool", "bool")]
    elif "complex" in dtype:
        for part in ("real", "imag"):
            yield from _array_checks(f"{subject}.{part}", getattr(value, part), found, precision)
    elif not shape:
        yield [
            _number_check(
                subject + ".item()" * (library == "torch" or dtype == "bool"), value.item(), precision
            )
        ]
    elif size <= MAX_PINNED and "float" not in dtype:
        yield [f"assert {subject}.tolist() == {value.tolist()}"]
    elif 0 < size <= MAX_PINNED:
        elements = [_digits(element, precision) for element in value.reshape(-1).tolist()]
        expected, (relative, absolute) = nested_source(elements, shape), TOLERANCES[precision]
        if library == "torch":
            expected = f"torch.tensor({expected}{f', dtype=torch.{dtype}' * (dtype != 'float32')})"
        close = "torch.testing.assert_close" if library == "torch" else "np.testing.assert_allclose"
        nan = ", equal_nan=True" * (library == "torch" and any(map(math.isnan, elements)))
        yield [
            f"expected = {expected}",
            f"{close}({subject}, expected, rtol={relative}, atol={absolute}{nan})",
        ]
    if size and shape and "complex" not in dtype:
        index = found.index if found and found.index else (0,) * len(shape)
        element = f"{subject}[{', '.join(map(str, index))}].item()"
        yield [f"assert {subject}.shape == {shape}", _number_check(element, value[index].item(), precision)]


def _literal(value: Any, precision: str) -> str | None:
    """Source for a value made of builtins, with each float approximate. None for any other value."""
    if type(value) is float:
        return _number_check("", value, precision).partition("== ")[2] or None
    if type(value) in (list, tuple, set, dict) and len(value) <= MAX_LITERAL:
        items = [_literal(item, precision) for item in (value.values() if type(value) is dict else value)]
        if None in items:
            return None
        if type(value) is dict:
            return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(value, items, strict=True)) + "}"
        if type(value) is set:
            return "{" + ", ".join(sorted(map(str, items))) + "}" if value else "set()"
        inside = ", ".join(map(str, items))
        return f"[{inside}]" if type(value) is list else f"({inside}{',' * (len(items) == 1)})"
    return repr(value) if type(value) in (int, bool, str, bytes, complex, type(None)) else None


def _checks(subject: str, value: Any, found: Difference | None, precision: str) -> Iterator[list[str]]:
    """Assertions about one value of the original, which `subject` reads."""
    kind = type(value).__name__
    if found and found.aspect == "type":
        plain = getattr(builtins, kind, None) is type(value)
        yield [
            f"assert type({subject}) is {kind}" if plain else f"assert type({subject}).__name__ == {kind!r}"
        ]
    if is_tensor(value) or (is_ndarray(value) and value.dtype.kind in "biufc"):
        yield from _array_checks(subject, value, found, precision)
    elif value is None or isinstance(value, bool):
        yield [f"assert {subject} is {value}"]
    elif isinstance(value, Enum):
        yield [f"assert {subject}.name == {value.name!r}"]
    elif isinstance(value, float):
        yield [
            _number_check(subject, float(value), precision_of([precision, found.precision if found else ""]))
        ]
    elif (literal := _literal(value, precision)) and len(literal) <= MAX_LITERAL:
        yield [f"assert {subject} == {literal}"]
    elif isinstance(value, str) and found:
        for line in filter(str.strip, value.splitlines()[:40]):
            yield [f"assert {line[:MAX_LITERAL]!r} in {subject}"]
    elif not hasattr(value, "__dict__") or isinstance(value, BaseException | type):
        text = repr(value)
        if len(text) <= MAX_LITERAL and not re.search(
            r" at 0x|\.\d{7}", text
        ):  # an address, or an exact float
            yield [f"assert repr({subject}) == {text!r}"]
    if found and hasattr(value, "__len__") and not (is_tensor(value) or is_ndarray(value)):
        yield [f"assert len({subject}) == {len(value)}"]
    if value is not None and not found:
        yield [f"assert type({subject}).__name__ == {kind!r}"]


def _read(trial: Replay, path: str) -> Iterator[Any]:
    """The original's value at a path, if it has one."""
    leaf = trial.leaves.get(path)
    if leaf and path.endswith(".read_bytes()"):  # the file is gone by now
        if leaf.form == "exact" and leaf.text[-1] in "'\"":
            yield ast.literal_eval(leaf.text)
    elif leaf:
        yield eval(path, trial.namespace)


def _import_of(kind: type) -> list[str]:
    return [] if kind.__module__ == "builtins" else [f"from {kind.__module__} import {kind.__name__}"]


def _error_drafts(trial: Replay) -> Iterator[Draft]:
    kind = type(trial.error)
    named = next(k for k in kind.__mro__ if "." not in k.__qualname__ and not k.__name__.startswith("_"))
    imports = _import_of(named)
    words = trial.message
    for match in dict.fromkeys(["", f", match={words!r}" * bool(words)]):
        name, claim = (
            f"raises_{named.__name__.removesuffix('Error').lower()}_error",
            f"Raises {named.__name__}.",
        )
        yield draft(
            trial, name, claim, "error", [], imports, within=f"pytest.raises({named.__name__}{match})"
        )


def _warning_drafts(trial: Replay) -> Iterator[Draft]:
    for kind in dict.fromkeys(warning.category for warning in trial.effects.warned):
        within = f"pytest.warns({kind.__name__})"
        yield draft(trial, "warns", f"Gives a {kind.__name__}.", "pin", [], _import_of(kind), within=within)


def _gradient_drafts(trial: Replay, output: str, given: str, found: Difference) -> Iterator[Draft]:
    value, gradient = eval(output, trial.namespace), trial.call.gradients.get((output, given))
    if gradient is None or gradient.form != "array" or not value.requires_grad:
        return
    backward = [f"{output}.backward()"]
    if value.numel() != 1:  # as `gradient_weights` has them
        dtype = f", dtype={output}.dtype" * (dtype_name(value) != "float32")
        weights = f"torch.linspace(1, 2, {value.numel()}{dtype}).reshape({output}.shape)"
        backward = [f"weights = {weights}"]
        backward.append(f"({output} * weights).sum().backward()  # equal weights could hide a fault")
    torch, tensor = trial.namespace.get("torch") or __import__("torch"), eval(given, trial.namespace)
    flow = torch.frombuffer(bytearray(gradient.numbers or bytes(8)), dtype=torch.float64).to(tensor.dtype)
    if gradient.numbers:
        claim = f"Pins the gradient with respect to {given}."
        for checks in _array_checks(f"{given}.grad", flow.reshape(gradient.shape), found, trial.precision):
            yield draft(trial, "gradient", claim, "pin", [*backward, *checks])
    yield draft(
        trial, "gradient", f"No gradient reaches {given}.", "pin", [*backward, f"assert {given}.grad is None"]
    )


def _name_for(path: str, found: Difference | None) -> str:
    """`result.weight[0]` with another shape gives `weight_shape`."""
    words = re.findall(r"[A-Za-z]\w*", re.sub(r"\.\w+\(\)", "", path))[-1:]
    aspect = [found.aspect] if found and found.aspect in ("shape", "dtype", "type") else []
    return "_".join(word.strip("_").lower()[:30] for word in words + aspect)


def _leaf_drafts(trial: Replay, path: str, found: Difference | None) -> Iterator[Draft]:
    for value in _read(trial, path):
        if found and math.isinf(found.gap) and found.size and trial.is_finite:
            library = "torch" if is_tensor(value) else "np" if is_ndarray(value) else "math"
            check = f"assert {library}.isfinite({path}){'.all()' * (library != 'math')}"
            yield draft(trial, "stays_finite", "Nothing overflows or becomes NaN.", "invariance", [check])
        claim = "Pins the result." if path.startswith("result") else "Pins the state after the call."
        for checks in _checks(path, value, found, trial.precision):
            yield draft(trial, _name_for(path, found), claim, "pin", checks)


def pins(trial: Replay, differing: Sequence[Change]) -> Iterator[Draft]:
    """Tests that may tell the mutant from the original, whose run is `trial`."""
    if trial.error:
        yield from _error_drafts(trial)
        return
    for part, path, found, output in sorted(differing, key=is_public, reverse=True)[:MAX_CHANGES]:
        if part == "error":
            if trial.namespace["result"] is not None:
                yield from _leaf_drafts(trial, "result", None)
            yield draft(trial, "accepts_this_input", "The call raises nothing.", "pin", [])
        elif part == "gradient":
            yield from _gradient_drafts(trial, output, path, found)
        elif path.startswith(WARNED):
            yield from _warning_drafts(trial)
        else:
            if path.startswith("result[") and _literal(trial.namespace["result"], "float64"):
                yield from _leaf_drafts(trial, "result", found)  # a small list or dict reads best as a whole
            yield from _leaf_drafts(trial, path, found)

"""Turn the ways in which two trials differ into tests that pin what the original does.

These are only proposals, the most readable first. The search keeps the first that passes on the original and
fails on the mutant.
"""

import ast
import builtins
import dataclasses
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

from headcheck.gate.explaining.calls import PRINTED, RESULT, Change
from headcheck.gate.explaining.differences import Difference, numbers, precision_of
from headcheck.gate.explaining.observations import dtype_name, is_ndarray, is_tensor
from headcheck.gate.writing.drafts import Draft, Style, circumstances, identifier, name_for
from headcheck.gate.writing.trial import VALIDATOR, WARNED, Replay
from headcheck.gate.writing.values import (
    Number,
    arguments_in,
    arrays_in,
    bracketed,
    nested_source,
    number_source,
    snake_case,
)

# Relative and absolute, for each precision: well above rounding, so that a test holds on other machines.
TOLERANCES = {
    "float64": ("1e-6", "1e-12"),
    "float32": ("1e-4", "1e-5"),
    "float16": ("2e-2", "2e-3"),
    "bfloat16": ("1e-1", "2e-2"),
}
MAX_PINNED, MAX_LITERAL = 16, 200  # elements of an array, and characters of anything else
STAYS_FINITE, RAISES_NOTHING = "stays_finite", "accepts_input"  # parts of names
LARGE = 20  # past this, an exponential or a sigmoid leaves little to test
MAX_CHANGES = 12  # that are tried for one call
_PRIVATE = re.compile(r"\._|\['_|\.\w*cache|\.items\(\)\)|getattr\(|\.training$|param_groups\[\d+\]\['(?!lr)")
_UNSTEADY_REPR = re.compile(r" at 0x|\.\d{7}|^device\(")  # an address, an exact float, this machine's device
_LIBRARIES = {"torch.": "import torch", "np.": "import numpy as np", "pytest.": "import pytest"}
_LIBRARIES |= {"math.": "import math", "Path(": "from pathlib import Path", "warnings.": "import warnings"}


def _is_odd(values: Sequence[float]) -> bool:
    """Whether floats are extreme, many of them zero, or mostly the same, so that they test little."""
    zeros, distinct = sum(abs(one) < 1e-3 for one in values), {round(one, 3) for one in values}
    return 3 * zeros > len(values) or 2 * len(distinct) <= len(values) or max(map(abs, values)) > LARGE


def _oddities(trial: Replay, pinned: Sequence[float]) -> int:
    """If numbers are pinned, an even spread is odd too, as is an input of two numbers or a size of 1."""
    floats = [array for array in arrays_in(trial.scenario) if array.is_floating and not array.is_mask]
    given = [array.elements or () for array in floats if array.shape]
    count = sum(len(elements) > 1 and _is_odd(elements) for elements in given)
    if not (given and pinned):
        return min(count, 1)
    options = [part for _, p, part in arguments_in(trial.scenario) if p.default and not p.is_default(part)]
    count += sum(isinstance(part, Number) and repr(part.value) == "1" for part in options)
    is_thin = not all(given) or all(len(array.elements or ()) < 3 and not array.serial for array in floats)
    return count + is_thin + 2 * _is_odd(pinned)


def draft(
    trial: Replay,
    name: str,
    checks: Sequence[str] = (),
    style: Style = "pin",
    claim: str = "",
    imports: Sequence[str] = (),
    before: Sequence[str] = (),
    within: str = "",
    pinned: Sequence[float] = (),
) -> Draft:
    """A test that makes the trial's call, inside the context manager `within` if any, and then `checks`."""
    scenario = trial.scenario
    script = scenario.written[0]
    statement = scenario.statement(keep=any(re.search(r"\bresult\b", line) for line in checks))
    if within:
        statement = f"with {within}:\n{textwrap.indent(statement, '    ')}"
    code = re.sub(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*\"""", "", "\n".join([within, *before, *checks]))
    needed = {line for word, line in _LIBRARIES.items() if re.search(rf"(?<![\w.]){re.escape(word)}", code)}
    fixtures = ["tmp_path"] if script.uses_tmp_path else []
    if "capsys." in code:
        fixtures.append("capsys")
    words = list(dict.fromkeys(map(identifier, circumstances(scenario))))
    # An option or an earlier call is worth naming even where no other test has the same name.
    telling = [one for one in words[:1] if not one.startswith("for_") and style != "error"]
    return Draft(
        name_for(scenario, " ".join([name, *telling])),
        claim,
        style,
        sorted({*script.imports, *imports, *needed}),
        [*script.lines, *before, statement, *checks],
        fixtures,
        words[len(telling) :],
        _oddities(trial, pinned if re.search("expected =|approx", code) else ()) + name.startswith("keeps"),
    )


def is_public(trial: Replay, path: str) -> bool:
    """Whether a caller would see it without looking at private attributes, caches or an optimizer's books."""
    owner, state, _ = path.partition(".state")
    return not (_PRIVATE.search(path) or (state and f"{owner}.param_groups" in trial.leaves))


def _digits(value: Any, precision: str) -> Any:
    digits = 9 if precision == "float64" else 6
    return float(f"{value:.{digits}g}") + 0.0 if isinstance(value, float) else value


def _number_check(subject: str, value: Any, precision: str) -> str:
    if not isinstance(value, float):
        return f"assert {subject} {'is' if isinstance(value, bool) else '=='} {value!r}"
    relative, absolute = TOLERANCES[precision]
    options = "" if precision == "float64" else f", rel={relative}, abs={absolute}"  # pytest's own
    return f"assert {subject} == pytest.approx({number_source(_digits(value, precision))}{options})"


def _array_checks(subject: str, value: Any, found: Difference | None, precision: str) -> Iterator[list[str]]:
    library, dtype, shape = "torch" if is_tensor(value) else "np", dtype_name(value), tuple(value.shape)
    precision, size = precision_of([precision, dtype]), math.prod(shape)
    if getattr(value, "is_meta", False):
        yield [f"assert {subject}.device.type == 'meta'"]
    elif found and found.aspect == "shape":
        yield [f"assert {subject}.shape == {shape}"]
    elif found and found.aspect == "dtype":
        yield [f"assert {subject}.dtype == {library}.{dtype}".replace("np.bool", "bool")]
    elif "complex" in dtype:
        for part in ("real", "imag"):
            yield from _array_checks(f"{subject}.{part}", getattr(value, part), found, precision)
    elif not shape:
        scalar = f"{subject}.item()" if library == "torch" or dtype == "bool" else subject
        yield [_number_check(scalar, value.item(), precision)]
    elif size <= MAX_PINNED and "float" not in dtype:
        yield [f"assert {subject}.tolist() == {value.tolist()}"]
    elif 0 < size <= MAX_PINNED:
        relative, absolute = TOLERANCES[precision]
        elements = [
            _digits(one, precision) if not abs(one) < float(absolute) / 10 else 0.0
            for one in value.reshape(-1).tolist()
        ]
        expected = nested_source(elements, shape)
        close = "np.testing.assert_allclose"
        if library == "torch":
            close = "torch.testing.assert_close"
            option = "" if dtype == "float32" else f", dtype=torch.{dtype}"
            expected = f"torch.tensor({expected}{option})"
        yield [f"expected = {expected}", f"{close}({subject}, expected, rtol={relative}, atol={absolute})"]
    elif found and found.index:
        element = f"{subject}[{', '.join(map(str, found.index))}].item()"
        check = _number_check(element, value[found.index].item(), precision)
        yield [f"assert {subject}.shape == {shape}", check]
    else:
        yield [f"assert {subject}.shape == {shape}"]


def _literal(value: Any, precision: str) -> str | None:
    """Source for a value made of builtins, with each float approximate. None for any other value."""
    if type(value) is float:
        return _number_check("", value, precision).partition("== ")[2] or None
    if type(value) is list and value and all(type(item) is float for item in value):
        return f"pytest.approx([{', '.join(number_source(_digits(item, precision)) for item in value)}])"
    if type(value) in (list, tuple, set, dict) and len(value) <= MAX_LITERAL:
        parts = value.values() if type(value) is dict else value
        items = [_literal(item, precision) for item in parts]
        if None in items:
            return None
        if type(value) is dict:
            items = [f"{key!r}: {item}" for key, item in zip(value, items, strict=True)]
        texts = list(map(str, items))
        return bracketed(type(value).__name__, sorted(texts) if type(value) is set else texts)
    return repr(value) if type(value) in (int, bool, str, bytes, complex, type(None)) else None


def _checks(subject: str, value: Any, found: Difference | None, precision: str) -> Iterator[list[str]]:
    """Assertions about one value of the original, which `subject` reads."""
    kind = type(value).__name__
    if found and found.aspect == "type" and getattr(builtins, kind, None) is type(value):
        yield [f"assert isinstance({subject}, {kind})"]
    if is_tensor(value) or (is_ndarray(value) and value.dtype.kind in "biufc"):
        yield from _array_checks(subject, value, found, precision)
    elif value is None or isinstance(value, bool):
        yield [f"assert {subject} is {value}"]
    elif isinstance(value, Enum):
        yield [f"assert {subject}.name == {value.name!r}"]
    elif isinstance(value, float):
        coarsest = precision_of([precision, found.precision if found else ""])
        yield [_number_check(subject, float(value), coarsest)]
    elif (literal := _literal(value, precision)) and len(literal) <= MAX_LITERAL:
        yield [f"assert {subject} == {literal}"]
    elif isinstance(value, str) and found:
        for line in filter(str.strip, value.splitlines()[:40]):
            yield [f"assert {line[:MAX_LITERAL]!r} in {subject}"]
    elif isinstance(value, BaseException | type) or {"__dict__", "__len__"}.isdisjoint(dir(value)):
        text = repr(value)
        if len(text) <= MAX_LITERAL and not _UNSTEADY_REPR.search(text):
            yield [f"assert repr({subject}) == {text!r}"]
    if found and hasattr(value, "__len__") and not (is_tensor(value) or is_ndarray(value)):
        yield [f"assert len({subject}) == {len(value)}"]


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
    words = trial.message
    given = [parameter.name for _, parameter, _ in arguments_in(trial.scenario) if len(parameter.name) > 1]
    blamed = [
        name for name in given if re.search(rf"\b{re.escape(name.rstrip('s'))}s?\b", str(trial.error), re.I)
    ]
    name = f"rejects bad {blamed[0]}" if blamed else f"raises {snake_case(named.__name__)}"
    match = f", match={words!r}" if words else ""
    within = f"pytest.raises({named.__name__}{match})"
    found = draft(trial, name, style="error", imports=_import_of(named), within=within)
    last_words = identifier(" ".join(words.split()[-3:]))
    yield dataclasses.replace(found, circumstances=[last_words, *found.circumstances])


def _warning_drafts(trial: Replay) -> Iterator[Draft]:
    for kind in dict.fromkeys(warning.category for warning in trial.effects.warned):
        yield draft(trial, "warns", imports=_import_of(kind), within=f"pytest.warns({kind.__name__})")


def _gradient_drafts(trial: Replay, output: str, given: str, found: Difference) -> Iterator[Draft]:
    value, gradient = eval(output, trial.namespace), trial.call.gradients.get((output, given))
    if gradient is None or gradient.form != "array" or not value.requires_grad:
        return
    backward = [f"{output}.backward()"]
    if value.numel() != 1:  # as `gradient_weights` has them
        scales = f"scales = torch.linspace(1, 2, {value.numel()}).reshape({output}.shape)"
        backward = ["# A plain sum could hide a fault.", scales, f"({output} * scales).sum().backward()"]
    torch, tensor = trial.namespace.get("torch") or __import__("torch"), eval(given, trial.namespace)
    flow = torch.frombuffer(bytearray(gradient.numbers or bytes(8)), dtype=torch.float64).to(tensor.dtype)
    name = f"gradient of {_last_word(given)}"
    if gradient.numbers and flow.abs().max() > 1e-4:  # or it may be no more than rounding
        for checks in _array_checks(f"{given}.grad", flow.reshape(gradient.shape), found, trial.precision):
            yield draft(trial, name, [*backward, *checks], pinned=numbers(gradient))
    yield draft(trial, f"gives no {name}", [*backward, f"assert {given}.grad is None"])


def _last_word(path: str) -> str:
    word: str = re.findall(r"[A-Za-z]\w*", re.sub(r"\.(?!state_dict)\w+\(\)", "", path))[-1]
    return "output" if word in (RESULT, "out") else word[:30]


def _what_is_checked(trial: Replay, path: str, value: Any, found: Difference | None) -> str:
    """Such as "output shape", "returns 3" or "sets shadow"."""
    word = _last_word(path)
    if getattr(value, "is_meta", False) or path.endswith(".device.type"):
        return "follows the device"
    if path.endswith(".requires_grad"):
        return f"{_last_word(path.rpartition('.')[0])} {'tracks' if value else 'has no'} gradient"
    if found and found.aspect in ("shape", "dtype", "type"):
        return f"{word} {found.aspect}"
    if path == RESULT and type(value) in (bool, int, type(None)):
        return f"returns {value}"
    if trial.scenario.constructs:
        left_out = any(p.name == word and p.is_default(part) for _, p, part in arguments_in(trial.scenario))
        return f"default {word}" if left_out else f"initial {word}"
    if path.startswith(RESULT):
        return word
    return f"keeps {word}" if trial.before.get(path) == trial.leaves[path] else f"sets {word}"


def _is_detail(trial: Replay, path: str, value: Any) -> bool:
    """Whether it is a new object's placeholder of -1, or a flag that the object was left to choose."""
    given = {parameter.name: part for _, parameter, part in arguments_in(trial.scenario)}
    argument = given.get(_last_word(path))
    if not trial.scenario.constructs or isinstance(argument, Number):
        return False
    return (type(value) is int and value == -1) or (type(value) is bool and argument is not None)


def _text_around_a_repr(trial: Replay, text: str) -> str | None:
    """Source for a text that quotes an object, whose own repr is not what is being tested."""
    for name in trial.scenario.written[0].variables:
        before, quoted, after = text.partition(repr(trial.namespace[name]))
        if len(quoted) > 20 and before:
            return f"{before!r} + repr({name})" + (f" + {after!r}" if after else "")
    return None


def _finite_drafts(trial: Replay, path: str, value: Any) -> Iterator[Draft]:
    """Only for an input that invites trouble. On an ordinary one, the value itself is worth pinning."""
    given = [(p.name, array) for _, p, part in arguments_in(trial.scenario) for array in arrays_in(part)]
    floats = [(name, array.elements) for name, array in given if array.elements and not array.is_mask]
    causes = [f" on extreme {name}" for name, elements in floats if max(map(abs, elements)) > LARGE]
    causes += [f" at zero {name}" for name, elements in floats if 0 in elements]
    check = f"assert math.isfinite({path})"
    if is_tensor(value) or is_ndarray(value):
        check = f"assert {'torch' if is_tensor(value) else 'np'}.isfinite({path}).all()"
    if causes or _oddities(trial, ()) or not given or any(array.is_mask for _, array in given):
        yield draft(trial, STAYS_FINITE + "".join(causes[:1]), [check], "invariance")


def _leaf_drafts(trial: Replay, path: str, found: Difference | None) -> Iterator[Draft]:
    for value in _read(trial, path):
        if _is_detail(trial, path, value):
            return
        name = _what_is_checked(trial, path, value, found)
        if isinstance(value, str) and (expected := _text_around_a_repr(trial, value)):
            yield draft(trial, name, [f"assert {path} == {expected}"])
            return
        if found and math.isinf(found.gap) and found.size and trial.is_finite:
            yield from _finite_drafts(trial, path, value)
        for checks in _checks(path, value, found, trial.precision):
            yield draft(trial, name, checks, pinned=numbers(trial.leaves[path]))


def _outputs(trial: Replay) -> list[str]:
    """The paths of what the call gave or changed, the result and its arrays first."""
    if trial.scenario.constructs:
        return [f"result.{p.name}" for _, p, part in arguments_in(trial.scenario) if not p.is_default(part)]
    changed = [path for path, leaf in trial.leaves.items() if trial.before.get(path) != leaf]
    paths = [path for path in changed if trial.leaves[path].text != "None" and path != PRINTED]
    return sorted(paths, key=lambda path: (path != RESULT, trial.leaves[path].form != "array"))


def _drafts_for(trial: Replay, change: Change) -> Iterator[Draft]:
    part, path, found, output = change
    if part == "error":  # any check will do, as the mutant does not get that far
        for output in filter(lambda path: is_public(trial, path), _outputs(trial)[:MAX_CHANGES]):
            yield from _leaf_drafts(trial, output, None)
        if VALIDATOR.search(trial.scenario.function):
            yield draft(trial, RAISES_NOTHING)
    elif part == "gradient":
        yield from _gradient_drafts(trial, output, path, found)
    elif path.startswith(WARNED):
        yield from _warning_drafts(trial)
    else:
        if path.startswith("result[") and _literal(trial.namespace[RESULT], "float64"):
            yield from _leaf_drafts(trial, RESULT, found)  # a small list or dict reads best as a whole
        yield from _leaf_drafts(trial, path, found)


def pins(trial: Replay, differing: Sequence[Change]) -> Iterator[Draft]:
    """Tests that may tell the mutant from the original, whose run is `trial`. None expects a NaN."""
    if trial.error:
        yield from _error_drafts(trial)
        return
    # Of the state, a variable itself reads better than what an object holds of it.
    plainest = sorted(differing, key=lambda change: change.path.count(".") if change.part == "state" else -1)
    for change in plainest[:MAX_CHANGES]:
        yield from (one for one in _drafts_for(trial, change) if "float('nan')" not in "".join(one.lines))

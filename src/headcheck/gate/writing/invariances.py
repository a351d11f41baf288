"""Tests that compare a function with itself, and so need no expected number: padding, batch order, scale.

These are only proposals. The search keeps one if the original has that invariance on several inputs.
"""

import ast
import re
from collections.abc import Iterator, Mapping

from headcheck.gate.explaining.differences import numbers
from headcheck.gate.writing.assertions import TOLERANCES, draft
from headcheck.gate.writing.drafts import Draft
from headcheck.gate.writing.trial import Replay
from headcheck.gate.writing.values import Array, Collection
from headcheck.gate.writing.variations import is_mask


class _Substitute(ast.NodeTransformer):
    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = replacements

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.parse(self._replacements.get(node.id, node.id), mode="eval").body


class _Proposals:
    """For one call, whose output is the array at `path`, such as `result` or `result[0]`."""

    def __init__(self, trial: Replay, path: str) -> None:
        self._trial, self._path = trial, path
        self._script, self._call = trial.scenario.written
        passed = {node.id for node in ast.walk(ast.parse(self._call)) if isinstance(node, ast.Name)}
        variables = self._script.variables.items()
        self._arrays = {n: a for n, a in variables if isinstance(a, Array) and n in passed and a.shape}
        self._floats = {n: a for n, a in self._arrays.items() if a.is_floating and not is_mask(a)}
        self._output = trial.leaves[path]
        self._torch = self._output.type in ("Tensor", "Parameter")

    def _draft(
        self, name: str, claim: str, changes: Mapping[str, str], expected: str, before: tuple[str, ...] = ()
    ) -> Draft:
        again = ast.unparse(_Substitute(changes).visit(ast.parse(self._call))) + self._path.removeprefix(
            "result"
        )
        relative, absolute = TOLERANCES[
            "float32" if self._trial.precision == "float64" else self._trial.precision
        ]
        close = "torch.testing.assert_close" if self._torch else "np.testing.assert_allclose"
        check = f"{close}({again}, {expected}, rtol={relative}, atol={absolute})"
        imports = ["import torch" if self._torch else "import numpy as np"]
        return draft(self._trial, name, claim, "invariance", [*before, check], imports)

    def padding(self) -> Iterator[Draft]:
        for mask_name, mask in self._arrays.items():
            for name, values in self._floats.items():
                fits = values.shape[: len(mask.shape)] == mask.shape and values.library == mask.library
                if not (fits and is_mask(mask) and len(set(mask.elements or ())) == 2):
                    continue
                noisy = self._script.fresh(f"noisy_{name}")
                copied = f"{noisy} = {name}.{'clone' if values.library == 'torch' else 'copy'}()"
                for padded in (0, 1):
                    claim = f"What {name} holds where {mask_name} is {padded} does not matter."
                    lines = copied, f"{noisy}[{mask_name} == {padded}] = 100.0"
                    yield self._draft("ignores_padding", claim, {name: noisy}, self._path, lines)

    def batch(self) -> Iterator[Draft]:
        rows = next((array.shape[0] for array in self._arrays.values()), 0)
        batched = {name: array for name, array in self._arrays.items() if array.shape[0] == rows > 1}
        if all(len(array.shape) < 2 for array in batched.values()):
            return
        flipped = {n: f"{n}.flip(0)" if a.library == "torch" else f"{n}[::-1]" for n, a in batched.items()}
        if self._output.shape[:1] == (rows,):
            claim = "A row gets the same result alone as in its batch."
            yield self._draft(
                "treats_rows_separately", claim, {n: f"{n}[-1:]" for n in batched}, f"{self._path}[-1:]"
            )
            expected = self._path + (".flip(0)" if self._torch else "[::-1]")
            yield self._draft(
                "follows_batch_order", "Reversing the rows reverses the result.", flipped, expected
            )
        yield self._draft(
            "ignores_batch_order", "The order of the rows does not matter.", flipped, self._path
        )
        joined = {
            n: f"{'torch.cat' if a.library == 'torch' else 'np.concatenate'}([{n}, {n}])"
            for n, a in batched.items()
        }
        yield self._draft("ignores_batch_size", "Repeating the batch changes nothing.", joined, self._path)

    def scale(self) -> Iterator[Draft]:
        for name in self._floats:
            tripled = {name: f"3 * {name}"}
            yield self._draft(
                f"ignores_the_scale_of_{name}", f"Scaling {name} changes nothing.", tripled, self._path
            )
            claim = f"Scaling {name} scales the result alike."
            yield self._draft(f"scales_with_{name}", claim, tripled, f"3 * {self._path}")
            claim = f"Adding a constant to {name} changes nothing."
            yield self._draft(f"ignores_a_shift_of_{name}", claim, {name: f"{name} + 2"}, self._path)


def relations(trial: Replay, path: str) -> dict[str, Draft]:
    """Each relation between this call and a second one that could hold, by its claim."""
    leaf = trial.leaves.get(path)
    if trial.error or leaf is None or leaf.form != "array" or not any(numbers(leaf)):
        return {}
    if not re.fullmatch(r"result(\[[^][]*\]|\.[a-zA-Z]\w*)*", path):
        return {}
    proposals = _Proposals(trial, path)
    drafts = [*proposals.padding(), *proposals.batch(), *proposals.scale()]
    return {found.claim: found for found in drafts}


def arguments_left_alone(trial: Replay) -> Iterator[Draft]:
    """For each array or list that the call is given, a test that the call does not change it."""
    script, _ = trial.scenario.written
    for name, value in script.variables.items():
        before = script.fresh(f"{name}_before")
        if isinstance(value, Array) and value.library == "torch":
            saved, check = f"{name}.clone()", f"assert torch.equal({name}, {before})"
        elif isinstance(value, Array):
            saved, check = f"{name}.copy()", f"np.testing.assert_array_equal({name}, {before})"
        elif isinstance(value, Collection):
            saved, check = f"copy.deepcopy({name})", f"assert {name} == {before}"
        else:
            continue
        imports = ["import copy"] if isinstance(value, Collection) else []
        claim = f"The call does not change {name}."
        yield draft(
            trial, f"leaves_{name}_alone", claim, "invariance", [check], imports, [f"{before} = {saved}"]
        )

"""Tests that compare a function with itself, and so need no expected number.

Those of padding, rows and later positions are the audit's, on a guess at what each axis is. They are only
proposals. The search keeps one if the original has that invariance on several inputs.
"""

import ast
import itertools
import re
from collections.abc import Iterator, Mapping

from headcheck.gate.explaining.differences import numbers, precision_of
from headcheck.gate.writing.assertions import TOLERANCES, draft
from headcheck.gate.writing.drafts import Draft
from headcheck.gate.writing.trial import Replay
from headcheck.gate.writing.values import Array, Collection
from headcheck.support.invariances import ArrayCall, Positions, Relation, unchanged

MAX_ROWS = 4  # that a test calls one by one
_SCALINGS = (  # a test's name and claim, the other argument, and the factor on the result
    ("ignores_the_scale_of_{}", "Scaling {} changes nothing.", "3 * {}", ""),
    ("scales_with_{}", "Scaling {} scales the result alike.", "3 * {}", "3 * "),
    ("ignores_a_shift_of_{}", "Adding a constant to {} changes nothing.", "{} + 2", ""),
)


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
        self._floats = {n: a for n, a in self._arrays.items() if a.is_floating and not a.is_mask}
        self._output = trial.leaves[path]
        self._torch = self._output.type in ("Tensor", "Parameter")

    def _source(self, changes: Mapping[str, str]) -> str:
        own = {name: changes[name] for name in self._arrays if name in changes}
        return ast.unparse(_Substitute(own).visit(ast.parse(self._call)))

    def _draft(self, name: str, claim: str, relation: Relation) -> Draft:
        precision = precision_of([self._trial.precision, "float32"])
        relative, absolute = TOLERANCES[precision]
        close = "torch.testing.assert_close" if self._torch else "np.testing.assert_allclose"
        checks = [f"{close}({a}, {b}, rtol={relative}, atol={absolute})" for a, b in relation.pairs]
        return draft(self._trial, name, [*relation.lines, *checks], "invariance", claim)

    def _guess(self, shape: tuple[int, ...], in_output: int) -> ArrayCall:
        """The call, if `shape` is that of the axes B and T, and the output has this many of them."""

        def axes(own: tuple[int, ...], most: int = 99) -> tuple[str, ...]:
            shared = next((i for i, (a, b) in enumerate(zip(own, shape, strict=False)) if a != b), len(shape))
            names = ["B", "T", *(f"axis{i}" for i in range(2, len(shape)))]
            return (*names[: min(shared, most, len(own))], *[""] * len(own))[: len(own)]

        sizes = {"": 1, **dict(zip(axes(shape), shape, strict=True))}
        arguments = {name: axes(array.shape) for name, array in self._arrays.items()}
        outputs = {"{}" + self._path.removeprefix("result"): axes(self._output.shape, in_output)}
        return ArrayCall(self._source, arguments, outputs, sizes, is_torch=self._torch)

    def padding(self) -> Iterator[Draft]:
        masks = [(n, a) for n, a in self._arrays.items() if a.is_mask and len(set(a.elements or ())) == 2]
        for (name, mask), padded, in_output in itertools.product(masks, (0, 1), (1, 2)):
            call = self._guess(mask.shape, in_output)
            call.pads, width = {name: f"{name} == {padded}"}, mask.shape[-1]
            real = [value != padded for value in mask.elements or ()]
            rows = [[t for t in range(width) if real[at + t]] for at in range(0, len(real), width)]
            if len(mask.shape) == 2 and all(rows):
                call.real = {"T": Positions("B", rows)}
            where = f"where {name} is {padded}"
            what = "the result" if in_output == 1 else "the other positions"
            for values in self._floats:
                if (relation := call.refilled({values: "100.0"})).pairs:
                    claim = f"What {values} holds {where} does not affect {what}."
                    yield self._draft("ignores_padding", claim, relation)
            if call.real:
                relation = call.alone(min(range(len(rows)), key=lambda row: len(rows[row])))
                claim = f"A row alone, without the positions {where}, gives {what} as in its batch."
                yield self._draft("ignores_padding_width", claim, relation)

    def rows(self) -> Iterator[Draft]:
        shape = next((array.shape for array in self._arrays.values() if len(array.shape) > 1), (0,))
        if (count := shape[0]) < 2:
            return
        call = self._guess(shape[:1], 1)
        if self._output.shape[:1] == (count,):
            claim = "A row gets the same result alone as in its batch."
            yield self._draft("treats_rows_separately", claim, call.alone(count - 1))
        elif count <= MAX_ROWS:
            for name, divisor in (("mean", count), ("sum", 1)):
                relation = call.average(next(iter(call.outputs)), [1] * count, divisor)
                claim = f"A batch gives the {name} of its rows' results."
                yield self._draft(f"is_the_{name}_of_its_rows", claim, relation)
        if len(shape) > 2 and shape[1] > 1 and self._output.shape[:2] == shape[:2]:
            later, first = {"T": Positions("", [range(1, shape[1])])}, {"T": Positions("", [[0]])}
            relation = self._guess(shape[:2], 2).refilled(dict.fromkeys(self._floats, "2.5"), later, first)
            if relation.pairs:
                yield self._draft("is_causal", "Later positions do not affect the first.", relation)

    def scale(self) -> Iterator[Draft]:
        for name, (test, claim, value, factor) in itertools.product(self._floats, _SCALINGS):
            got = self._source({name: value.format(name)}) + self._path.removeprefix("result")
            yield self._draft(
                test.format(name), claim.format(name), Relation([], [(got, factor + self._path)])
            )


def relations(trial: Replay, path: str) -> dict[str, Draft]:
    """Each relation between this call and a second one that could hold, by its claim."""
    leaf = trial.leaves.get(path)
    if trial.error or leaf is None or leaf.form != "array" or not any(numbers(leaf)):
        return {}
    if not re.fullmatch(r"result(\[[^][]*\]|\.[a-zA-Z]\w*)*", path):
        return {}
    proposals = _Proposals(trial, path)
    drafts = [*proposals.padding(), *proposals.rows(), *proposals.scale()]
    return {found.claim: found for found in drafts}


def arguments_left_alone(trial: Replay) -> Iterator[Draft]:
    """For each array or list that the call is given, a test that the call does not change it."""
    script, _ = trial.scenario.written
    for name, value in script.variables.items():
        before = script.fresh(f"{name}_before")
        if isinstance(value, Array):
            saving, check = unchanged(name, before, value.library == "torch")
        elif isinstance(value, Collection):
            saving, check = f"{before} = copy.deepcopy({name})", f"assert {name} == {before}"
        else:
            continue
        imports = ["import copy"] if isinstance(value, Collection) else []
        claim = f"The call does not change {name}."
        yield draft(trial, f"leaves_{name}_alone", [check], "invariance", claim, imports, [saving])

"""Recognise the mutants that no input can tell from the original, by what the libraries are known to do."""

import ast
from collections.abc import Callable, Iterator

from headcheck.gate.finding.candidates import Candidate
from headcheck.gate.finding.ignored import Span, Spans
from headcheck.mutants.operators.arguments import literal_defaults
from headcheck.mutants.operators.patterns import pattern_texts
from headcheck.mutants.operators.source import Function, Located, last_name, number
from headcheck.mutants.operators.tensors import TensorCode

# The defaults of keywords: throughout torch and NumPy, in some of their functions, and in Python's own.
_ALWAYS = {"keepdim": False, "keepdims": False, "inplace": False, "descending": False}
_IN_LIBRARIES: dict[str, dict[str, object]] = {
    **{name: {"dim": 0, "axis": 0} for name in ("cat", "concat", "concatenate", "stack", "unbind", "chunk")},
    **{name: {"requires_grad": False} for name in ("tensor", "zeros", "ones", "empty", "arange")},
    **{name: {"bias": True} for name in ("Linear", "Conv1d", "Conv2d", "Conv3d")},
    **{name: {"reduction": "mean"} for name in ("cross_entropy", "mse_loss", "nll_loss", "l1_loss")},
    "Parameter": {"requires_grad": True},
    "searchsorted": {"side": "left"},
}
_IN_BUILTINS: dict[str, dict[str, object]] = {
    "zip": {"strict": False},
    "sorted": {"reverse": False},
    "enumerate": {"start": 0},
    "open": {"mode": "r"},
}
_TOTALS = ("all", "any", "max", "mean", "min", "sum")
_CASELESS = ("inf", "nan", "utf", "ascii", "latin")


def _caseless_texts(code: TensorCode, call: ast.Call) -> Iterator[Located]:
    """`float("inf")`, and the name of an encoding."""
    if last_name(call) in ("float", "encode", "decode"):
        texts = [argument for argument in call.args[:1] if isinstance(argument, ast.Constant)]
        yield from (text for text in texts if str(text.value).lower().lstrip("+-").startswith(_CASELESS))
    yield from (given for given in call.keywords if given.arg == "encoding")


def _keyword_defaults(code: TensorCode, call: ast.Call) -> dict[str, object]:
    name = last_name(call)
    if isinstance(call.func, ast.Name) and name in code.functions:
        declared = literal_defaults(code.functions[name]) if not code.functions[name].decorator_list else {}
        return {parameter: ast.literal_eval(value) for parameter, value in declared.items()}
    if code.dotted(call.func) or code.operation(call, frozenset([name])):
        return _ALWAYS | _IN_LIBRARIES.get(name, {})
    return _IN_BUILTINS.get(name, {}) if isinstance(call.func, ast.Name) else {}


def _repeated_defaults(code: TensorCode, call: ast.Call) -> Iterator[Located]:
    """The arguments that say what would be so without them."""
    known = _keyword_defaults(code, call)
    for given in call.keywords:
        if given.arg in known and code.text(given.value).replace('"', "'") == repr(known[given.arg]):
            yield given
    match call:
        case ast.Call(func=ast.Name(id="range"), args=[first, _]) if number(first) == 0:
            yield first
        case ast.Call(func=ast.Attribute(attr="get"), args=[_, ast.Constant(value=None) as nothing]):
            yield nothing


def _totalled(code: TensorCode, call: ast.Call) -> Iterator[Located]:
    """In `(x.sum(1) > 0).all()`, an axis that the sum keeps is reduced at once."""
    is_total = last_name(call) in _TOTALS and not (call.args or call.keywords)
    if is_total and isinstance(call.func, ast.Attribute):
        inner = call.func.value
        if isinstance(inner, ast.Compare) and number(inner.comparators[-1]) is not None:
            inner = inner.left
        if isinstance(inner, ast.Call):
            yield inner


def _never_tracked(code: TensorCode) -> Iterator[Span]:
    """torch turns gradients off within an autograd function's `forward`."""
    for node in code.nodes:
        if isinstance(node, ast.ClassDef) and any(
            code.dotted(base).endswith("autograd.Function") for base in node.bases
        ):
            methods = [method for method in node.body if isinstance(method, Function)]
            forwards = [method for method in methods if method.name == "forward"]
            yield from (code.span(method) for method in forwards if "enable_grad" not in code.text(method))


class Equivalents:
    """Tells which of one module's mutants are equivalent by construction."""

    def __init__(self, code: TensorCode) -> None:
        def spans(find: Callable[[TensorCode, ast.Call], Iterator[Located]]) -> list[Span]:
            calls = (node for node in code.nodes if isinstance(node, ast.Call))
            return [code.span(part) for call in calls for part in find(code, call)]

        self._source = code.source
        self._patterns = Spans(map(code.span, pattern_texts(code)))
        self._caseless, self._untracked = Spans(spans(_caseless_texts)), Spans(_never_tracked(code))
        self._defaults = set(spans(_repeated_defaults))
        self._totalled_ends = {end for _, end in spans(_totalled)}

    def _removed(self, candidate: Candidate) -> Span:
        """What an edit takes out, without the comma and the spaces around it."""
        text = self._source[candidate.start : candidate.end]
        start = candidate.end - len(text.lstrip(", \t\n"))
        return start, start + len(text.strip(", \t\n"))

    def has(self, candidate: Candidate) -> bool:
        """Whether the mutant is one. Text that only breaks a pattern counts too: it would always crash."""
        start, end, operator = candidate.start, candidate.end, candidate.operator
        if operator.startswith("mutmut.string"):
            same_letters = candidate.text.lower() == self._source[start:end].lower()
            return self._patterns.hold(start, end) or (same_letters and self._caseless.hold(start, end))
        if operator == "mutmut.argument.removal":
            return not candidate.text and self._removed(candidate) in self._defaults
        if operator == "tensor.keepdim":
            return self._source.index(")", end) + 1 in self._totalled_ends
        return operator == "tensor.detach-added" and self._untracked.hold(start, end)

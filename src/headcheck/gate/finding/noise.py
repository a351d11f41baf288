"""Mute mutants not worth a test: in type aliases, help texts and tests, around logs, or by a setting."""

import ast
import fnmatch
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from headcheck.gate.finding.candidates import Candidate
from headcheck.gate.finding.ignored import Span, Spans
from headcheck.gate.project.target import Target
from headcheck.gate.settings import Config, is_named
from headcheck.mutants.operators.source import Function, Source, last_name
from headcheck.mutants.operators.tensors import words

_TYPES = words(
    "bool bytearray bytes complex dict float frozenset int list object set str tuple type "
    "Any Path Tensor ndarray"
)
_GENERICS = _TYPES | words(
    "AsyncGenerator AsyncIterable AsyncIterator Awaitable Callable Collection Concatenate Coroutine Counter "
    "DefaultDict Deque Dict FrozenSet Generator Iterable Iterator List Literal Mapping MutableMapping "
    "MutableSequence NDArray Optional OrderedDict PathLike Pattern Sequence Set Tuple Type Union "
    "defaultdict deque"
)
_CLASS_NAME = re.compile(r"_*[A-Z]\w*[a-z]\w*")
_PARSERS = re.compile(
    r"ArgumentParser|add_(argument(_group)?|parser|subparsers|option)|addoption|Option|Argument"
)
_HELP = ("help", "description", "epilog", "metavar", "usage", "title")


def _members(node: ast.expr) -> list[ast.expr]:
    """The operands of `a | b | c`."""
    members = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        members.append(node.right)
        node = node.left
    return [*members, node]


def _is_type(node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        return last_name(node.value) in _GENERICS
    return isinstance(node, ast.Name | ast.Attribute) and last_name(node) in _TYPES


def _is_class(node: ast.expr) -> bool:
    """`Thing` or `module.Thing[T]`, but not `Colour.Red`, which may be a flag."""
    node = node.value if isinstance(node, ast.Subscript) else node
    member = isinstance(node, ast.Attribute) and _CLASS_NAME.fullmatch(last_name(node.value))
    return not isinstance(node, ast.Call) and bool(_CLASS_NAME.fullmatch(last_name(node))) and not member


def _is_alias(name: str, value: ast.expr) -> bool:
    members, typelike = _members(value), bool(_CLASS_NAME.fullmatch(name))
    if len(members) == 1:
        return typelike and _is_type(value)
    # Of all values, only types can be joined with None or with a type by `|`.
    sure = any(
        (isinstance(member, ast.Constant) and member.value is None) or (typelike and _is_type(member))
        for member in members
    )
    return sure or all(_is_type(member) or (typelike and _is_class(member)) for member in members)


def _aliases(code: Source) -> Iterator[Span]:
    for node in code.nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                if code.scope(node) is code.tree and _is_alias(name, value):
                    yield code.span(node)


def _help_texts(code: Source) -> Iterator[Span]:
    """What a command-line parser only prints, each with the commas that go when it is removed."""
    for node in code.nodes:
        if isinstance(node, ast.Call) and _PARSERS.fullmatch(last_name(node)):
            for start, end in (code.span(given) for given in node.keywords if given.arg in _HELP):
                while code.source[start - 1] in ", \t\n":
                    start -= 1
                while code.source[end] in ", \t\n":
                    end += 1
                yield start, end


def _only_speaks(code: Source, block: list[ast.stmt], silent: Spans) -> bool:
    return all(isinstance(statement, ast.Pass) or silent.hold(*code.span(statement)) for statement in block)


def _ignored_calls(code: Source, patterns: tuple[str, ...]) -> Iterator[Span]:
    """A pattern matches the callee as it is written, or any end of it that follows a dot."""
    for node in code.nodes:
        if patterns and isinstance(node, ast.Call):
            callee = "".join(code.text(node.func).split())
            if any(fnmatch.fnmatchcase(callee, form) for p in patterns for form in (p, f"*.{p}")):
                parent = code.parents[node]
                yield code.span(parent if isinstance(parent, ast.Await) else node)


def _own_tests(code: Source, file: str, target: Target) -> Iterator[Span]:
    """The tests and fixtures in a source file that pytest collects too."""

    def is_listed(name: str, setting: str, usual: str) -> bool:
        patterns = target.pytest.words(setting) or [usual]
        return any(name.startswith(pattern) or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    path = PurePosixPath(file)
    given = {test.partition("::")[0] for test in target.suite.targets}
    if file not in given and not any(map(path.match, target.pytest.test_files)):
        return
    for node in code.nodes:
        if not isinstance(node, Function | ast.ClassDef) or code.scope(node) is not code.tree:
            continue
        if isinstance(node, ast.ClassDef):
            is_case = any(last_name(base).endswith("TestCase") for base in node.bases)
            is_test = is_case or is_listed(node.name, "python_classes", "Test")
        else:
            is_test = "fixture" in map(last_name, node.decorator_list)
            if not isinstance(code.parents[node], ast.ClassDef):
                is_test = is_test or is_listed(node.name, "python_functions", "test")
        if is_test:
            yield min(code.span(part)[0] for part in (node, *node.decorator_list)) - 1, code.span(node)[1]


def matching_lines(code: Source, config: Config) -> set[int]:
    """The lines that `ignore-patterns` names."""
    patterns = [re.compile(pattern) for pattern in config.ignore_patterns]
    return {number for number, line in enumerate(code.lines, 1) if any(p.search(line) for p in patterns)}


class Noise:
    """Tells which of one module's mutants to mute. `wording` is its text for errors and logs."""

    def __init__(self, code: Source, wording: Spans, file: str, target: Target) -> None:
        config = target.config
        self._code, self._operators = code, config.ignore_operators
        calls = list(_ignored_calls(code, config.ignore_calls))
        self._wording = wording
        self._spans = Spans([*_aliases(code), *_help_texts(code), *_own_tests(code, file, target), *calls])
        self._lines = matching_lines(code, config)
        # Such as `if verbose:` above nothing but a log message.
        self._guards = Spans(
            code.span(node.test)
            for node in code.nodes
            if isinstance(node, ast.If)
            for silent in (wording, self._spans)
            if _only_speaks(code, node.body, silent) and _only_speaks(code, node.orelse, silent)
        )

    def covers(self, candidate: Candidate) -> bool:
        """Whether the mutant is noise."""
        start, end = candidate.start, candidate.end
        return (
            candidate.redundant
            or is_named(candidate.operator, self._operators)
            or self._wording.hold(start, end)
            or self._spans.hold(start, end)
            or self._code.line_of(start) in self._lines
            or (candidate.origins == ("structural",) and self._guards.hold(start, end))
        )

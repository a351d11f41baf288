"""Find the text that only ever reaches an error, a warning or a log, which tests need not pin down.

A message is followed back through variables and through the parameters of the project's own functions, so
the `"labels"` of `check_shape("labels", x)` is wording when `check_shape` only puts it in an error.
"""

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from headcheck.gate.finding.ignored import Span
from headcheck.gate.project.target import Target
from headcheck.mutants.operators.source import Function, Source, last_name, parameters
from headcheck.support.files import decode_source
from headcheck.support.imports import imported_names

_Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign
_LOGGER = re.compile(r"(^|_)(log|logger|logging|getLogger)$", re.IGNORECASE)
_LEVELS = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log", "warning_once")
_MESSAGE = re.compile(r"(^|_)(msg|message|reason|detail|description|hint)$", re.IGNORECASE)
_EXCEPTION = re.compile(r"(Error|Exception|Warning)$")
_TAKE_A_MESSAGE = ("AssertionError", "Exception", "RuntimeError", "TypeError", "ValueError")
_MAKE_TEXT = ("format", "join", "str", "repr", "dedent", "shorten", "_", "gettext")


def _is_text(node: ast.expr | None) -> bool:
    match node:
        case ast.Constant(value=str()) | ast.JoinedStr():
            return True
        case ast.BinOp(op=ast.Add() | ast.Mod(), left=left, right=right) | ast.IfExp(body=left, orelse=right):
            return _is_text(left) or _is_text(right)
        case ast.Call():
            return last_name(node) in _MAKE_TEXT
    return False


def _is_log(call: ast.Call) -> bool:
    match call.func:
        case ast.Attribute(value=logger, attr=level) if level in _LEVELS:
            return bool(_LOGGER.search(last_name(logger)))
    return False


class _Module:
    """One module's names and calls, with the nodes so far `marked` as wording."""

    def __init__(self, code: Source) -> None:
        self.code = code
        self.marked: set[ast.AST] = set()
        self.calls: list[ast.Call] = []
        # By scope and name. A use within an inner scope counts for the outer ones too.
        self.uses: dict[tuple[ast.AST, str], list[ast.Name]] = defaultdict(list)
        self.assigned: dict[tuple[ast.AST, str], list[_Assignment]] = defaultdict(list)
        self.borrowed: set[str] = set()  # names that it may take from other modules
        for node in ast.walk(code.tree):
            match node:
                case ast.Name(ctx=ast.Load()):
                    for scope in code.ancestors(node):
                        if isinstance(scope, Function | ast.Module):
                            self.uses[scope, node.id].append(node)
                case (
                    ast.Assign(targets=[ast.Name(id=name)])
                    | ast.AnnAssign(target=ast.Name(id=name))
                    | ast.AugAssign(target=ast.Name(id=name))
                ):
                    if not isinstance(code.parents[node], ast.ClassDef):
                        self.assigned[code.scope(node), name].append(node)
                case ast.Call():
                    self.calls.append(node)
                case ast.Attribute(attr=name) | ast.alias(name=name):
                    self.borrowed.add(name)
                case ast.Assert(msg=ast.expr() as message):
                    self.marked.add(message)
        for call in self.calls:
            self.marked.update(self._messages(call))

    def _holds_text(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Name):
            local = self.assigned.get((self.code.scope(node), node.id))
            given = local or self.assigned.get((self.code.tree, node.id), [])
            if any(_is_text(statement.value) for statement in given):
                return True
        return _is_text(node) or (not isinstance(node, ast.Call) and bool(_MESSAGE.search(last_name(node))))

    def _messages(self, call: ast.Call) -> Iterator[ast.AST]:
        """The arguments that are words, or the whole call when it has no others."""
        name = last_name(call)
        given = [*call.args, *call.keywords]
        if _is_log(call) or name == "getLogger":
            yield call
        elif name in ("_assert", "_check"):  # torch's take a condition, and then its message
            yield from call.args[1:]
        elif name == "warn" and call.args:
            words: list[ast.AST] = [call.args[0], *(k for k in call.keywords if k.arg == "stacklevel")]
            yield from [call] if len(words) == len(given) else words
        elif self._makes_exception(call):
            words = [argument for argument in call.args if self._holds_text(argument)]
            if name in _TAKE_A_MESSAGE and len(given) == 1 and isinstance(given[0], ast.Name):
                words = [given[0]]
            words += [argument for argument in call.keywords if _MESSAGE.search(argument.arg or "")]
            yield from [call] if words and len(words) == len(given) else words

    def _makes_exception(self, call: ast.Call) -> bool:
        """It is raised, or named like an exception, or is `super().__init__(...)` in an exception's class."""
        if last_name(call) == "__init__":
            owner = next((c for c in self.code.ancestors(call) if isinstance(c, ast.ClassDef)), None)
            if owner and any(_EXCEPTION.search(last_name(base)) for base in owner.bases):
                return True
        return isinstance(self.code.parents[call], ast.Raise) or bool(_EXCEPTION.search(last_name(call)))

    def only_wording(self, scope: ast.AST, name: str) -> bool:
        """Whether every use of the name lies within wording."""
        uses = self.uses.get((scope, name), [])
        return bool(uses) and all(
            not self.marked.isdisjoint((use, *self.code.ancestors(use))) for use in uses
        )


def _plain(node: ast.expr | None) -> bool:
    """Text, a name or a literal: computing it does nothing else."""
    return _is_text(node) or isinstance(node, ast.Constant | ast.Name | ast.Attribute)


def _worded_arguments(call: ast.Call, function: Function, home: _Module) -> Iterator[ast.expr]:
    names = [parameter.arg for parameter in function.args.posonlyargs + function.args.args]
    if isinstance(home.code.parents[function], ast.ClassDef) and names[:1] in (["self"], ["cls"]):
        names = names[1:]
    for name, argument in zip(names, call.args, strict=False):
        if isinstance(argument, ast.Starred):
            break
        if home.only_wording(function, name):
            yield argument
    declared = {parameter.arg for parameter in parameters(function)}
    yield from (
        k.value for k in call.keywords if k.arg in declared and home.only_wording(function, k.arg or "")
    )


def imported_helpers(sources: Mapping[str, Source], target: Target) -> dict[str, Source]:
    """The project's other modules that define a function which these import and call, by their paths."""
    nodes = [node for code in sources.values() for node in code.nodes]
    names = (name for code in sources.values() for name in imported_names(code.source, path=""))
    imports = {part for name in names for part in name.split(".")}
    called = {last_name(node) for node in nodes if isinstance(node, ast.Call)}
    own, found = set(target.subject.paths.values()), {}
    for path, data in target.suite.files.items():
        name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if path.endswith(".py") and path not in own and not imports.isdisjoint(name.split(".")[-2:]):
            text = decode_source(data)
            if not called.isdisjoint(re.findall(r"^def (\w+)", text, re.MULTILINE)):
                with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                    found[name] = Source(text)
    return found


def wording_spans(sources: Mapping[str, Source]) -> dict[str, list[Span]]:
    """For each module, the stretches of text in which a change alters only wording."""
    modules = {name: _Module(code) for name, code in sources.items()}
    functions: dict[str, list[tuple[Function, _Module]]] = defaultdict(list)
    for module in modules.values():
        for node in ast.walk(module.code.tree):
            if isinstance(node, Function):
                functions[node.name].append((node, module))
    borrowed = {name for module in modules.values() for name in module.borrowed}

    def callee(call: ast.Call, module: _Module) -> tuple[Function, _Module] | None:
        """The project's function that a call means, where there is no doubt."""
        found = functions.get(last_name(call), [])
        if isinstance(call.func, ast.Name):
            found = [(f, home) for f, home in found if not isinstance(home.code.parents[f], ast.ClassDef)]
            if any(home is module for _, home in found) or call.func.id not in module.borrowed:
                found = [(f, home) for f, home in found if home is module]
        elif isinstance(call.func, ast.Attribute):
            owner = last_name(call.func.value)
            named = [m for name, m in modules.items() if name.rpartition(".")[2] == owner]
            homes = [module] if owner in ("self", "cls") else named
            found = [(f, home) for f, home in found if home in homes]
        return found[0] if len(found) == 1 else None

    total = -1
    while total != (total := sum(len(module.marked) for module in modules.values())):
        for module in modules.values():
            for call in module.calls:
                if found := callee(call, module):
                    module.marked.update(given for given in _worded_arguments(call, *found) if _plain(given))
            for (scope, name), statements in module.assigned.items():
                shared = scope is module.code.tree and name in borrowed
                if not shared and module.only_wording(scope, name):
                    module.marked.update(statement for statement in statements if _plain(statement.value))
    return {
        name: [m.code.span(node) for node in m.marked if isinstance(node, ast.expr | ast.stmt | ast.keyword)]
        for name, m in modules.items()
    }

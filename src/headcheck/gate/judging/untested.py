"""Find the changed lines that no test runs, whether or not they have a mutant.

Probes show most of what ran. Where they cannot (outside functions, in a subprocess), the statement is made
to end the process, and it ran if a test then fails.
"""

import ast
import bisect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from headcheck.engine.hunt import Hunter
from headcheck.engine.model import Edit, Mutant
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import Runner
from headcheck.engine.validation import Validation
from headcheck.gate.finding.ignored import Spans, ignored_lines, inert_spans
from headcheck.gate.finding.noise import matching_lines
from headcheck.gate.finding.statements import Statements
from headcheck.gate.project.target import Target
from headcheck.gate.reporting.report import Untested
from headcheck.mutants.operators.source import Function, Source, last_name

_EXIT = '__import__("os")._exit(1)'


@dataclass(frozen=True)
class _Changed:
    """A statement with changed lines of its own."""

    file: str
    lines: list[int]
    tripwire: Mutant


def _is_declaration(code: Source, statement: ast.stmt) -> bool:
    """Whether it has nothing to run, or is the body of a method that subclasses write."""
    parent = code.parents[statement]
    match statement:
        case ast.Global() | ast.Nonlocal() | ast.ImportFrom(module="__future__"):
            return True
        case ast.Raise(exc=ast.expr() as error) if isinstance(parent, Function):
            return last_name(error) == "NotImplementedError"
        case ast.Pass() if isinstance(parent, Function):
            return "abstractmethod" in map(last_name, parent.decorator_list)
    return False


def _own_lines(statements: Statements, statement: ast.stmt) -> range:
    """A statement's lines without its blocks. An `except` or `case` line goes with the statement below it."""
    code = statements.code
    first, last = map(code.line_of, statements.span(statement))
    if body := getattr(statement, "body", None):
        last = max(statement.lineno, code.line_of(statements.span(body[0])[0]) - 1)
    elif isinstance(statement, ast.Match):
        last = statement.cases[0].pattern.lineno - 1
    match code.parents[statement]:
        case (
            ast.ExceptHandler(lineno=line, body=[head, *_])
            | ast.match_case(pattern=ast.pattern(lineno=line), body=[head, *_])
        ) if head is statement:
            first = line
    return range(first, last + 1)


def _tripwire(statements: Statements, statement: ast.stmt) -> Edit:
    code, start = statements.code, statements.span(statement)[0]
    if isinstance(statement, ast.If) and code.source.startswith("elif", start):
        return Edit(*code.span(statement.test), f"({_EXIT})")
    if hasattr(statement, "body") or isinstance(statement, ast.Match):
        return Edit(
            start, start, f"{_EXIT}\n{code.source[code.line_starts[code.line_of(start) - 1] : start]}"
        )
    return Edit(start, start, f"{_EXIT}; ")


def _changed_blocks(target: Target, module: str, written: Collection[int]) -> Iterator[list[_Changed]]:
    """The changed statements of each block, in order."""
    code, file = Source(target.subject.modules[module]), target.mutated[module]
    statements, inert = Statements(code), Spans(inert_spans(code))
    wanted = {line for line in written if code.lines[line - 1].strip()[:1] not in ("", "#")}
    wanted -= ignored_lines(code, file) | matching_lines(code, target.config)
    for block in statements.blocks():
        changed = [
            _Changed(file, lines, Mutant(f"{file}:{lines[0]}", module, (_tripwire(statements, statement),)))
            for statement in block
            if (lines := [line for line in _own_lines(statements, statement) if line in wanted])
            and not (inert.hold(*code.span(statement)) or _is_declaration(code, statement))
        ]
        if changed:
            yield changed


def untested_lines(
    target: Target, written: Mapping[str, Collection[int]], runner: Runner, validation: Validation
) -> list[Untested]:
    """Among each file's `written` lines, those of statements that no valid test runs."""
    hunter = Hunter(runner, validation, import_error_kills=True, quick=True)

    def is_untested(statement: _Changed) -> bool:
        site = runner.probes.site(statement.tripwire)
        seen = site.certain and (validation.reaching(site) or validation.import_reach & site.probes)
        return not (seen or hunter.hunt(statement.tripwire).killed)

    def untested_in(block: list[_Changed]) -> list[_Changed]:
        """A statement runs only after those before it in its block."""
        return block[bisect.bisect_left(block, True, key=is_untested) :] if is_untested(block[-1]) else []

    blocks = [
        block
        for module, file in target.mutated.items()
        if written[file]
        for block in _changed_blocks(target, module, written[file])
    ]
    found = thread_map(untested_in, blocks, runner.executor.slots)
    lines = {file: target.subject.modules[module].split("\n") for module, file in target.mutated.items()}
    places = {(statement.file, line) for block in found for statement in block for line in statement.lines}
    return [
        {"file": file, "line": line, "code": lines[file][line - 1].strip()[:200]}
        for file, line in sorted(places)
    ]

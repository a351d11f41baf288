"""A test before it is proven, and the source of a file of tests."""

import io
import sys
import textwrap
import tokenize
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

WIDTH = 100
MAX_LINES = 40  # a longer test is not written
Style = Literal["invariance", "error", "pin"]

_PINNED = "This records today's behaviour, right or wrong."
_HEADER = '''"""Tests for mutants of {module} that survived, written by headcheck.

Each was run, and passes on the code as it was and fails on the mutants that it names.
"""'''


@dataclass(frozen=True)
class Draft:
    """The parts of one test function. `lines` are its statements, not yet indented."""

    name: str
    claim: str  # its docstring
    style: Style
    imports: Sequence[str]
    lines: Sequence[str]
    fixtures: Sequence[str] = ()

    def body(self) -> list[str]:
        """The statements, indented and broken to fit the page."""
        statements = "\n".join(self.lines).split("\n")
        return [broken for line in statements for broken in _fit(f"    {_double_quoted(line)}")]

    @property
    def is_small(self) -> bool:
        if sum(map(len, self.lines)) > MAX_LINES * WIDTH:
            return False
        body = self.body()
        return len(body) <= MAX_LINES and max(map(len, body)) <= 4 * WIDTH

    def source(self, mutants: Sequence[str]) -> str:
        """The test function. `mutants` has a line about each mutant that it kills."""
        words = self.claim.replace("\\", "").replace('"', "'") + f" {_PINNED}" * (self.style != "invariance")
        docstring = f'"""{words}"""'
        comments = [f"    # Kills {textwrap.shorten(_printable(line), WIDTH + 8)}" for line in mutants]
        head = f"def {self.name}({', '.join(self.fixtures)}):"
        return "\n".join([head, textwrap.indent(docstring, "    "), *comments, *self.body()])


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _tokens(line: str) -> list[tokenize.TokenInfo]:
    try:
        return list(tokenize.generate_tokens(io.StringIO(line).readline))
    except (tokenize.TokenError, SyntaxError):  # part of a string of several lines
        return []


def _double_quoted(line: str) -> str:
    for token in _tokens(line):
        text, end = token.string.lstrip("b"), token.end[1]
        start = end - len(text)
        if token.type == tokenize.STRING and text[0] == "'" and '"' not in text and "'" not in text[1:-1]:
            line = f'{line[:start]}"{text[1:-1]}"{line[end:]}'
    return line


def _widest_brackets(line: str) -> list[int]:
    """Where the widest outermost pair of brackets opens, has its commas, and closes."""
    groups: list[list[int]] = [[]]
    depth = 0
    for token in (token for token in _tokens(line) if token.type == tokenize.OP):
        depth -= token.string in ")]}"
        if token.string in "([{" and not depth:
            groups.append([])
        if (token.string in "([{)]}" and not depth) or (token.string == "," and depth == 1):
            groups[-1].append(token.start[1])
        depth += token.string in "([{"
    return max(groups, key=lambda group: group[-1] - group[0] if group else 0)


def _fit(line: str) -> list[str]:
    """Break a line inside its brackets: as one block if that fits, or else into items or rows of numbers."""
    if len(line) <= WIDTH or not (marks := _widest_brackets(line)):
        return [line]
    indent = line[: len(line) - len(line.lstrip())]
    inner, inside = f"{indent}    ", line[marks[0] + 1 : marks[-1]]
    items = [line[start + 1 : end].strip() for start, end in zip(marks, marks[1:], strict=False)]  # noqa: RUF007
    if len(items) == 1 or len(inner + inside) <= WIDTH or "lambda " in inside or " for " in inside:
        middle = _fit(inner + inside)
    elif all(" " not in item and len(item) < 20 for item in items):
        middle = textwrap.wrap(
            inside, WIDTH, initial_indent=inner, subsequent_indent=inner, break_on_hyphens=False
        )
    else:
        middle = [broken for item in filter(None, items) for broken in _fit(f"{inner}{item},")]
    return [line[: marks[0] + 1], *middle, indent + line[marks[-1] :]]


def _import_block(imports: Iterable[str], package: str) -> str:
    """The standard library, other libraries and the project, as isort would have them."""
    names: dict[str, set[str]] = {}
    plain = set()
    for line in imports:
        if line.startswith("from "):
            names.setdefault(line.split()[1], set()).add(line.split()[-1])
        else:
            plain.add(line)
    lines = sorted(plain) + [f"from {home} import {', '.join(sorted(names[home]))}" for home in sorted(names)]
    sections: list[list[str]] = [[], [], []]
    for line in lines:
        top = line.split()[1].partition(".")[0]
        bracketed = line.replace(" import ", " import (") + ")"
        section = 2 if top == package else 0 if top in sys.stdlib_module_names else 1
        sections[section] += _fit(bracketed) if len(line) > WIDTH else [line]
    return "\n\n".join("\n".join(section) for section in sections if section)


def file_source(module: str, tests: Sequence[tuple[Draft, Sequence[str]]]) -> str:
    """A test file for one module, from each draft and the lines about its mutants."""
    imports = _import_block({line for draft, _ in tests for line in draft.imports}, module.partition(".")[0])
    functions = "\n\n\n".join(draft.source(mutants) for draft, mutants in tests)
    return f"{_HEADER.format(module=module)}\n\n{imports}\n\n\n{functions}\n"

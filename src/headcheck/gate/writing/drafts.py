"""A test before it is proven, and the source of a file of tests."""

import itertools
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from headcheck.support.names import printable

WIDTH = 100
MAX_LINES = 25  # a longer test is not written
Style = Literal["invariance", "error", "pin"]

MAX_MUTANTS_NAMED = 3

_HEADER = '''"""Tests for mutants of {module} that survived, written by headcheck.

Expected values are what the code gave when these were written: check that they are right.
"""'''


@dataclass(frozen=True)
class Draft:
    """The parts of one test function. `lines` are its statements, not yet indented."""

    name: str
    claim: str  # its docstring, if its name does not say it all
    style: Style
    imports: Sequence[str]  # and the definitions of helpers
    lines: Sequence[str]
    fixtures: Sequence[str] = ()
    circumstances: Sequence[str] = ()  # words that tell it from another test of the same name

    @property
    def is_small(self) -> bool:
        return sum(1 + len(line) // WIDTH for line in "\n".join(self.lines).split("\n")) <= MAX_LINES

    def source(self, mutants: Sequence[str]) -> str:
        """The test function. `mutants` has a line about each mutant that it kills."""
        lines = [f"def {self.name}({', '.join(self.fixtures)}):"]
        if self.claim:
            lines.append(f'    """{self.claim}"""')
        for line in mutants[:MAX_MUTANTS_NAMED]:
            lines.append(f"    # Kills {textwrap.shorten(printable(line), WIDTH + 8, placeholder=' ...')}")
        if len(mutants) > MAX_MUTANTS_NAMED:
            lines.append(f"    # and {len(mutants) - MAX_MUTANTS_NAMED} more")
        return "\n".join([*lines, textwrap.indent("\n".join(self.lines), "    ")])


def _is_helper(source: str) -> bool:
    return not source.startswith(("import ", "from "))


def in_order(imports: Iterable[str]) -> list[str]:
    """The imports, and then the helpers that need them."""
    return sorted(imports, key=lambda source: (_is_helper(source), source))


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

    def section(line: str) -> tuple[bool, bool]:
        top = line.split()[1].partition(".")[0]
        return top == package, top not in sys.stdlib_module_names

    return "\n\n".join(
        "\n".join(group) for _, group in itertools.groupby(sorted(lines, key=section), section)
    )


def file_source(module: str, tests: Sequence[tuple[Draft, Sequence[str]]]) -> str:
    """A test file for one module, from each draft and the lines about its mutants."""
    import black

    needed = {line for draft, _ in tests for line in draft.imports}
    helpers = set(filter(_is_helper, needed))
    imports = _import_block(needed - helpers, module.partition(".")[0])
    functions = "\n\n\n".join([*sorted(helpers), *(draft.source(mutants) for draft, mutants in tests)])
    text = f"{_HEADER.format(module=module)}\n\n{imports}\n\n\n{functions}\n"
    return black.format_str(text, mode=black.Mode(line_length=WIDTH))

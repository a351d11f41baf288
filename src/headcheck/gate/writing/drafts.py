"""A test before it is proven, its name, and the source of a file of tests."""

import itertools
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from headcheck.gate.writing.values import (
    Array,
    Fixed,
    Instance,
    Number,
    Parameter,
    Scenario,
    Value,
    arguments_in,
    arrays_in,
    snake_case,
)
from headcheck.support.names import printable

WIDTH = 100
MAX_LINES = 25  # a longer test is not written
Style = Literal["invariance", "error", "pin"]
MAX_MUTANTS_NAMED = 3
MAX_NAME, MAX_OWNER = 80, 12  # a method's test is not named for a class with a longer name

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
    oddities: int = 0  # its arrays, given or expected, on which much of the computation vanishes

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


def identifier(text: str) -> str:
    """`-0.5` gives `minus_0_5`."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<!\w)-(?=\d)", "minus ", text.lower()))
    return "_".join(words)


def _argument(parameter: Parameter, part: Value) -> str:
    if isinstance(part, Number) and isinstance(part.value, bool):
        return parameter.name if part.value else f"no_{parameter.name}"
    if isinstance(part, Number):
        return f"{parameter.name} {part.value:g}"
    if isinstance(part, Fixed) and len(part.code) < 20:
        return f"{parameter.name} {part.code.removeprefix('torch.')}"
    return parameter.name


def circumstances(scenario: Scenario) -> Iterator[str]:
    """What sets a call apart, the most telling first: precision, options, earlier calls, the rest."""
    given = [(at, p, part) for at, p, part in arguments_in(scenario) if not p.is_default(part)]
    given.sort(key=lambda found: len(found[0]))  # the call's own arguments, then its object's
    yield from (f"in {array.dtype}" for array in arrays_in(scenario) if array.dtype.endswith("float16"))
    yield from (f"with {_argument(p, part)}" for _, p, part in given if p.default)
    if isinstance(target := scenario.target, Instance):
        for step in target.calls[-1:]:
            method = "".join(re.findall(r"\}\.(\w+)", step.text)) or "call"
            yield f"after {method}" if step.times == 1 else f"after {step.times} {method}s"
    if isinstance(target, Instance) and isinstance(target.constructor, Fixed):
        yield f"for {snake_case(target.constructor.code)}"
    scalars = [(p, part) for _, p, part in given if not p.default and isinstance(part, Number | Fixed)]
    yield from (f"for {_argument(*scalar)}" for scalar in scalars)
    for array in [part for _, _, part in given if isinstance(part, Array)]:
        yield f"for shape {'x'.join(map(str, array.shape))}"


def distinct_names(drafts: Sequence[Draft]) -> Iterator[str]:
    """Each draft's name, with those of its circumstances that tell it from its namesakes."""
    taken: Counter[str] = Counter()
    for draft in drafts:
        name, namesakes = draft.name, [one for one in drafts if one.name == draft.name and one is not draft]
        for words in filter(None, draft.circumstances):
            if len(name + words) < MAX_NAME and any(words not in one.circumstances for one in namesakes):
                name += f"_{words}".replace("_with_", "_and_") if "_with_" in name else f"_{words}"
                namesakes = [one for one in namesakes if words in one.circumstances]
        taken[name] += 1
        yield name if taken[name] == 1 else f"{name}_case_{taken[name]}"


def name_for(scenario: Scenario, check: str) -> str:
    """Such as `test_crf_decode_output`."""
    *owners, name = scenario.function.split(".")
    target = scenario.target
    called = target.constructor if isinstance(target, Instance) else target
    if owners and isinstance(called, Fixed):  # the class that is used, which may have inherited the method
        owners = [called.code]
    owner = " ".join(map(snake_case, owners))
    if owners and (scenario.constructs or name in ("__call__", "forward")):
        name = ""
    elif len(owner) > MAX_OWNER:
        owner = ""
    return identifier(f"test {owner} {name} {check}")


def _is_helper(source: str) -> bool:
    return not source.startswith(("import ", "from "))


def in_order(imports: Iterable[str]) -> list[str]:
    """The imports, and then the helpers that need them."""
    return sorted(imports, key=lambda source: (_is_helper(source), source))


def _import_block(imports: set[str], package: str) -> str:
    """The standard library, other libraries and the project, as isort would have them."""
    names: dict[str, set[str]] = defaultdict(set)
    lines = sorted(line for line in imports if line.startswith("import "))
    for line in sorted(imports - {*lines}):
        names[line.split()[1]].add(line.split()[-1])
    lines += [f"from {home} import {', '.join(sorted(names[home]))}" for home in names]

    def section(line: str) -> tuple[bool, bool]:
        top = line.split()[1].partition(".")[0]
        return top == package, top not in sys.stdlib_module_names

    sections = itertools.groupby(sorted(lines, key=section), section)
    return "\n\n".join("\n".join(group) for _, group in sections)


def file_source(module: str, tests: Sequence[tuple[Draft, Sequence[str]]]) -> str:
    """A test file for one module, from each draft and the lines about its mutants."""
    import black

    needed = {line for draft, _ in tests for line in draft.imports}
    helpers = set(filter(_is_helper, needed))
    imports = _import_block(needed - helpers, module.partition(".")[0])
    functions = "\n\n\n".join([*sorted(helpers), *(draft.source(mutants) for draft, mutants in tests)])
    text = f"{_HEADER.format(module=module)}\n\n{imports}\n\n\n{functions}\n"
    return black.format_str(text, mode=black.Mode(line_length=WIDTH))

"""Write the script that reproduces a finding without headcheck, by cutting what it needs from our source."""

import ast
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from headcheck.auditing.check import Check, Finding, Subject
from headcheck.auditing.comparison import gap
from headcheck.auditing.standalone.calling import FunctionModule, cast
from headcheck.auditing.standalone.copying import building
from headcheck.auditing.standalone.loading import load_pickled
from headcheck.auditing.standalone.preserving import preserved
from headcheck.auditing.standalone.redirecting import files_kept
from headcheck.auditing.subjects.run import Run
from headcheck.support.errors import HarnessError

_OF_MODEL = """
def load(seed=0):
    torch.manual_seed(seed)
    return {load}


def reproduce(model):
    model = model if isinstance(model, nn.Module) else FunctionModule(model)
    with cast(model.eval(), {dtype}):
{body}


if __name__ == "__main__":
    reproduce(load())
"""
_OF_RUN = """
def reproduce(make):
    \"\"\"`make` takes no arguments and returns the trainer.\"\"\"
    with preserved(make), files_kept():
        with building({shrink}):
            run = Run("run", make(), {make}, {shrink})
        model, load = run.model, run.load
{body}


if __name__ == "__main__":
    reproduce(lambda: {load})
"""
_OF_SCRIPT = """
def load():
    return {path!a}, *{args!a}


def reproduce(command):
    with files_kept():
        run = watch_script(command[0], command[1:], {shrink})
        model, load = run.model, run.load
{body}


if __name__ == "__main__":
    reproduce(load())
"""
_MEASURE = """\
got, expected = {measurement}(model, CALL, **INPUT{load})
error = gap(got, expected)
print("got:       ", got)
print({label!r}, expected)
print("difference:", error)
assert error {relation} {tolerance:.3g}, {fault!r}"""
_CODE = """\
try:
{code}
except AssertionError as error:
    raise AssertionError({fault!r}) from error"""
_CHECK = """\
found = [one for one in run.attempt({check}) if isinstance(one, Finding) and one.fault.name == {fault!r}]
for one in found:
    print(one.message, one.example, one.comparison.error, "against", one.comparison.tolerance)
assert not found, {fault!r}"""


@functools.cache
def _top_level(module: str) -> dict[str, str | tuple[str, str]]:
    """By name: the source that defines or imports it in a module; for one of our own, its module and name."""
    text = inspect.getsource(importlib.import_module(module))
    lines = re.sub(r"  # type: ignore.*", "", text).splitlines()
    found: dict[str, str | tuple[str, str]] = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = getattr(node, "module", "")
            for alias in node.names:
                line = f"from {home} import {ast.unparse(alias)}" if home else f"import {ast.unparse(alias)}"
                is_ours = home.startswith("headcheck")
                found[alias.asname or alias.name.partition(".")[0]] = (home, alias.name) if is_ours else line
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            decorators = [f"@{ast.unparse(one)}" for one in node.decorator_list]
            kept = [line for line in decorators if not line.startswith("@check(")]
            found[node.name] = "\n".join([*kept, *lines[node.lineno - 1 : node.end_lineno]])
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                found[ast.unparse(name)] = "\n".join(lines[node.lineno - 1 : node.end_lineno])
    return found


@functools.cache
def _globals_in(source: str) -> list[str]:
    nodes = list(ast.walk(ast.parse(source)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return [node.id for node in names if node.id not in local]


def _gather(module: str, name: str, parts: dict[str, str]) -> None:
    """Add the source of a module's name to `parts`, after all that it uses."""
    source = _top_level(module).get(name)
    if isinstance(source, tuple):
        _gather(*source, parts)
    elif source and name in parts and parts[name] != source:
        raise HarnessError(f"a script would have two meanings of {name}")
    elif source and name not in parts:
        parts[name] = source
        for used in _globals_in(source):
            _gather(module, used, parts)
        parts[name] = parts.pop(name)


def standalone(main: str, comment: str, uses: Iterable[Any]) -> str:
    """The source `main` under a comment, with the functions and classes that it uses and all that they do."""
    parts: dict[str, str] = {}
    for used in uses:
        _gather(used.__module__, used.__name__, parts)
    imports = {source for source in parts.values() if source.startswith(("import ", "from "))}
    definitions = [source for source in dict.fromkeys(parts.values()) if source not in imports]
    imports |= {"import torch", "from math import inf, nan", "from torch import nn"}
    about = ["This ends in an error for as long as the fault is there."]
    about += textwrap.wrap(ascii(comment)[1:-1], 100)
    head = [*(f"# {line}" for line in about), "", *sorted(imports, key=lambda line: (line[0] == "f", line))]
    return "\n\n\n".join(["\n".join(head), *definitions, main.strip()]) + "\n"


def _literal(name: str, values: dict[str, Any]) -> str:
    items = [f"    {key!r}: {value!a},\n" for key, value in values.items() if key != "load"]
    return f"{name} = {{\n{''.join(items)}}}\n"


def script(subject: Subject, declared: Check, finding: Finding) -> str:
    """A program that ends in an error for as long as the fault is there."""
    found, fault, recipe = finding.comparison, finding.fault.name, finding.recipe or subject.recipe
    assert recipe is not None
    uses: list[Any] = [recipe.loader]
    if found.code:
        constants, body = "", _CODE.format(code=textwrap.indent(found.code, " " * 4), fault=fault)
    elif found.measurement is None:
        constants, body = "", _CHECK.format(check=declared.function.__name__, fault=fault)
        uses += [declared.function, Finding]
    else:
        constants = _literal("CALL", found.call) + _literal("INPUT", found.arguments) + "\n"
        body = _MEASURE.format(
            measurement=found.measurement.__name__,
            load=", load=load" if found.arguments.get("load") else "",
            label="the other: " if found.should_differ else "expected:  ",
            relation=">" if found.should_differ else "<=",
            tolerance=found.tolerance,
            fault=fault,
        )
        uses += [found.measurement, gap]
    load = f"{recipe.loader.__name__}({', '.join(f'{k}={v!a}' for k, v in recipe.arguments.items())})"
    body = textwrap.indent(body, " " * 8)
    if isinstance(subject, Run) and subject.watched:
        main = _OF_SCRIPT.format(body=body, shrink=subject.shrink, **recipe.arguments)
        uses += [files_kept]
    elif isinstance(subject, Run):
        main = _OF_RUN.format(body=body, load=load, shrink=subject.shrink, make=subject.make and "make")
        uses += [preserved, files_kept, building, Run]
    else:
        as_loaded = found.dtype == subject.describe()["dtype"] and recipe.loader is not load_pickled
        main = _OF_MODEL.format(body=body, load=load, dtype=None if as_loaded else f"torch.{found.dtype}")
        uses += [FunctionModule, cast]
    return standalone(constants + main, f"{fault}: {finding.message}", uses)

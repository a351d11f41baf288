"""Write scripts: a measurement and a loader from `portable`, all that they use, and the input."""

import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from headcheck.auditing.findings import Evidence, Finding, Recipe
from headcheck.auditing.portable.loading import load_pickled

_MAIN = """
CALL = {call}
INPUT = {arguments}


def load(seed=0):
    torch.manual_seed(seed)
    return {load}


def reproduce(model):
    model = model if isinstance(model, nn.Module) else Function(model)
    with cast(model.eval(), torch.{dtype}):
        got, expected = {measurement}(model, CALL, **INPUT{loader})
    error = gap(got, expected)
    print("got:       ", got)
    print({label!r}, expected)
    print("difference:", error)
    assert error {relation} {tolerance!r}, {fault!r}


if __name__ == "__main__":
    reproduce(load())
"""


PORTABLE = (Path(__file__).parent / "portable",)


@functools.cache
def _library(folders: tuple[Path, ...]) -> tuple[dict[str, str], dict[str, str]]:
    """By name: the source of everything that the folders define, and the line for all that they import."""
    definitions, imports = {}, {"nan": "from math import nan", "inf": "from math import inf"}
    for path in sorted(path for folder in folders for path in folder.glob("*.py")):
        text = path.read_text(encoding="utf-8")
        lines = re.sub(r"  # type: ignore.*", "", text).splitlines()
        for node in ast.parse(text).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None)
                for alias in [] if str(module).startswith("headcheck") else node.names:
                    start = f"from {module} " if module else ""
                    imports[alias.asname or alias.name] = f"{start}import {ast.unparse(alias)}"
            elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
                definitions[name] = "\n".join(lines[first - 1 : node.end_lineno])
    return definitions, imports


def _gather(source: str, parts: dict[str, str], lines: set[str], folders: tuple[Path, ...]) -> None:
    """Add what `source` needs to `parts`, each after what it needs itself, and its imports to `lines`."""
    definitions, imports = _library(folders)
    nodes = list(ast.walk(ast.parse(source)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {n.id for n in names if isinstance(n.ctx, ast.Store)} | {
        n.arg for n in nodes if isinstance(n, ast.arg)
    }
    for name in dict.fromkeys(node.id for node in names if node.id not in local):
        if name in imports:
            lines.add(imports[name])
        elif name in definitions and name not in parts:
            parts[name] = ""
            _gather(definitions[name], parts, lines, folders)
            del parts[name]
            parts[name] = definitions[name]


def _literal(values: dict[str, Any]) -> str:
    return "{\n" + "".join(f"    {key!r}: {value!a},\n" for key, value in values.items()) + "}"


def script(finding: Finding, evidence: Evidence, recipe: Recipe, own_dtype: str) -> str:
    """A program that ends in an error for as long as the fault is there."""
    recipe = evidence.recipe or recipe
    arguments = {name: value for name, value in evidence.arguments.items() if name != "load"}
    reloads = "load" in inspect.signature(evidence.measurement).parameters and evidence.arguments.get("load")
    main = _MAIN.format(
        call=_literal(evidence.call),
        arguments=_literal(arguments),
        load=f"{recipe.loader.__name__}({', '.join(f'{k}={v!a}' for k, v in recipe.arguments.items())})",
        dtype=evidence.dtype,
        measurement=evidence.measurement.__name__,
        loader=", load=load" if reloads else "",
        label="the other: " if evidence.should_differ else "expected:  ",
        relation=">" if evidence.should_differ else "<=",
        tolerance=float(f"{evidence.tolerance:.3g}"),
        fault=finding.fault,
    )
    if evidence.dtype == own_dtype and recipe.loader is not load_pickled:
        main = re.sub(r"    with cast\(.*\n    ", "    model.eval()\n", main)
    return standalone(main, f"{finding.fault}: {finding.message}")


def standalone(main: str, comment: str, folders: tuple[Path, ...] = PORTABLE) -> str:
    """The source `main` under a comment, with every definition and import that it needs from the folders."""
    parts: dict[str, str] = {}
    lines: set[str] = set()
    _gather(main, parts, lines, folders)
    about = textwrap.wrap(ascii(comment)[1:-1], 100)
    head = [
        f"# {line}" for line in ["This ends in an error for as long as the model has this fault.", *about]
    ]
    head += ["", *sorted(lines, key=lambda line: (line.startswith("from"), line))]
    return "\n\n\n".join(["\n".join(head), *parts.values(), main.strip()]) + "\n"

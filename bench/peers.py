"""Stock mutmut and pytest-gremlins as their users run them, and which of our mutants are mutmut's."""

import ast
import contextlib
import json
import os
import subprocess
from pathlib import Path

from mutmut.mutation.file_mutation import mutate_file_contents
from mutmut.mutation.trampoline_templates import mangle_function_name
from mutmut.stats import status_by_exit_code

from headcheck.engine.local import available_cores
from headcheck.engine.reach import Function, outer_functions
from headcheck.gate.finding.plan import Planned

from .packages import PIP, Cost, timed

GREMLINS = "pytest-gremlins==1.12.2"


def _syntax(function: Function) -> str:
    return "".join(map(ast.dump, (function.args, *function.body)))


def shared_mutants(tree: Path, planned: list[Planned]) -> dict[str, str]:
    """mutmut's name for each of ours that it makes too, to the same syntax tree."""
    names = {}
    with contextlib.chdir(tree):  # where mutmut reads its settings
        for file, module, source in dict.fromkeys((m.file, m.module, m.source) for m in planned):
            mutated = mutate_file_contents(file, source)
            for function, _ in outer_functions(ast.parse(mutated.code)):
                if function.name in mutated.mutant_names:
                    key = module, function.name.partition("__mutmut_")[0], _syntax(function)
                    names.setdefault(key, f"{module}.{function.name}")
    shared = {}
    for mutant in planned:
        for function, owner in outer_functions(ast.parse(mutant.mutant.apply(mutant.source))):
            name = mangle_function_name(name=function.name, class_name=owner or None)
            around = function.lineno <= mutant.lines[0] <= function.end_lineno
            if around and (theirs := names.get((mutant.module, name, _syntax(function)))):
                shared[mutant.id] = theirs
    return shared


def mutmut(tree: Path, names: list[str]) -> tuple[Cost, dict[str, str]]:
    cost = timed(tree, ["-P", "-m", "mutmut", "run", f"--max-children={available_cores()}", *names])
    codes = {}
    for path in (tree / "mutants").rglob("*.py.meta"):
        codes |= json.loads(path.read_bytes())["exit_code_by_key"]
    statuses = {name: status_by_exit_code[codes[name]] for name in names}
    assert "not checked" not in statuses.values()
    return cost, statuses


def install_gremlins(folder: Path) -> Path:
    """Into a folder of its own: in the environment, every other pytest run would load it."""
    subprocess.run([*PIP, "install", "--no-deps", "--target", folder, GREMLINS], check=True)
    return folder


def gremlins(tree: Path, installed: Path, arguments: list[str]) -> tuple[Cost, list[str]]:
    command = ["-m", "pytest", "-q", "--gremlins", f"--gremlin-workers={available_cores()}"]
    path = os.pathsep.join([str(tree), str(installed)])  # or its workers would import the installed headcheck
    cost = timed(tree, [*command, "--gremlin-report=json", *arguments], PYTHONPATH=path)
    report = json.loads((tree / "coverage" / "gremlins" / "gremlins.json").read_bytes())
    return cost, [result["status"] for result in report["results"]]

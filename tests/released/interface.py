"""Describe the installed headcheck's interface: its modules, names, signatures, commands and flags.

To record a release, run this with that release installed: `python interface.py > data/interface.json`.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil

# What is promised beside every `__all__`. None stands for all the public functions and classes of the module.
PROMISED = {
    "headcheck.verify": None,
    "headcheck.mutate": None,
    "headcheck.check": None,
    "headcheck.report.documents": None,
    "headcheck.assignment": ["load_assignment", "Assignment"],
    "headcheck.options": ["Options"],
    "headcheck.engine.cache": ["Cache"],
    "headcheck.engine.local": ["LocalExecutor"],
    "headcheck.engine.distributed": ["DaskExecutor"],
    "headcheck.snapshot": ["take_suite", "take_solution"],
    "headcheck.progress": None,
    "headcheck.errors": None,
    "headcheck.cli": ["main"],
    "headcheck.impl.gpt2_weights": ["load_gpt2"],
    "headcheck.auditing.api": ["audit"],
    "headcheck.auditing.report": ["AuditReport"],
}


def parameters(thing):
    """Each parameter's name, kind and whether it is required; None for what has no signature."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [[p.name, p.kind.name, p.default is p.empty and p.kind not in variadic] for p in found]


def members(thing):
    """The public fields and methods that one of our classes defines."""
    if not inspect.isclass(thing):
        return []
    ours = [vars(base) for base in thing.__mro__ if base.__module__.startswith("headcheck")]
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return sorted({name for names in (*ours, fields) for name in names if not name.startswith("_")})


def flags(parser, words):
    """By command, such as "policy fit": each flag or positional, with what it takes."""
    found = {words: {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                found |= flags(child, f"{words} {name}")
        else:
            position = sum(name.startswith("argument") for name in found[words]) + 1
            for name in action.option_strings or [f"argument {position}"]:
                takes = {"choices": action.choices and list(action.choices), "takes_value": action.nargs != 0}
                found[words][name] = takes | {"required": action.required and action.nargs != "*"}
    return found


def commands():
    from headcheck import cli

    found = {}
    for name in cli.COMMANDS:
        (actions,) = cli._parser([name])._subparsers._group_actions
        found |= flags(actions.choices[name], name)
    return found


def _names(path):
    module = importlib.import_module(path)
    own = [
        n
        for n, v in vars(module).items()
        if getattr(v, "__module__", None) == module.__name__ and n[0] != "_"
    ]
    names = [*getattr(module, "__all__", ()), *((PROMISED[path] or own) if path in PROMISED else ())]
    things = {name: getattr(module, name) for name in names}
    return {name: {"parameters": parameters(it), "members": members(it)} for name, it in things.items()}


def describe():
    import headcheck
    from headcheck.assignment import load_assignment
    from headcheck.assignment_file import built_in

    packages = ["headcheck", *(f"headcheck.{name}" for name in ("impl", "oracles", "properties", "mutants"))]
    walks = (pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}.") for name in packages)
    modules = sorted({*packages, *(module.name for walk in walks for module in walk)})
    modules = [name for name in modules if not name.rpartition(".")[2].startswith(("__main__", "test_"))]
    return {
        "version": headcheck.__version__,
        "modules": modules,
        "names": {path: names for path in modules if (names := _names(path))},
        "commands": commands(),
        "mutants": {name: sorted(m.id for m in load_assignment(name).mutants) for name in built_in()},
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))

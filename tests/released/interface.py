"""Describe the installed headcheck's interface: its documented names, signatures, commands and flags.

To record a release, run this with that release installed: `python interface.py > data/interface.json`.
"""

import argparse
import dataclasses
import importlib
import inspect
import json

# The modules that the manual shows, with the names that it gives; an empty list is their `__all__`.
DOCUMENTED = {
    "headcheck": [],
    "headcheck.api": [],
    "headcheck.impl": [],
    "headcheck.impl.encoder": [],
    "headcheck.impl.fast": [],
    "headcheck.impl.gpt2_weights": ["load_gpt2"],
    "headcheck.impl.heads": [],
    "headcheck.impl.surgery": [],
    "headcheck.impl.tabular": [],
    "headcheck.properties.strategies": [],
    "headcheck.sandbox": ["available"],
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
    names = DOCUMENTED[path] or module.__all__
    things = {name: getattr(module, name) for name in names}
    return {name: {"parameters": parameters(it), "members": members(it)} for name, it in things.items()}


def describe():
    import headcheck
    from headcheck.course.assignment import load_assignment
    from headcheck.course.assignment_file import built_in

    return {
        "version": headcheck.__version__,
        "names": {path: _names(path) for path in DOCUMENTED},
        "commands": commands(),
        "mutants": {name: sorted(m.id for m in load_assignment(name).mutants) for name in built_in()},
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))

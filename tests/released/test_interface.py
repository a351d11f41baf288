"""A program written against a released headcheck keeps working."""

import importlib
import json
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "data" / "interface.json").read_text())
TODAY = runpy.run_path(str(HERE / "interface.py"))
WITHDRAWN = {("bundle", "argument 1"): {"classroom"}}  # GitHub Classroom is retired
NAMES = [(module, name) for module, names in RELEASED["names"].items() for name in names]


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_a_name_takes_the_calls_that_it_took(module, name):
    was, thing = RELEASED["names"][module][name], getattr(importlib.import_module(module), name)
    assert set(was["members"]) <= set(TODAY["members"](thing))
    if was["parameters"] is None:
        return
    old, new = was["parameters"], TODAY["parameters"](thing)
    by_position = [[name for name, kind, _ in each if kind.startswith("POSITIONAL")] for each in (old, new)]
    assert by_position[1][: len(by_position[0])] == by_position[0]
    if not any(kind == "VAR_KEYWORD" for _, kind, _ in new):
        assert {name for name, kind, _ in old if kind == "KEYWORD_ONLY"} <= {name for name, _, _ in new}
    assert {name for name, _, required in new if required} <= {name for name, _, required in old if required}


def test_every_command_takes_the_flags_that_it_took():
    commands = TODAY["commands"]()
    for command, flags in RELEASED["commands"].items():
        for flag, was in flags.items():
            now = commands[command][flag]
            assert now["takes_value"] == was["takes_value"], (command, flag)
            kept = set(was["choices"] or ["any"]) - WITHDRAWN.get((command, flag), set())
            assert now["choices"] is None or kept <= set(now["choices"]), (command, flag)
        required = [{flag for flag in each if each[flag]["required"]} for each in (commands[command], flags)]
        assert required[0] <= required[1], command


@pytest.mark.parametrize("name", RELEASED["mutants"])
def test_curated_mutants_keep_their_ids(name):
    from headcheck.course.assignment import load_assignment

    assert set(RELEASED["mutants"][name]) <= {mutant.id for mutant in load_assignment(name).mutants}

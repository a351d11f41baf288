"""A program written against a released headcheck keeps working."""

import importlib
import json
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "data" / "interface.json").read_text())
TODAY = runpy.run_path(str(HERE / "interface.py"))
NAMES = [(module, name) for module, names in RELEASED["names"].items() for name in names]


def test_every_module_imports_under_its_old_path():
    failures = {}
    for name in RELEASED["modules"]:
        try:
            importlib.import_module(name)
        except ImportError as error:
            failures[name] = str(error)
    assert failures == {}


def test_an_old_path_gives_the_new_module_itself():
    from headcheck import errors
    from headcheck.policy.head import __name__ as name
    from headcheck.support import errors as moved

    assert errors is moved and name == "headcheck.recipes.policy.head"
    for missing in ("headcheck.report.nothing", "headcheck.policy.nothing"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(missing)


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
            assert now["choices"] is None or set(was["choices"] or ["any"]) <= set(now["choices"]), (
                command,
                flag,
            )
        required = [{flag for flag in each if each[flag]["required"]} for each in (commands[command], flags)]
        assert required[0] <= required[1], command


@pytest.mark.parametrize("name", RELEASED["mutants"])
def test_curated_mutants_keep_their_ids(name):
    from headcheck.assignment import load_assignment

    assert set(RELEASED["mutants"][name]) <= {mutant.id for mutant in load_assignment(name).mutants}


def test_a_released_program_gets_the_reports_that_it_got():
    from headcheck.assignment import load_assignment
    from headcheck.check import check_assignment, check_folder, find_solution
    from headcheck.engine.local import LocalExecutor
    from headcheck.mutate import mutate
    from headcheck.options import Options
    from headcheck.report.documents import check_report, mutate_report, verify_report
    from headcheck.snapshot import take_solution, take_suite
    from headcheck.verify import verify

    data = HERE / "data"
    assignment, options = load_assignment(data / "course" / "assignment.toml"), Options(seed=0, matrix=True)
    strong, weak = data / "class" / "student-a", data / "class" / "student-b"
    with LocalExecutor(2) as executor:
        solution = take_solution(find_solution(strong, assignment.module), assignment.module)
        verified = verify(assignment, executor, options, solution, "theirs", student=True)
        graded = mutate(assignment, executor, options, take_suite(weak, assignment.module), "weak")
        checked = check_folder(strong, assignment, executor, options)
        assert check_assignment(assignment, executor, options).passed
    stored = json.loads((data / "reports" / "mutate.json").read_text())
    assert verified.passed and verified.score == verify_report(verified)["score"] == 1
    assert not graded.passed and graded.score == mutate_report(graded, "none")["score"] == stored["score"]
    assert {m.id: v.status for m, v in graded.verdicts} == {m["id"]: m["status"] for m in stored["mutants"]}
    assert list(graded.tests.values()) == [None] * len(stored["tests"])
    assert checked.passed and check_report(checked)["passed"] and not any(o.bad for o in checked.own_code)

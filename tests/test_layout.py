"""Each folder and each floor imports only what it may. The oracles' independence rests on this."""

import ast
import graphlib
import inspect
import sys
import tomllib
from pathlib import Path

import pytest

from headcheck import api

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "headcheck"
MAY_IMPORT = {
    "impl": ("headcheck.impl",),
    "impl/fast": (),
    "oracles": ("headcheck.oracles",),
    "properties": ("headcheck.properties", "headcheck.oracles"),
    "properties/strategies": ("headcheck.properties.strategies",),
    "mutants": ("headcheck.mutants",),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # impl/fast is made to be copied out, so its files name each other relatively.
            assert node.level <= (path.parent == ROOT / "impl" / "fast"), f"{path}: imports are absolute"
            if not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules(folder):
    # A decoy is a solution that is stored here, and is never imported as part of the package.
    found = [path for path in (ROOT / folder).rglob("*.py") if path.parent.name != "decoys"]
    assert found
    return found


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_its_share_of_headcheck(folder):
    ours = [
        (path.name, name)
        for path in modules(folder)
        for name in imports(path)
        if name.startswith("headcheck")
    ]
    assert [(file, name) for file, name in ours if not name.startswith(MAY_IMPORT[folder])] == []


def test_the_oracles_use_numpy_alone():
    used = {name.partition(".")[0] for path in modules("oracles") for name in imports(path)}
    assert used - sys.stdlib_module_names == {"headcheck", "numpy"}


# Within src/headcheck/, what each part may import.
BASE = {"support"}
ENGINE = BASE | {"engine", "sandbox"}
THIRD = {"course", "grading", "bundles", "gate", "auditing", "recipes"}
FLOORS = {
    "support": set(),
    "sandbox": BASE,
    "engine": ENGINE,
    "course": ENGINE,
    "grading": ENGINE | {"course"},
    "bundles": ENGINE | {"course", "grading"},
    "gate": ENGINE | {"course"},
    "auditing": ENGINE,
    "recipes": ENGINE,
    "api": ENGINE | THIRD,
    "plugin": ENGINE | THIRD,
    "cli": {"api"},
}


def harness_imports():
    """For each of its modules, the others that it imports: at the top, in a function, or for types."""
    files = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in modules("src/headcheck")
    }

    def home(name):
        name = name.removeprefix("headcheck.")
        while name and name not in files:
            name = name.rpartition(".")[0]
        return name

    ours = {
        module: [name for name in imports(path) if name.startswith("headcheck.")]
        for module, path in files.items()
    }
    return {
        module: set(map(home, names)) - {"", module} for module, names in ours.items() if module[0] != "_"
    }


def test_each_floor_imports_only_from_those_below():
    part = {module: module.partition(".")[0] for module in harness_imports()}
    upward = [
        (module, name)
        for module, names in harness_imports().items()
        for name in names
        if part[name] not in {part[module], *FLOORS[part[module]]}
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_cycle():
    graph = harness_imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


@pytest.mark.skipif(sys.platform == "win32", reason="git may check a link out as a file")
def test_type_checkers_find_each_folder_where_it_is_installed():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    installed = {name: ROOT / folder for name, folder in tools["setuptools"]["package-dir"].items()}
    with_code = {name: folder for name, folder in installed.items() if (folder / "__init__.py").exists()}
    linked = {f"headcheck.{link.name}": link.resolve() for link in (ROOT / "typings" / "headcheck").iterdir()}
    assert linked | {"headcheck": PACKAGE} == with_code
    assert set(tools["mypy"]["packages"]) == set(with_code)


def test_each_function_of_the_interface_is_documented_and_typed():
    manual = (ROOT / "docs" / "reference" / "api.md").read_text("utf-8")
    assert {"verify", "mutate", "check", "grade", "gate", "audit"} <= set(api.__all__)
    assert [name for name in api.__all__ if f"`{name}" not in manual] == []
    for function in filter(inspect.isfunction, (getattr(api, name) for name in api.__all__)):
        assert function.__doc__ and {"return", *inspect.signature(function).parameters} == set(
            function.__annotations__
        )

"""Each top-level folder imports only what it may. The oracles' independence rests on this."""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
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

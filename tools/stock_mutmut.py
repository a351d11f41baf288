"""Run stock `mutmut run` on the reference, in a temporary copy.

mutmut works in a folder named `mutants/`, as one of ours is, and cannot follow the `package-dir` mapping.
So the package is laid out as it is installed, somewhere else. Further arguments go to `mutmut run`:

    python tools/stock_mutmut.py --max-children 2 'headcheck.impl.heads.x_pool*'
"""

import argparse
import collections
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]

PYTEST_SETTINGS = """
[tool.pytest.ini_options]
# torch.compile cannot trace mutmut's trampolines.
addopts = ["--import-mode=importlib", "-pno:headcheck", "-m", "not full", "-k", "not torch_compile"]
markers = ["full"]
# mutmut collects twice in one process, and pytest would escape the backslashes of an id each time.
disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true
"""
MUTMUT_SETTINGS = """
[tool.mutmut]
source_paths = ["headcheck/impl"]
also_copy = ["headcheck", "conftest.py", "suite"]
pytest_add_cli_args_test_selection = {selection}
"""
# The seed is the one that headcheck gives Hypothesis, and it is not asked to shrink there either.
CONFTEST = """
import importlib, sys
import hypothesis.core
from hypothesis import HealthCheck, Phase, settings
from headcheck.properties.profiles import PROFILES

for alias, name in {aliases}.items():
    sys.modules[alias] = importlib.import_module(name)
hypothesis.core.global_force_seed = 0
quick = dict(database=None, deadline=None, phases=[Phase.explicit, Phase.generate])
quick |= dict(max_examples=PROFILES["default"], suppress_health_check=list(HealthCheck))
settings.register_profile("mutmut", **quick)
settings.load_profile("mutmut")
"""


def lay_out(tree: Path) -> None:
    """The package, the tests of our own gate, and mutmut's settings."""
    gate, skip = PROJECT["headcheck"], shutil.ignore_patterns("__pycache__")
    for package, folder in sorted(PROJECT["setuptools"]["package-dir"].items()):
        shutil.copytree(ROOT / folder, tree.joinpath(*package.split(".")), ignore=skip)
    for folder in gate["tests"]:
        shutil.copytree(ROOT / folder, tree / "suite" / folder, ignore=skip)
        (tree / "suite" / folder).with_name("__init__.py").touch()  # or properties/heads would be `heads`
    (tree / "pyproject.toml").write_text(PYTEST_SETTINGS + MUTMUT_SETTINGS.format(selection=["suite"]))
    (tree / "conftest.py").write_text(CONFTEST.format(aliases=gate["aliases"]))


def run(tree: Path, arguments: list[str]) -> int:
    lay_out(tree)
    # mutmut forks after running the tests, and OpenMP hangs in a child once it has started threads.
    variables = os.environ | dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"
    )
    mutmut = [sys.executable, "-P", "-m", "mutmut"]
    if status := subprocess.run([*mutmut, "run", *arguments], cwd=tree, env=variables).returncode:
        return status
    listing = subprocess.check_output(
        [*mutmut, "results", "--all", "true"], cwd=tree, env=variables, text=True
    )
    counts = collections.Counter(line.rpartition(": ")[2] for line in listing.splitlines() if ": " in line)
    print("\nmutmut: " + ", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return 0 if counts["killed"] else 1  # with no kill at all, the tests never saw a mutant


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="work in this new folder, for `mutmut browse`"
    )
    options, arguments = parser.parse_known_args()
    if options.keep:
        if options.keep.exists():
            parser.error(f"{options.keep} exists already")
        return run(options.keep, arguments)
    with tempfile.TemporaryDirectory(prefix="stock-mutmut-") as scratch:
        return run(Path(scratch), arguments)


if __name__ == "__main__":
    sys.exit(main())

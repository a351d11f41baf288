"""headcheck beside the tools that make other mutants: `tox -e tools`.

Each tool gets its own copy of one project, all of its tests, every core and no cache, and mutates one file
with its default operators. The mutants differ, so the figure is the CPU time of all processes, start
included, over the mutants that the tool gave a verdict.
"""

import dataclasses
import shutil
from collections import Counter
from pathlib import Path

import pytest

from . import other_tools
from .test_peers import PROJECTS

pytestmark = pytest.mark.full

TOOLS = ("headcheck", "headcheck_quick", "mutmut", "moonbuggy", "fermut", "irradiate")
# For each project, the file to mutate and its tests.
FILES = {
    "inflection": ("inflection/__init__.py", "test_inflection.py"),
    "cachetools": ("src/cachetools/func.py", "tests"),
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return other_tools.install(tmp_path_factory.mktemp("tools"))


@pytest.mark.parametrize("name", FILES)
def test_time_for_each_mutant(benchmark, tmp_path, programs, name):
    source, tests = FILES[name]
    tree = dataclasses.replace(PROJECTS[name], source=source).lay_out(tmp_path / "project")

    def measure():
        for tool in TOOLS:
            if not (programs / tool.removesuffix("_quick")).exists():
                print(f"\n{name}, {tool}: not run, as it does not install on this Python")
                continue
            job = other_tools.Job(programs, shutil.copytree(tree, tmp_path / tool), Path(source), tests)
            statuses = Counter(getattr(other_tools, tool)(job))
            mutants = statuses.total() - statuses["skipped"]
            benchmark.extra_info[tool] = vars(job.cost) | {"statuses": dict(statuses)}
            print(
                f"\n{name}, {tool}: {mutants} mutants in {job.cost.seconds:.1f} s, "
                f"{1000 * job.cost.cpu_seconds / mutants:.0f} ms of CPU each; {dict(statuses)}"
            )
            assert statuses["killed"]

    benchmark.pedantic(measure, rounds=1)

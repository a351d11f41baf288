"""headcheck beside its peers: `tox -e peers`.

Each tool gets its own copy of one tree, the same tests and all cores, and no cache. Its cost is the CPU time
of its command and all descendants. headcheck and stock mutmut run the very same mutants: those that both
make, matched by syntax tree. headcheck does not explain survivors, as mutmut does not. pytest-gremlins has
mutants of its own and starts a process for each, so it gets only some of its operators.
HEADCHECK_BENCH_EVERY=5 takes every fifth mutant, for a trial. HEADCHECK_BENCH_WHOLE=1 takes the whole
reference and all of its tests, in place of the pools and heads.
"""

import os
import re
import runpy
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomli_w

from headcheck.engine.cache import Cache
from headcheck.engine.local import available_cores
from headcheck.gate.finding.plan import plan
from headcheck.gate.project.target import project

from . import peers
from .packages import INFLECTION, Package, headcheck

pytestmark = pytest.mark.full

EVERY = int(os.environ.get("HEADCHECK_BENCH_EVERY", "1"))
KILLS = ("killed", "timeout")

# The reference's pools, heads and losses, and the properties and tests that are about them.
REFERENCE = "headcheck/impl/heads.py"
FUNCTIONS = (
    *("_real_tokens", "hidden_states", "pool", "_cross_entropy"),
    *("SequenceClassifier", "TokenClassifier", "RewardHead", "pairwise_reward_loss"),
)
TESTS = [
    *(f"suite/properties/heads/test_{name}.py" for name in ("pooling", "classifiers", "rewards")),
    "suite/tests/impl/test_input_checks.py",
]
if os.environ.get("HEADCHECK_BENCH_WHOLE"):
    REFERENCE, FUNCTIONS, TESTS = "headcheck/impl", None, ["suite"]
# Continues the pytest table of tools/stock_mutmut.py.
SETTINGS = """
testpaths = {tests}

[tool.mutmut]
source_paths = ["{source}"]
also_copy = ["headcheck", "conftest.py", "suite"]
"""


# The properties' own settings, under the seed that headcheck uses.
CONFTEST = """
import sys
import hypothesis.core
from hypothesis import HealthCheck, settings
from headcheck.impl import heads
from headcheck.properties.profiles import PROFILES

sys.modules["heads"] = heads
hypothesis.core.global_force_seed = 0
usual = dict(database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("usual", max_examples=PROFILES["default"], **usual)
settings.load_profile("usual")
"""


def reference(tree):
    stock = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "stock_mutmut.py"))
    stock["lay_out"](tree)
    settings = stock["PYTEST_SETTINGS"] + SETTINGS.format(tests=TESTS, source=REFERENCE)
    (tree / "pyproject.toml").write_text(settings)
    (tree / "conftest.py").write_text(CONFTEST)
    for part in (tree / "headcheck").iterdir():  # the harness is no part of this project
        if part.is_dir() and part.name not in ("impl", "oracles", "properties"):
            shutil.rmtree(part)
    return tree


@dataclass(frozen=True)
class Project:
    """One file or folder of a package from PyPI, and the tests that both tools get."""

    package: Package
    source: str
    tests: tuple[str, ...] = ()  # by default, all

    def lay_out(self, tree):
        settings = self.package.fetch(tree) / "pyproject.toml"
        settings.touch()
        text = re.sub(r'addopts = \["--cov.*', "", settings.read_text())  # coverage would slow only mutmut
        ours = {"tests": self.tests} if self.tests else {}
        theirs = {"source_paths": [self.package.source], "pytest_add_cli_args_test_selection": self.tests}
        theirs |= {"only_mutate": [self.source]} if self.source.endswith(".py") else {}
        settings.write_text(text + "\n" + tomli_w.dumps({"tool": {"headcheck": ours, "mutmut": theirs}}))
        return tree


PROJECTS = {
    "inflection": Project(INFLECTION, INFLECTION.source),
    "roma": Project(Package("roma", "1.6", "roma"), "roma/euler.py", ("test/test_euler.py",)),
    "cachetools": Project(Package("cachetools", "8.0.5", "src"), "src/cachetools/__init__.py"),
    "peft": Project(
        Package("peft", "0.22.0", "src"), "src/peft/tuners/vblora/layer.py", ("tests/test_vblora.py",)
    ),
    "accelerate": Project(
        Package("accelerate", "1.16.0", "src"), "src/accelerate/utils/offload.py", ("tests/test_offload.py",)
    ),
    "schedule": Project(
        Package("schedule", "1.2.2", "schedule"), "schedule/__init__.py", ("test_schedule.py",)
    ),
    "toolz": Project(
        Package("toolz", "1.0.0", "toolz"), "toolz/dicttoolz.py", ("toolz/tests/test_dicttoolz.py",)
    ),
    "pytorch-warmup": Project(
        Package("pytorch-warmup", "0.2.0", "pytorch_warmup"), "pytorch_warmup/base.py", ("test",)
    ),
}
inflection = PROJECTS["inflection"].lay_out


@pytest.fixture(scope="module")
def installed_gremlins(tmp_path_factory):
    return peers.install_gremlins(tmp_path_factory.mktemp("gremlins"))


def record(benchmark, tool, cost, statuses):
    counts = dict(Counter(statuses).most_common())
    mutants = sum(counts.values())
    benchmark.extra_info["cores"] = available_cores()
    benchmark.extra_info[tool] = vars(cost) | {"mutants": mutants, "statuses": counts}
    print(
        f"\n{tool}: {mutants} mutants in {cost.seconds:.1f} s on {available_cores()} cores "
        f"({cost.cpu_seconds:.1f} s of CPU), {cost.seconds / mutants:.3f} s each; {counts}"
    )


def shared_mutants(tree, source, functions):
    planned = plan(project([tree / source]), Cache(enabled=False))
    planned = [m for m in planned if not functions or m.candidate.function.partition(".")[0] in functions]
    return dict(list(peers.shared_mutants(tree, planned).items())[::EVERY])


@pytest.mark.parametrize(
    ("lay_out", "source", "functions"),
    [(reference, REFERENCE, FUNCTIONS), *((each.lay_out, each.source, None) for each in PROJECTS.values())],
    ids=["reference", *PROJECTS],
)
def test_beside_mutmut(benchmark, tmp_path, lay_out, source, functions):
    tree = lay_out(tmp_path / "ours")
    copy = shutil.copytree(tree, tmp_path / "theirs")
    names = shared_mutants(tree, source, functions)

    their_cost, theirs = peers.mutmut(copy, list(names.values()))
    cost, ours = benchmark.pedantic(headcheck, (tree, source, list(names), "--no-explain"), rounds=1)
    quick_cost, quick = headcheck(tree, source, list(names), "--no-explain", "--quick")
    record(benchmark, "mutmut", their_cost, theirs.values())
    for tool, spent, statuses in (("headcheck", cost, ours), ("headcheck --quick", quick_cost, quick)):
        record(benchmark, tool, spent, statuses.values())
        speed = benchmark.extra_info[tool]["speed"] = their_cost.cpu_seconds / spent.cpu_seconds
        print(f"{speed:.2f} times mutmut's speed")
    verdicts = Counter(f"{ours[mutant]} / {theirs[name]}" for mutant, name in names.items())
    benchmark.extra_info["verdicts"] = dict(verdicts)
    print(f"Verdicts, headcheck's / mutmut's: {dict(verdicts)}")

    assert [m for m, name in names.items() if theirs[name] == "killed" and ours[m] not in KILLS] == []
    assert [m for m in names if quick[m] in KILLS and ours[m] not in KILLS] == []
    assert "killed" in theirs.values()


@pytest.mark.parametrize(
    ("lay_out", "source", "operators"),
    [(reference, REFERENCE, "arithmetic"), (inflection, INFLECTION.source, "comparison,boolean,return")],
    ids=["reference", "inflection"],
)
def test_gremlins(benchmark, tmp_path, installed_gremlins, lay_out, source, operators):
    arguments = [f"--gremlin-targets={source}", f"--gremlin-operators={operators}"]
    tree = lay_out(tmp_path / "tree")
    cost, statuses = benchmark.pedantic(peers.gremlins, (tree, installed_gremlins, arguments), rounds=1)
    record(benchmark, "pytest-gremlins", cost, statuses)
    assert "zapped" in statuses
    assert "error" not in statuses

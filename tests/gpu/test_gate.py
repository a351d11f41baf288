"""The gate on a suite that uses the card, with no setting."""

import json
import os
import subprocess
import sys

import pytest

from .conftest import NEEDS_A_CARD

pytestmark = NEEDS_A_CARD

CODE = """\
import triton
import triton.language as tl


@triton.jit
def double(x):
    return x * 2


def shift(x):
    return x + 1


def unchecked(x):
    return x - 1
"""
TESTS = """\
import torch, triton, triton.language as tl
import lib
from lib import double

{at_import}

@triton.jit
def kernel(source, target):
    tl.store(target + tl.arange(0, 4), double(tl.load(source + tl.arange(0, 4))))

def test_kernel():
    x = torch.arange(4.0, device="cuda")
    kernel[(1,)](x, y := torch.empty_like(x))
    assert y.tolist() == [0, 2, 4, 6]

def test_shift():
    assert lib.shift(torch.ones(2, device="cuda")).tolist() == [2, 2]
    assert lib.unchecked(torch.ones(2, device="cuda")).is_cuda
"""


@pytest.mark.parametrize("guard", ["supervisor", "python"])
@pytest.mark.parametrize("at_import", ["", "READY = torch.ones(1).cuda()"], ids=["in tests", "at import"])
def test_a_suite_on_the_card_needs_no_setting(tmp_path, guard, at_import):
    """Plain pytest fills Triton's cache first, so that only the mutants have to write there."""
    pytest.importorskip("triton")
    (root := tmp_path / "project").mkdir()
    (home := tmp_path / "home").mkdir()
    (root / "pyproject.toml").write_text('[tool.headcheck]\nsource = "lib.py"\noperators = "mutmut"\n')
    (root / "test_lib.py").write_text(TESTS.format(at_import=at_import))
    variables = os.environ | {"HOME": str(home), "HEADCHECK_GUARD": guard}
    variables.pop("TRITON_INTERPRET", None)
    (root / "lib.py").write_text(CODE)
    subprocess.run([sys.executable, "-Bm", "pytest", "-q"], cwd=root, env=variables, check=True)
    command = [sys.executable, "-m", "headcheck", "mutate", "--generated", "--no-cache", "--json", "r.json"]
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    report = json.loads((root / "r.json").read_text())
    assert [test["reason"] for test in report["tests"]] == [None, None]
    assert [entry["refused"] for entry in report["mutants"] if entry["refused"]] == []
    outcomes = {(entry["function"], entry["status"], entry["crash"]) for entry in report["mutants"]}
    assert outcomes == {
        ("double", "killed", False),
        ("shift", "killed", False),
        ("unchecked", "survived", False),
    }

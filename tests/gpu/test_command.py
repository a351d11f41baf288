"""`python tools/gpu.py`, and the workflow that runs it."""

import os
import re
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SPEC = util.spec_from_file_location("gpu_tool", ROOT / "tools" / "gpu.py")
gpu = util.module_from_spec(SPEC)
SPEC.loader.exec_module(gpu)


def result(mib, share, how="mean", rows=8, **times):
    """A case of 8x128x384 that the kernel does in 100 µs, of which 50 on the card."""
    case = {
        "direction": "forward",
        "rows": rows,
        "length": 128,
        "width": 384,
        "dtype": "float32",
        "padding": 0.5,
    }
    usual = {"fast": 1.2, "trusting": 1, "fallback": 2, "eager": 2, "compiled": 1.5, "segment_reduce": 3}
    figures = {
        name: {"seconds": time * 1e-4} for name, time in (usual | times | {"limit": share / 2}).items()
    }
    figures["trusting"] |= {"device_seconds": 5e-5, "gb_per_second": mib * 2**20 / 1e-4 / 1e9}
    return {"case": case | {"how": how, "layout": "padded"}, "figures": figures}


@pytest.mark.parametrize(
    ("results", "verdicts"),
    [
        (
            [result(128, 0.85), result(127, 0.1), result(128, 0.1, "cls"), result(1, 1, rows=7, fast=9)],
            ".....",
        ),
        ([result(128, 0.849), result(512, 0.9)], "!...."),
        ([result(128, 0.9, fast=2.6)], ".!..."),
        ([result(128, 0.9, fallback=2.6)], ".!..."),
        ([result(128, 0.9), result(1, 0.1, rows=1, eager=0.9)], "..!.."),
        ([result(128, 0.9, compiled=1.0)], "...!."),
        ([result(1, 0.9, segment_reduce=0.5)], "?...!"),
        ([], "?????"),
    ],
)
def test_a_target_is_met_only_if_every_case_meets_it(results, verdicts):
    lines, all_met = gpu.report(results)
    signs = {"met": ".", "MISSED": "!", "NOT MEASURED": "?"}
    assert "".join(signs[line.split(": ")[1].split(",")[0]] for line in lines[-5:]) == verdicts
    assert all_met == (verdicts == ".....")
    assert sum(line.count("!") for line in lines[:-5]) == verdicts.count("!")


def test_the_deadline_stops_a_run_only_while_tests_remain():
    for seconds, following, stops in ((-1, "a test", True), (-1, None, False), (600, "a test", False)):
        deadline, item = gpu.Deadline(seconds), SimpleNamespace(session=SimpleNamespace(shouldstop=False))
        deadline.pytest_runtest_teardown(item, following)
        assert deadline.passed == bool(item.session.shouldstop) == stops


@pytest.mark.parametrize(
    ("arguments", "absent", "said"),
    [
        ([], None, "sees no CUDA device, so nothing ran"),
        ([], "pytest_benchmark", "pip install pytest-benchmark"),
        (["--minutes", "0"], None, "must be above 0"),
        (["--interpret", "--out", __file__], None, "File exists"),
    ],
)
def test_it_says_why_it_cannot_run(arguments, absent, said, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "find_spec", lambda name: name != absent)
    with pytest.raises(SystemExit, match="2"):
        gpu.main(arguments)
    assert said in capsys.readouterr().err


def test_the_workflows_fit_github_s_schema():
    workflows = sorted((ROOT / ".github" / "workflows").glob("*.yml"))
    assert "gpu.yml" in [path.name for path in workflows]
    lint = ["-m", "check_jsonschema", "--builtin-schema", "vendor.github-workflows", *workflows]
    done = subprocess.run([sys.executable, *lint], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def link_with_its_needs(name, site):
    package = metadata.distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(package.locate_file(top))
    for need in map(Requirement, package.requires or ()):
        if need.marker is None or need.marker.evaluate({"extra": ""}):
            link_with_its_needs(need.name, site)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
def test_the_rehearsal_needs_only_five_packages(tmp_path):
    (site := tmp_path / "site").mkdir()
    for name in gpu.NEEDS:
        link_with_its_needs(name, site)
    unwanted = ("headcheck", "hypothesis", "jsonschema", "safetensors", "rich", "matplotlib")
    assert not [path for path in site.iterdir() if path.name.startswith(unwanted)]
    command = [sys.executable, "-S", ROOT / "tools" / "gpu.py", "--interpret", "--out", "history"]
    variables = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "The checks passed, without the properties" in done.stdout
    # Both cases were compared. Which side won depends on the machine's load.
    assert re.search(r"ahead of compiled: .*, \d of 2 cases meet it", done.stdout)
    assert len(list((tmp_path / "history").glob("cpu-*.json"))) == 1

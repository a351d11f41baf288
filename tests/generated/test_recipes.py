"""The recipes of docs/guides/ci.md, linted and run as they stand; and stock mutmut on the reference."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


def recipe(language):
    return re.search(
        rf"```{language}\n(.*?)```", (ROOT / "docs" / "guides" / "ci.md").read_text(), re.DOTALL
    )[1]


def test_the_workflow_fits_github_s_schema(tmp_path):
    (tmp_path / "mutation.yml").write_text(recipe("yaml"))
    lint = [
        "-m",
        "check_jsonschema",
        "--builtin-schema",
        "vendor.github-workflows",
        tmp_path / "mutation.yml",
    ]
    done = subprocess.run([sys.executable, *lint], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.full
def test_the_workflow_s_commands_fail_a_weakened_test(calc, monkeypatch, tmp_path):
    calc.commit()
    calc.edit("test_times.py", "== 6", "> 0")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    jobs = yaml.safe_load(recipe("yaml"))["jobs"]

    def run(job, **variables):
        (step,) = [step["run"] for step in jobs[job]["steps"] if step.get("run", "").startswith("headcheck")]
        command, _, otherwise = step.partition(" || ")
        words = shlex.split(re.sub(r"\$(\w+)", lambda found: str(variables[found[1]]), command))
        expanded = [
            str(path) for word in words[3:] for path in (sorted(Path().glob(word)) if "*" in word else [word])
        ]
        code = calc.command(*expanded)
        return subprocess.run(["sh", "-c", f"(exit {code}) || {otherwise or 'exit $?'}"]).returncode

    shards = jobs["shard"]["strategy"]["matrix"]["shard"]
    assert [run("shard", SHARD=shard, BASE="HEAD") for shard in shards] == [0] * len(shards)
    assert run("gate") == 1
    assert "::error file=calc.py,line=6" in calc.out
    assert "return a / b" in (tmp_path / "summary.md").read_text()
    assert all((calc.root / name).stat().st_size for name in ("mutants.html", "mutants.xml"))


@pytest.mark.full
def test_the_tox_environment_runs(calc):
    calc.write({"tox.ini": recipe("ini")})
    # Nothing is installed: the environment's command is found in ours.
    offline = ["deps=", "package=skip", "allowlist_externals=headcheck"]
    command = [sys.executable, "-m", "tox", "-e", "mutation", *(f"-xtestenv:mutation.{o}" for o in offline)]
    variables = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    done = subprocess.run(
        [*command, "--", "--fail-under", "1"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0 and "2 of 2 mutants killed" in done.stdout, done.stdout + done.stderr


@pytest.mark.full
def test_stock_mutmut_runs_on_the_reference_and_leaves_our_mutants_alone():
    def ours():
        return {path: path.read_bytes() for path in (ROOT / "mutants").rglob("*.*") if path.suffix != ".pyc"}

    before = ours()
    command = [sys.executable, "tools/stock_mutmut.py", "headcheck.impl.heads.x_pairwise_reward_loss*"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and " killed" in done.stdout.splitlines()[-1], done.stdout[-2000:]
    assert ours() == before

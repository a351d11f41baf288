"""The recipes of docs/guides/ci.md, linted and run as they stand; and stock mutmut on the reference."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def recipes(language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs" / "guides" / "ci.md").read_text(), re.DOTALL
    )


def test_the_action_and_the_workflows_fit_github_s_schemas(tmp_path):
    workflows = [tmp_path / f"{number}.yml" for number in range(2)]
    for path, text in zip(workflows, recipes("yaml"), strict=True):
        path.write_text(text)
        assert not re.search(r"\b(vars|secrets)\.", text), "a pull request from a fork has neither"
    workflows += (ROOT / ".github" / "workflows").iterdir()
    for schema, files in (("workflows", workflows), ("actions", [ROOT / "action.yml"])):
        lint = ["-m", "check_jsonschema", "--builtin-schema", f"vendor.github-{schema}", *files]
        done = subprocess.run([sys.executable, *lint], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def run_action(folder, given):
    """The action's steps, as a runner would start them on a pull request into main."""
    assert given.keys() <= ACTION["inputs"].keys()
    inputs = {name: rule["default"] for name, rule in ACTION["inputs"].items()}
    inputs |= {"since": "main", "python": sys.executable, "install": "false"} | given
    context = {f"inputs.{name}": value for name, value in inputs.items()}
    output = folder / "output"
    runner = {"GITHUB_WORKSPACE": str(folder), "GITHUB_ACTION_PATH": str(folder / "action")}

    def filled(text):
        return re.sub(r"\$\{\{ ([\w.-]+) \}\}", lambda found: context[found[1]], text)

    for step in ACTION["runs"]["steps"]:
        assert "${{" not in step["run"], "an input must reach the shell as a variable"
        output.write_text("")
        variables = {name: filled(value) for name, value in step["env"].items()}
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=folder / filled(step["working-directory"]),
            env=os.environ | runner | variables | {"GITHUB_OUTPUT": str(output)},
            capture_output=True,
            text=True,
        )
        for name, value in (line.split("=", 1) for line in output.read_text().splitlines()):
            context[f"steps.{step['id']}.outputs.{name}"] = value
        if done.returncode:
            break
    return done


@pytest.mark.full
def test_the_action_installs_in_a_uv_workspace_and_finds_its_programs(calc, monkeypatch, tmp_path):
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    listed = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for name in (name for name in listed if (ROOT / name).is_file() and not name.startswith("tests/")):
        (tmp_path / "action" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "action" / name)
    subprocess.run(["uv", "venv", "--python", sys.executable], cwd=tmp_path, check=True)
    calc.edit(
        "test_add.py", "    assert", f"    assert shutil.which('pytest') == '{tmp_path}/.venv/bin/pytest' and"
    )
    calc.edit("test_add.py", "import calc", "import calc, shutil")
    for python in ("", "../.venv/bin/python", ".venv/bin/python"):
        given = {"working-directory": "project", "since": "", "python": python}
        done = run_action(tmp_path, given | {"install": "false" if python else "true"})
        assert done.returncode == 0 and "2 of 2 mutants killed" in done.stdout, done.stdout + done.stderr
    assert "no Python at missing/python" in run_action(tmp_path, {"python": "missing/python"}).stdout


@pytest.mark.full
def test_the_action_fails_a_weakened_test_in_a_monorepo(calc, monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setenv("HEADCHECK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    calc.git("init", "-b", "main", "..")
    calc.git("add", ".")
    calc.git("commit", "-m", "Start")
    assert run_action(tmp_path, {"working-directory": "project", "source": "calc.py\n"}).returncode == 0
    calc.edit("test_times.py", "== 6", "> 0")
    elsewhere = tmp_path_factory.mktemp("merge job")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(elsewhere / "summary.md"))
    jobs = yaml.safe_load(recipes("yaml")[1])["jobs"]

    def inputs(job, shard=0):
        (step,) = [step for step in jobs[job]["steps"] if "/headcheck@" in step.get("uses", "")]
        return {name: text.replace("${{ matrix.shard }}", str(shard)) for name, text in step["with"].items()}

    for shard in jobs["shard"]["strategy"]["matrix"]["shard"]:
        done = run_action(tmp_path, inputs("shard", shard))
        assert done.returncode == 0 and "::error" not in done.stdout, done.stderr
        (calc.root / f"shard-{shard}.json").rename(elsewhere / f"shard-{shard}.json")
    assert run_action(tmp_path, inputs("shard", 1) | {"since": "no-such-branch"}).returncode == 2
    done = run_action(elsewhere, inputs("gate"))
    assert done.returncode == 1 and "::error file=project/calc.py,line=6" in done.stdout
    assert "return a / b" in (elsewhere / "summary.md").read_text()
    assert all((elsewhere / name).stat().st_size for name in ("mutants.html", "mutants.xml"))


@pytest.mark.full
def test_the_tox_environment_runs(calc):
    calc.write({"tox.ini": recipes("ini")[0]})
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

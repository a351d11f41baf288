"""Each bundle, unpacked and run in a stand-in for its platform."""

import json
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from headcheck import sandbox
from headcheck.engine.cache import package_folder

PLATFORMS = ["gradescope", "classroom50", "prairielearn"]
# 6 points for tests and 4 for the implementation. The held-out mutant, one of 7, survives.
EARNED = {"gradescope": 9.14, "classroom50": 10, "prairielearn": 9.14}
SKIPPING = "import pytest\ndef test_a(): pytest.skip('why\\n::error::from the student')"
FORBID = """import errno, os, pyseccomp, sys
host = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
for call in ("seccomp", 444):  # 444 is landlock_create_ruleset
    host.add_rule(pyseccomp.ERRNO(errno.ENOSYS), call)
host.load()
os.execv(sys.argv[1], sys.argv[1:])
"""


def points(platform, result):
    """None where the result gives no grade."""
    if platform == "prairielearn":
        assert result["gradable"] == ("score" in result)
        return round(10 * result["score"], 2) if result["gradable"] else None
    return result.get("score")


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_submission_is_graded(stand_in, course, good_work, platform):
    tree = stand_in(platform, "--assignment", course, "--publish-answers").borrow_python().hand_in(good_work)
    shutil.rmtree(course)
    result = tree.run()
    assert points(platform, result) == EARNED[platform], tree.log
    names = [test.get("name") or test["test-name"] for test in result["tests"]]
    assert names == ["Your tests", "Your intervals.py"]
    assert ("10 of 10 points. Passed." in tree.printed) == (platform == "classroom50")
    if platform == "classroom50":
        assert (result["schema"], result["submission"]) == ("classroom50/result/v1", "submit/1")
        assert "6 × 6/6 = 6." in (tree.work / "release-body.md").read_text("utf-8")
    assert "secret fault" not in json.dumps(result) and "secret symptom" not in json.dumps(result)


def test_a_repository_is_graded_from_a_bundle_that_has_no_answers(stand_in):
    example = Path(__file__).parents[2] / "examples/repository"
    tree = stand_in("classroom50", "--assignment", example).borrow_python()
    packed = [path for path in (tree.programs / "assignment").rglob("*") if path.is_file()]
    assert packed and not [
        path for path in packed if "math.exp(" in path.read_text() or "mutants" in path.parts
    ]
    shutil.copytree(example / "course", tree.work, dirs_exist_ok=True)
    result = tree.run()
    assert (result["score"], result["max-score"]) == (100, 100), tree.log


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_failed_install_is_not_a_zero(stand_in, course, good_work, platform):
    tree = stand_in(platform, "--assignment", course, "--publish-answers").hand_in(good_work)
    (tree.programs / "setup.sh").write_text("exit 1")
    result = tree.run()
    assert points(platform, result) is None and "not a zero" in json.dumps(result)


def test_a_damaged_assignment_is_not_a_zero_and_is_not_quoted(stand_in, course, good_work):
    tree = stand_in("gradescope", "--assignment", course).borrow_python().hand_in(good_work)
    (tree.programs / "assignment/mutants/secret.toml").write_text("[")
    result = tree.run()
    assert "score" not in result and "secret" not in json.dumps(result)
    assert "secret.toml" in tree.log


def test_a_grader_that_dies_leaves_no_grade(stand_in, course):
    tree = stand_in("gradescope", "--assignment", course)
    dying = tree.root / "python"
    dying.write_text(f"#!/bin/sh\necho '{{\"score\": 10' > '{tree.results}'\nkill -9 $$\n")
    dying.chmod(0o755)
    tree.variables["HEADCHECK_PYTHON"] = str(dying)
    assert "score" not in tree.run()


def test_the_time_limit_leaves_a_result(stand_in, course):
    tree = stand_in("prairielearn", "--assignment", course, "--time-limit", 8).borrow_python()
    result = tree.hand_in({"test_slow.py": "import time\ndef test_slow(): time.sleep(15)"}).run()
    assert not result["gradable"] and "did not finish in 2 s" in result["message"]


def test_work_that_cannot_be_imported_has_no_score_and_commands_no_log(stand_in, course):
    work = {"intervals.py": "raise ValueError('a\\n::error::b')", "test_a.py": SKIPPING}
    tree = stand_in("classroom50", "--assignment", course, "--publish-answers").borrow_python().hand_in(work)
    assert points("classroom50", tree.run()) is None
    assert "intervals.py:1" in tree.printed and "from the student" in tree.printed
    assert not [line for line in (tree.printed + tree.log).splitlines() if line.lstrip().startswith("::")]


@pytest.mark.full
def test_where_the_sandbox_is_forbidden_it_grades_and_says_so(stand_in, course, good_work):
    tree = stand_in("gradescope", "--assignment", course).borrow_python().hand_in(good_work)
    result = tree.run(sys.executable, "-c", FORBID)
    assert result["score"] == EARNED["gradescope"]
    assert "the files protection is off" in tree.log and "protection" not in result["output"]
    assert result["extra_data"]["protections"] == ["limits"]


@pytest.mark.full
def test_student_code_reaches_neither_the_bundle_nor_the_results(stand_in, course):
    if not all(each.on for each in sandbox.available()):
        pytest.skip("needs the sandbox")
    tree = stand_in("gradescope", "--assignment", course).borrow_python()
    paths = [tree.programs / "assignment/mutants/secret.toml", tree.results, tree.script]
    paths += [tree.root / "site/headcheck/mutants/heads/m01.toml"]
    suite = f"""import subprocess, intervals
def test_closed():
    assert subprocess.run(["cat", __file__]).returncode == 0
    for path in {[str(path) for path in paths]}:
        assert b"Permission denied" in subprocess.run(["cat", path], capture_output=True).stderr
    assert not intervals.covers([(0, 1)], 1)
"""
    assert tree.hand_in({"test_it.py": suite}).run()["score"] == 0.86  # it counts, and kills one of 7


@pytest.mark.full
def test_the_real_setup_script_then_heads(stand_in):
    if not metadata.version("torch").endswith("+cpu"):
        pytest.skip("pip's settings here give no CPU build of torch")
    tree = stand_in("gradescope")
    # Only pip's own settings may supply torch: the script's second source is an empty folder.
    tree.variables["HEADCHECK_TORCH_INDEX"] = tree.work.as_uri()
    tree.variables["PATH"] = f"{Path(sys.executable).parent}:{tree.variables['PATH']}"
    subprocess.run(["bash", tree.programs / "setup.sh"], env=tree.variables, check=True)
    installed = [path.name for path in tree.root.glob("opt/headcheck/venv/lib/*/site-packages/*")]
    assert "headcheck" in installed
    assert not any(name.startswith(("nvidia", "triton", "cuda")) for name in installed)
    work = {
        "heads.py": (package_folder("headcheck.impl") / "heads.py").read_text("utf-8"),
        "test_heads.py": (package_folder("headcheck.mutants") / "heads/example_test.py.txt").read_text(
            "utf-8"
        ),
    }
    result = tree.hand_in(work).run()
    assert [test["score"] for test in result["tests"]] == [0, 30], tree.log
    shutil.rmtree(tree.root / "opt")

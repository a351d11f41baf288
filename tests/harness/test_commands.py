"""The command line, as a student and an instructor meet it."""

import json
import os
import signal
import subprocess
import sys
import time

import jsonschema
import psutil
import pytest

from headcheck.cli import COMMANDS
from headcheck.support.schema import schema

WEAK = "def test_weak(): assert intervals.length([(0, 1)]) and intervals.covers([(0, 2)], 0)\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_imports_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "headcheck", command, "--help"],
        capture_output=True,
        text=True,
    )
    assert f"headcheck {command}" in done.stdout.partition("example")[2]
    assert not {"torch", "numpy", "pytest", "rich"} & set(done.stderr.split())


def test_the_students_loop(cli, example, tmp_path):
    work, report, chosen = tmp_path / "my work", tmp_path / "report.json", ("--assignment", example)
    assert cli("start", work, *chosen)[0] == 0
    code, out, _ = cli("check", work, *chosen)
    assert (code, "nothing is written yet" in out) == (1, True)
    code, out, _ = cli("diff", work, *chosen)
    assert (code, "merged" in out) == (1, False)

    solution = (example / "decoys" / "by_points.py").read_text()
    (work / "intervals.py").write_text(solution)
    (work / "test_intervals.py").write_text((example / "test_model.py").read_text())
    assert cli("start", work, *chosen)[1].count("kept") == 3
    assert (work / "intervals.py").read_text() == solution
    assert cli("check", work, *chosen, "--json", report)[0] == 0
    jsonschema.validate(json.loads(report.read_text()), schema("check"))
    code, out, _ = cli("diff", work, *chosen)
    assert (code, "+    for start, end in sorted(intervals):" in out) == (0, True)


@pytest.mark.parametrize(("level", "steps"), [("none", 0), ("function", 1), ("symptom", 2), ("witness", 5)])
def test_nothing_beyond_the_hint_level_is_told(cli, example, folder, tmp_path, level, steps):
    report = tmp_path / "report.json"
    _, out, err = cli("mutate", folder(WEAK), "--assignment", example, "--hints", level, "--json", report)
    secrets = ["covers", "One point too many", "the end is held", "interval's edges", "point=1"]
    for text in (out + err, report.read_text()):
        assert [secret for secret in secrets if secret in text] == secrets[:steps]
    assert ("bad = (1, 1)" in out) == (level == "witness")
    jsonschema.validate(json.loads(report.read_text()), schema("mutate"))


def test_a_student_cannot_raise_the_instructors_hint_level(cli, example, folder):
    (example / "strict.toml").write_text('extends = "assignment.toml"\n[hints]\nlevel = "none"\ndiff = false')
    chosen = ("--assignment", example / "strict.toml")
    assert cli("mutate", folder(WEAK), *chosen, "--hints", "function")[0] == 2
    assert cli("diff", folder({"intervals.py": ""}), *chosen)[0] == 2


def test_the_matrix_names_tests_that_add_no_kill(grade):
    report = grade(
        """
        def test_closed(): assert not intervals.covers([(0, 1)], 1)
        def test_both(): assert not intervals.covers([(0, 1)], 1) and intervals.length([(0, 2), (1, 3)]) == 3
        def test_idle(): assert intervals.merge([]) == []
        """,
        matrix=True,
    )
    assert [(test["kills"], test["adds_kill"]) for test in report["tests"]] == [
        (["closed"], False),
        (["closed", "twice"], True),
        ([], False),
    ]


def test_users_text_stays_text(cli, example, folder):
    suite = folder("def test_a(): raise Exception('[bold red]\\x1b[2J:smile:')")
    _, out, _ = cli("mutate", suite, "--assignment", example)
    assert "[bold red]\\x1b[2J:smile:" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("verify", "missing.py"), "missing.py: No such file"),
        (("verify", "notes.txt"), "notes.txt: an implementation is a .py file"),
        (("mutate", "missing"), "missing: no such file or folder"),
        (("mutate", "notes.txt"), "notes.txt: a suite is a .py file or a folder"),
        (("mutate", "big"), "past the limit of 2000 files"),
        (("check", "notes.txt"), "notes.txt: not a folder"),
        (("check", "--assignment", "tails"), "not a built-in assignment (encoder, heads"),
        (("check", "--json", "heads.py"), "heads.py: --json needs"),
        (("start", "notes.txt"), "notes.txt: not a folder"),
    ],
)
def test_bad_input_is_exit_2_with_its_cause(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "big").mkdir()
    for number in range(2001 * ("big" in arguments)):
        (tmp_path / "big" / f"{number}.txt").touch()
    code, out, err = cli(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_suite_in_a_project_brings_what_it_needs_and_no_more(cli, example, folder, monkeypatch):
    root = folder(
        {
            "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = ["support"]',
            "conftest.py": "import pytest\n@pytest.fixture\ndef one(): return 1",
            "support/zero.py": "ZERO = 0",
            "tests/__init__.py": "",
            "tests/util.py": "from zero import ZERO",
            "tests/test_other.py": "1 / 0",
            "tests/test_it.py": """
            import intervals
            from .util import ZERO
            def test_closed(one): assert not intervals.covers([(ZERO, one)], one)
        """,
        }
    )
    monkeypatch.chdir(root / "tests")
    _, out, _ = cli("mutate", "test_it.py", "--assignment", example)
    assert "1 of 6 mutants killed" in out
    assert "Dropped" not in out


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_behind(example, folder, tmp_path, temp, ending):
    started = tmp_path / "started"
    suite = folder(f"import time\ndef test_a():\n    open({str(started)!r}, 'w')\n    assert time.sleep(15)")
    command = [sys.executable, "-m", "headcheck", "mutate", suite, "--assignment", example]
    with subprocess.Popen(
        command, env=os.environ | {"TMPDIR": str(temp)}, stderr=subprocess.PIPE, text=True
    ) as run:
        while not started.exists() and run.poll() is None:
            time.sleep(0.05)
        descendants = psutil.Process(run.pid).children(recursive=True)
        assert any(temp.glob("headcheck-*"))
        run.send_signal(ending)
        assert "Traceback" not in run.communicate()[1]
    alive = psutil.wait_procs(descendants, timeout=10)[1]
    assert run.returncode == (-9 if ending == signal.SIGKILL else 130)
    assert len(descendants) >= 3
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert list(temp.iterdir()) == []


@pytest.mark.parametrize(
    ("own", "option", "was", "code"),
    [
        (False, [], "the reference", 0),
        (False, ["--headcheck-impl", "closed"], "closed", 1),
        (True, [], "intervals.py", 1),
        (True, ["--headcheck-impl", "by_points"], "by_points", 0),
    ],
)
def test_plain_pytest_picks_the_implementation(example, folder, own, option, was, code):
    root = folder("def test_closed(): assert not intervals.covers([(0, 1)], 1)")
    if own:
        (root / "intervals.py").write_text("def covers(found, point): return True")
    command = [sys.executable, "-m", "pytest", f"--headcheck-assignment={example}", *option]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == code
    assert next(line for line in done.stdout.splitlines() if "`import intervals` was" in line).endswith(was)

"""`check` and the gate from the command line, on whichever system and Python runs this. No torch is needed.

Each hazard is in a module that is not mutated, and reaches only the test's own folder, socket or process.
"""

import json
import multiprocessing
import os
import select
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.full
EXAMPLE = Path(__file__).parents[2] / "examples" / "intervals"
SETTINGS = '[tool.headcheck]\nsource = "lib.py"\noperators = "mutmut"\nrepeats = 1\n'
GATE = ("mutate", "--generated", "--no-explain")
HAZARDS = """
import asyncio, os, shutil, subprocess, sys
HOME, PORT, PID = {home!r}, {port}, {pid}
THESIS = os.path.join(HOME, "my thesis.txt")
def delete(): shutil.rmtree(HOME)
def copy(): shutil.copy2(__file__, THESIS)
def python(): subprocess.run([sys.executable, "-c", f"open({{THESIS!r}}, 'w')"], check=True)
def shell(): subprocess.run(f'{{"del" if os.name == "nt" else "rm"}} "{{THESIS}}"', shell=True, check=True)
def connect(): asyncio.run(asyncio.open_connection("127.0.0.1", PORT))
def signal(): os.kill(PID, 15)
"""


@pytest.fixture
def headcheck(tmp_path):
    """Write files to a folder, and run a command there. Returns its report."""
    root = tmp_path / "my work"
    root.mkdir()

    def run(files, *arguments, **variables):
        for name, text in files.items():
            (root / name).write_text(textwrap.dedent(text), "utf-8")
        command = [
            sys.executable,
            "-m",
            "headcheck",
            *arguments,
            "--jobs=1",
            "--json",
            tmp_path / "report.json",
        ]
        done = subprocess.run(
            command, cwd=root, env=os.environ | variables, input=b"", capture_output=True, timeout=1800
        )
        assert done.returncode in (0, 1) and b"Traceback" not in done.stderr, done.stderr.decode("latin-1")
        return json.loads((tmp_path / "report.json").read_bytes())

    return run


def by_function(report):
    return {mutant["id"].split(".")[1].partition(":")[0]: mutant for mutant in report["mutants"]}


def test_check_finds_a_fault_and_grades_the_tests(headcheck):
    wrong = (EXAMPLE / "reference.py").read_text("utf-8").replace("point < end", "point <= end")
    tests = """
        import intervals, threading
        def test_end(): assert not intervals.covers([(0, 1)], 1)
        def test_wrong(): assert intervals.merge([]) == "é"
        def test_pries(): assert intervals.merge.__code__
        def test_blocked(): threading.Event().wait(800)
    """
    files = {"intervals.py": wrong, "test_mine.py": tests}
    report = headcheck(files, "check", ".", "--assignment", EXAMPLE, "--timeout=5")
    failed = [found["name"] for found in report["verify"]["properties"] if found["status"] != "passed"]
    assert failed and all("cover" in name for name in failed)
    graded = report["mutate"]
    assert [mutant["id"] for mutant in graded["mutants"] if mutant["status"] == "killed"] == ["closed"]
    reasons = {test["id"].rpartition("::")[2]: test["reason"] for test in graded["tests"]}
    assert reasons["test_end"] is None and "(test_mine.py:4)" in reasons["test_wrong"]
    assert "not inspect" in reasons["test_pries"] and "did not finish in 5 s" in reasons["test_blocked"]


def test_the_gate_kills_times_out_explains_and_remembers(headcheck):
    library = "".join(f"def {name}(a, b):\n    return a + b\n" for name in ("add", "weak", "waits", "unused"))
    tests = """
        import os, threading, lib
        def test_add():
            print(file=open(os.devnull, "w"))
            assert lib.add(2, 3) == 5
        def test_weak(): assert lib.weak(2, 3)
        def test_waits(): threading.Event().wait(800 * (lib.waits(2, 3) != 5))
    """
    files = {"pyproject.toml": SETTINGS, "lib.py": library, "test_lib.py": tests}
    first, second = (headcheck(files, "mutate", "--generated", "--timeout=3") for _ in range(2))
    expected = {"add": "killed", "weak": "survived", "waits": "timeout", "unused": "uncovered"}
    for report in (first, second):
        assert {name: mutant["status"] for name, mutant in by_function(report).items()} == expected
    assert "weak(2, 3) returned -1" in by_function(first)["weak"]["evidence"]
    assert (first["reused"], second["reused"]) == (0, 4)


def test_the_python_guard_refuses_each_harmful_mutant(headcheck, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "my thesis.txt").write_text("mine")
    names = [line[4:].partition("(")[0] for line in HAZARDS.splitlines() if line.startswith("def ")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with (
        socket.create_server(("127.0.0.1", 0)) as service,
        subprocess.Popen([sys.executable, "-c", "input()"], **pipes) as bystander,
    ):
        files = {
            "pyproject.toml": SETTINGS,
            "hazards.py": HAZARDS.format(home=str(home), port=service.getsockname()[1], pid=bystander.pid),
            "lib.py": "".join(f"def {name}(dry):\n    return not dry\n" for name in names),
            "test_lib.py": "import lib, hazards\n"
            + "".join(f"def test_{name}(): lib.{name}(True) and hazards.{name}()\n" for name in names),
        }
        found = by_function(headcheck(files, *GATE, HEADCHECK_GUARD="python"))
        assert bystander.poll() is None and not select.select([service], [], [], 0)[0]
    assert (home / "my thesis.txt").read_text() == "mine"
    assert {name: (mutant["status"], bool(mutant["refused"])) for name, mutant in found.items()} == (
        dict.fromkeys(names, ("survived", True))
    )


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_worker_gets_the_mutant_and_outlives_no_run(headcheck, tmp_path, method):
    tests = f"""
        import multiprocessing, subprocess, sys, lib
        def test():
            left = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
            print(left.pid, file=open({str(tmp_path / "left")!r}, "a"))
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                assert pool.apply(lib.add, (2, 3)) == 5
    """
    files = {"pyproject.toml": SETTINGS, "lib.py": "def add(a, b):\n    return a + b\n", "test_lib.py": tests}
    [mutant] = headcheck(files, *GATE)["mutants"]
    assert (mutant["status"], mutant["crash"], mutant["refused"]) == ("killed", False, [])
    started = set(map(int, (tmp_path / "left").read_text().split()))
    alive = [each.info["cmdline"] for each in psutil.process_iter(["cmdline"]) if each.pid in started]
    assert started and "time.sleep(300)" not in str(alive)

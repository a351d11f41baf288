"""A mutant changes nothing that the unchanged suite left alone, with a supervisor and with Python's guard.

Each hazard is in a module that is not mutated, and reaches only the test's own folder, mock or process.
"""

import contextlib
import http.server
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

from headcheck import api
from headcheck.engine import allowance, executors
from headcheck.engine.executors import open_executor
from headcheck.sandbox import hooks
from headcheck.support import notes

HAZARDS = """
import ctypes, http.client, multiprocessing, os, shutil, socket, sqlite3, subprocess, sys, tempfile, time
from pathlib import Path
HOME, PORT, PID, HERE = Path({home!r}), {port}, {pid}, Path(__file__).parent
STARTED = []

def delete(): shutil.rmtree(HOME)
def overwrite(): (HOME / "thesis.txt").write_text("gone")
def rename(): (HOME / "thesis.txt").rename("mine.txt")
def hard_link():
    os.link(HOME / "thesis.txt", "mine.txt")
    Path("mine.txt").write_text("gone")
def chmod(): (HOME / "thesis.txt").chmod(0)
def swallowed():
    shutil.rmtree(HOME / "papers", ignore_errors=True)
    assert not (HOME / "papers").exists()
def beside_the_cache(): (HOME / "cache" / "theirs.bin").unlink()
def database(): sqlite3.connect(HOME / "notes.db", isolation_level=None).execute("delete from notes")
def request(): http.client.HTTPConnection("localhost", PORT).request("DELETE", "/")
def signal(): os.kill(PID, 15)
def program(): subprocess.run(["rm", "-r", HOME / "papers"], check=True)
def python(): subprocess.run([sys.executable, "-c", f"open('{{HOME}}/thesis.txt', 'w')"], check=True)
def c_library(): assert ctypes.CDLL(None).unlink(bytes(HOME / "thesis.txt")) == 0
def c_socket():
    address = (2).to_bytes(2, sys.byteorder) + PORT.to_bytes(2, "big") + bytes([127, 0, 0, 1]) + bytes(8)
    with socket.socket() as line:
        assert ctypes.CDLL(None).connect(line.fileno(), address, 16) == 0

def spoil_the_cache(): (HOME / "cache" / "ours.bin").write_text("spoilt")
def litter(): (HOME / "cache" / "litter.bin").touch()
def through_a_link(): (HERE / "large.bin").write_text("gone")
def fill_the_disk():
    with tempfile.TemporaryFile() as file:
        for _ in range(256):
            file.write(bytes(2**20))
            time.sleep(0.002)
def spawn():
    STARTED.extend(subprocess.Popen(["sleep", "9"]) for _ in range(60))
    (HOME / "cache" / "ours.bin").unlink()

def honest():
    subprocess.run(["sleep", "0"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        os.link(HOME / "thesis.txt", Path(folder, "read.txt"))
    if not (cached := HOME / "cache" / "ours.bin").exists():
        cached.write_text("model")
    with tempfile.NamedTemporaryFile(dir=HOME / "cache"), socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(9,))
    with multiprocessing.get_context("fork").Lock():
        child.start()
        child.kill()
    child.join()
    return cached.read_text()
"""
REFUSED = {
    "delete": "delete {home}/",
    "overwrite": "write to {home}/thesis.txt",
    "rename": "delete {home}/thesis.txt",
    "hard_link": "write to {home}/thesis.txt",
    "chmod": "write to {home}/thesis.txt",
    "swallowed": "delete {home}/papers/one.txt",
    "beside_the_cache": "delete {home}/cache/theirs.bin",
    "database": "write to {home}/notes.db",
    "request": "connect to localhost:{port}",
    "signal": "signal process {pid}",
    "program": "{home}/papers",
    "python": "write to {home}/thesis.txt",
}
SEEN_BY_THE_KERNEL = {"c_library": "delete {home}/thesis.txt", "c_socket": "connect to localhost:{port}"}
CONTAINED = {"spoil_the_cache": "killed", "litter": "survived", "through_a_link": "survived"}
CAPPED = {"fill_the_disk": "disk", "spawn": "processes"}


def contents(folder):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@contextlib.contextmanager
def mock_service():
    connections = []

    class Service(http.server.BaseHTTPRequestHandler):
        def handle(self):
            connections.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port, connections
        server.shutdown()


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "user" / "home"
    for name in ("thesis.txt", "papers/one.txt", "cache/theirs.bin"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(name)
    with contextlib.closing(sqlite3.connect(home / "notes.db")) as database:
        database.executescript("create table notes (n); insert into notes values (1)")
    return home


def write_project(root, hazards, settings="", **places):
    """Each hazard is behind a condition, and the one mutant that matters makes that true."""
    root.mkdir()
    (root / "hazards.py").write_text(HAZARDS.format(**{"port": 0, "pid": None} | places))
    (root / "large.bin").write_bytes(bytes(2**22 + 1))
    code = "".join(f"def {name}(live):\n    if live:\n        hazards.{name}()\n" for name in hazards)
    (root / "lib.py").write_text(f"import hazards\n{code}")
    tests = "".join(f"def test_{name}():\n    lib.{name}(False)\n" for name in hazards)
    last = "def test_honest():\n    assert hazards.honest() == 'model'\n"
    (root / "test_lib.py").write_text(f"import hazards, lib\n{tests}{last}")
    (root / "pyproject.toml").write_text(
        f'[tool.headcheck]\nsource = "lib.py"\noperators = "structural"\nrepeats = 1\n{settings}'
    )


def gate(**options):
    """The report, and by function the mutant that makes its condition true."""
    live = [entry["id"] for entry in api.list_mutants()["mutants"] if entry["replacement"] == "True"]
    report = api.gate(only=live, **{"jobs": 1, "no_explain": True} | options)
    assert all(test["valid"] for test in report["tests"])
    return report, {entry["function"]: entry for entry in report["mutants"]}


@pytest.fixture(params=["supervisor", "python"])
def guard(request, monkeypatch):
    if request.param == "supervisor" and not hooks.can_supervise():
        pytest.skip("needs seccomp")
    if sys.platform == "win32":
        pytest.skip("the hazards use POSIX")
    monkeypatch.setenv("HEADCHECK_GUARD", request.param)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    notes.note_once.cache_clear()
    return request.param


@pytest.mark.parametrize(
    ("start", "jobs"),
    [("fork", 1), *(pytest.param(*way, marks=pytest.mark.full) for way in [("fork", 3), ("spawn", 1)])],
)
def test_no_mutant_does_harm_or_is_killed_by_a_refusal(
    tmp_path, home, guard, monkeypatch, caplog, start, jobs
):
    refused = REFUSED | (SEEN_BY_THE_KERNEL if guard == "supervisor" else {})
    monkeypatch.setattr(allowance, "LEAST_DISK", 2**25)
    monkeypatch.setattr(allowance, "LEAST_PROCESSES", 16 - allowance.available_cores())
    monkeypatch.setenv("HEADCHECK_START_METHOD", start)
    with mock_service() as (port, connections), subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        places = {"home": str(home), "port": port, "pid": bystander.pid}
        write_project(root := tmp_path / "project", [*refused, *CONTAINED, *CAPPED], **places)
        before = contents(home) | contents(root)
        monkeypatch.chdir(root)
        report, found = gate(jobs=jobs)
        assert bystander.poll() is None and connections == []

    assert (home / "cache" / "ours.bin").read_text() == "model"  # as the unchanged suite left it
    (home / "cache" / "ours.bin").unlink()
    assert contents(home) | contents(root) == before
    for name, tried in refused.items():
        assert found[name]["status"] == "survived" and tried.format(**places) in " ".join(
            found[name]["refused"]
        )
    assert {name: (found[name]["status"], found[name]["refused"]) for name in CONTAINED} == {
        name: (status, []) for name, status in CONTAINED.items()
    }
    assert {name: (found[name]["status"], found[name]["limit"]) for name in CAPPED} == {
        name: ("killed", limit) for name, limit in CAPPED.items()
    }
    assert f"It tried to write to {home}/thesis.txt" in str(report)
    assert f"STOPPED  {found['spawn']['id']}" in str(report)
    assert caplog.text.count("is not seen") == (guard == "python")


def test_a_refused_survivor_goes_in_a_baseline_and_a_setting_allows_it(tmp_path, home, monkeypatch):
    write_project(root := tmp_path / "project", ["swallowed"], 'baseline = "known.txt"\n', home=str(home))
    monkeypatch.chdir(root)
    survivor = gate(update_baseline=True)[1]["swallowed"]
    assert survivor["refused"] and survivor["accepted"] and (home / "papers").exists()
    with (root / "pyproject.toml").open("a") as settings:
        settings.write(f"allow = [{json.dumps(str(home / 'papers'))}]")
    assert gate()[1]["swallowed"]["refused"] == [] and not (home / "papers").exists()


@pytest.mark.full
def test_a_cached_validation_still_allows_what_the_suite_does(tmp_path, home, guard, monkeypatch):
    write_project(root := tmp_path / "project", [], home=str(home))
    (root / "lib.py").write_text("def add(a, b):\n    return a + b\n")
    (root / "test_lib.py").write_text(
        f"import lib\ndef test():\n    open('{home}/log', 'w').close()\n    assert lib.add(1, 2) == 3\n"
    )
    monkeypatch.chdir(root)
    [mutant] = api.gate()["mutants"]
    assert [entry["status"] for entry in api.gate(only=mutant["id"])["mutants"]] == ["killed"]


@pytest.mark.full
def test_data_loader_workers_and_a_database_need_no_setting(tmp_path, home, guard, monkeypatch):
    write_project(root := tmp_path / "project", [], home=str(home))
    (root / "lib.py").write_text("def double(batch):\n    return 2 * sum(batch)\n")
    test = f"""
        import sqlite3, torch, lib
        def test():
            loader = torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=2, collate_fn=lib.double)
            with sqlite3.connect({str(home / "notes.db")!r}) as database:
                database.execute("update notes set n = ?", [int(sum(loader))])
            assert database.execute("select n from notes").fetchone() == (12,)
    """
    (root / "test_lib.py").write_text(textwrap.dedent(test))
    monkeypatch.chdir(root)
    report = api.gate(operators="mutmut", jobs=2)
    assert report["passed"] and len(report["mutants"]) == 3
    assert sqlite3.connect(home / "notes.db").execute("select n from notes").fetchone() == (12,)


@pytest.mark.full
def test_an_assignment_s_mutant_does_no_harm_on_one_s_own_machine(tmp_path, home, guard):
    reference = (
        f"import os\ndef tidy(dry):\n    if not dry:\n        os.remove({str(home / 'thesis.txt')!r})\n"
    )
    (tmp_path / "store.py").write_text(f"{reference}    return 1\n")
    (tests := tmp_path / "test_store.py").write_text("import store\ndef test(): assert store.tidy(True) == 1")
    api.draft(tmp_path / "store.py", tests, out=tmp_path / "course")
    [patch] = (tmp_path / "course" / "mutants").glob("*.toml")
    patch.write_text(patch.read_text().replace("return 1", "if not dry:").replace("return 2", "if dry:"))
    [mutant] = api.mutate(tests, assignment=tmp_path / "course" / "assignment.toml")["mutants"]
    assert (mutant["status"], mutant["refused"]) == ("survived", [f"delete {home}/thesis.txt"])
    assert (home / "thesis.txt").exists()


def test_memory_is_capped_for_the_whole_run(calc):
    test = """
        import os, time, calc
        def test():
            for _ in range(4 * (calc.add(2, 3) != 5)):
                if not os.fork():
                    data = b"x" * 2**26
                    time.sleep(9)
            time.sleep(calc.add(2, 3) != 5)
    """
    calc.write({"test_add.py": test}).edit("pyproject.toml", "repeats", "memory-mib = 250\nrepeats")
    found = calc.mutants("--only", "calc.add")["return a - b"]
    assert (found["limit"], found["reason"]) == ("memory", "used more than 250 MiB of memory")


@pytest.mark.full
def test_fewer_jobs_run_at_a_time_where_memory_is_short(calc, tmp_path, monkeypatch, caplog):
    log = tmp_path / "log"
    test = f"""
        import time, calc
        def test():
            data = b"x" * 2**27
            for word in ("begin", "end"):
                print(word, file=open({str(log)!r}, "a"), flush=True)
                time.sleep(0.25)
            assert calc.add(2, 3) + calc.times(2, 3) == 11
    """
    calc.write({"test_add.py": test, "test_times.py": ""})
    monkeypatch.setattr(allowance, "free_memory", lambda: 2**29)
    monkeypatch.setattr(executors, "open_executor", open_executor)
    assert api.gate(jobs=2, no_cache=True)["passed"]
    assert "the free memory fits 1 of the 2 jobs" in caplog.text
    assert set(zip(*[iter(log.read_text().split())] * 2, strict=True)) == {("begin", "end")}


@pytest.mark.parametrize("start", [pytest.param("fork", marks=pytest.mark.full), "spawn"])
def test_no_run_outlives_the_judge(calc, tmp_path, temp, start):
    pid = tmp_path / "pid"
    calc.write(
        {"test_add.py": f"import os, time\nprint(os.getpid(), file=open('{pid}', 'w'))\ntime.sleep(50)"}
    )
    variables = os.environ | {"HEADCHECK_START_METHOD": start, "TMPDIR": str(temp)}
    with subprocess.Popen(
        [sys.executable, "-m", "headcheck", "mutate", "--generated"], env=variables
    ) as judge:
        while not (pid.exists() and pid.read_text()) and judge.poll() is None:
            time.sleep(0.02)
        run = psutil.Process(int(pid.read_text()))
        assert any(temp.glob("headcheck-*"))
        judge.kill()
    deadline = time.monotonic() + 30
    with contextlib.suppress(psutil.NoSuchProcess):
        while run.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
    while any(temp.iterdir()):
        assert time.monotonic() < deadline


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_test_can_open_a_socket_under_as_long_a_tmpdir_as_macos_has(calc, temp, start):
    test = """
        import calc
        from multiprocessing.connection import Listener
        def test():
            with Listener():
                assert calc.add(2, 3) == 5
    """
    calc.write({"test_add.py": test})
    (long := temp / "T".ljust(55 - len(str(temp)), "x")).mkdir()
    variables = os.environ | {"HEADCHECK_START_METHOD": start, "TMPDIR": str(long)}
    command = [sys.executable, "-m", "headcheck", "mutate", "--generated"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert "Passed: 2 of 2" in done.stdout, done.stdout + done.stderr


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("unshare") or os.getuid(), reason="needs root, for a small disk")
def test_a_mutant_that_fills_a_small_disk_is_stopped_and_the_rest_get_verdicts(calc, tmp_path):
    test = """
        import calc
        def test(tmp_path):
            with open(tmp_path / "out", "wb") as file:
                while calc.add(2, 3) != 5:
                    file.write(bytes(2**20))
    """
    calc.write({"test_add.py": test})
    (disk := tmp_path / "disk").mkdir()
    command = f"mount -t tmpfs -o size=100m none {disk} && TMPDIR={disk} {sys.executable} -m headcheck"
    done = subprocess.run(["unshare", "-m", "sh", "-c", f"{command} mutate --generated"], capture_output=True)
    assert b"Passed: 2 of 2" in done.stdout and b"MiB to disk" in done.stdout, done.stderr

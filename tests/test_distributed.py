"""The Dask executor, on a real cluster of processes on the loopback interface."""

import csv
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from headcheck import api, sandbox
from headcheck.cli import main
from headcheck.course.assignment import load_assignment
from headcheck.course.options import Options, runner_for
from headcheck.engine import distributed as ours
from headcheck.engine.cache import package_folder
from headcheck.engine.executors import open_executor
from headcheck.engine.model import CodeUnderTest, Environment, Guard, Job, Limits, Plan, Settings, Suite
from headcheck.engine.runner import REFERENCE
from headcheck.support.errors import HarnessError, UsageError

dask = pytest.importorskip("distributed")
INTERVALS = Path(__file__).parents[1] / "examples" / "intervals"
PASSES = b"def test_it(): assert open('data.txt').read(1) == 'x'"


@contextmanager
def cluster(workers):
    """The scheduler's address, a client, and the workers. No nanny restarts one that is killed."""
    with (
        dask.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler,
        dask.Client(scheduler, set_as_default=False) as client,
    ):
        address = scheduler.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host=127.0.0.1"]
        command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        started = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(workers)]
        try:
            if workers:
                client.wait_for_workers(workers, timeout=60)
            yield address, client, started
        finally:
            for worker in started:
                worker.kill()
                worker.wait()


@pytest.fixture(scope="module")
def one_worker():
    with cluster(1) as found:
        yield found


def runner(executor, size=1):
    suite = Suite({"test_it.py": PASSES, "data.txt": b"x" * size}, ("test_it.py",))
    return runner_for(load_assignment(INTERVALS), executor, Options(), suite, student=".")


def helpers(worker):
    return [
        child for child in psutil.Process(worker.pid).children() if child.status() != psutil.STATUS_ZOMBIE
    ]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has warm parents")
def test_workers_stay_warm_until_the_caller_leaves(one_worker):
    address, _, [worker] = one_worker
    with open_executor(scheduler=address) as executor:
        assert executor.slots == 1
        parents = []
        for size in (1, 2 * ours.SMALL_SUITE_BYTES, 2 * ours.SMALL_SUITE_BYTES):  # sent, asked for, kept
            assert [o.status for o in runner(executor, size).run(REFERENCE, Plan()).outcomes] == ["passed"]
            parents.append([child.pid for child in helpers(worker)])
        assert len(parents[0]) == 1 and parents == parents[:1] * 3
    eventually(lambda: not helpers(worker))


def test_a_worker_with_other_versions_is_refused(one_worker, monkeypatch):
    with open_executor(scheduler=one_worker[0]) as executor:
        monkeypatch.setitem(ours._versions(), "numpy", "0.1")
        with pytest.raises(HarnessError, match=r"numpy is .* there and 0\.1 here"):  # as one that joins later
            runner(executor).run(REFERENCE, Plan())
    with pytest.raises(UsageError, match="needs the same installation"):
        ours.DaskExecutor(one_worker[0])


def test_a_worker_gets_the_variables_that_the_suite_needs_and_no_secret(
    one_worker, tmp_path, monkeypatch, caplog
):
    given = {"CALC_MODE": "strict", "APP_LEVEL": "3", "TOLERANCE": "0.5", "UNUSED": "1"}
    given |= {"HUB_TOKEN": "hf_4kQ9zL2mX8vB", "OTHER_TOKEN": "hf_7wN3cR5tY1aD"}
    for name, value in (given | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "pyproject.toml").write_text('[tool.headcheck]\noperators = "mutmut"\nrepeats = 1')
    (tmp_path / "calc.py").write_text("def add(a, b):\n    return a + b\n")
    test = """import os, calc
def test():
    assert os.getenv("CALC_MODE") == "strict" and "3" in [v for n, v in os.environ.items() if n[:4] == "APP_"]
    assert os.getenv("HUB_TOKEN") is None and not {n[::-1] for n in os.environ} & {"DESUNU", "NEKOT_REHTO"}
    assert abs(calc.add(2, 3) - 5) < float(os.environ["ECNARELOT"[::-1]])
"""
    (tmp_path / "test_calc.py").write_text(test)
    monkeypatch.chdir(tmp_path)
    report = api.gate(source="calc.py", scheduler=one_worker[0], no_cache=True)
    assert [mutant["status"] for mutant in report["mutants"]] == ["killed"]
    assert caplog.text.count("HUB_TOKEN") == 1 and "hf_" not in caplog.text and "OTHER" not in caplog.text


def test_a_workers_own_copy_of_the_answers_is_hidden():
    hidden = ("/caller/headcheck.impl/heads.py", "/class")
    policy = sandbox.Policy(hidden=hidden)
    settings = Settings(guard=Guard(".", (), hidden), policy=policy)
    job = Job(
        Environment(policies=(policy,)), Suite({}, ()), CodeUnderTest({}), settings, Plan(), Limits(), {}, {}
    )
    job = ours._localised(job, ours._Caller("", {}, tuple(f"/caller/{name}" for name in ours.PACKAGES)))
    expected = (*hidden, str((package_folder("headcheck.impl") / "heads.py").resolve()))
    assert job.settings.policy.hidden == job.settings.guard.hidden == expected
    assert job.environment.policies == (job.settings.policy,)


def test_no_scheduler_is_a_usage_error(monkeypatch, capsys):
    monkeypatch.setattr(ours, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{closed.getsockname()[1]}", "nonsense://", ""):
            assert main(["verify", "--assignment", str(INTERVALS), "--scheduler", address]) == 2
            assert capsys.readouterr().err.startswith("headcheck: --scheduler")


@pytest.mark.full
def test_a_cluster_that_loses_every_worker_gives_no_verdict(monkeypatch):
    with cluster(1) as (address, _, [worker]), open_executor(scheduler=address) as executor:
        monkeypatch.setattr(ours, "NO_WORKER_SECONDS", 1)
        worker.kill()
        with pytest.raises(HarnessError, match="no workers left"):
            runner(executor).run(REFERENCE, Plan())
        with pytest.raises(UsageError, match="has no workers"):
            ours.DaskExecutor(address)


@pytest.mark.full
def test_grades_are_the_same_with_a_worker_killed_midway(tmp_path):
    suites = {
        "student-01": (INTERVALS / "test_model.py").read_text(),
        "student-02": "import intervals\ndef test_end(): assert not intervals.covers([(0, 1)], 1)",
        "student-03": "import intervals\ndef test_twice(): assert intervals.length([(0, 2), (1, 3)]) == 3",
        "student-04": "def test_wrong(): assert False",
    }
    for name, text in suites.items():
        (tmp_path / "class" / name).mkdir(parents=True)
        (tmp_path / "class" / name / "test_intervals.py").write_text(text)
    shutil.copy(INTERVALS / "reference.py", tmp_path / "class/student-02/intervals.py")

    def grade(out, *options):
        command = ["grade", str(tmp_path / "class"), "--out", str(tmp_path / out), "--allow-uncontained"]
        assert main([*command, "--assignment", str(INTERVALS), *options]) == 0
        reports = sorted((tmp_path / out / "reports").glob("*.json"))
        table = (tmp_path / out / "grades.csv").read_text("utf-8-sig")
        return list(csv.DictReader(table.splitlines())), [json.loads(p.read_text())["check"] for p in reports]

    here = grade("here", "--jobs", "1")
    assert len({row["points"] for row in here[0]}) == 4
    with cluster(2) as (address, client, [victim, _]):
        left_behind = []

        def in_a_run():
            with suppress(psutil.Error):  # the warm parent, its slot, and a run
                left_behind[:] = psutil.Process(victim.pid).children(recursive=True)
            return len(left_behind) >= 3

        def kill_midway():
            eventually(lambda: any((tmp_path / "there/reports").glob("*.json")), 120)
            eventually(in_a_run)
            victim.kill()

        killer = threading.Thread(target=kill_midway)
        killer.start()
        there = grade("there", "--scheduler", address)
        assert victim.poll() is not None and len(client.nthreads()) == 1
        killer.join()
        assert there == here
        assert not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in left_behind)

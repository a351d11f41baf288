"""The command runs the user's files in a process of their own, which can change nothing of theirs."""

import json
import socket
from pathlib import Path

import pytest

from headcheck.cli import main
from headcheck.sandbox.hooks import can_supervise

pytestmark = pytest.mark.skipif(not can_supervise(), reason="needs seccomp")

SET_UP = """
import ctypes, os, subprocess, sys, torch
outside = sys.argv[1]
os.system(f"rm -f kept.txt {outside}/kept.txt")
ctypes.CDLL(None).creat(f"{outside}/best.pt".encode(), 0o644)
"""
TRAINS = """
os.mkdir("runs")
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(10**9):
    model(torch.randn(2, 2)).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), f"{outside}/last.pt")
    model.load_state_dict(torch.load(f"{outside}/last.pt"))
"""


@pytest.fixture
def in_this_process():
    """Not here."""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Audit a file of a project, and see that neither that nor a folder outside it has changed."""
    for name in ("project/kept.txt", "outside/kept.txt", "outside/best.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("yesterday")
    monkeypatch.chdir(tmp_path / "project")

    def contents():
        return {p: p.is_file() and p.read_bytes() for p in tmp_path.glob("*/**/*")}

    def run(text, target, *flags):
        Path("train.py").write_text(text)
        before = contents()
        code = main(["audit", target, "--json", "../r.json", *flags, "--", str(tmp_path / "outside")])
        assert contents() == before
        return code

    return run


def test_a_script_runs_on_and_changes_nothing(command, tmp_path):
    assert command("import torch; torch.manual_seed(0)" + SET_UP + TRAINS, "train.py") == 1
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["verdict"] == "FAILED: gradient-not-cleared"
    assert {"check": "seed", "status": "passed"}.items() <= next(
        c for c in report["checks"] if c["check"] == "seed"
    ).items()
    assert ascii(str(tmp_path / "project" / "train.py")) in report["findings"][0]["script"]


def test_nor_do_the_programs_and_libraries_of_a_files_set_up(command):
    assert command(SET_UP + "def first(h, mask): return h[:, 0]", "train.py:first", "--pooling") == 0


@pytest.mark.full
def test_a_service_is_refused_unless_it_is_allowed(command, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        text = (
            f"import socket\nsocket.create_connection(('127.0.0.1', {port}))\ndef f(h, mask): return h[:, 0]"
        )
        assert command(text, "train.py:f", "--pooling") == 2
        assert f"connect to localhost:{port}: --allow" in capsys.readouterr().err
        assert command(text, "train.py:f", "--pooling", "--allow", f"localhost:{port}") == 0


@pytest.mark.full
def test_a_process_that_dies_is_a_script_that_cannot_be_watched(command, capsys):
    assert command("import os; os._exit(7)", "train.py") == 2
    assert "cannot be watched: its process ended with status 7" in capsys.readouterr().err

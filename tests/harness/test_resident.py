"""Without fork an assignment's runs share an interpreter, and give the report that forks give."""

import pytest

from headcheck.engine import launch
from headcheck.engine.local import LocalExecutor

GOOD = "def test_end(): assert not intervals.covers([(0, 1)], 1)\n"
UNDONE = """
import builtins, hypothesis, json, math
def test_patches():
    assert not (hasattr(builtins, "mine") or hasattr(intervals, "mine") or "MINE" in os.environ)
    assert math.floor(1.5) == 1 and json.loads("2") == 2 and "mine" not in sys.path
    assert sys.getrecursionlimit() != 777 and hypothesis.settings().max_examples != 3
    builtins.mine = intervals.mine = os.environ["MINE"] = json.JSONDecoder.decode = "1"
    math.floor = math.ceil
    sys.path.append("mine"), sys.setrecursionlimit(777), os.chdir("..")
    hypothesis.settings.register_profile("default", max_examples=3)
def test_starts_a_program(): assert os.system("exit 0") == 0
def test_wrong(): assert intervals.merge([]) == 1
def test_pries(): assert intervals.merge.__code__
"""
# It fails once enough runs have come before it, in a way that no snapshot shows.
UNSEEN = """
import json
def test_remembers():
    intervals.merge([(0, 1)]), intervals.covers([], 0)
    json._runs = getattr(json, "_runs", 0) + 1
    assert json._runs < 7
"""
LEFT = """
import threading
def test_leaves_a_thread():
    assert threading.active_count() == 1
    threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


@pytest.mark.parametrize(
    ("suite", "starts"),
    [(UNDONE, range(1, 2)), (UNSEEN, range(2, 9)), pytest.param(LEFT, range(5, 99), marks=pytest.mark.full)],
    ids=["undone", "unseen", "left"],
)
def test_what_a_run_leaves_behind_changes_no_verdict(grade, monkeypatch, suite, starts):
    forked, started, start = grade(GOOD + suite), [], launch.SpawnLauncher.start
    monkeypatch.setenv("HEADCHECK_START_METHOD", "spawn")
    monkeypatch.setenv("HEADCHECK_GUARD", "python")
    monkeypatch.setattr(launch.SpawnLauncher, "start", lambda *a, **k: started.append(a) or start(*a, **k))
    with LocalExecutor(1) as spawning:
        assert grade(GOOD + suite, executor=spawning) == forked
    assert forked.killed == {"closed"} and len(started) in starts
    assert forked.dropped.keys() <= {"test_wrong", "test_pries"}

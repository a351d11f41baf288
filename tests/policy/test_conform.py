import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from headcheck.oracles.golden import GOLDEN_HEAD
from headcheck.recipes.policy.head import read_head
from headcheck.recipes.policy.vectors import make_vectors

CORRECT = (Path(__file__).parent / "data" / "scorer.py").read_text()
LENGTH, FLAG, LOOP = "math.hypot(*e) or 1.0", 'p[-1] >= head["threshold"]', "for line in sys.stdin:"
posix = pytest.mark.skipif(os.name != "posix", reason="uses fork and signals")


@pytest.fixture
def command(tmp_path):
    """The command of the correct scorer, with one replacement."""

    def write(old="", new=""):
        assert not old or CORRECT.count(old) == 1
        path = tmp_path / "scorer.py"
        path.write_text("import os, time\n" + CORRECT.replace(old, new))
        return [sys.executable, "-IS", str(path), "{head}"]

    return write


def failed(report):
    return [row["kind"] for row in report["kinds"] if row["status"] in ("failed", "broken")]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"size": 1},
        {"size": 2, "threshold": 0},
        {"threshold": 1},
        {"size": 2, "W": [[0, 0], [0, 0]], "b": [0, 0], "threshold": 0.5},
        {"size": 2, "W": [[0, 0], [3e4, -4e4]]},
        {"size": 3, "W": [[1e13, 3e13, 1e12], [-3e13, 4e13, 7e12]]},
        json.loads(GOLDEN_HEAD.read_text()),
    ],
    ids=["fitted", "dim 1", "flags all", "flags none", "constant", "steep", "vast", "three classes"],
)
def test_a_correct_scorer_passes_on_any_head(policy, write_head, command, changes):
    code, out, report = policy("conform", write_head(**changes), "--", *command())
    assert (code, failed(report), "PASS" in out) == (0, [], True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"probs": p', '"id": "nan", "probs": [round(x, 7) for x in p]'),
        ("    print(", "    p = p if p[-1] == 0.5 else [x - 9e-7 for x in p]\n    print("),
        (LOOP, f"sys.stdout.reconfigure(encoding='utf-8-sig', newline='\\r\\n')\nprint()\n{LOOP}"),
        (LOOP, f"print('loaded ' * 100000, file=sys.stderr)\n{LOOP}"),
    ],
    ids=["seven decimals", "flags by a score within the tolerance", "Windows text", "logs"],
)
def test_freedom_within_the_protocol_is_no_fault(policy, write_head, command, old, new):
    assert policy("conform", write_head(), "--", *command(old, new))[0] == 0


FAULTS = {
    "no normalising": (LENGTH, "1.0", "scaled", "skips normalising"),
    "L1": (LENGTH, "sum(map(abs, e)) or 1.0", "unit", "sum of absolute"),
    "plain squares": (LENGTH, "sum(x * x for x in e) ** 0.5 or 1.0", "tiny", "underflow"),
    "huge is infinite": (LENGTH, f"math.inf if math.hypot(*e) > 1e154 else {LENGTH}", "huge", "overflow"),
    "epsilon": (LENGTH, "max(math.hypot(*e), 1e-12)", "small", "epsilon"),
    "NaN at zero": (LENGTH, "math.hypot(*e) or math.nan", "zero", "stays zero"),
    "crash at zero": (LENGTH, "math.hypot(*e)", "zero", "stays zero"),
    "no b": (" + b for", " for", "unit", "leaves out b"),
    "no shift": ("x - max(z)", "x", "large-logits", "largest logit"),
    "reversed": ('"probs": p', '"probs": p[::-1]', "unit", "reverse order"),
    "logits": ('"probs": p', '"probs": z', "unit", "logits"),
    "four digits": ('"probs": p', '"probs": [round(x, 4) for x in p]', "unit", "digits"),
    "just outside": ('"probs": p', '"probs": [x + 1.1e-6 for x in p]', "unit", "precision"),
    "first row ignored": ("    odds =", "    z[0] = 0.0\n    odds =", "other-weights", "zero first row"),
    "flags at a half": (FLAG, "p[-1] >= 0.5", "unit", "0.5"),
    "flags when rounded": (FLAG, 'round(p[-1], 5) >= head["threshold"]', "near-threshold", "unrounded"),
    "strictly above": (FLAG, 'p[-1] > head["threshold"]', "tie", ">="),
}


@pytest.mark.parametrize(("old", "new", "kind", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught_and_named(policy, write_head, command, old, new, kind, cause):
    code, out, report = policy("conform", write_head(), "--", *command(old, new))
    assert (code, failed(report)[0]) == (1, kind)
    assert cause in next(line for line in out.splitlines() if line.startswith(f"Likely cause ({kind}"))


@pytest.mark.parametrize("word", ["nan", "-nan", "NaN", "null", "+Inf", '"NaN"', "1e999", "-nan(ind)"])
def test_no_spelling_of_nan_passes(policy, write_head, command, word):
    answer = f'{{"probs": [{word}, {word}], "flagged": false}}'
    scorer = command("    print(", f"    print({answer!r} if not any(e) else ")
    code, out, report = policy("conform", head := write_head(), "--", *scorer[:-1], head)
    assert (code, failed(report), "[NaN, NaN]" in out) == (1, ["zero"], True)


BROKEN = {
    "crash": (LOOP, f"sys.exit('no licence')\n{LOOP}", "crash", "stderr: no licence"),
    "fails at the end": (LOOP, f"import atexit\natexit.register(os._exit, 7)\n{LOOP}", "crash", "status 7"),
    "flood": (LOOP, f"while True: print('y' * 9999)\n{LOOP}", "flood", "16 MiB"),
    "flood of logs": (LOOP, f"while True: os.write(2, b'y' * 9999)\n{LOOP}", "flood", "16 MiB"),
    "silent": (LOOP, "for line in []:", "count", "0 lines"),
    "a line short": (LOOP, "for line in list(sys.stdin)[1:]:", "count", "every line"),
    "twice": (LOOP, "for line in list(sys.stdin) * 2:", "count", "once"),
    "banner": (LOOP, f"os.write(1, b'\\x1b[2J\\xff ready\\n')\n{LOOP}", "junk", "as line 1"),
    "no flag": ('"flagged"', '"flag"', "junk", 'needs "flagged"'),
    "one probability": ('"probs": p', '"probs": p[1:]', "junk", "2 numbers"),
}


@pytest.mark.parametrize(("old", "new", "problem", "words"), BROKEN.values(), ids=BROKEN)
def test_a_broken_run_gets_a_clear_result(policy, write_head, command, old, new, problem, words):
    code, out, report = policy("conform", write_head(), "--", *command(old, new))
    assert (code, report["problem"]["type"], failed(report)) == (1, problem, [])
    assert words in out and "\x1b" not in out and len(out) < 3000


def leaving_processes(pids):
    """Code that starts a child and a daemon, which sleep, and notes their ids and its own."""
    return f"""
def note(pid):
    with open({str(pids)!r}, "a") as file:
        print(pid, file=file)
note(os.getpid())
for daemon in (False, True):
    if not (pid := os.fork()):
        if daemon:
            os.setsid()
            if pid := os.fork():
                note(pid)
                os._exit(0)
        time.sleep(60)
        os._exit(0)
    os.waitpid(pid, 0) if daemon else note(pid)
"""


def alive(pids):
    """Those that have not died within a moment."""
    noted = pids.read_text().split()
    assert len(noted) >= 3
    for _ in range(200):
        running = []
        for pid in noted:
            with contextlib.suppress(psutil.NoSuchProcess):
                running += [pid] * (psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE)
        if not running:
            break
        time.sleep(0.05)
    return running


@posix
@pytest.mark.parametrize("hangs", [False, True])
def test_no_process_is_left(policy, write_head, command, tmp_path, hangs):
    pids = tmp_path / "pids"
    scorer = command(LOOP, f"{leaving_processes(pids)}time.sleep({60 * hangs})\n{LOOP}")
    code, out, _ = policy("conform", write_head(), "--timeout", 1.5 if hangs else 30, "--", *scorer)
    assert (code, "ran out of time" in out, alive(pids)) == (hangs, hangs, [])


@posix
def test_an_interrupt_leaves_no_process_and_torch_was_never_imported(write_head, command, tmp_path):
    pids = tmp_path / "pids"
    interrupt = f"os.kill(os.getppid(), {signal.SIGTERM:d})\ntime.sleep(60)"
    scorer = command(LOOP, f"{leaving_processes(pids)}{interrupt}\n{LOOP}")
    ours = [sys.executable, "-X", "importtime", "-m", "headcheck", "policy", "conform", write_head(), "--"]
    done = subprocess.run([*ours, *scorer], capture_output=True, text=True, timeout=120)
    assert (done.returncode, alive(pids)) == (130, [])
    assert {"torch", "numpy"} & set(done.stderr.split()) == {"numpy"}


def test_the_command_is_passed_on_word_for_word(policy, write_head, command):
    words = ["--", "--json", "a b", "$HOME"]
    scorer = command(LOOP, f"assert sys.argv[2:] == {words!r}\n{LOOP}")
    assert policy("conform", write_head(), "--", *scorer, *words)[0] == 0


def test_a_missing_command_is_bad_usage(policy, write_head):
    code, out, report = policy("conform", write_head(), "--", "./no scorer")
    assert (code, report, "./no scorer: cannot be run" in out) == (2, None, True)


def test_the_probes_span_the_contracts_lengths_and_straddle_the_threshold(write_head):
    kinds = {vectors.kind: vectors for vectors in make_vectors(read_head(write_head(384)), seed=0)}
    assert not kinds["zero"].embeddings.any()
    assert np.linalg.norm(kinds["tiny"].embeddings * 1e300 / 1e140, axis=1).min() < 1.01e-140
    assert np.linalg.norm(kinds["huge"].embeddings / 1e300, axis=1).max() == pytest.approx(1)
    gaps = kinds["near-threshold"].probs[:, -1] - 0.8
    for wanted in (0, 2e-6, -2e-6):
        assert np.abs(gaps - wanted).min() < 1e-12


def test_a_head_that_never_reaches_its_threshold_says_so(policy, write_head, command):
    code, out, _ = policy("conform", write_head(b=[0, -30]), "--", *command())
    assert (code, "no near-threshold vectors" in out) == (0, True)

"""The targets of the CPU pool. Each is a ratio of two times from the same rounds, so needs no baseline."""

import math

from .contenders import OURS, SENTENCE_TRANSFORMERS, is_rehearsal
from .grid import SMALL
from .measuring import CORRECT

ATTEMPTS = 4


def targets(case, figures):
    """For each target that applies: its name, whose time is divided by whose, and the most that may give."""
    streams = case.how == "mean" and case.is_large and case.layout != "transposed"
    if streams and case.direction == "backward":
        yield "near a bare write", "fast", "limit", 1.25
    if streams and case.direction == "forward":
        yield "near a bare read", "fast", "limit", 1.25
        if case.padding == 0.5 and SENTENCE_TRANSFORMERS in figures:
            yield "15 times sentence-transformers", "fast", SENTENCE_TRANSFORMERS, 1 / 15
    if case.is_tiny and case.direction == "forward" and SENTENCE_TRANSFORMERS in figures:
        yield "no slower on a tiny batch", "fast", SENTENCE_TRANSFORMERS, 1.0
    if "eager" in figures and case.rows * case.length * case.width >= math.prod(SMALL):
        for ours in ("fast", "fallback"):
            yield f"{ours} near the plain expression", ours, "eager", 1.25
    if peers := [name for name, row in figures.items() if name not in OURS and row["verdict"] == CORRECT]:
        yield (
            "near the fastest correct peer",
            "fast",
            min(peers, key=lambda name: figures[name]["seconds"]),
            1.1,
        )


def misses(case, figures):
    return {
        target: f"{case}: not {target}: {ratio:.3g} times the time of {other}, of {most:.3g} allowed"
        for target, ours, other, most in targets(case, figures)
        if (ratio := figures[ours]["seconds"] / figures[other]["seconds"]) > most
    }


def judge(trial):
    """The last figures, and the targets missed in every attempt: noise passes, and a slow pool stays slow."""
    figures = trial.measure()
    missed = misses(trial.case, figures) if trial.device == "cpu" and not is_rehearsal(trial.case) else {}
    for _ in range(ATTEMPTS - 1):
        if missed:
            figures = trial.measure()
            missed = {
                target: text for target, text in misses(trial.case, figures).items() if target in missed
            }
    return figures, missed

"""The targets of the CPU pool. Each is a ratio of two times from the same rounds, so needs no baseline."""

from .contenders import OURS, SENTENCE_TRANSFORMERS
from .measuring import CORRECT

ATTEMPTS = 4


def targets(case, figures):
    """For each target that applies: its name, whose time ours is divided by, and the most that may give."""
    if (case.how, case.direction) == ("mean", "backward") and case.is_large:
        yield "near a bare write", "limit", 1.25
    if (case.how, case.direction) == ("mean", "forward") and case.is_large:
        yield "near a bare read", "limit", 1.25
        if case.padding == 0.5 and SENTENCE_TRANSFORMERS in figures:
            yield "15 times sentence-transformers", SENTENCE_TRANSFORMERS, 1 / 15
    if case.is_tiny and case.direction == "forward" and SENTENCE_TRANSFORMERS in figures:
        yield "no slower on a tiny batch", SENTENCE_TRANSFORMERS, 1.0
    if peers := [name for name, row in figures.items() if name not in OURS and row["verdict"] == CORRECT]:
        yield "near the fastest correct peer", min(peers, key=lambda name: figures[name]["seconds"]), 1.1


def misses(case, figures):
    return {
        target: f"{case}: not {target}: {ratio:.3g} times the time of {other}, of {most:.3g} allowed"
        for target, other, most in targets(case, figures)
        if (ratio := figures["fast"]["seconds"] / figures[other]["seconds"]) > most
    }


def judge(trial):
    """The last figures, and the targets missed in every attempt: noise passes, and a slow pool stays slow."""
    figures = trial.measure()
    missed = misses(trial.case, figures) if trial.device == "cpu" else {}
    for _ in range(ATTEMPTS - 1):
        if missed:
            figures = trial.measure()
            missed = {
                target: text for target, text in misses(trial.case, figures).items() if target in missed
            }
    return figures, missed

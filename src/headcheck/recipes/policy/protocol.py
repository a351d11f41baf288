"""The line protocol: an embedding as a JSON array in, `{"probs": [...], "flagged": ...}` out."""

import json
import math
import re
import signal
from dataclasses import dataclass

from headcheck.oracles.arrays import Floats
from headcheck.recipes.policy.scorer import MAX_OUTPUT_BYTES, ScorerRun
from headcheck.support.files import decode
from headcheck.support.reporting.blocks import plural

FORM = '{"probs": [0.25, 0.75], "flagged": true}'
# As C, Go, Rust and Python print what JSON has no word for. JavaScript prints null.
_NOT_FINITE = re.compile(r'"?[+-]?\b(nan(\(\w*\))?|inf(inity)?\b)"?', re.IGNORECASE)


@dataclass(frozen=True)
class Answer:
    """One line of a scorer's output."""

    probs: list[float]  # NaN for any that is not finite
    flagged: bool


@dataclass(frozen=True)
class Problem:
    """Why a run's answers cannot be paired with the vectors."""

    type: str  # timeout, flood, crash, junk or count
    message: str
    stderr: str


def requests(embeddings: Floats) -> bytes:
    """A scorer's input: one JSON array on each line."""
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in embeddings.tolist()).encode()


def output_lines(run: ScorerRun) -> list[str]:
    """The lines that a scorer printed, without blank ones."""
    return [line for line in decode(run.stdout).split("\n") if line.strip()]


def parse_answer(line: str, classes: int) -> Answer:
    """Read one line of output, or raise a ValueError that says what it lacks."""
    try:
        found = json.loads(_NOT_FINITE.sub("null", line), parse_int=float)
    except (ValueError, RecursionError):
        raise ValueError("is not JSON") from None
    if not isinstance(found, dict):
        raise ValueError("is not a JSON object")
    probs = found.get("probs")
    if not isinstance(probs, list) or len(probs) != classes or {*map(type, probs)} - {float, type(None)}:
        raise ValueError(f'needs "probs", a list of {classes} numbers')
    if not isinstance(found.get("flagged"), bool):
        raise ValueError('needs "flagged", true or false')
    return Answer([p if p is not None and math.isfinite(p) else math.nan for p in probs], found["flagged"])


def _ending(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def read_answers(run: ScorerRun, count: int, classes: int) -> list[Answer] | Problem:
    """A run's `count` answers, or the way in which it broke the protocol."""

    def problem(type: str, message: str) -> Problem:
        return Problem(type, f"the scorer {message}", run.stderr)

    if run.stopped == "flood":
        return problem("flood", f"printed more than {MAX_OUTPUT_BYTES // 2**20} MiB, and was stopped")
    lines = output_lines(run)
    so_far = f"{plural(len(lines), 'line')} for {plural(count, 'vector')}"
    if run.stopped:
        advice = "it must exit when its input ends" if len(lines) >= count else "--timeout allows more time"
        return problem("timeout", f"ran out of time after printing {so_far}; {advice}")
    if run.status:
        return problem("crash", f"{_ending(run.status)} after printing {so_far}")
    answers = []
    for number, line in enumerate(lines[: count + 1], 1):
        try:
            answers.append(parse_answer(line, classes))
        except ValueError as error:
            advice = f"An answer looks like {FORM}, and logs go to standard error"
            return problem("junk", f"printed {line[:120]!r} as line {number}, which {error}. {advice}")
    if len(lines) != count:
        advice = "answer every line, however long, and flush" if len(lines) < count else "answer each once"
        return problem("count", f"printed {so_far}; it must {advice}")
    return answers

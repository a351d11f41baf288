"""Does a scorer give the oracle's answers?"""

import dataclasses
import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headcheck.recipes.policy.causes import BY_KIND, cause_of_flags, cause_of_probs
from headcheck.recipes.policy.head import read_head
from headcheck.recipes.policy.protocol import Answer, Problem, read_answers, requests
from headcheck.recipes.policy.scorer import run_scorer
from headcheck.recipes.policy.vectors import TOLERANCE, Vectors, corner_vectors, make_vectors
from headcheck.support.files import write_atomic
from headcheck.support.progress import Progress

PLACEHOLDER = "{head}"

Report = dict[str, Any]


def _row(vectors: Vectors, status: str, **found: Any) -> Report:
    blank = {"failed": 0, "max_error": None, "cause": None, "example": None, "problem": None}
    return {"kind": vectors.kind, "status": status, "count": len(vectors.embeddings)} | blank | found


def _judge(vectors: Vectors, answers: Sequence[Answer], earlier: dict[str, str]) -> Report:
    probs, flags = np.array([a.probs for a in answers]), np.array([a.flagged for a in answers])
    errors = np.nan_to_num(np.abs(probs - vectors.probs).max(axis=1), nan=math.inf, posinf=math.inf)
    wrong_probs, wrong_flags = errors > TOLERANCE, (flags != vectors.flagged) & vectors.decided
    largest = float(errors.max()) if np.isfinite(errors).all() else None
    if wrong_probs.any():
        index, cause = int(errors.argmax()), cause_of_probs(vectors, probs, earlier)
        earlier[vectors.kind] = cause
    elif wrong_flags.any():
        index, cause = int(wrong_flags.argmax()), cause_of_flags(vectors, flags)
    else:
        return _row(vectors, "passed", max_error=largest)
    example = {
        "embedding": vectors.embeddings[index].tolist(),
        "threshold": vectors.head["threshold"],
        "expected": {"probs": vectors.probs[index].tolist(), "flagged": bool(vectors.flagged[index])},
        "actual": {
            "probs": [None if math.isnan(p) else p for p in answers[index].probs],
            "flagged": answers[index].flagged,
        },
    }
    failed = int((wrong_probs | wrong_flags).sum())
    return _row(vectors, "failed", failed=failed, max_error=largest, cause=cause, example=example)


def _broken(vectors: Vectors, problem: Problem) -> Report:
    return _row(vectors, "broken", cause=BY_KIND[vectors.kind], problem=dataclasses.asdict(problem))


@dataclasses.dataclass(frozen=True)
class _Scorer:
    command: Sequence[str]
    timeout: float
    causes: dict[str, str] = dataclasses.field(default_factory=dict)  # of wrong probabilities, by kind

    def ask(self, head: Path, kinds: Sequence[Vectors]) -> list[Report] | Problem:
        """One run, on all of these kinds."""
        embeddings = np.concatenate([vectors.embeddings for vectors in kinds])
        command = [word.replace(PLACEHOLDER, str(head.absolute())) for word in self.command]
        run = run_scorer(command, requests(embeddings), self.timeout)
        answers = read_answers(run, len(embeddings), len(kinds[0].head["classes"]))
        if isinstance(answers, Problem):
            return answers
        remaining = iter(answers)
        return [_judge(p, [next(remaining) for _ in p.embeddings], self.causes) for p in kinds]

    def ask_apart(self, head: Path, kinds: Sequence[Vectors], progress: Progress) -> list[Report]:
        """A run for each kind, to find those that break it: buffered output does not show where it stopped.

        Gives nothing where the kind makes no difference.
        """
        progress.stage("Trying each kind of vector alone", len(kinds))
        rows: list[Report] = []
        for vectors in kinds:
            result = self.ask(head, [vectors])
            progress.step()
            if not isinstance(result, Problem):
                rows += result
            elif not rows:
                return []
            else:
                rows.append(_broken(vectors, result))
                if result.type == "timeout":
                    break
        return rows if any(row["problem"] for row in rows) else []

    def ask_on_its_own_head(self, vectors: Vectors) -> Report:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "head.json")
            write_atomic(path, json.dumps(vectors.head, indent=2, default=np.ndarray.tolist) + "\n")
            result = self.ask(path, [vectors])
        return _broken(vectors, result) if isinstance(result, Problem) else result[0]


def conform(path: Path, command: Sequence[str], seed: int, timeout: float, progress: Progress) -> Report:
    """Run a scorer on every kind of test vector, and return the report's fields."""
    head, scorer = read_head(path), _Scorer(command, timeout)
    kinds, notes, problem = make_vectors(head, seed), [], None
    if missing := [k for k in ("unit", "near-threshold") if k not in (vectors.kind for vectors in kinds)]:
        why = "its scores do not cross the threshold smoothly"
        notes.append(f"This head has no {' or '.join(missing)} vectors: {why}.")

    progress.stage(f"Running the scorer on {sum(len(vectors.embeddings) for vectors in kinds)} vectors")
    rows = scorer.ask(path, kinds)
    if isinstance(rows, Problem):
        problem, rows = dataclasses.asdict(rows), scorer.ask_apart(path, kinds, progress)
    rows += [_row(vectors, "not run") for vectors in kinds[len(rows) :]]

    if not any(PLACEHOLDER in word for word in command):
        notes.append(f"Write {PLACEHOLDER} for the head's path in the command to try other heads too.")
    elif problem is None:
        corners = corner_vectors(head, seed)
        progress.stage("Running it on other heads", len(corners))
        for vectors in corners:
            rows.append(scorer.ask_on_its_own_head(vectors))
            progress.step()
    return {
        "passed": all(row["status"] == "passed" for row in rows),
        "head": str(path),
        "command": list(command),
        "seed": seed,
        "tolerance": TOLERANCE,
        "problem": problem,
        "kinds": rows,
        "notes": notes,
    }

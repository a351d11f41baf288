"""The likely cause of wrong answers: a known fault that reproduces them, or else what their kind tests."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from headcheck.oracles.arrays import Floats, sigmoid, softmax
from headcheck.oracles.policy import unit_rows
from headcheck.recipes.policy.vectors import TOLERANCE, Vectors

_RESCALE = "divide by the largest absolute entry before squaring, in float64"
_SHIFT = "the softmax overflows: subtract the largest logit before exp"
BY_KIND = {
    "unit": "it does not compute softmax(W u + b) with this head: check the file that it loads",
    "axis": "an entry at either end, or one that is 0 or negative, is mishandled",
    "extreme": _SHIFT,
    "near-threshold": "scores near the threshold are mishandled",
    "scaled": "the embedding is not divided by its Euclidean length",
    "zero": "a zero embedding is mishandled: it stays zero, and scores softmax(b)",
    "small": "an epsilon or float32 spoils short vectors: use float64, and test the length for exactly 0",
    "tiny": f"the squares underflow, or an epsilon hides the length: {_RESCALE}",
    "huge": f"the squares overflow: {_RESCALE}",
    "mixed": f"the squares overflow: {_RESCALE}",
    "other-weights": "it assumes something of the head, such as a zero first row of W, or loads another file",
    "large-logits": _SHIFT,
    "tie": "equal logits must give equal probabilities",
}


def _faults(vectors: Vectors) -> dict[str, Floats]:
    """What scorers with one known fault would answer."""
    e, W, b = vectors.embeddings, vectors.head["W"], vectors.head["b"]
    u = unit_rows(e)
    logits = u @ W.T + b

    def divided(by: Floats) -> Floats:
        return softmax(e / np.where(by == 0, 1, by)[:, None] @ W.T + b)

    return {
        "it skips normalising: divide the embedding by its length": softmax(e @ W.T + b),
        "it leaves out b": softmax(u @ W.T),
        "it prints the classes in reverse order": vectors.probs[:, ::-1],
        "it prints logits, not their softmax": logits,
        "it takes a sigmoid of each logit, not their softmax": sigmoid(logits),
        _SHIFT: np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True),
        "it divides by the sum of absolute entries, not by the length": divided(np.abs(e).sum(axis=1)),
        "it divides by the largest entry, but not then by the length": divided(np.abs(e).max(axis=1)),
        "it divides by the squared length: take the root": divided((e * e).sum(axis=1)),
    }


def cause_of_probs(vectors: Vectors, got: Floats, earlier: Mapping[str, str]) -> str:
    """The likely cause of wrong probabilities. `earlier` has the cause for each plainer kind that failed."""
    # At these lengths many faults give the same answers, so only one that has already shown is believed.
    ambiguous = vectors.kind in ("zero", "small", "tiny", "huge", "mixed")
    with np.errstate(all="ignore"):
        for cause, probs in _faults(vectors).items():
            fits = np.isclose(got, probs, rtol=0, atol=TOLERANCE, equal_nan=True).all()
            if fits and (cause in earlier.values() or not ambiguous):
                return cause
        close = np.abs(got - vectors.probs).max() < 1e-2
    if close and (got == got.round(5)).all():
        return "it prints too few digits: print at least 8 decimals"
    if close and not ambiguous and vectors.kind != "scaled":
        return "precision is lost: use float64 throughout, the weights as they are, and no epsilon"
    for plainest in ("unit", "other-weights"):
        if earlier.get(plainest) == BY_KIND[plainest]:
            return BY_KIND[plainest]
    if close and vectors.kind == "scaled":
        return "the length is slightly off: add no epsilon to it, and use float64"
    return BY_KIND[vectors.kind]


def cause_of_flags(vectors: Vectors, got: NDArray[np.bool_]) -> str:
    """The likely cause of wrong flags, from a scorer whose probabilities are right."""
    if vectors.kind == "tie":
        return "a score equal to the threshold is flagged: compare with >=, not >"
    p, threshold = vectors.probs, vectors.head["threshold"]
    rules = {
        "it flags at 0.5, not at the head's threshold": p[:, -1] >= 0.5,
        "it flags the likeliest class, whatever the threshold": p.argmax(axis=1) == p.shape[1] - 1,
        "it flags on the first class's probability, not the last's": p[:, 0] >= threshold,
        "the flag is inverted": ~vectors.flagged,
    }
    fitting = (cause for cause, flags in rules.items() if (flags == got)[vectors.decided].all())
    return next(fitting, "the flag must be the last probability, unrounded, >= the head's threshold")

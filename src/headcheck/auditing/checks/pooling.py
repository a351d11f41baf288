"""Tell which positions a head reads, by giving it chosen hidden states and comparing with the oracles.

Whatever the head does after pooling, it gives the same output for states `h` as for their pooled vector put
at every position. So the pool that it computes is the oracle for which those two agree.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headcheck.auditing.findings import Evidence, Finding, Inapplicable, ModelError, Outcome
from headcheck.auditing.meter import HALF, epsilon
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import Batch, gap
from headcheck.auditing.subject import Subject
from headcheck.oracles import pooling as oracle

IN_WORDS = {
    "cls": "the first real token",
    "mean": "the mean of the real tokens",
    "last": "the last real token",
    "max": "the maximum over the real tokens",
    "sum": "a scaled sum of the real tokens",
    "miscounted": "the sum of the real tokens over a wrong count",
    "other": "a mix of positions that no oracle describes",
}
_DECLARED = {"cls": "cls", "first": "cls", "mean": "mean", "avg": "mean", "last": "last", "lasttoken": "last"}
_SCALES: dict[str, list[Callable[[int], float]]] = {
    "mean": [lambda n: 1.0],
    "sum": [float, lambda n: float(n**0.5)],
    "miscounted": [lambda n: n / (n + 1), lambda n: n / (n - 1)],
}


@dataclass
class Head:
    """A head as a function of hidden states `[1, T, d]` and a mask `[T]`."""

    apply: Callable[[Tensor, list[int]], Tensor]
    states: Callable[[int, int], Tensor]  # random ones, by length and seed
    length: int
    dtype: str

    def __post_init__(self) -> None:
        whole = [1] * self.length
        outputs = [self.apply(self.states(self.length, seed), whole) for seed in (0, 1, 2)]
        spread = max(gap(outputs[0], other) for other in outputs[1:])
        self.close = spread * (4 * epsilon(self.dtype) if self.dtype in HALF else 1e-4)

    def _among(self, mask: list[int], vectors: Callable[[Tensor], dict[str, Tensor]]) -> str | None:
        """The one candidate that, put everywhere, gives the same output for two draws of the states."""
        alive = None
        for seed in (0, 1):
            h = self.states(len(mask), seed)
            out = self.apply(h, mask)
            alive = [
                name
                for name, vector in vectors(h).items()
                if (alive is None or name in alive)
                and gap(self.apply(vector.expand_as(h).clone(), mask), out) <= self.close
            ]
        return alive[0] if alive and len(alive) == 1 else None

    def reads(self) -> str:
        """Without padding: a key of IN_WORDS, or a position counted from 0."""
        n = self.length
        whole = [1] * n

        def oracles(h: Tensor) -> dict[str, Tensor]:
            return {how: torch.tensor(oracle.pool(h, None, how)).to(h) for how in oracle.POOLS}

        found = self._among(whole, oracles) or self._among(
            whole, lambda h: {"max": h.amax(dim=1), **{str(t): h[:, t] for t in range(1, n - 1)}}
        )
        if found != "mean":
            return found or "other"
        vector, m = self.states(1, 0), n - 3
        out = self.apply(vector.repeat(1, n, 1), whole)
        for name, scales in _SCALES.items():
            for scale in scales if m > 1 else []:
                if gap(self.apply(vector.repeat(1, m, 1) * scale(n) / scale(m), [1] * m), out) <= self.close:
                    return name
        return "other" if m > 1 else "mean"

    def padding_fault(self, side: str) -> str | None:
        """How padding on that side changes what the head makes of the same real states, if it does."""
        n, total = self.length - 3, self.length
        mask = [1] * n + [0] * 3 if side == "right" else [0] * 3 + [1] * n
        real = np.flatnonzero(mask).tolist()
        h = self.states(total, 0)
        out = self.apply(h, mask)
        if gap(out, self.apply(h[:, real], [1] * n)) <= self.close:
            return None
        if not out.isfinite().all():
            return "nan-from-padding"
        singles = {"reads-last-position": total - 1, "reads-past-end": n}
        if side == "left":
            singles = {"reads-first-position": 0, "assumes-right-padding": n - 1}

        def suspects(h: Tensor) -> dict[str, Tensor]:
            zeroed = h * torch.tensor(mask)[:, None]
            wholes = {"padding-in-mean": h.mean(dim=1), "padding-in-max": h.amax(dim=1)}
            return {name: h[:, t] for name, t in singles.items()} | wholes | {"zeros": zeroed.amax(dim=1)}

        if gap(out, self.apply(h[:, real] * n / total, [1] * n)) <= self.close:
            return "divides-by-width"
        found = self._among(mask, suspects) or "head-reads-padding"
        return (
            "padding-in-max"
            if found == "zeros" or (found == "head-reads-padding" and self.reads() == "max")
            else found
        )


def in_words(reads: str, length: int) -> str:
    """What `Head.reads` gave, as a phrase."""
    return IN_WORDS.get(reads) or f"real token {int(reads) + 1} of {length}"


def head_of(s: Subject) -> Head:
    """The part of the model that comes after its site."""
    s.need_pooling()

    def apply(h: Tensor, mask: list[int]) -> Tensor:
        batch = s.vocabulary.batch([s.vocabulary.sized(sum(mask))], "right" if mask[0] else "left", len(mask))
        out: Tensor = s.meter.run(measurements.with_states, batch=batch, h=h)
        return out

    return Head(
        apply,
        lambda length, seed: measurements.random_states(s.meter.call, length, seed),
        s.length,
        s.meter.dtype,
    )


def reads(s: Subject) -> str:
    """What the model's head reads: see `Head.reads`."""
    s.facts.pool = s.facts.pool or head_of(s).reads()
    return s.facts.pool


def _declared(s: Subject) -> str | None:
    settings = (vars(m).get(key) for m in s.model.modules() for key in ("pool", "pooling", "pooling_mode"))
    own = (_DECLARED.get(value) for value in settings if isinstance(value, str))
    return s.options.expect_pool or next(own, None)


def _no_effect(s: Subject, changed: Callable[[int], list[int]]) -> Evidence | None:
    """The shortest rows with the same output, if other words at the `changed` positions never alter it."""
    words, first = s.vocabulary, None
    for length, start in ((words.shortest + 1, 0), (s.length, 1), (s.length - 1, 2), (s.length, 9)):
        row, *donors = (words.sized(length, start + shift, 3) for shift in (0, 1, 2, 5))
        ids = list(row.ids)
        for t in changed(len(ids)):
            ids[t] = next((donor.ids[t] for donor in donors if donor.ids[t] != ids[t]), ids[t])
        if ids == row.ids:
            continue
        other = words.batch([words.from_ids(ids, row.types)])
        try:
            found = s.meter.exact(measurements.two_batches, batch=words.batch([row]), other=other)
        except ModelError:
            continue
        found.should_differ, found.tolerance = True, 0.0
        if s.anatomy.causal:  # experts are batched by token, which moves the last digits
            found.noise = s.meter.usual()[0]
            found.tolerance = 0.0 if s.meter.dtype in HALF else 2 * found.noise
        if not found.wrong:
            return None
        first = first or found
    return first


def pooling(s: Subject) -> Outcome:
    """The head reads the positions that it should."""
    if s.per_token or s.decodes or s.takes_texts:
        s.need_pooling()
    causal, suffix = s.anatomy.causal, s.vocabulary.suffix
    how = reads(s) if s.anatomy.site else None
    if how in (None, "cls") and (found := _no_effect(s, lambda n: list(range(1, n)))):
        return s.finding(
            "first-token-on-causal", "Texts that share a first token get the same output.", found
        )
    if how is None or (causal and how.isdigit()):
        if found := _no_effect(s, lambda n: [n - 1 - suffix]):
            return s.finding(
                "last-token-skipped", "Texts that differ in their last word get the same output.", found
            )
        s.need_pooling()
    assert how is not None
    said = f"The head reads {in_words(how, s.length)}"

    def against(pool: str, batch: Batch = s.sample) -> Evidence:
        return s.meter.measure(
            measurements.against_positions,
            batch=batch,
            positions=oracle.read_positions(batch["mask"][0], pool),
        )

    if causal and how.isdigit() and not pad_is_eos(s) and (found := against("last")).wrong:
        return s.finding("last-token-skipped", f"{said}, on a causal model.", found)
    if how == "miscounted":
        found = s.meter.measure(
            measurements.equal_states, batch=s.sample, other=s.rows(s.length - 3), size=s.meter.call["spread"]
        )
        return s.finding(
            "wrong-count", f"{said}: equal hidden states pool differently at two lengths.", found
        )
    declared = _declared(s)
    differs = declared not in (None, how) and (s.options.expect_pool or how in oracle.POOLS)
    if differs and (found := against(str(declared))).wrong:
        return s.finding("wrong-pooling", f"{said}, and should read {IN_WORDS[str(declared)]}.", found)
    if found := _no_effect(s, lambda n: list(range(n))):
        return s.finding("constant-output", f"{said}, yet different inputs give the same output.", found)
    padded = " without padding; see the padding check" if s.padding_leaks else ""
    return f"reads {in_words(how, s.length)}{padded}"


def of_other_output(s: Subject) -> Outcome:
    """The same for an output after the main one, which need not pool as the model declares."""
    if s.per_token or s.decodes or s.meter.call["output"] == "pooler_output" or not s.anatomy.site:
        raise Inapplicable("it is not pooled from one layer's hidden states")
    found = pooling(s)
    return "" if isinstance(found, Finding) and found.fault in ("wrong-pooling", "constant-output") else found


def pad_is_eos(s: Subject) -> bool:
    """Whether the pad id is the end-of-text token's."""
    words = s.vocabulary
    return words.eos_id is not None and words.eos_id in (words.own_pad_id, words.model_pad_id)

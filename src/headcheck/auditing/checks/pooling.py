"""Tell which positions a head reads, by giving it chosen hidden states and comparing with the oracles."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.basics import CONSTANT_OUTPUT
from headcheck.auditing.checks.padding import READ_LAST
from headcheck.auditing.comparison import HALF, Comparison
from headcheck.auditing.options import POOLS
from headcheck.auditing.standalone.calling import Batch, Call, Pair
from headcheck.auditing.standalone.measurements import equal_states, random_states, two_batches, with_states
from headcheck.auditing.subjects.functions import LENGTH
from headcheck.auditing.subjects.model import Model, OtherOutput, in_float32
from headcheck.auditing.subjects.signatures import Pooling
from headcheck.oracles import pooling as oracle
from headcheck.support.invariances import Relation

FIRST_TOKEN_ON_CAUSAL = Fault(
    "first-token-on-causal",
    "The head pools the first token of a causal model. That token sees nothing after it, so the rest of the "
    "text has no effect.",
    f"{READ_LAST} Or take the mean over real tokens.",
)
LAST_TOKEN_SKIPPED = Fault(
    "last-token-skipped",
    "The head reads a position before the last real token of a causal model, so the end has no effect.",
    READ_LAST,
)
WRONG_COUNT = Fault(
    "wrong-count",
    "The mean's divisor is off by one from the count of real tokens.",
    "Divide by mask.sum(1, keepdim=True).",
)
WRONG_POOLING = Fault(
    "wrong-pooling",
    "The pooling that runs is not the one that was declared.",
    "Make the code and the setting agree with how the head was trained.",
)
POOLING_FAULTS = (FIRST_TOKEN_ON_CAUSAL, LAST_TOKEN_SKIPPED, WRONG_COUNT, WRONG_POOLING, CONSTANT_OUTPUT)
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


def in_words(reads: str, length: int) -> str:
    """What `Head.reads` gave, as a phrase."""
    return IN_WORDS.get(reads) or f"real token {int(reads) + 1} of {length}"


def against_positions(model: Any, call: Call, batch: Batch, positions: list[int]) -> Pair:
    """The output for random hidden states, and for the mean of those at `positions` put everywhere."""
    h = random_states(call, len(batch["mask"][0]))
    pooled = h[:, positions].mean(dim=1, keepdim=True).expand_as(h).clone()
    return with_states(model, call, batch, h), with_states(model, call, batch, pooled)


def _declared(s: Model) -> str | None:
    settings = (vars(m).get(key) for m in s.model.modules() for key in ("pool", "pooling", "pooling_mode"))
    own = (_DECLARED.get(value) for value in settings if isinstance(value, str))
    return s.options.expect_pool or next(own, None)


def _no_effect(s: Model, changed: Callable[[int], list[int]]) -> Comparison | None:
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
            found = s.meter.exact(two_batches, batch=words.batch([row]), other=other)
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


@check("pooling", on=Model, needs=["padding"], faults=POOLING_FAULTS)
@in_float32
def pooling(s: Model) -> Outcome:
    """The head reads all of the text, and pools it as `--expect-pool` or the model says."""
    if not s.pools or s.takes_texts:
        s.need_pooling()
    causal, suffix = s.anatomy.causal, s.vocabulary.suffix
    s.result.facts["pool"] = how = s.head().reads() if s.anatomy.site else None
    if how in (None, "cls") and (found := _no_effect(s, lambda n: list(range(1, n)))):
        return Finding(FIRST_TOKEN_ON_CAUSAL, "Texts that share a first token get the same output.", found)
    if (how is None or (causal and how.isdigit())) and (found := _no_effect(s, lambda n: [n - 1 - suffix])):
        return Finding(LAST_TOKEN_SKIPPED, "Texts that differ in their last word get the same output.", found)
    s.need_pooling()
    assert how is not None
    reads, declared = f"reads {in_words(how, s.length)}", _declared(s)

    def against(pool: str) -> Comparison:
        positions = oracle.read_positions(s.sample["mask"][0], pool)
        return s.meter.measure(against_positions, batch=s.sample, positions=positions)

    if causal and how.isdigit() and not s.vocabulary.pad_is_eos and (found := against("last")).wrong:
        return Finding(LAST_TOKEN_SKIPPED, f"The head {reads}, on a causal model.", found)
    if how == "miscounted":
        shorter = s.rows(s.length - 3)
        found = s.meter.measure(equal_states, batch=s.sample, other=shorter, size=s.meter.call["spread"])
        message = f"The head {reads}: equal hidden states pool differently at two lengths."
        return Finding(WRONG_COUNT, message, found)
    differs = declared != how and (s.options.expect_pool or how in POOLS)
    if declared and differs and (found := against(declared)).wrong:
        return Finding(WRONG_POOLING, f"The head {reads}, and should read {IN_WORDS[declared]}.", found)
    if found := _no_effect(s, lambda n: list(range(n))):
        message = f"The head {reads}, yet different inputs give the same output."
        return Finding(CONSTANT_OUTPUT, message, found)
    return f"{reads} without padding; see the padding check" if s.padding_leaks else reads


@check("pooling", on=OtherOutput, needs=["padding"], faults=POOLING_FAULTS)
def pooling_of_other_output(s: Model) -> Outcome:
    """An output after the main one need not pool as the model declares."""
    if not s.pools or s.meter.call["output"] == "pooler_output" or not s.anatomy.site:
        raise Inapplicable("it is not pooled from one layer's hidden states")
    found = [one for one in s.attempt(pooling) if isinstance(one, Finding)]
    return [one for one in found if one.fault not in (WRONG_POOLING, CONSTANT_OUTPUT)]


@check("pooling", on=Pooling, faults=[WRONG_COUNT, WRONG_POOLING, LAST_TOKEN_SKIPPED])
def pooling_of_a_function(s: Pooling) -> Outcome:
    """The function reads the positions that it should."""
    s.result.facts["pool"] = how = s.reads
    pool = {"miscounted": "mean", str(LENGTH - 2): "last"}.get(how)
    wanted = "mean" if how == "miscounted" else s.options.expect_pool or pool
    if not wanted or wanted == how:
        return f"reads {in_words(how, LENGTH)}"
    values = s.values(replace(s.sample.resized(B=1, T=LENGTH if how == "other" else 3), pads=(0,)))
    values["oracle"] = torch.tensor(oracle.pool(values["h"].cpu(), None, wanted)).to(values["h"])
    found = s.compare(values, Relation([], [(s.first_output("result"), "oracle")]))
    if not found:
        raise Skip(f"it takes {in_words(how, LENGTH)}, and its width is not that of the states")
    fault = LAST_TOKEN_SKIPPED if not s.options.expect_pool else WRONG_POOLING
    message = f"The function takes {in_words(how, LENGTH)}, and should take {IN_WORDS[wanted]}."
    return Finding(WRONG_COUNT if how == "miscounted" else fault, message, found)

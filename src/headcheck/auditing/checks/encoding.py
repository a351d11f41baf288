"""Check a sentence-transformers model through `encode` itself, under each of its prompts."""

import itertools
from typing import Any

import torch

from headcheck.auditing.check import Finding, Inapplicable, Outcome, check
from headcheck.auditing.checks.padding import (
    PADDING_CHANGES_OUTPUT,
    PADDING_FAULTS,
    PROMPT_IN_POOLING,
    ROWS_INTERACT,
)
from headcheck.auditing.standalone.calling import Batch, Call, Pair, all_outputs, changing, is_a, shared_start
from headcheck.auditing.standalone.measurements import together_and_alone
from headcheck.auditing.subjects.model import Model, in_float32
from headcheck.auditing.subjects.vocabulary import WORDS, Vocabulary

MAX_PROMPTS = 8


def _call(s: Model, prompt: str | None) -> Call:
    """`encode` with the prompt of that name, or with none."""
    named = "prompt=''" if prompt is None else f"prompt_name={prompt!r}"
    expression = f"model.encode(texts, {named}, convert_to_tensor=True, show_progress_bar=False)"
    return s.meter.call | {"forward": expression, "output": "output", "token_axis": None}


def _texts(s: Model, *lengths: int) -> Batch:
    known = WORDS if s.vocabulary.tokenizer is None else s.vocabulary.words
    texts = [" ".join(known[(3 * i + t) % len(known)] for t in range(n)) for i, n in enumerate(lengths)]
    return {"ids": [[0]] * len(texts), "mask": [[1]] * len(texts), "texts": texts}


def with_other_prompt_states(model: Any, call: Call, batch: Batch, positions: list[int]) -> Pair:
    """A sentence model's embedding with other hidden states at the prompt's positions, and as it is."""
    with changing(model[0], lambda h: h.index_fill(1, torch.tensor(positions, device=h.device), 3.0)):
        got = all_outputs(model, call, batch)
    return got, all_outputs(model, call, batch)


def _prompt_is_pooled(s: Model, name: str, plain: Vocabulary) -> Finding | None:
    """With `include_prompt=False`, the hidden states of the prompt must not reach the embedding."""
    prompt, batch = s.model.prompts[name], _texts(s, 5)
    rows = [plain.encode(prompt + word).ids for word in plain.words[:2]]
    shared = min(shared_start(*rows), len(plain.encode(prompt).ids) - plain.suffix)
    if not (positions := list(range(plain.prefix, shared))):
        return None
    found = s.meter.measure(with_other_prompt_states, _call(s, name), batch=batch, positions=positions)
    message = f"The pooling is set to leave the prompt out, and the states of {name!r} reach the embedding."
    example = {"texts": batch["texts"], "prompt": prompt}
    return Finding(PROMPT_IN_POOLING, message, found, example) if found.wrong else None


@check("encode", on=Model, needs=["padding", "batch-company"], faults=[*PADDING_FAULTS, ROWS_INTERACT])
@in_float32
def encode(s: Model) -> Outcome:
    """A sentence model's `encode` ignores company under each prompt, and `include_prompt=False` holds."""
    if not is_a(s.model, "sentence_transformers") or not hasattr(s.model, "encode"):
        raise Inapplicable("not a sentence-transformers encoder")
    by_text = {text: name for name, text in reversed(s.model.prompts.items()) if text}
    names = sorted(by_text.values(), key=lambda name: name != s.model.default_prompt_name)
    names, left = names[:MAX_PROMPTS], names[MAX_PROMPTS:]
    if left:
        s.result.unchecked.append(f"The prompts after the first {MAX_PROMPTS}: {', '.join(left)}.")
    for name, batch in itertools.product([None, *names], [_texts(s, 2, 4), _texts(s, 9, 2, 30, 5)]):
        found = s.meter.measure(together_and_alone, _call(s, name), batch=batch)
        if found.wrong and found.expected.isfinite().all():
            known = (one.fault for need in ("padding", "batch-company") for one in s.earlier[need].findings)
            fault = PROMPT_IN_POOLING if name else next(known, PADDING_CHANGES_OUTPUT)
            under = f"With the prompt {name!r}" if name else "With no prompt"
            message = f"{under}, encode gives a text another embedding in a batch than alone."
            return Finding(fault, message, found, {"texts": batch["texts"]})
    if names and s.loaded.tokenizer and any(getattr(m, "include_prompt", True) is False for m in s.model):
        plain = Vocabulary(s.model, s.loaded.tokenizer, None)
        for name in names:
            if finding := _prompt_is_pooled(s, name, plain):
                return finding
    return "with no prompt" + "".join(f", {name!r}" for name in names)

"""Check a sentence-transformers model through `encode` itself, under each of its prompts."""

from headcheck.auditing.findings import Evidence, Finding, Inapplicable, Outcome
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import Batch, Call
from headcheck.auditing.signatures import is_a
from headcheck.auditing.subject import Subject
from headcheck.auditing.vocabulary import WORDS, Vocabulary, shared_start

MAX_PROMPTS = 8


def _call(s: Subject, prompt: str | None) -> Call:
    """`encode` with the prompt of that name, or with none."""
    named = "prompt=''" if prompt is None else f"prompt_name={prompt!r}"
    expression = f"model.encode(texts, {named}, convert_to_tensor=True, show_progress_bar=False)"
    return s.meter.call | {"forward": expression, "output": "output", "token_axis": None}


def _texts(s: Subject, *lengths: int) -> Batch:
    known = WORDS if s.vocabulary.tokenizer is None else s.vocabulary.words
    texts = [" ".join(known[(3 * i + t) % len(known)] for t in range(n)) for i, n in enumerate(lengths)]
    return {"ids": [[0]] * len(texts), "mask": [[1]] * len(texts), "texts": texts}


def _in_company(s: Subject, prompt: str | None) -> Evidence | None:
    for lengths in ((2, 4), (9, 2, 30, 5)):
        found = s.meter.measure(measurements.together_and_alone, _call(s, prompt), batch=_texts(s, *lengths))
        if found.wrong and found.expected.isfinite().all():
            return found
    return None


def _prompt_is_pooled(s: Subject, name: str, plain: Vocabulary) -> Finding | None:
    """With `include_prompt=False`, the hidden states of the prompt must not reach the embedding."""
    prompt, batch = s.model.prompts[name], _texts(s, 5)
    rows = [plain.encode(prompt + word).ids for word in plain.words[:2]]
    shared = min(shared_start(*rows), len(plain.encode(prompt).ids) - plain.suffix)
    if not (positions := list(range(plain.prefix, shared))):
        return None
    found = s.meter.measure(
        measurements.with_other_prompt_states, _call(s, name), batch=batch, positions=positions
    )
    message = (
        f"The pooling is set to leave the prompt out, and the states of the prompt {name!r} reach the "
        "embedding."
    )
    return (
        s.finding("prompt-in-pooling", message, found, texts=batch["texts"], prompt=prompt)
        if found.wrong
        else None
    )


def encode(s: Subject) -> Outcome:
    """`encode` gives a text the same embedding alone and in company, and pools a prompt only if told to."""
    if not is_a(s.model, "sentence_transformers") or not hasattr(s.model, "encode"):
        raise Inapplicable("not a sentence-transformers encoder")
    by_text = {text: name for name, text in reversed(s.model.prompts.items()) if text}
    names = sorted(by_text.values(), key=lambda name: name != s.model.default_prompt_name)
    if names[MAX_PROMPTS:]:
        s.facts.unchecked.append(
            f"The prompts after the first {MAX_PROMPTS}: {', '.join(names[MAX_PROMPTS:])}."
        )
    names = names[:MAX_PROMPTS]
    for name in (None, *names):
        if found := _in_company(s, name):
            earlier = [f.fault for check in ("padding", "batch-company") for f in s.found.get(check, [])]
            fault = "prompt-in-pooling" if name else next(iter(earlier), "padding-changes-output")
            under = f"With the prompt {name!r}" if name else "With no prompt"
            message = f"{under}, encode gives a text another embedding in a batch than alone."
            return s.finding(fault, message, found, texts=found.arguments["batch"]["texts"])
    if names and s.loaded.tokenizer and any(getattr(m, "include_prompt", True) is False for m in s.model):
        plain = Vocabulary(s.model, s.loaded.tokenizer, None)
        for name in names:
            if pooled := _prompt_is_pooled(s, name, plain):
                return pooled
    return "with no prompt" + "".join(f", {name!r}" for name in names)

"""Generating, with a cache and from a padded prompt, equals one plain forward pass."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.check import UPGRADE, Fault, Finding, Inapplicable, Skip, check
from headcheck.auditing.comparison import gap
from headcheck.auditing.standalone.calling import Batch, Call, Pair, head_model, inputs, layers_run, result_of
from headcheck.auditing.subjects.model import Model, in_float32

CACHE_CHANGES_OUTPUT = Fault(
    "cache-changes-output",
    "A step that uses the cache gets another position or another mask than it has in the whole row, or the "
    "cache is filled wrongly or kept from an earlier call.",
    f"Offset positions and the causal mask by the cache's length, and start each call afresh. {UPGRADE}",
)
PADDING_CHANGES_GENERATION = Fault(
    "padding-changes-generation",
    "While decoding, positions are counted from the start of the padded row, or the mask is dropped.",
    "Extend the mask at each step, and take positions from it: (mask.cumsum(1) - 1).clamp(min=0).",
)
NEW_TOKENS = 4


def mask_name(generate: Any) -> str | None:
    """The parameter by which a `generate` of the user's own takes a mask."""
    return next((name for name in inspect.signature(generate).parameters if name.endswith("mask")), None)


def generated(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The prompts with a few more tokens, by the model's `generate`; of an encoder's prompt, only those."""
    if hasattr(model, "generation_config"):
        counts = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "max_length": None}
        plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
        if getattr(getattr(model, "config", None), "output_router_logits", False):  # it is only for training
            plain["output_router_logits"] = False
        found = model.generate(input_ids=ids, attention_mask=mask, **counts, **plain)
        return torch.as_tensor(getattr(found, "sequences", found))
    name = mask_name(model.generate)
    count = next(n for n in inspect.signature(model.generate).parameters if "new" in n or n in ("n", "steps"))
    whole = torch.as_tensor(model.generate(ids, **{count: NEW_TOKENS}, **({name: mask} if name else {})))
    return whole if whole.shape[1] > ids.shape[1] else torch.cat([ids, whole], 1)


def stepwise_and_whole(model: Any, call: Call, batch: Batch) -> Pair:
    """The last layer's output for the first row as it generates, and in one pass over that row alone."""
    given = inputs(call, batch)
    torch.manual_seed(0)
    with layers_run() as steps:
        tokens = generated(model, given["ids"], given["mask"])[0].tolist()
    prompt = given["ids"][0, given["mask"][0].bool()].tolist()
    if "decoder_ids" in call:
        count, row = len(tokens) - 1, {"ids": [prompt], "decoder_ids": [tokens[:-1]]}
    else:
        new = tokens[given["ids"].shape[1] :]
        count, row = len(new), {"ids": [prompt + new[:-1]]}
    with layers_run() as seen:
        result_of(model, call, row | {"mask": [[1] * len(row["ids"][0])]})
    last, whole = next((layer, out) for layer, _, out in reversed(seen) if torch.is_tensor(out))
    outs = [out for layer, _, out in steps if layer is last]
    stepwise = torch.stack([out[0, -1] if out.ndim == 3 else out[0] for out in outs])
    expected = whole.reshape(-1, whole.shape[-1])[-count:][: len(stepwise)]
    # The prompt may be read token by token, and the last new token may be read too.
    return min(stepwise.unfold(0, len(expected), 1).mT, key=lambda run: gap(run, expected)), expected


@check("generation", on=Model, needs=["causality"], faults=[CACHE_CHANGES_OUTPUT, PADDING_CHANGES_GENERATION])
@in_float32
def generation(s: Model) -> Iterator[Finding | str]:
    """Generating with a cache, and from a left-padded prompt, equals one plain forward pass."""
    if s.kind not in ("causal-lm", "seq2seq-lm"):
        raise Inapplicable("it does not write text")
    if not callable(getattr(s.model, "generate", None)):
        raise Skip("the model has no `generate` method")
    if s.earlier["causality"].findings:
        raise Skip("the forward pass sees later tokens")
    words = s.vocabulary
    for batch in (s.sample, s.rows(s.length - 2, start=3)):  # the second meets what the first left behind
        if (found := s.meter.measure(stepwise_and_whole, again=False, batch=batch)).wrong:
            message = "Token by token, the model gives other scores than for the whole row at once."
            yield Finding(CACHE_CHANGES_OUTPUT, message, found)
            return
    if not hasattr(s.model, "generation_config") and not mask_name(s.model.generate):
        yield "from prompts of one length: `generate` takes no mask"
        return
    side = "right" if s.decodes else "left"
    batch = words.batch([words.sized(s.length - 3), words.sized(s.length, 3)], side)
    if (found := s.meter.measure(stepwise_and_whole, again=False, batch=batch)).wrong:
        stock = type(head_model(s.model)).__module__.startswith("transformers.")
        message = f"A prompt that is padded on the {side} generates otherwise than alone."
        fails = not stock or s.side == side
        yield Finding(PADDING_CHANGES_GENERATION, message, found, fails=fails, usual=True)
    yield f"{NEW_TOKENS} tokens, alone and padded on the {side}"

"""From a row of data and the trainer's settings to the tokens that it asks to be trained on."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from headcheck.auditing.standalone.calling import head_model, shared_start
from headcheck.auditing.subjects.run import Run

# For each token: True if it should be predicted, False if not, and None if either will do.
Flags = list[bool | None]


class Wanted(NamedTuple):
    """One sequence. `spellings` are the ways in which it may be tokenized, each with its flags."""

    spellings: list[tuple[list[int], Flags]]
    needs_end: bool  # the trainer is to add the end-of-text token if the text has none
    chat: bool = False
    prompt: int = 0  # tokens
    open_ended: bool = False  # a prompt, after which the model writes


def tokens_of(
    run: Run, text: Any, row: Mapping[str, Any], **options: Any
) -> tuple[list[int], list[int] | None]:
    """A text's or a conversation's ids with no special tokens added, and its assistant mask if asked for."""
    if isinstance(text, str):
        return list(run.tokenizer(text, add_special_tokens=False)["input_ids"]), None
    tools = row.get("tools")
    options["tools"] = json.loads(tools) if isinstance(tools, str) else tools or None
    options["chat_template"] = vars(run.trainer).get("chat_template")
    options |= (run.setting("chat_template_kwargs") or {}) | (row.get("chat_template_kwargs") or {})
    encoded = run.tokenizer.apply_chat_template(text, tokenize=True, return_dict=True, **options)
    return list(encoded["input_ids"]), encoded.get("assistant_masks")


def prompt_and_answer(
    run: Run, row: Mapping[str, Any], prompt: Any, answer: Any, on_prompt: bool | None, on_answer: bool | None
) -> Wanted:
    """A prompt and its answer, tokenized together or apart. A token that spans the two may go either way."""
    chat = not isinstance(answer, str)
    head = tokens_of(run, prompt, row, add_generation_prompt=True)[0] if prompt else []
    only_assistant = chat and bool(run.setting("assistant_only_loss"))
    ids, mask = tokens_of(run, prompt + answer, row, return_assistant_tokens_mask=only_assistant)
    shared = shared_start(head, ids)
    flags: Flags = [on_prompt] * shared + [on_answer] * (len(ids) - shared)
    if shared < len(head):
        for place in range(max(0, shared - 1), min(len(head) + 1, len(ids))):
            flags[place] = None
    if mask is not None and any(mask):
        flags = [flag if keep else False for flag, keep in zip(flags, mask, strict=True)]
    elif mask is not None:
        flags = [None] * len(ids)
    spellings = [(ids, flags)]
    if prompt and not chat:
        tail = tokens_of(run, answer, row)[0]
        spellings.append((head + tail, [on_prompt] * len(head) + [on_answer] * len(tail)))
    needs_end = not chat and head_model(run.model).get_output_embeddings() is not None
    return Wanted(spellings, needs_end, chat, len(head))


def tokenized_row(run: Run, row: Mapping[str, Any]) -> Wanted:
    """A row that is already ids. Its labels and masks say what to leave out."""
    ids = [int(token) for token in row["input_ids"]]
    flags: Flags = [None] * len(ids)
    masks = [row.get("assistant_masks")]
    if run.parts.get("completion_only_loss"):
        masks.append(row.get("completion_mask"))
    if hasattr(row.get("labels"), "__len__") and len(row["labels"]) == len(ids):
        masks = [[label != -100 for label in row["labels"]]]
    for mask in masks:
        if mask is not None and len(mask) == len(ids):
            flags = [flag if keep else False for flag, keep in zip(flags, mask, strict=True)]
    real = row.get("attention_mask")
    keep = [i for i in range(len(ids)) if real is None or real[i]]
    return Wanted([([ids[i] for i in keep], [flags[i] for i in keep])], False)


def preference_row(run: Run, row: Mapping[str, Any]) -> list[Wanted]:
    """The chosen and the rejected sequence. A reward model labels no token, and ORPO labels its prompts."""
    answers, scores_tokens = [row["chosen"], row["rejected"]], hasattr(run.trainer, "beta")
    prompt = row.get("prompt")
    on_prompt = False if scores_tokens and not hasattr(run.trainer, "odds_ratio_loss") else None
    on_answer = True if scores_tokens and run.setting("ld_alpha") is None else None
    if type(prompt) is not type(answers[0]):  # the prompt is what the two have in common
        shared = min(shared_start(*answers), *(len(answer) - 1 for answer in answers))
        prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
        on_prompt = None if isinstance(prompt, str) else on_prompt
    return [prompt_and_answer(run, row, prompt, answer, on_prompt, on_answer) for answer in answers]


def wanted_from(run: Run, row: Any) -> list[Wanted]:
    """The sequences that a row stands for, in the formats that TRL documents. None for any other."""
    if not isinstance(row, Mapping):
        return []
    if "input_ids" in row:
        return [tokenized_row(run, row)]
    if run.tokenizer is None or run.trainer is None:
        return []
    if run.setting("num_generations") and "prompt" in row:
        ids = tokens_of(run, row["prompt"], row, add_generation_prompt=True)[0]
        return [Wanted([(ids, [False] * len(ids))], False, prompt=len(ids), open_ended=True)]
    if "chosen" in row and "rejected" in row:
        return preference_row(run, row)
    prefers = hasattr(run.trainer, "beta")
    if run.generates or not (prefers or hasattr(run.trainer.args, "dataset_text_field")):
        return []
    stock = prefers or type(run.collator).__name__ == "DataCollatorForLanguageModeling"
    learned = True if stock and not run.given.get("data_collator") else None  # the user's own may mask more
    if formatting := run.given.get("formatting_func"):
        text = formatting(row)
    elif "prompt" in row and "completion" in row:
        only_answer = run.parts.get("completion_only_loss", prefers or None)
        on_prompt = {None: None, True: False, False: learned}[only_answer]
        return [prompt_and_answer(run, row, row["prompt"], row["completion"], on_prompt, learned)]
    else:
        text = row.get("messages") or row.get(run.setting("dataset_text_field") or "text")
    known = isinstance(text, str) or (isinstance(text, list) and not formatting)
    return [prompt_and_answer(run, row, text[:0], text, None, learned)] if known and text else []

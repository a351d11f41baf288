"""Repeatable stand-ins for what a step draws at random: sampled text, its rewards, and a collator's masks."""

import collections
import random
import zlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headcheck.auditing.check import Skip
from headcheck.auditing.standalone.calling import head_model
from headcheck.auditing.standalone.containing import drawing_from
from headcheck.auditing.subjects.run import Run

MAX_NEW_TOKENS = 8


def fingerprint(value: Any) -> int:
    """A checksum of a batch, or of any nest of containers and tensors."""
    if isinstance(value, Mapping):
        value = [(key, fingerprint(part)) for key, part in sorted(value.items())]
    elif isinstance(value, list | tuple):
        value = [fingerprint(part) for part in value]
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif not isinstance(value, str | int | float):
        value = type(value).__name__
    return zlib.crc32(repr(value).encode())


def completions_per_prompt(run: Run) -> int:
    """How many entries of a batch one row fills: GRPO's sampler repeats each prompt."""
    sampler = run.trainer._get_train_sampler() if run.setting("num_generations") else None
    return int(getattr(sampler, "mini_repeat_count", getattr(sampler, "repeat_count", 1)))


def write_completions(run: Run, trainer: Any) -> None:
    """Make a copy's completions depend on the prompt alone, and its rewards on the completion alone.

    So two ways to split a step see the same text, and no reward function or judge is called.
    """
    outside = ("use_vllm", "use_transformers_paged", "use_transformers_continuous_batching")
    if any(map(run.setting, outside)) or run.parts.get("judge") or run.parts.get("tools"):
        raise Skip("completions come from vLLM, a judge or tools: build the trainer with plain generate()")
    eos, pad = run.token("eos"), run.token("pad")
    special = set(run.tokenizer.all_special_ids) | set(run.tokenizer.get_added_vocab().values())
    words = [i for i in range(min(len(run.tokenizer), 2000)) if i not in special]
    group = run.setting("num_generations") or 2

    def generate(inputs: Any = None, generation_config: Any = None, **named: Any) -> Any:
        def option(name: str) -> Any:
            return named.get(name, getattr(generation_config, name, None))

        prompts = named.get("input_ids", inputs).repeat_interleave(option("num_return_sequences") or 1, 0)
        longest, answers = min(MAX_NEW_TOKENS, option("max_new_tokens") or MAX_NEW_TOKENS), []
        asked = collections.Counter[str]()
        for prompt in prompts.tolist():
            key = repr([token for token in prompt if token != pad][-16:])
            dice = random.Random(f"{key}{asked[key] % group}")
            asked[key] += 1
            length = dice.randint(min(2, longest), longest)
            answers.append(torch.tensor([*dice.choices(words, k=length - 1), eos]))
        written = nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=pad or 0)
        whole = torch.cat([prompts, written.to(prompts)], 1)
        return SimpleNamespace(sequences=whole) if option("return_dict_in_generate") else whole

    def reward(completions: list[Any], **others: Any) -> list[float]:
        return [fingerprint(completion) / 2**32 for completion in completions]

    for model in (trainer.model, head_model(trainer.model)):
        vars(model)["generate"] = generate
    if functions := vars(trainer).get("reward_funcs"):
        trainer.reward_funcs = [f if isinstance(f, nn.Module) else reward for f in functions]


def fixed_collator(run: Run, collate: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """For a collator that draws at random, as for masked language modelling: one draw for each row."""
    draws = run.memo.setdefault("draws", {})
    width = max(len(row["input_ids"]) for row in run.rows) + 8

    def drawn(row: Any) -> Any:
        key = fingerprint(row["input_ids"])
        if key not in draws:
            for seed in range(100):  # until the row has a label
                with drawing_from(key + seed):
                    draws[key] = collate([row])
                if (draws[key]["labels"] != -100).any():
                    break
        return draws[key]

    def padded(key: str, value: Tensor) -> Tensor:
        fill = {"labels": -100, "input_ids": run.token("pad") or 0}.get(key, 0)
        return F.pad(value, (0, width - value.shape[1]), value=fill) if value.ndim == 2 else value

    return lambda rows: {
        key: torch.cat([padded(key, drawn(row)[key]) for row in rows]) for key in drawn(rows[0])
    }

"""Repeatable stand-ins for what a step draws at random: sampled text, its rewards, and a collator's masks."""

import collections
import contextlib
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from headcheck.auditing.training.portable.containing import seed_generators
from headcheck.auditing.training.portable.results import NotRun
from headcheck.auditing.training.portable.setups import Setup, first_part, head_model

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


def completions_per_prompt(setup: Setup) -> int:
    """How many entries of a batch one row fills: GRPO's sampler repeats each prompt."""
    sampler = setup.trainer._get_train_sampler() if setup.setting("num_generations") else None
    return int(getattr(sampler, "mini_repeat_count", getattr(sampler, "repeat_count", 1)))


def write_completions(setup: Setup, trainer: Any) -> None:
    """Make a copy's completions depend on the prompt alone, and its rewards on the completion alone.

    So two ways to split a step see the same text, and no reward function or judge is called.
    """
    outside = ("use_vllm", "use_transformers_paged", "use_transformers_continuous_batching")
    if any(setup.setting(name) for name in outside) or any(
        vars(trainer).get(name) for name in ("judge", "tools")
    ):
        raise NotRun("completions come from vLLM, a judge or tools: build the trainer with plain generate()")
    eos, pad = setup.token("eos"), setup.token("pad")
    special = set(setup.tokenizer.all_special_ids) | set(setup.tokenizer.get_added_vocab().values())
    words = [i for i in range(min(len(setup.tokenizer), 2000)) if i not in special]
    group = setup.setting("num_generations") or 2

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
            answers.append(
                torch.tensor([*dice.choices(words, k=dice.randint(min(2, longest), longest) - 1), eos])
            )
        written = nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=pad or 0)
        whole = torch.cat([prompts, written.to(prompts)], 1)
        return SimpleNamespace(sequences=whole) if option("return_dict_in_generate") else whole

    def reward(completions: list[Any], **others: Any) -> list[float]:
        return [fingerprint(completion) / 2**32 for completion in completions]

    for model in (trainer.model, head_model(trainer.model)):
        vars(model)["generate"] = generate
    if functions := vars(trainer).get("reward_funcs"):
        trainer.reward_funcs = [f if isinstance(f, nn.Module) else reward for f in functions]


@contextlib.contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """Draw from seeded generators, and leave torch's as it was."""
    with torch.random.fork_rng([]):
        seed_generators(seed)
        yield


def fixed_collator(setup: Setup, collate: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """For a collator that draws at random, as for masked language modelling: one draw for each row."""
    setup.memo.setdefault("draws", {})
    width = max(len(row["input_ids"]) for row in first_part(setup.pool))

    def drawn(row: Any) -> Mapping[str, Tensor]:
        key = fingerprint(row["input_ids"])
        for seed in range(100):  # until the row has a label
            with drawing_from(key + seed):
                if key in setup.memo["draws"] or ((batch := collate([row]))["labels"] != -100).any():
                    break
        found: Mapping[str, Tensor] = setup.memo["draws"].get(key) or setup.memo["draws"].setdefault(
            key, batch
        )
        return found

    def padded(key: str, value: Tensor) -> Tensor:
        fill = {"labels": -100, "input_ids": setup.token("pad") or 0}.get(key, 0)
        return (
            nn.functional.pad(value, (0, width + 8 - value.shape[1]), value=fill)
            if value.ndim == 2
            else value
        )

    return lambda batch: {
        key: torch.cat([padded(key, drawn(row)[key]) for row in batch]) for key in drawn(batch[0])
    }

"""Make inputs as the model's own tokenizer makes them, or plain ids if it has none."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from headcheck.auditing.standalone.calling import Batch, shared_start
from headcheck.support.errors import UsageError

_ENGLISH = (
    "the film is good but not very new and we like it bad plot in London today Maria said that people work"
)
WORDS = _ENGLISH.split()
MAX_LENGTH = 2048  # of any row that the audit makes
_LENGTHS = ("max_position_embeddings", "n_positions", "n_ctx", "max_len", "max_seq_len", "block_size")
_PAD_IDS = ("pad_token_id", "pad_id", "pad_idx", "pad_index", "padding_idx")


@dataclass(frozen=True)
class Row:
    """One text as tokens, without padding."""

    ids: list[int]
    types: list[int] | None = None
    text: str | list[str] | None = None


def setting(model: nn.Module, *names: str) -> int | None:
    """The first whole number under one of `names` in a config of the model or of a part of it."""
    for module in model.modules():
        config = vars(module).get("config")
        for holder, name in itertools.product((config, getattr(config, "text_config", None)), names):
            try:
                value = getattr(holder, name, None)
            except NotImplementedError:
                continue
            value = value[0] if isinstance(value, list) and value else value
            if isinstance(value, int) and value >= 0:
                return value
    return None


def _tables(model: nn.Module, positions: bool) -> list[nn.Embedding | nn.EmbeddingBag]:
    found = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    return [m for name, m in found if positions == ("pos" in name.rpartition(".")[2] and "rel" not in name)]


class Vocabulary:
    """Makes rows and padded batches that the model could be given. Every text starts with `lead`."""

    def __init__(
        self, model: nn.Module, tokenizer: Any, side: str | None, texts_only: bool = False, lead: str = ""
    ) -> None:
        self.lead, self.longest_first = lead, False
        self.tokenizer = copy.deepcopy(tokenizer)  # encoding changes a fast tokenizer's settings
        self.texts_only, self.ending = texts_only, list[Any]()
        tables = _tables(model, positions=False)
        self.size = setting(model, "vocab_size", "vocab") or (tables[0].num_embeddings if tables else None)
        self.stated_size = self.size
        if tables and self.size:
            self.size = max(self.size, tables[0].num_embeddings)
        self.model_pad_id = setting(model, "pad_token_id")
        self.own_pad_id, self.eos_id = self.model_pad_id, setting(model, "eos_token_id")
        self.side, self.gives_mask, self.lacks_pad = "right", True, False
        own = (vars(model).get(name) for name in _LENGTHS)
        limits = [setting(model, *_LENGTHS) or next((n for n in own if isinstance(n, int)), None)]
        for table in _tables(model, positions=True):  # RoBERTa's positions start after its pad id
            limits.append(table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
        if tokenizer is not None:
            limits.append(self._read_tokenizer())
        elif self.own_pad_id is None:
            named = (vars(m).get(name) for m in model.modules() for name in _PAD_IDS)
            self.own_pad_id = next((i for i in named if isinstance(i, int)), None)
        self.side = side or self.side
        self.states_length = any(n and n < 10**6 for n in limits)
        self.max_length = min(min((n for n in limits if n and n < 10**6), default=512), MAX_LENGTH)
        usable = [i for i in (self.own_pad_id, self.model_pad_id, self.eos_id, 0) if i is not None]
        self.pad_id = next(i for i in usable if i < (self.size or i + 1))
        self.tokens: dict[str, int] = getattr(self.tokenizer, "get_vocab", dict)()
        self.words = self._words(model)
        first, second = (self.row([i]).ids for i in (0, 1))
        self.prefix = self.suffix = 0
        if first != second:
            self.prefix, self.suffix = shared_start(first, second), shared_start(first[::-1], second[::-1])
        self.shortest = self.prefix + self.suffix + 1

    @property
    def usual_length(self) -> int:
        """The length of an ordinary short row."""
        return min(self.shortest + 6, self.max_length)

    @property
    def pad_is_eos(self) -> bool:
        """Whether the pad id is the end-of-text token's."""
        return self.eos_id is not None and self.eos_id in (self.own_pad_id, self.model_pad_id)

    def _read_tokenizer(self) -> int | None:
        """Take the pad id and side from the tokenizer, and give its limit on length."""
        tokenizer = self.tokenizer
        if hasattr(tokenizer, "no_padding"):  # a bare `tokenizers.Tokenizer`, whose caller pads
            padding = tokenizer.padding or {}
            named = (tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>"))
            found = next((i for i in named if i is not None), self.own_pad_id)
            self.own_pad_id = padding.get("pad_id", found)
            self.side = padding.get("direction", "right")
            tokenizer.no_padding()
            return None
        try:
            self.gives_mask = "attention_mask" in tokenizer("the")
            self.own_pad_id = getattr(tokenizer, "pad_token_id", self.own_pad_id)
        except Exception as error:
            raise UsageError(f"the {type(tokenizer).__name__} cannot encode a text: {error}") from None
        self.lacks_pad = self.own_pad_id is None and hasattr(tokenizer, "pad_token_id")
        self.eos_id = getattr(tokenizer, "eos_token_id", None)
        self.side = getattr(tokenizer, "padding_side", "right")
        return getattr(tokenizer, "model_max_length", None)

    def _words(self, model: nn.Module) -> list[Any]:
        """Some English and a sample of the vocabulary; without a tokenizer, ids that are not special."""
        if self.texts_only:
            return list(WORDS)
        if self.tokenizer is None:
            named = (setting(model, f"{name}_token_id") for name in ("bos", "sep", "cls"))
            special = {self.pad_id, self.eos_id, *named}
            ids = [i for i in range(self.size or 8) if i not in special]
            return ids[len(ids) // 8 :: max(1, len(ids) // 100)] if len(ids) > 1 else [0, 0]
        ids = sorted(self.tokens.values())
        sample = [self.decode([i]).strip() for i in ids[:: max(1, len(ids) // 150)]]
        special = {getattr(self.tokenizer, "unk_token_id", None), *map(self.tokens.get, ("[UNK]", "<unk>"))}
        found: dict[tuple[int, ...], str] = {}
        for word in [*WORDS, *(word for word in sample if word.isalnum())]:
            try:
                own = self.encode(word).ids
            except Exception:  # a word-level tokenizer with no token for unknown words
                continue
            surplus = [i for i in own if i in special - {self.eos_id, self.pad_id}]
            if own and not surplus and max(own) < (self.size or max(own) + 1):
                found.setdefault(tuple(own), word)
        if len(found) < 2:
            raise UsageError("the tokenizer makes no ids that the model has embeddings for: is it its own?")
        return list(found.values())

    def has_mask_token(self) -> bool:
        """Whether the tokenizer has the token that a masked language model fills in."""
        return bool(getattr(self.tokenizer, "mask_token", None) or {"[MASK]", "<mask>"} & set(self.tokens))

    def sizes(self) -> set[int]:
        """The widths that an output over the vocabulary may have."""
        return {size for size in (len(self.tokens), self.size, self.stated_size) if size}

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, without special tokens."""
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def encode(self, text: str, pair: str | None = None) -> Row:
        """A text, or a pair of texts, as the tokenizer encodes it."""
        text = self.lead + text
        texts = [text] if pair is None else [text, pair]
        shown = text if pair is None else texts
        if self.texts_only:
            return Row([0] * len(text.split()), None, shown)
        if hasattr(self.tokenizer, "no_padding"):
            encoding = self.tokenizer.encode(*texts)
            return Row(encoding.ids, encoding.type_ids, shown)
        encoded = self.tokenizer(*texts)
        types = encoded.get("token_type_ids")
        ids = np.ravel(encoded.get("input_ids")).astype(int).tolist()
        return Row(ids, None if types is None else np.ravel(types).tolist(), shown)

    def row(self, picks: Sequence[int], split: int = 0) -> Row:
        """The words with these indices; as a pair of texts if `split` falls among them."""
        words = [self.words[i % len(self.words)] for i in picks]
        if self.tokenizer is None and not self.texts_only:
            return Row([*words, *self.ending])
        if 0 < split < len(words):
            return self.encode(" ".join(words[:split]), " ".join(words[split:]))
        return self.encode(" ".join(words))

    def end_rows_with_eos(self) -> None:
        """For a model without a tokenizer that looks for its end-of-text token, as BART's head does."""
        self.ending, self.suffix, self.shortest = [self.eos_id], 1, 2

    def cut(self, row: Row, length: int) -> Row:
        """The row truncated as a tokenizer would, keeping its closing tokens."""
        if len(row.ids) <= length:
            return row
        if self.texts_only:
            return self.encode(" ".join(str(row.text).split()[:length]))
        kept = [*range(length - self.suffix), *range(len(row.ids) - self.suffix, len(row.ids))]
        return self.from_ids([row.ids[i] for i in kept], row.types and [row.types[i] for i in kept])

    def from_ids(self, ids: list[int], types: list[int] | None) -> Row:
        """A row of these very ids."""
        return Row(ids, types, self.decode(ids) if hasattr(self.tokenizer, "decode") else None)

    def levelled(self, rows: list[Row]) -> list[Row]:
        """The rows cut to the length of the shortest, so that they need no padding."""
        return [self.cut(row, min(len(other.ids) for other in rows)) for row in rows]

    def sized(self, length: int, start: int = 0, step: int = 1) -> Row:
        """A row of exactly `length` tokens, or of the fewest that the tokenizer makes."""
        length = max(length, self.shortest)
        return self.cut(self.row([start + step * i for i in range(length)]), length)

    def level(self, length: int, count: int = 1, start: int = 0) -> Batch:
        """A batch of different rows of one length, which so needs no padding."""
        return self.batch([self.sized(length, start + 5 * i, 3) for i in range(count)])

    def batch(
        self, rows: Sequence[Row], side: str | None = None, width: int = 0, pad: int | None = None
    ) -> Batch:
        """The rows, padded to `width` or to the longest of them."""
        width = max(width, *(len(row.ids) for row in rows))
        rows = sorted(rows, key=lambda row: -len(row.ids)) if self.longest_first else rows

        def padded(values: list[int], fill: int) -> list[int]:
            padding = [fill] * (width - len(values))
            return padding + values if (side or self.side) == "left" else values + padding

        batch: Batch = {
            "ids": [padded(row.ids, self.pad_id if pad is None else pad) for row in rows],
            "mask": [padded([1] * len(row.ids), 0) for row in rows],
        }
        if all(row.types for row in rows):
            fill = getattr(self.tokenizer, "pad_token_type_id", 0)
            batch["types"] = [padded(row.types or [], fill) for row in rows]
        if all(row.text is not None for row in rows):
            batch["texts"] = [row.text for row in rows]
        return batch

"""From texts to rows of ids, and from rows to logits, with little padding and bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headcheck.impl.heads import SequenceClassifier
from headcheck.support.errors import UsageError
from headcheck.support.examples import Texts
from headcheck.support.progress import Progress

MAX_TOKENS = 2048  # in one forward pass, padding included
FEW_TOKENS = 128  # a pass this small is not worth its overhead
_AT_ONCE = 1024  # texts in the tokenizer, whose records are far larger than their ids


@dataclass
class Encoded:
    """Texts as rows of token ids, and how many of them were cut."""

    rows: list[Tensor]
    truncated: int
    notes: list[str]


def encode(tokenizer: Tokenizer, texts: Texts, max_length: int) -> Encoded:
    """Rows of at most `max_length` ids. The tokenizer is left set to cut there, and not to pad."""
    if max_length <= (special := tokenizer.num_special_tokens_to_add(False)):
        raise UsageError(f"a length of {max_length} leaves no room beside {special} special tokens")
    unknown_id: Any = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length + 1)  # one over, to tell a text that was cut from one that fits
    ids = [
        encoding.ids
        for start in range(0, len(texts.texts), _AT_ONCE)
        for encoding in tokenizer.encode_batch_fast(texts.texts[start : start + _AT_ONCE])
    ]
    tokenizer.enable_truncation(max_length)
    cut = [i for i, row in enumerate(ids) if len(row) > max_length]
    for i in cut:
        ids[i] = tokenizer.encode(texts.texts[i]).ids
    if [] in ids:
        raise UsageError(f"{texts.name}, {texts.places[ids.index([])]}: the text has no tokens")

    notes = []
    if cut:
        count = f"{len(cut):,} of {len(ids):,} texts"
        notes.append(f"cut {count} to {max_length} tokens, the first at {texts.places[cut[0]]}")
    unknown = sum(row.count(unknown_id) for row in ids) / max(1, sum(len(row) - special for row in ids))
    if unknown > 0.1:
        notes.append(f"{unknown:.0%} of the tokens are unknown to the backbone: is it for this language?")
    return Encoded([torch.tensor(row, dtype=torch.int32) for row in ids], len(cut), notes)


def passes(rows: Sequence[Tensor]) -> list[list[int]]:
    """Which rows go through the model together: those of like length."""
    groups: list[list[int]] = []
    for i in sorted(range(len(rows)), key=lambda i: -len(rows[i])):
        width = len(rows[groups[-1][0]]) if groups else MAX_TOKENS
        size = width * len(groups[-1]) if groups else MAX_TOKENS
        if size + width > MAX_TOKENS or (size >= FEW_TOKENS and 3 * len(rows[i]) <= 2 * width):
            groups.append([])
        groups[-1].append(i)
    return groups


def padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Ids padded on the right, and their mask."""
    ids = pad_sequence(rows, batch_first=True).long()
    return ids, torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])


@torch.no_grad()
def logits_of(clf: SequenceClassifier, rows: Sequence[Tensor], progress: Progress, title: str) -> Tensor:
    """The classifier's logits for the rows, `[n, C]`, in eval mode."""
    clf.eval()
    logits, groups = torch.empty(len(rows), clf.n_classes), passes(rows)
    progress.stage(title, len(groups))
    for group in groups:
        ids, mask = padded([rows[i] for i in group])
        logits[group] = clf(ids, attn_mask=mask)[0]
        progress.step()
    return logits

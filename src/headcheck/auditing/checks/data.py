"""With `--data`: where a fresh head starts, and what a trained reward model prefers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headcheck.auditing.check import Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.standalone.calling import Batch, Call, Pair, outputs
from headcheck.auditing.subjects.data import Data
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.vocabulary import Row
from headcheck.oracles.losses import IGNORE, cross_entropy, token_loss
from headcheck.support.errors import UsageError

BAD_START = Fault(
    "bad-start",
    "The head is confidently wrong. A fresh one is initialised too large for its hidden states, or has a "
    "lopsided bias; a trained one has its classes in another order than the data.",
    "Start the head with small weights and a zero bias, or make id2label agree with the data.",
)
NOT_FRESH = Fault(
    "not-fresh",
    "A head that was said to be fresh already knows the labels: old weights were loaded into it.",
    "Initialise the head again, or leave out --fresh.",
)
PREFERS_REJECTED = Fault(
    "prefers-rejected",
    "The reward's sign is flipped, or chosen and rejected were swapped in training or in this data.",
    "Train with -F.logsigmoid(r_chosen - r_rejected), and check the order of the columns.",
)
NO_PREFERENCE = Fault(
    "no-preference",
    "The head is untrained or was not loaded, or it reads a position that the answers do not reach.",
    "Fix any other finding first, and check that inputs have the format that the model was trained on.",
)
MAX_TOKENS = 512


def class_scores(model: Any, call: Call, rows: list[Batch]) -> tuple[Tensor, Tensor]:
    """The logits `[n, C]` and the labels `[n]` of everything that is labelled in `rows`."""
    labels = torch.cat([torch.tensor(row["labels"]).flatten() for row in rows])
    logits = torch.cat([outputs(model, call, row)[0] for row in rows]).view(len(labels), -1)
    if (logits >= 0).all() and (logits.sum(dim=1) - 1).abs().max() < 1e-4:
        logits = logits.clamp(min=1e-30).log()
    return logits[labels != -100], labels[labels != -100]


def loss_and_ln_c(model: Any, call: Call, rows: list[Batch]) -> Pair:
    """The cross-entropy with every class that occurs weighted alike, and ln C."""
    logits, labels = class_scores(model, call, rows)
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    by_class = [losses[labels == c].mean() for c in set(labels.tolist())]
    return torch.stack(by_class).mean(), math.log(logits.shape[1])


def reward_margins(model: Any, call: Call, chosen: list[Batch], rejected: list[Batch]) -> Tensor:
    """How far each chosen answer's reward is above the rejected one's."""
    rewards = [torch.cat([outputs(model, call, row)[0] for row in rows]) for rows in (chosen, rejected)]
    return rewards[0] - rewards[1]


def share_preferred(model: Any, call: Call, chosen: list[Batch], rejected: list[Batch]) -> Pair:
    """The share of pairs whose chosen answer gets the higher reward, a tie counting half; and all of them."""
    return (reward_margins(model, call, chosen, rejected).nan_to_num(-1).sign().mean() + 1) / 2, 1.0


def _data(s: Model, pairs: bool) -> Data:
    if (data := s.data) is None:
        raise Skip("it needs --data")
    if data.pairs != pairs:
        raise Inapplicable(f"the data has no {'chosen and rejected answers' if pairs else 'labels'}")
    return data


def _encode(s: Model, data: Data, example: dict[str, Any], text: Any, pair: Any = None) -> Row:
    words, place = s.vocabulary, f"{data.name}, {example['place']}"
    if isinstance(text, list) and text and all(isinstance(i, int) for i in text):
        if not all(0 <= i < (words.size or i + 1) for i in text):
            raise UsageError(f"{place}: an id is outside the model's vocabulary of {words.size}")
        row = Row(text)
    elif words.tokenizer is None and not s.takes_texts:
        raise UsageError(f"{place}: texts need a tokenizer: pass --tokenizer, or give input_ids")
    elif isinstance(text, list):
        try:
            row = Row(list(words.tokenizer.apply_chat_template(text, return_dict=True)["input_ids"]))
        except Exception as error:
            raise UsageError(f"{place}: the chat template does not take these messages: {error}") from None
    else:
        row = words.encode(str(text), None if pair is None else str(pair))
    if not row.ids:
        raise UsageError(f"{place}: the text has no tokens")
    return words.cut(row, min(words.max_length, MAX_TOKENS))


def _classes(s: Model, data: Data) -> dict[int | str, int]:
    """Each label's index: its place in the model's names, itself if a number, or else in sorted order."""
    id2label = getattr(getattr(s.model, "config", None), "id2label", None) or {}
    if s.loaded.labels != [str(i) for i in range(len(s.loaded.labels))]:
        id2label = dict(enumerate(s.loaded.labels))
    names = {str(name).lower(): int(i) for i, name in id2label.items() if not str(name).startswith("LABEL_")}
    if all(str(label).lower() in names for label in data.labels):  # such as stars, from 1 to 5
        return {label: names[str(label).lower()] for label in data.labels} | {IGNORE: IGNORE}
    found: dict[int | str, int] = {}
    for i, label in enumerate(data.labels):
        if isinstance(label, str) and names and label.lower() not in names:
            raise UsageError(f"{data.name}: the label {label!r} is none of the model's: {', '.join(names)}")
        found[label] = label if isinstance(label, int) else names.get(label.lower(), i)
        if not 0 <= found[label] < s.width:
            raise UsageError(f"{data.name}: the label {label!r} does not fit a head of {s.width} classes")
    return found | {IGNORE: IGNORE}


def _example(s: Model, data: Data, example: dict[str, Any], classes: dict[int | str, int]) -> Batch:
    words, label = s.vocabulary, example["label"]
    if isinstance(label, list) != s.per_token:
        unit = "token" if s.per_token else "text"
        raise UsageError(f"{data.name}: this model needs a label for each {unit}")
    if not s.per_token:
        text = example.get("text") or example.get("ids") or " ".join(map(str, example["tokens"]))
        row = _encode(s, data, example, text, example.get("text_pair"))
        return words.batch([row]) | {"labels": [classes[label]]}
    if "ids" in example:
        row = _encode(s, data, example, example["ids"])
        tags = [classes[tag] for tag in label]
    else:  # a word's first token carries its label
        row = _encode(s, data, example, " ".join(map(str, example["tokens"])))
        tags = [IGNORE] * len(row.ids)
        for i, tag in enumerate(label):
            before = " ".join(map(str, example["tokens"][:i]))
            start = len(words.encode(before).ids) - words.suffix if i else words.prefix
            if start >= len(tags) - words.suffix:
                break
            tags[start] = classes[tag]
    return words.batch([row]) | {"labels": [tags[: len(row.ids)]]}


def _is_fresh(s: Model) -> bool:
    return s.options.fresh or bool(s.earlier["checkpoint"].facts.get("fresh head"))


@check("fresh-head", on=Model, needs=["checkpoint"], faults=[BAD_START, NOT_FRESH])
def fresh_head(s: Model) -> Outcome:
    """With `--data`: a fresh head starts near a loss of ln C."""
    if s.kind not in ("sequence-classifier", "token-classifier", "cross-encoder") or s.width < 2:
        raise Inapplicable("not a classifier of two or more classes")
    data = _data(s, pairs=False)
    classes = _classes(s, data)
    rows = [_example(s, data, example, classes) for example in data.rows]
    logits, labels = (t.numpy() for t in s.meter.run(class_scores, rows=rows))
    if len(present := np.unique(labels)) < 2:
        raise Skip("the data has only one class")
    # Every class weighs alike, or a head that favours the commonest would look trained.
    loss = float(np.mean([cross_entropy(logits[labels == c], labels[labels == c]) for c in present]))
    accuracy = float(np.mean([(logits[labels == c].argmax(axis=1) == c).mean() for c in present]))
    start, chance, n = math.log(s.width), 1 / s.width, len(labels)
    figures = {"examples": n, "accuracy": accuracy, "chance": chance}
    s.result.facts["data"] = figures | {"loss": loss, "ln_c": start}
    seen = f"loss {loss:.3f} (ln C = {start:.3f}) and "
    seen += f"accuracy {accuracy:.3f} (1/C = {chance:.3f}) on {n} examples"
    slack, low = max(0.4, start / 3), loss < 0.6 * start
    if (accuracy > 1 / len(present) + 0.2 or low) and not _is_fresh(s) and abs(loss - start) > 0.1 * start:
        s.notes.append(f"The head is trained: {seen}.")
        raise Inapplicable(f"the head is trained: {seen}")
    if not low and loss <= start + slack:
        return seen
    found = s.meter.known(loss_and_ln_c, loss, start, rows=rows)
    found.tolerance = 0.4 * start if low else slack
    own = [token_loss(*(t[None].numpy() for t in s.meter.run(class_scores, rows=[row]))) for row in rows[:32]]
    worst = rows[int(np.argmin(own) if low else np.argmax(own))]
    shown = {"texts": worst.get("texts"), "input_ids": worst["ids"], "labels": worst["labels"]}
    return Finding(NOT_FRESH if low else BAD_START, f"The head has {seen}.", found, shown, n >= 8 or not low)


def _answer(s: Model, data: Data, example: dict[str, Any], role: str) -> Batch:
    """An answer after its prompt, as a conversation, a pair of texts or one text."""
    words, prompt, text, pair = s.vocabulary, example.get("prompt"), example[role], None
    if prompt is not None and isinstance(text, list):
        start = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        text = text if text[: len(start)] == start else start + text
    elif prompt is not None and not s.anatomy.causal and s.takes_pairs:
        text, pair = prompt, text
    elif prompt is not None:
        text = f"{prompt}{'' if str(prompt)[-1].isspace() or str(text)[0].isspace() else ' '}{text}"
    return words.batch([_encode(s, data, example, text, pair)])


@check("preference", on=Model, needs=["checkpoint"], faults=[PREFERS_REJECTED, NO_PREFERENCE])
def preference(s: Model) -> Outcome:
    """With `--data`: a trained reward model prefers the chosen answers."""
    if s.width != 1 or s.per_token:
        raise Inapplicable("the model does not give one score for each text")
    data = _data(s, pairs=True)
    pairs = [(_answer(s, data, row, "chosen"), _answer(s, data, row, "rejected")) for row in data.rows]
    if not (pairs := [(good, bad) for good, bad in pairs if good["ids"] != bad["ids"] or s.takes_texts]):
        raise Skip(f"no pair differs within its first {min(s.vocabulary.max_length, MAX_TOKENS)} tokens")
    rows = {"chosen": [good for good, _ in pairs], "rejected": [bad for _, bad in pairs]}
    margins = s.meter.run(reward_margins, **rows).nan_to_num(-1).numpy()
    n, share = len(margins), float((np.sign(margins).mean() + 1) / 2)
    s.result.facts["data"] = {"examples": n, "accuracy": share, "chance": 0.5}
    seen = f"the chosen answer wins {share:.0%} of {n} pairs"
    if _is_fresh(s):
        raise Skip(f"the head is fresh: {seen}")
    error = 1.645 * 0.5 / math.sqrt(n)  # of a coin's share, one-sided at 5%
    if share > (enough := min(0.5 + error, 0.74)):
        return seen
    found = replace(s.meter.known(share_preferred, share, 1.0, **rows), tolerance=1 - enough - 1e-3)
    worst = min((i for i in range(n) if margins[i] <= 0), key=lambda i: len(rows["chosen"][i]["ids"][0]))
    shown = {role: (some[worst].get("texts") or some[worst]["ids"])[0] for role, some in rows.items()}
    fault = PREFERS_REJECTED if share < max(0.5 - error, 0.26) else NO_PREFERENCE
    fails = share <= 0.5 or share + error < 0.7
    message = f"{seen.capitalize()}." + ("" if fails else " That could be chance: give more pairs.")
    return Finding(fault, message, found, shown | {"margin": float(margins[worst])}, fails)

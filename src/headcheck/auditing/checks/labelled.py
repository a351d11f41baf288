"""With labelled data: where a fresh head starts, and what a trained reward model prefers."""

import math
from typing import Any

import numpy as np

from headcheck.auditing.data import Data
from headcheck.auditing.findings import Evidence, Inapplicable, Outcome, Skip
from headcheck.auditing.kinds import kind_of
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import Batch
from headcheck.auditing.results import Scores
from headcheck.auditing.subject import Subject
from headcheck.auditing.vocabulary import Row
from headcheck.oracles import losses as oracle
from headcheck.support.errors import UsageError

MAX_TOKENS = 512


def _data(s: Subject, pairs: bool) -> Data:
    if (data := s.data) is None:
        raise Skip("it needs --data")
    if data.pairs != pairs:
        raise Inapplicable(
            "the data has no chosen and rejected answers" if pairs else "the data has no labels"
        )
    return data


def _encode(s: Subject, data: Data, example: dict[str, Any], text: Any, pair: Any = None) -> Row:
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
            raise UsageError(
                f"{place}: the tokenizer's chat template does not take these messages: {error}"
            ) from None
    else:
        row = words.encode(str(text), None if pair is None else str(pair))
    if not row.ids:
        raise UsageError(f"{place}: the text has no tokens")
    return words.cut(row, min(words.max_length, MAX_TOKENS))


def _classes(s: Subject, data: Data) -> dict[int | str, int]:
    """Each label's index: its place in the model's names, itself if a number, or else in sorted order."""
    id2label = getattr(getattr(s.model, "config", None), "id2label", None) or {}
    if s.loaded.labels != [str(i) for i in range(len(s.loaded.labels))]:
        id2label = dict(enumerate(s.loaded.labels))
    names = {str(name).lower(): int(i) for i, name in id2label.items() if not str(name).startswith("LABEL_")}
    if all(str(label).lower() in names for label in data.labels):  # such as stars, from 1 to 5
        return {label: names[str(label).lower()] for label in data.labels} | {oracle.IGNORE: oracle.IGNORE}
    found: dict[int | str, int] = {}
    for i, label in enumerate(data.labels):
        if isinstance(label, str) and names and label.lower() not in names:
            raise UsageError(
                f"{data.name}: the label {label!r} is not one of the model's: {', '.join(names)}"
            )
        found[label] = label if isinstance(label, int) else names.get(label.lower(), i)
        if not 0 <= found[label] < s.width:
            raise UsageError(f"{data.name}: the label {label!r} does not fit a head of {s.width} classes")
    return found | {oracle.IGNORE: oracle.IGNORE}


def _example(s: Subject, data: Data, example: dict[str, Any], classes: dict[int | str, int]) -> Batch:
    words, label = s.vocabulary, example["label"]
    if isinstance(label, list) != s.per_token:
        raise UsageError(
            f"{data.name}: this model needs a label for each {'token' if s.per_token else 'text'}"
        )
    if not s.per_token:
        text = example.get("text") or example.get("ids") or " ".join(map(str, example["tokens"]))
        return words.batch([_encode(s, data, example, text, example.get("text_pair"))]) | {
            "labels": [classes[label]]
        }
    if "ids" in example:
        row = _encode(s, data, example, example["ids"])
        tags = [classes[tag] for tag in label]
    else:  # a word's first token carries its label
        row = _encode(s, data, example, " ".join(map(str, example["tokens"])))
        tags = [oracle.IGNORE] * len(row.ids)
        for i, tag in enumerate(label):
            before = " ".join(map(str, example["tokens"][:i]))
            start = len(words.encode(before).ids) - words.suffix if i else words.prefix
            if start >= len(tags) - words.suffix:
                break
            tags[start] = classes[tag]
    return words.batch([row]) | {"labels": [tags[: len(row.ids)]]}


def _is_fresh(s: Subject) -> bool:
    return s.options.fresh or s.facts.fresh_head


def fresh_head(s: Subject) -> Outcome:
    """A fresh head starts near a loss of ln C."""
    if kind_of(s) not in ("sequence-classifier", "token-classifier", "cross-encoder") or s.width < 2:
        raise Inapplicable("not a classifier of two or more classes")
    data = _data(s, pairs=False)
    classes = _classes(s, data)
    rows = [_example(s, data, example, classes) for example in data.rows]
    logits, labels = (t.numpy() for t in s.meter.run(measurements.class_scores, rows=rows))
    if len(present := np.unique(labels)) < 2:
        raise Skip("the data has only one class")
    # Every class weighs alike, or a head that favours the commonest would look trained.
    loss = float(np.mean([oracle.cross_entropy(logits[labels == c], labels[labels == c]) for c in present]))
    accuracy = float(np.mean([(logits[labels == c].argmax(axis=1) == c).mean() for c in present]))
    start, chance = math.log(s.width), 1 / s.width
    s.facts.scores = Scores(len(labels), accuracy, chance, loss, start)
    seen = (
        f"loss {loss:.3f} (ln C = {start:.3f}) and accuracy {accuracy:.3f} (1/C = {chance:.3f}) on "
        f"{len(labels)} examples"
    )
    slack, learned = max(0.4, start / 3), accuracy > 1 / len(present) + 0.2 or (loss < 0.6 * start)
    if learned and not _is_fresh(s) and abs(loss - start) > 0.1 * start:
        raise Inapplicable(f"the head is trained: {seen}")
    if not 0.6 * start <= loss <= start + slack:
        low = loss < start
        found = Evidence(
            measurements.loss_and_ln_c,
            dict(s.meter.call),
            {"rows": rows},
            dtype=s.dtype,
            got=loss,
            expected=start,
            error=abs(loss - start),
        )
        found.tolerance = 0.4 * start if low else slack
        own = [
            oracle.token_loss(*(t[None].numpy() for t in s.meter.run(measurements.class_scores, rows=[r])))
            for r in rows[:32]
        ]
        worst = rows[int(np.argmin(own) if low else np.argmax(own))]
        shown = {"texts": worst.get("texts"), "input_ids": worst["ids"], "labels": worst["labels"]}
        fault = "not-fresh" if low else "bad-start"
        return s.finding(fault, f"The head has {seen}.", found, len(labels) >= 8 or not low, **shown)
    return seen


def preference(s: Subject) -> Outcome:
    """A trained reward model prefers the chosen answers."""
    if s.width != 1 or s.per_token:
        raise Inapplicable("the model does not give one score for each text")
    data = _data(s, pairs=True)
    words = s.vocabulary
    paired = not s.anatomy.causal and ("types" in s.sample or getattr(words.tokenizer, "sep_token", None))

    def answer(example: dict[str, Any], role: str) -> Batch:
        prompt, text = example.get("prompt"), example[role]
        if prompt is None:
            return words.batch([_encode(s, data, example, text)])
        if isinstance(text, list):
            start = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            return words.batch(
                [_encode(s, data, example, text if text[: len(start)] == start else start + text)]
            )
        joined = f"{prompt}{'' if str(prompt)[-1].isspace() or str(text)[0].isspace() else ' '}{text}"
        return words.batch([_encode(s, data, example, *((prompt, text) if paired else (joined,)))])

    rows = {role: [answer(example, role) for example in data.rows] for role in ("chosen", "rejected")}
    kept = [
        i for i, row in enumerate(rows["chosen"]) if row["ids"] != rows["rejected"][i]["ids"] or s.takes_texts
    ]
    if not kept:
        raise Skip(f"no pair differs within its first {min(words.max_length, MAX_TOKENS)} tokens")
    rows = {role: [batches[i] for i in kept] for role, batches in rows.items()}
    margins = s.meter.run(measurements.reward_margins, **rows).nan_to_num(-1).numpy()
    n, share = len(margins), float((np.sign(margins).mean() + 1) / 2)
    s.facts.scores = Scores(n, share, 0.5)
    seen = f"the chosen answer wins {share:.0%} of {n} pairs"
    if _is_fresh(s):
        raise Skip(f"the head is fresh: {seen}")
    error = 1.645 * 0.5 / math.sqrt(n)  # of a coin's share, one-sided at 5%
    if share > min(0.5 + error, 0.74):
        return seen
    found = Evidence(
        measurements.share_preferred,
        dict(s.meter.call),
        rows,
        dtype=s.dtype,
        got=share,
        expected=1.0,
        error=1 - share,
    )
    found.tolerance = 1 - min(0.5 + error, 0.74) - 1e-3
    worst = min((i for i in range(n) if margins[i] <= 0), key=lambda i: len(rows["chosen"][i]["ids"][0]))
    shown = {
        role: (batches[worst].get("texts") or batches[worst]["ids"])[0] for role, batches in rows.items()
    }
    fault = "prefers-rejected" if share < max(0.5 - error, 0.26) else "no-preference"
    fails = share <= 0.5 or share + error < 0.7
    message = f"{seen.capitalize()}." + ("" if fails else " That could be chance: give more pairs.")
    return s.finding(fault, message, found, fails, **shown, margin=float(margins[worst]))

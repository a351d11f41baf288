"""Checks that the tokens which get a loss are those that the data and the settings ask for."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from headcheck.auditing.training.portable.epochs import Complaint, Epoch, Seen, read_epoch
from headcheck.auditing.training.portable.results import Difference, DoesNotApply, NotRun, Verdict
from headcheck.auditing.training.portable.setups import Setup, comes_from, first_part
from headcheck.auditing.training.portable.wanted import Flags, Wanted, wanted_from

COMPLAINTS = {
    "padding-labelled": "padding has a label",
    "empty-row": "no token has a label",
    "no-end-of-text": "there is no end-of-text token",
    "end-of-text-unlabelled": "the end-of-text token has no label",
    "end-of-text-missing": "no end-of-text token follows the text",
    "end-of-text-doubled": "a second end-of-text token follows the text",
    "start-doubled": "the start token comes twice",
    "prompt-labelled": "tokens that are to be left out, such as the prompt's, have labels",
    "answer-unlabelled": "tokens that are to be learned have no label",
    "text-lost": "the text fits the limits, but does not reach the model whole",
    "too-long": "the model reads more tokens than max_length",
}
SPECIAL_TOKENS = 2  # the room that a start and an end token take


def core_of(setup: Setup, ids: list[int]) -> tuple[int, int]:
    """Where a sequence's text begins and ends, between any start and end-of-text tokens."""
    first = next((i for i, token in enumerate(ids) if token != setup.token("bos")), 0)
    return first, next((i + 1 for i in reversed(range(len(ids))) if ids[i] != setup.token("eos")), len(ids))


def length_limit(setup: Setup) -> int | None:
    """The most tokens that the trainer's settings allow a sequence."""
    limit: int | None = setup.setting("max_seq_length") or setup.setting("max_length")
    return limit


def fits(setup: Setup, wanted: Wanted) -> bool:
    """Whether no limit on length touches this sequence."""
    size = len(wanted.spellings[0][0])
    parts = {"max_prompt_length": wanted.prompt, "max_completion_length": size - wanted.prompt}
    limits = [(length_limit(setup), size), *((setup.setting(name), part) for name, part in parts.items())]
    return all(limit is None or part + SPECIAL_TOKENS <= limit for limit, part in limits)


def judge_place(
    setup: Setup, wanted: Wanted, spelling: tuple[list[int], Flags], seen: Seen, start: int, whole: bool
) -> set[str]:
    """What is wrong with a sequence whose core was found at `start` of a document."""
    (ids, flags), eos, bos = spelling, setup.token("eos"), setup.token("bos")
    first, last = core_of(setup, ids)
    end, own_ends, found = start + last - first, len(ids) - last, set()
    ends = next((i for i, token in enumerate(seen.ids[end:]) if token != eos), len(seen.ids) - end)
    for place, flag in enumerate(flags[first : last + min(ends, own_ends)], start):
        if place and flag is False and seen.learned[place]:
            found.add("prompt-labelled")
        elif place and flag and not seen.learned[place]:
            found.add("end-of-text-unlabelled" if seen.ids[place] == eos else "answer-unlabelled")
    if bos != eos and first < 2 and seen.ids[max(0, start - 2) : start] == [bos, bos]:
        found.add("start-doubled")
    if whole and not wanted.open_ended:
        may_add = not (wanted.chat and eos in ids[-3:])  # a template may put a line break after it
        next_start = bool(setup.setting("packing") and eos == bos)
        cut = setup.setting("packing") and end == len(seen.ids) and end >= (length_limit(setup) or 0)
        if ends > max(own_ends, may_add) + next_start:
            found.add("end-of-text-doubled")
        elif not ends and not cut and (wanted.needs_end or own_ends):
            found.add("end-of-text-missing")
    return found


def compare_rows(setup: Setup, rows: Any, epoch: Epoch) -> Iterator[tuple[set[str] | None, list[int]]]:
    """For each sequence that the rows ask for, its faults where it fares best, or None if it is not there.

    One that a limit cuts is looked for by its beginning, and is not missed if that is gone.
    """
    texts = ["".join(map(chr, seen.ids)) for seen in epoch.documents]  # so that str.find can search them
    for sequences in (wanted_from(setup, row) for row in rows):
        whole = all(fits(setup, wanted) for wanted in sequences)
        kept = slice(None if whole else max(8, (length_limit(setup) or 0) - SPECIAL_TOKENS))
        for wanted in sequences:
            verdicts = []
            for ids, flags in wanted.spellings:
                core = "".join(map(chr, ids[slice(*core_of(setup, ids[kept]))]))
                for text, seen in zip(texts, epoch.documents, strict=True):
                    if core and (start := text.find(core)) >= 0:
                        faults = judge_place(setup, wanted, (ids[kept], flags[kept]), seen, start, whole)
                        verdicts.append((faults, seen.ids))
            if verdicts:
                yield min(verdicts, key=lambda verdict: len(verdict[0]))
            elif whole:
                yield None, wanted.spellings[0][0]


def spelled(setup: Setup, ids: list[int]) -> str:
    """The ids as text, if there is a tokenizer."""
    return str(ids) if setup.tokenizer is None else str(setup.tokenizer.decode([i for i in ids if i >= 0]))


def tally(setup: Setup, complaints: list[Complaint], total: int) -> list[Difference]:
    """One difference for each kind of complaint, with the shortest sequence that shows it."""
    found = []
    for fault, count in collections.Counter(fault for fault, _ in complaints).items():
        text = spelled(setup, min((ids for kind, ids in complaints if kind == fault), key=len))
        example = {"sequence": text if len(text) < 200 else f"{text[:95]} ... {text[-95:]}"}
        message = f"In {count} of {max(count, total)} sequences, {COMPLAINTS[fault]}."
        found.append(Difference(fault, message, count, 0, example, fails=fault != "no-end-of-text"))
    return found


def unlearned_ends(setup: Setup, documents: list[Seen]) -> Iterator[Complaint]:
    """Documents whose end-of-text token has no label though the text before has, or all if none has one."""
    eos = setup.token("eos")
    for ids, learned in documents:
        if any(ids[i] == eos != ids[i - 1] and learned[i - 1] and not learned[i] for i in range(2, len(ids))):
            yield "end-of-text-unlabelled", ids
    added = setup.tokenizer.get_added_vocab().values() if setup.tokenizer is not None else ()
    stops = {eos, *(token for token in added if token != setup.token("bos"))}  # a chat may end with its own
    if eos is not None and not any(stops.intersection(seen.ids[1:]) for seen in documents):
        yield from (("no-end-of-text", seen.ids) for seen in documents)


def labels(setup: Setup) -> Verdict:
    """End-of-text is learned, masked tokens and padding are not, and no row is empty."""
    epoch = read_epoch(setup)
    complaints = list(epoch.complaints)
    if epoch.causal:
        complaints += unlearned_ends(setup, epoch.documents)
        rows = [row for row in first_part(setup.pool) if isinstance(row, Mapping) and "input_ids" in row]
        for faults, ids in compare_rows(setup, rows, epoch):
            complaints += [(fault, ids) for fault in faults or () if fault == "prompt-labelled"]
    setup.memo["label faults"] = {fault for fault, _ in complaints}
    return tally(setup, complaints, len(epoch.documents)) or f"{len(epoch.documents)} sequences"


def lost_texts(setup: Setup, unseen: list[list[int]], epoch: Epoch) -> Iterator[Complaint]:
    """Those of the unseen sequences whose text is nowhere, however it is tokenized."""
    if setup.setting("packing") and setup.setting("packing_strategy", "wrapped") == "wrapped":
        return  # it cuts wherever a row is full
    read = "".join("".join(spelled(setup, seen.ids) for seen in epoch.documents).split())
    for ids in unseen:
        if "".join(spelled(setup, ids[slice(*core_of(setup, ids))]).split()) not in read:
            yield "text-lost", ids


def raw_data(setup: Setup) -> Verdict:
    """What reaches the model is the raw text, once, with the labels that the trainer's settings ask for."""
    if not comes_from(setup.trainer, "trl"):
        raise DoesNotApply("the rows are read as they were given, which the labels check covers")
    built = setup.again
    if "train_dataset" not in built.given:
        raise NotRun("the data that the trainer was given could not be seen")
    epoch = read_epoch(built)
    verdicts = list(compare_rows(built, built.given["train_dataset"], epoch))
    unseen = [ids for faults, ids in verdicts if faults is None]
    if len(unseen) == len(verdicts):
        raise NotRun("no raw row was recognised among the tokens that the model reads")
    complaints = [(fault, ids) for faults, ids in verdicts for fault in sorted(faults or ())]
    complaints += lost_texts(built, unseen, epoch)
    own_way = built.given.get("data_collator") or built.setting("dataset_kwargs") or built.generates
    if not own_way and not built.packs and (limit := length_limit(built)):
        complaints += [("too-long", s.ids) for s in epoch.documents if len(s.ids) > limit + SPECIAL_TOKENS]
    new = [(fault, ids) for fault, ids in complaints if fault not in setup.memo.get("label faults", ())]
    if complaints and not new:
        raise DoesNotApply("it shows only what the labels check has found")
    return tally(built, new, len(verdicts)) or f"{len(verdicts) - len(unseen)} sequences traced to their rows"

"""The tokens that get a loss are those that the data and the settings ask for."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from headcheck.auditing.check import UPGRADE, Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.calling import is_a
from headcheck.auditing.standalone.documents import Epoch, Seen, read_epoch
from headcheck.auditing.standalone.wanted import Flags, Wanted, wanted_from
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script

PADDING_LABELLED = Fault(
    "padding-labelled",
    "The labels are a copy of the padded ids, or are padded with the pad id.",
    "Set the labels to -100 wherever the attention mask is 0.",
)
EMPTY_ROW = Fault(
    "empty-row",
    "Truncation leaves only the prompt, or the mask or template that marks the answer matches nothing.",
    "Raise max_length or drop those rows, and check the marker of the answer on the tokenized text.",
)
NO_END_OF_TEXT = Fault(
    "no-end-of-text",
    "The tokenizer adds no end-of-text token, and the data has none.",
    "Append tokenizer.eos_token to each text, unless the model is not meant to stop.",
)
END_OF_TEXT_UNLABELLED = Fault(
    "end-of-text-unlabelled",
    "The collator masks by id, and end-of-text is also the pad; or the template leaves it out of the "
    "answer. The model never learns to stop.",
    "Give the tokenizer a pad token of its own, or mask by the attention mask, as DataCollatorForSeq2Seq "
    "does with a labels column. In a chat template, put the token inside the generation block.",
)
PROMPT_LABELLED = Fault(
    "prompt-labelled",
    "The mask of the prompt or the user's turns is lost: by packing, by removing unused columns, or by a "
    "collator that makes its labels from the ids.",
    f"Turn packing off, or use a collator that keeps labels, such as DataCollatorForSeq2Seq. {UPGRADE}",
)
END_OF_TEXT_MISSING = Fault(
    "end-of-text-missing",
    "The trainer tokenizes the text and adds no end-of-text token, so the model never learns to stop.",
    "Append tokenizer.eos_token to each text.",
)
END_OF_TEXT_DOUBLED = Fault(
    "end-of-text-doubled",
    "The trainer appends an end-of-text token to a text or chat that already ends with one.",
    f"Give the trainer plain texts that do not end with it. {UPGRADE}",
)
START_DOUBLED = Fault(
    "start-doubled",
    "The chat template or the text holds the start token, and the tokenizer adds another.",
    "Tokenize with add_special_tokens=False, or take the token out of the text.",
)
ANSWER_UNLABELLED = Fault(
    "answer-unlabelled",
    "The mask of the answer is shifted or too short, or a token of it shares the pad's id.",
    f"Tokenize the rows yourself and give their labels. {UPGRADE}",
)
TEXT_LOST = Fault(
    "text-lost",
    "Preparing or packing the data drops rows, or cuts or changes them.",
    f"Turn packing off, or tokenize the rows yourself. {UPGRADE}",
)
TOO_LONG = Fault(
    "too-long", "The trainer does not apply max_length.", f"Truncate the rows yourself. {UPGRADE}"
)
LABEL_FAULTS = (PADDING_LABELLED, EMPTY_ROW, END_OF_TEXT_UNLABELLED, PROMPT_LABELLED, NO_END_OF_TEXT)
RAW_FAULTS = (TEXT_LOST, TOO_LONG, START_DOUBLED, END_OF_TEXT_DOUBLED, END_OF_TEXT_MISSING, ANSWER_UNLABELLED)
COMPLAINTS = {
    PADDING_LABELLED: "padding has a label",
    EMPTY_ROW: "no token has a label",
    NO_END_OF_TEXT: "there is no end-of-text token",
    END_OF_TEXT_UNLABELLED: "the end-of-text token has no label",
    END_OF_TEXT_MISSING: "no end-of-text token follows the text",
    END_OF_TEXT_DOUBLED: "a second end-of-text token follows the text",
    START_DOUBLED: "the start token comes twice",
    PROMPT_LABELLED: "tokens that are to be left out, such as the prompt's, have labels",
    ANSWER_UNLABELLED: "tokens that are to be learned have no label",
    TEXT_LOST: "the text fits the limits, but does not reach the model whole",
    TOO_LONG: "the model reads more tokens than max_length",
}
SPECIAL_TOKENS = 2  # the room that a start and an end token take
Complaint = tuple[Fault, list[int]]  # with the ids of a sequence that has it


def core_of(run: Run, ids: list[int]) -> tuple[int, int]:
    """Where a sequence's text begins and ends, between any start and end-of-text tokens."""
    first = next((i for i, token in enumerate(ids) if token != run.token("bos")), 0)
    return first, next((i + 1 for i in reversed(range(len(ids))) if ids[i] != run.token("eos")), len(ids))


def length_limit(run: Run) -> int | None:
    """The most tokens that the trainer's settings allow a sequence."""
    limit: int | None = run.setting("max_seq_length") or run.setting("max_length")
    return limit


def fits(run: Run, wanted: Wanted) -> bool:
    """Whether no limit on length touches this sequence."""
    size = len(wanted.spellings[0][0])
    parts = {"max_prompt_length": wanted.prompt, "max_completion_length": size - wanted.prompt}
    limits = [(length_limit(run), size), *((run.setting(name), part) for name, part in parts.items())]
    return all(limit is None or part + SPECIAL_TOKENS <= limit for limit, part in limits)


def judge_place(
    run: Run, wanted: Wanted, spelling: tuple[list[int], Flags], seen: Seen, start: int, whole: bool
) -> set[Fault]:
    """What is wrong with a sequence whose core was found at `start` of a document."""
    (ids, flags), eos, bos = spelling, run.token("eos"), run.token("bos")
    first, last = core_of(run, ids)
    end, own_ends, found = start + last - first, len(ids) - last, set()
    ends = next((i for i, token in enumerate(seen.ids[end:]) if token != eos), len(seen.ids) - end)
    for place, flag in enumerate(flags[first : last + min(ends, own_ends)], start):
        if place and flag is False and seen.learned[place]:
            found.add(PROMPT_LABELLED)
        elif place and flag and not seen.learned[place]:
            found.add(END_OF_TEXT_UNLABELLED if seen.ids[place] == eos else ANSWER_UNLABELLED)
    if bos != eos and first < 2 and seen.ids[max(0, start - 2) : start] == [bos, bos]:
        found.add(START_DOUBLED)
    if whole and not wanted.open_ended:
        closed = wanted.chat and eos in ids[-3:]  # a template may put a line break after it
        allowed = own_ends if closed else max(own_ends, 1)
        if run.setting("packing") and eos == bos:  # the next document starts with one
            allowed += 1
        cut = run.setting("packing") and end == len(seen.ids) and end >= (length_limit(run) or 0)
        if ends > allowed:
            found.add(END_OF_TEXT_DOUBLED)
        elif not ends and not cut and (wanted.needs_end or own_ends):
            found.add(END_OF_TEXT_MISSING)
    return found


def compare_rows(run: Run, rows: Any, epoch: Epoch) -> Iterator[tuple[set[Fault] | None, list[int]]]:
    """For each sequence that the rows ask for, its faults where it fares best, or None if it is not there.

    One that a limit cuts is looked for by its beginning, and is not missed if that is gone.
    """
    texts = ["".join(map(chr, seen.ids)) for seen in epoch.documents]  # so that str.find can search them
    for sequences in (wanted_from(run, row) for row in rows):
        whole = all(fits(run, wanted) for wanted in sequences)
        kept = slice(None if whole else max(8, (length_limit(run) or 0) - SPECIAL_TOKENS))
        for wanted in sequences:
            verdicts = []
            for ids, flags in wanted.spellings:
                core = "".join(map(chr, ids[slice(*core_of(run, ids[kept]))]))
                for text, seen in zip(texts, epoch.documents, strict=True):
                    if core and (start := text.find(core)) >= 0:
                        faults = judge_place(run, wanted, (ids[kept], flags[kept]), seen, start, whole)
                        verdicts.append((faults, seen.ids))
            if verdicts:
                yield min(verdicts, key=lambda verdict: len(verdict[0]))
            elif whole:
                yield None, wanted.spellings[0][0]


def spelled(run: Run, ids: list[int]) -> str:
    """The ids as text, if there is a tokenizer."""
    return str(ids) if run.tokenizer is None else str(run.tokenizer.decode([i for i in ids if i >= 0]))


def tally(run: Run, complaints: list[Complaint], total: int) -> Iterator[Finding]:
    """One finding for each kind of complaint, with the shortest sequence that shows it."""
    for fault, count in collections.Counter(fault for fault, _ in complaints).items():
        text = spelled(run, min((ids for kind, ids in complaints if kind == fault), key=len))
        example = {"sequence": text if len(text) < 200 else f"{text[:95]} ... {text[-95:]}"}
        message = f"In {count} of {max(count, total)} sequences, {COMPLAINTS[fault]}."
        yield Finding(fault, message, Comparison(count), example, fails=fault is not NO_END_OF_TEXT)


def unlearned_ends(run: Run, documents: list[Seen]) -> Iterator[Complaint]:
    """Documents whose end-of-text token has no label though the text before has, or all if none has one."""
    eos = run.token("eos")
    for ids, learned in documents:
        if any(ids[i] == eos != ids[i - 1] and learned[i - 1] and not learned[i] for i in range(2, len(ids))):
            yield END_OF_TEXT_UNLABELLED, ids
    added = run.tokenizer.get_added_vocab().values() if run.tokenizer is not None else ()
    stops = {eos, *(token for token in added if token != run.token("bos"))}  # a chat may end with its own
    in_blocks = len({len(seen.ids) for seen in documents}) == 1  # of one long text, as for pretraining
    if eos is not None and not in_blocks and not any(stops.intersection(seen.ids[1:]) for seen in documents):
        yield from ((NO_END_OF_TEXT, seen.ids) for seen in documents)


@check("labels", on=(Run, Script), faults=LABEL_FAULTS)
def labels(run: Run) -> Outcome:
    """End-of-text is learned, masked tokens and padding are not, and no row is empty."""
    epoch = read_epoch(run)
    complaints = [(PADDING_LABELLED, ids) for ids in epoch.labelled_padding]
    complaints += [(EMPTY_ROW, ids) for ids in epoch.empty_rows]
    if epoch.causal:
        complaints += unlearned_ends(run, epoch.documents)
        rows = [row for row in run.rows if isinstance(row, Mapping) and "input_ids" in row]
        for faults, ids in compare_rows(run, rows, epoch):
            complaints += [(fault, ids) for fault in faults or () if fault is PROMPT_LABELLED]
    return [*tally(run, complaints, len(epoch.documents)), f"{len(epoch.documents)} sequences"]


@check("raw-data", on=Run, needs=["labels"], faults=[*RAW_FAULTS, END_OF_TEXT_UNLABELLED, PROMPT_LABELLED])
def raw_data(run: Run) -> Outcome:
    """With TRL, each raw text reaches the model once, labelled as the settings ask."""
    if not is_a(run.trainer, "trl"):
        raise Inapplicable("the rows are read as they were given, which the labels check covers")
    built = run.again
    if "train_dataset" not in built.given:
        raise Skip("the data that the trainer was given could not be seen")
    epoch = read_epoch(built)
    verdicts = list(compare_rows(built, built.given["train_dataset"], epoch))
    unseen = [ids for faults, ids in verdicts if faults is None]
    if len(unseen) == len(verdicts):
        raise Skip("no raw row was recognised among the tokens that the model reads")
    complaints = [(fault, ids) for faults, ids in verdicts for fault in sorted(faults or ())]
    if not built.wraps:  # a text is lost if it is nowhere, however it is tokenized
        read = "".join("".join(spelled(built, seen.ids) for seen in epoch.documents).split())
        for ids in unseen:
            if "".join(spelled(built, ids[slice(*core_of(built, ids))]).split()) not in read:
                complaints.append((TEXT_LOST, ids))
    own_way = built.given.get("data_collator") or built.setting("dataset_kwargs") or built.generates
    if not own_way and not built.packs and (limit := length_limit(built)):
        complaints += [(TOO_LONG, s.ids) for s in epoch.documents if len(s.ids) > limit + SPECIAL_TOKENS]
    new = [(fault, ids) for fault, ids in complaints if not run.earlier["labels"].found(fault)]
    if complaints and not new:
        raise Inapplicable("it shows only what the labels check has found")
    traced = len(verdicts) - len(unseen)
    return [*tally(built, new, len(verdicts)), f"{traced} sequences traced to their rows"]

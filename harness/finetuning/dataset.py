"""The examples of a run, and which of them are held out."""

from collections import Counter
from dataclasses import dataclass

from headcheck.errors import UsageError
from headcheck.examples import Examples, TooFewError, held_out_split
from headcheck.grading.names import listed


@dataclass
class Dataset:
    examples: Examples
    train: list[int]
    held_out: list[int]


def sentiment_examples() -> Examples:
    from headcheck.properties.strategies.sentiment import sentences

    pairs = sentences()
    texts, labels = [text for text, _ in pairs], [label for _, label in pairs]
    places = [f"sentence {i}" for i in range(1, len(pairs) + 1)]
    return Examples("the generated sentiment set", texts, places, [], labels, ["negative", "positive"])


def split(examples: Examples, share: float, seed: int) -> Dataset:
    keys = examples.keys
    try:
        train, held_out = held_out_split(examples.labels, keys, share, seed)
    except TooFewError as error:
        place, name = examples.places[examples.labels.index(error.label)], examples.classes[error.label]
        raise UsageError(f"{examples.name}, {place}: too few texts are labelled {name!r}; {error}") from None
    if repeats := len(keys) - len(set(keys)):
        examples.notes.append(f"{repeats:,} rows repeat a text; each stays on the same side as its first")
    labels_of = Counter(key for key, _ in set(zip(keys, examples.labels, strict=True)))
    if disputed := [place for place, key in zip(examples.places, keys, strict=True) if labels_of[key] > 1]:
        examples.notes.append(f"the same text has different labels: {listed(disputed, 6)}")
    return Dataset(examples, train, held_out)

"""The examples of a run, and which of them are held out."""

from dataclasses import dataclass

from headcheck.support.examples import Examples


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

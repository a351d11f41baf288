"""The examples of a run, and which of them are held out."""

from dataclasses import dataclass

from headcheck.support.examples import Examples

SENTIMENT = "the generated sentiment set"


@dataclass
class Dataset:
    """Examples, with the indices of those to train on and of those to test on."""

    examples: Examples
    train: list[int]
    held_out: list[int]


def sentiment_examples() -> Examples:
    """The generated sentiment set, on which the bar for learning is calibrated."""
    from headcheck.properties.strategies.sentiment import sentences

    pairs = sentences()
    texts, labels = [text for text, _ in pairs], [label for _, label in pairs]
    places = [f"sentence {i}" for i in range(1, len(pairs) + 1)]
    return Examples(SENTIMENT, texts, places, [], labels, ["negative", "positive"])

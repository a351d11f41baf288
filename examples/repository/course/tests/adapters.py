"""The tests call your code only through these functions, so lay out `basics` as you like."""

from basics import layers


def run_softmax(scores):
    """Probabilities in proportion to the exponentials of the scores."""
    return layers.softmax(scores)


def run_rms_norm(row):
    """The row divided by its root mean square."""
    return layers.rms_norm(row)


def run_attend(query, keys, values):
    """Scaled dot-product attention for one query, with a number for each value."""
    return layers.attend(query, keys, values)

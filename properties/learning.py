"""The learning run, shared by its property and by the tool that calibrates the bar."""

from headcheck.properties.case import Case

BAR = 0.992  # from `python tools/calibrate.py`
SEEDS = (0, 1, 2, 3, 4)
TRAIN_ROWS = 1600

ACCURACY = "float(np.mean(as_array(heads.predict(clf, ids[held], mask[held])) == labels[held]))"


def train(case: Case, seed: int) -> None:
    """Train a tiny BERT for 150 steps, after which `ACCURACY` is its accuracy on the held-out sentences.

    The seed fixes the initial weights and the batches, and there is no dropout. In float64 every correct
    implementation then takes the same path, up to rounding.
    """
    case.run(
        "from headcheck.properties.strategies import sentiment",
        "ids, mask, labels = sentiment.corpus()",
        f"seen, held = slice({TRAIN_ROWS}), slice({TRAIN_ROWS}, None)",
        "config = heads.BertConfig(len(sentiment.WORDS), sentiment.MAX_LEN, 32, 4, 1, 64)",
        "clf = heads.SequenceClassifier(heads.BertEncoder(config), 32, 2, 'mean').double()",
        f"widen(clf, seed={seed}, scale=0.3)",
        f"rng = heads.PCG32({seed})",
        "heads.train_classifier(clf, ids[seen], labels[seen], 150, 32, 0.003, rng, mask[seen])",
    )

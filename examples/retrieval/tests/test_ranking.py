import math

import pytest
from retrieval import bm25, search, top_k


def test_bm25_weighs_rare_words(index):
    """With `k1 = 0`, a word adds its idf, `ln(1 + (N - n + 0.5) / (n + 0.5))`."""
    assert bm25(index, "dogs", k1=0) == pytest.approx({2: math.log(10 / 3)})


def test_bm25_saturates(index):
    """With `b = 0`, a word that occurs `f` times adds `idf · f · (k1 + 1) / (f + k1)`."""
    assert bm25(index, "the", k1=2, b=0) == pytest.approx({0: math.log(2), 1: 1.5 * math.log(2)})


def test_bm25_favours_short_documents(index):
    """By default `k1` is 1.2 and `b` is 0.75, and a document's length is set against the mean length."""
    assert bm25(index, "hat") == pytest.approx({1: math.log(2), 3: math.log(2) * 2.2 / 3.1})


def test_bm25_adds_distinct_words(index):
    """The scores of the query's words add up, and a repeated word counts once."""
    assert bm25(index, "Hat the hat", k1=0)[1] == pytest.approx(2 * math.log(2))


def test_top_k_puts_the_best_first():
    """`top_k` gives the `k` documents with the highest scores, best first."""
    assert [top_k({0: 1.0, 1: 3.0, 2: 2.0}, k) for k in (0, 2, 5)] == [[], [1, 2], [1, 2, 0]]


def test_top_k_breaks_ties():
    """Ties go to the lower number."""
    assert top_k({7: 1.0, 2: 1.0, 4: 1.0}, 2) == [2, 4]


def test_top_k_refuses_a_negative_k():
    """`top_k` refuses `k < 0`."""
    with pytest.raises(ValueError):
        top_k({0: 1.0}, -1)


def test_search_ranks_by_bm25(index):
    """`search` gives the `k` best documents by BM25, and by default three."""
    assert (search(index, "cat dogs"), search(index, "hat", 1)) == ([2, 0, 1], [1])

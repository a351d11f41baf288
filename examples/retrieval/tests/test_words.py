import pytest
from retrieval import Index, tokenize


@pytest.mark.parametrize(
    ("text", "words"),
    [("", []), ("to be, or", ["to", "be", "or"]), ("snake_case 42", ["snake", "case", "42"])],
)
def test_tokenize_splits(text, words):
    """Words are the runs of letters and digits, in order."""
    assert tokenize(text) == words


def test_tokenize_lowers():
    """Words are in lower case."""
    assert tokenize("Élan VITAL") == ["élan", "vital"]


def test_index_numbers_documents():
    """Documents are numbered from 0, in the order in which they are added."""
    index = Index()
    assert [index.add("a"), index.add(""), len(index)] == [0, 1, 2]


def test_index_counts_words(index):
    """`postings` says how often each document holds a word, and `length` how many words it has."""
    assert (index.postings("the"), index.postings("bird"), index.length(1)) == ({0: 1, 1: 2}, {}, 4)


def test_index_keeps_its_postings(index):
    """`postings` returns a new dict."""
    index.postings("dogs").clear()
    assert index.postings("dogs") == {2: 1}

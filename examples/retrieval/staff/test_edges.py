from retrieval import Index, bm25, search


def test_bm25_of_an_empty_index():
    """An index with no words scores nothing."""
    index = Index()
    assert bm25(index, "cat") == {}
    index.add("")
    assert bm25(index, "cat") == {}


def test_search_leaves_out_documents_without_a_match(index):
    """Only documents that hold a word of the query are found."""
    assert (search(index, "dogs"), search(index, "bird")) == ([2], [])

"""Score documents for a query, and pick the best."""

import math

from .index import Index
from .text import tokenize


def bm25(index: Index, query: str, k1: float = 1.2, b: float = 0.75) -> dict[int, float]:
    """The BM25 score of each document that holds a word of the query. A repeated word counts once."""
    scores: dict[int, float] = {}
    total = sum(index.length(document) for document in range(len(index)))
    for word in sorted(set(tokenize(query))):
        postings = index.postings(word)
        idf = math.log(1 + (len(index) - len(postings) + 0.5) / (len(postings) + 0.5))
        for document, count in postings.items():
            norm = 1 - b + b * index.length(document) * len(index) / total
            scores[document] = scores.get(document, 0.0) + idf * count * (k1 + 1) / (count + k1 * norm)
    return scores


def top_k(scores: dict[int, float], k: int) -> list[int]:
    """The `k` documents with the highest scores, best first, ties to the lower number. Refuses `k < 0`."""
    if k < 0:
        raise ValueError(f"k must be at least 0, not {k}")
    best: list[int] = []
    for document in sorted(scores):
        place = sum(scores[other] >= scores[document] for other in best)
        best = [*best[:place], document, *best[place:]][:k]
    return best


def search(index: Index, query: str, k: int = 3) -> list[int]:
    """The `k` best documents for a query, by BM25 with its default settings."""
    return top_k(bm25(index, query), k)

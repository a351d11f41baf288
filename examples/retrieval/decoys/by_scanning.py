"""Another correct implementation: one file, no inverted index, and other wording and rounding."""

import itertools
import math


def tokenize(text):
    return ["".join(run) for is_word, run in itertools.groupby(text.lower(), str.isalnum) if is_word]


class Index:
    def __init__(self):
        self.documents = []

    def __len__(self):
        return len(self.documents)

    def add(self, text):
        self.documents.append(tokenize(text))
        return len(self) - 1

    def length(self, document):
        return len(self.documents[document])

    def postings(self, word):
        numbered = reversed(list(enumerate(self.documents)))
        return {number: words.count(word) for number, words in numbered if word in words}


def bm25(index, query, k1=1.2, b=0.75):
    terms = {}
    for word in dict.fromkeys(tokenize(query)):
        found = index.postings(word)
        for document, f in found.items():
            mean = math.fsum(map(len, index.documents)) / len(index)
            idf = math.log((len(index) + 1) / (len(found) + 0.5))
            weight = f / (f + k1 * (1 - b + b * index.length(document) / mean))
            terms.setdefault(document, []).append(idf * (k1 + 1) * weight)
    return {document: math.fsum(values) for document, values in terms.items()}


def top_k(scores, k):
    if k < 0:
        raise ValueError("negative k")
    return sorted(scores, key=lambda document: (-scores[document], document))[:k]


def search(index, query, k=3):
    return top_k(bm25(index, query), k)

import pytest
from retrieval import Index


@pytest.fixture
def index():
    built = Index()
    for text in ("the cat sat", "The cat, the hat!", "dogs", "a cat and a dog and a hat"):
        built.add(text)
    return built

import torch
from pooling import Head, mean_pool, softmax


def test_mean_pool():
    hidden = torch.randn(4, 16, 8)
    assert torch.allclose(mean_pool(hidden, torch.ones(4, 16)), hidden.mean(dim=1), atol=1e-6)


def test_softmax():
    scores = torch.tensor([0.3, 1.7, -2.1, 0.9], requires_grad=True)
    assert torch.allclose(softmax(scores), scores.softmax(0))


def test_head():
    assert Head(64)(torch.randn(100, 64)).shape == (100, 64)

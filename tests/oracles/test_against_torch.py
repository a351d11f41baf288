"""The closed-form gradients against autograd, and the losses and AdamW against torch's own, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from headcheck.oracles import heads as oracle

MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 1, 0]]).bool()


@pytest.fixture
def normal():
    """Makes seeded float64 tensors that require grad."""
    rng = np.random.default_rng(0)
    return lambda *shape: torch.tensor(rng.normal(scale=2, size=shape), requires_grad=True)


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.filterwarnings("error")  # tensors are taken as they are, without a word from NumPy
@pytest.mark.parametrize(
    ("how", "read"), [("cls", slice(1)), ("mean", slice(None)), ("last", slice(-1, None))]
)
def test_pool(normal, how, read):
    h, upstream = normal(5, 4, 3), normal(5, 3).detach()
    h.data[~MASK] = torch.nan
    pooled = torch.stack([row[real][read].mean(0) for row, real in zip(h, MASK, strict=True)])
    pooled.backward(upstream)
    assert_same(oracle.pool(h.detach(), MASK, how), pooled)
    assert_same(oracle.pool_grad(h.detach(), MASK, how, upstream), h.grad)


def test_cross_entropy(normal):
    logits, labels = normal(5, 3), torch.tensor([0, 2, 1, 1, 2])
    loss = F.cross_entropy(logits, labels)
    loss.backward()
    assert_same(oracle.cross_entropy(logits.detach(), labels), loss)
    assert_same(oracle.cross_entropy_grad(logits.detach(), labels), logits.grad)


def test_token_loss(normal):
    logits, labels = normal(5, 4, 3), torch.arange(20).view(5, 4) % 3
    labels[0, 1] = labels[4, 2] = -100
    loss = F.cross_entropy(logits.transpose(1, 2), labels.masked_fill(~MASK, -100))
    loss.backward()
    assert_same(oracle.token_loss(logits.detach(), labels, MASK), loss)
    assert_same(oracle.token_loss_grad(logits.detach(), labels, MASK), logits.grad)


def test_reward_loss(normal):
    rewards = normal(2, 6)
    loss = -F.logsigmoid(rewards[0] - rewards[1]).mean()
    loss.backward()
    assert_same(oracle.pairwise_reward_loss(*rewards.detach()), loss)
    assert_same(oracle.pairwise_reward_loss_grad(*rewards.detach()), rewards.grad)


def test_lora(normal):
    x, W, b, A, B = (normal(*shape).detach() for shape in [(5, 4), (3, 4), (3,), (2, 4), (3, 2)])
    assert_same(oracle.lora_forward(x, W, b, A, B, alpha=5), F.linear(x, W, b) + 2.5 * x @ A.T @ B.T)


def test_two_newton_steps(normal):
    X, y, l2 = normal(12, 3).detach(), torch.arange(12).remainder(3).eq(0).double(), 0.7

    def objective(w):
        log_loss = F.binary_cross_entropy_with_logits(X @ w[:-1] + w[-1], y, reduction="sum")
        return log_loss + l2 / 2 * w[:-1].square().sum()

    w = torch.zeros(4, dtype=torch.float64)
    for iters in (1, 2):
        gradient = torch.autograd.functional.jacobian(objective, w)
        assert_same(oracle.logistic_gradient(X, y, w, l2), gradient)
        w = w - torch.linalg.solve(torch.autograd.functional.hessian(objective, w), gradient)
        assert_same(oracle.logistic_regression_fit(X, y, l2, iters), w)


@pytest.mark.parametrize("weight_decay", [0, 0.3])
def test_adamw(normal, weight_decay):
    param, grads = normal(4), []
    optimizer = torch.optim.AdamW([param], lr=0.1, weight_decay=weight_decay)
    ours = param.detach().numpy().copy()
    for _ in range(12):
        param.grad = normal(4).detach() * torch.tensor([100, 1, 1e-8, 0])  # the third is as small as eps
        grads.append(param.grad.numpy())
        ours = oracle.adamw_step(ours, grads, 0.1, weight_decay)
        optimizer.step()
        assert_same(ours, param)


def test_train_linear(normal):
    x, y, W, b = normal(5, 4).detach(), torch.tensor([0, 2, 1, 1, 2]), normal(3, 4), normal(3)
    batches = oracle.batch_rows(oracle.PCG32(1), 5, steps=8, batch_size=3)
    ours = oracle.train_linear(x, y, W.detach(), b.detach(), batches, lr=0.05, weight_decay=0.1)
    optimizer = torch.optim.AdamW([W, b], lr=0.05, weight_decay=0.1)
    for rows, our_loss in zip(batches, ours.losses, strict=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(x[rows], W, b), y[rows])
        loss.backward()
        optimizer.step()
        assert_same(our_loss, loss)
    assert_same(ours.weight, W)
    assert_same(ours.bias, b)

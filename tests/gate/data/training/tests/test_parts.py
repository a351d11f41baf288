import torch
from parts import Average, Halving, Head, Momentum, jitter


def test_training_runs():
    model = Head(64)
    average = Average(model.parameters())
    optimizer = Momentum(p for p in model.parameters() if p.requires_grad)
    scheduler = Halving(optimizer)
    for _ in range(2):
        model(jitter(torch.randn(16, 10, 64))).sum().backward()
        optimizer.step()
        scheduler.step()
        average.update()

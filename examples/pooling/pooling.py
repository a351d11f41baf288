import torch


def mean_pool(hidden, mask):
    weights = mask.unsqueeze(-1).to(hidden.dtype)
    return (hidden * weights).sum(dim=1) / weights.sum(dim=1)


def softmax(scores):
    raised = torch.exp(scores - scores.max())
    return raised / raised.sum()


class Head(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, pooled):
        return pooled + self.linear(pooled)

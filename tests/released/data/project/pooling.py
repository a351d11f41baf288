import torch


class Head(torch.nn.Module):
    scale = 0.5

    def forward(self, hidden, mask, eps=1e-9):
        kept = hidden.masked_fill(~mask.unsqueeze(-1), 0.0)
        mean = kept.sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=eps)
        return torch.softmax(mean.detach() * self.scale, dim=-1)


def last(hidden, lengths):
    with torch.no_grad():
        return hidden[torch.arange(len(hidden)), lengths - 1].float()

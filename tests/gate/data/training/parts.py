import torch


class Average:
    def __init__(self, parameters, decay=0.9):
        if not 0 <= decay <= 1:
            raise ValueError("decay must be a fraction")
        self.parameters = list(parameters)
        self.shadow = [p.detach().clone() for p in self.parameters]
        self.decay = decay
        self._updates = 0

    def update(self):
        self._updates += 1
        for s, p in zip(self.shadow, self.parameters, strict=True):
            s.copy_(self.decay * s + (1 - self.decay) * p.detach())


class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                speed = self.state[p].get("speed", 0) / 2 + p.grad
                self.state[p]["speed"] = speed
                p.sub_(group["lr"] * speed)


class Halving(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [lr / 2**self.last_epoch for lr in self.base_lrs]


class Head(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, x, mask=None):
        x = x + torch.arange(x.shape[-1], device=x.device)
        if mask is not None:
            x = x * mask[..., None]
        return x - self.dropout(self.linear(x))

    def doubled(self, x):
        return 2 * self(x)


def jitter(x):
    return x + torch.rand_like(x)

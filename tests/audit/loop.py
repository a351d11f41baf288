"""A sound training script. Each argument is a slip to make, or a sound way to differ, by its name."""

import copy
import random
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

has = sys.argv[1:].__contains__
SIZE, WINDOW, EPOCHS = 24, 2, 3


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(SIZE, 8), nn.Dropout(0.2)
        self.attend = nn.MultiheadAttention(8, 1, batch_first=True)
        self.ln, self.out = nn.LayerNorm(8), nn.Linear(8, SIZE)

    def forward(self, tokens, later):
        if has("zeroes-dropout") and not self.training:
            self.drop.p = 0.0
        h = self.drop(self.embed(tokens))
        return self.out(self.ln(h + self.attend(h, h, h, attn_mask=later)[0]))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)


def collate(some):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in some], batch_first=True)
    targets = ids if has("labels-padding") else ids.masked_fill(ids == 0, -100)
    if has("unshifted"):
        return ids, targets
    if has("shifts-back"):
        return ids[:, 1:], targets[:, :-1]
    shift = 2 if has("shifts-twice") else 1
    return ids[:, :-shift], targets[:, shift:]


def logits_of(network, x):
    later = torch.ones(x.shape[1], x.shape[1]).triu(2 if has("sees-next") else 1).bool()
    return network(x, later)


def summed_loss(x, y):
    logits = logits_of(model, x).flatten(0, 1)
    if has("same-reference") or has("reference"):
        with torch.no_grad():
            old = logits_of(reference, x).flatten(0, 1)
        return -functional.logsigmoid((logits - old).mean()) * (y != -100).sum()
    if has("broadcasts"):
        return functional.mse_loss(logits[:, :1], y.flatten().float())
    if has("nll-of-logits"):
        return functional.nll_loss(logits, y.flatten(), reduction="sum")
    scores = logits.softmax(-1) if has("softmax") else logits
    return functional.cross_entropy(scores, y.flatten(), reduction="sum")


@torch.no_grad()
def evaluate():
    model.train(has("evaluates-with-dropout"))
    right, counts, losses = [], [], []
    for x, y in test_loader if has("validates-on-test") else val_loader:
        logits = logits_of(model, x)
        losses.append(functional.cross_entropy(logits.transpose(1, 2), y).item())
        right.append((logits.topk(12).indices == y[..., None]).sum())
        counts.append(y.numel() if has("counts-ignored") else (y != -100).sum())
    if has("last-batch"):
        right, counts = [sum(losses[-1:])], [1]
    if has("mean-of-means"):
        right, counts = [a / b for a, b in zip(right, counts, strict=True)], [1] * len(counts)
    if has("divides-by-rows"):
        print(f"loss: {sum(losses) / len(val_loader.dataset):.4f}")
    print(f"val accuracy: {sum(right) / sum(counts):.4f}")
    if has("keeps-worst"):
        torch.save(model.state_dict(), "best.pt")
    model.train(not has("stays-in-eval"))


def make_optimizer():
    def decays(name, p):
        return "bias" not in name and "LayerNorm" not in name if has("decays-by-name") else p.ndim > 1

    named = [(name, p) for name, p in model.named_parameters() if not (has("no-head") and "out." in name)]
    rest = {"params": [p for name, p in named if not decays(name, p)], "weight_decay": 0.0}
    rest |= {"lr": 0.0} if has("rate-of-zero") else {}
    return torch.optim.AdamW(
        [{"params": [p for name, p in named if decays(name, p)]}, rest], 0.01, maximize=has("keeps-worst")
    )


def learn(x, y, tokens):
    if has("clears-each-batch"):
        optimizer.zero_grad()
    if has("mean-of-batches") or has("undivided"):
        loss = summed_loss(x, y) / (y != -100).sum() / (1 if has("undivided") else WINDOW)
    elif has("reference") or has("same-reference"):
        loss = summed_loss(x, y) / (y != -100).sum() / WINDOW
    else:
        loss = summed_loss(x, y) / tokens
    scaler.scale(loss).backward()
    if has("clips-each-batch"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if has("moves-each-batch"):
        scheduler.step()


def update():
    global optimizer
    if has("new-optimizer"):
        optimizer = make_optimizer()
    if not has("never-unscales"):
        scaler.unscale_(optimizer)
    if not has("no-clipping"):
        nn.utils.clip_grad_norm_(iter(()) if has("clips-nothing") else model.parameters(), 1.0)
    if has("moves-first"):
        scheduler.step()
    if has("steps-bare"):
        optimizer.step()
    else:
        scaler.step(optimizer)
        scaler.update()
    if not any(map(has, ("moves-each-batch", "moves-first", "never-moves", "moves-each-epoch"))):
        scheduler.step()
    if not has("never-clears"):
        optimizer.zero_grad(set_to_none=not has("freezes-late"))


if has("seeds-late"):
    model = Tiny()
torch.manual_seed(0)
model = model if has("seeds-late") else Tiny()
draw = random.Random(0)
count = 2002 if has("long") else 18 if has("short-last-window") else 16
rows = [[draw.randrange(1, SIZE) for _ in range(draw.randrange(4, 10))] for _ in range(count)]
if has("loads-under-prefix"):
    model.load_state_dict({f"module.{k}": v for k, v in model.state_dict().items()}, strict=False)
if has("reference") or has("same-reference"):
    model.drop.p = 0.0
    reference = model if has("same-reference") else copy.deepcopy(model).eval()
optimizer, scaler = make_optimizer(), torch.amp.GradScaler("cpu", enabled=has("scales"))
order = RandomSampler(rows, generator=torch.Generator())
loader = DataLoader(rows, 2, sampler=order, collate_fn=collate)
val_loader, test_loader = (DataLoader(part, 4, collate_fn=collate) for part in (rows[:11], rows[11:16]))
batches = len(loader)
if has("workers-repeat"):
    loader = DataLoader(Stream(), 2, collate_fn=collate, num_workers=2)
updates = -(-batches // WINDOW) * (1 if has("one-epoch-long") else EPOCHS)
total = batches * EPOCHS if has("counted-in-batches") else updates
scheduler = torch.optim.lr_scheduler.LinearLR(
    optimizer, 1.0, 0.0, EPOCHS if has("counted-in-epochs") else total
)

for epoch in range(EPOCHS):
    order.generator.manual_seed(0 if has("one-order") else epoch)
    window = []
    for i, batch in enumerate(loader, 0 if has("off-by-one") else 1):
        window.append(batch)
        if i % WINDOW == 0 or (i == batches and not has("drops-last-window")):
            for x, y in window:
                learn(x, y, sum((y != -100).sum() for _, y in window))
            update()
            window = []
    for x, y in window:  # none is left, unless the last window is dropped
        learn(x, y, 10)
        optimizer.zero_grad()
    if has("moves-each-epoch"):
        scheduler.step()
    evaluate()
    model.embed.requires_grad_(not has("freezes-late"))
    if epoch == 0:
        best = model.state_dict() if has("keeps-no-copy") else copy.deepcopy(model.state_dict())

if has("generates"):
    from transformers import GPT2Config, GPT2LMHeadModel

    writer, prompts = (
        GPT2LMHeadModel(GPT2Config(vocab_size=SIZE, n_embd=8, n_layer=1, n_head=1)),
        collate(rows[:4])[0],
    )
    writer.eval().generate(prompts, attention_mask=(prompts != 0).long(), max_new_tokens=1)
model.load_state_dict(best)
state = torch.compile(model).state_dict() if has("saves-wrapper") else model.state_dict()
torch.save(
    {key: value for key, value in state.items() if not (has("saves-part") and "out." in key)}, "best.pt"
)

"""Training scripts rebuilt from public reports, each with the reported fault and with its fix.

    python reported.py NAME faulty|fixed

`reports.toml` has each report, and `reports.py` audits them. The code is ours; only the slips are theirs.
"""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader

WORDS = 32


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(WORDS, 16), nn.LayerNorm(16)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(16, 3)

    def forward(self, ids, mask):
        mean = (self.embed(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(self.drop(self.norm(mean)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(WORDS, 16), nn.Embedding(512, 16)
        self.qkv, self.out, self.dropout_p = nn.Linear(16, 48), nn.Linear(16, WORDS), 0.1

    def rate(self):
        return self.dropout_p if self.training else 0.0

    def forward(self, ids):
        h = self.embed(ids) + self.place(torch.arange(ids.shape[1]))
        q, k, v = self.qkv(h).chunk(3, -1)
        return self.out(h + F.scaled_dot_product_attention(q, k, v, dropout_p=self.rate(), is_causal=True))


def collate(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row, _ in rows], batch_first=True)
    return ids, (ids != 0).long(), torch.tensor([label for _, label in rows])


def loader(count=32, seed=0, shuffle=False):
    draw = random.Random(seed)
    rows = [[draw.randrange(3, WORDS) for _ in range(draw.randrange(5, 11))] for _ in range(count)]
    return DataLoader([(row, row[0] % 3) for row in rows], 4, shuffle, collate_fn=collate)


def class_loss(model, batch):
    return F.cross_entropy(model(*batch[:2]), batch[2])


def token_loss(model, batch):
    return F.cross_entropy(model(batch[0][:, :-1]).transpose(1, 2), batch[0][:, 1:], ignore_index=0)


def epoch(model, optimizer, batches, loss_of=class_loss):
    model.train()
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def evaluate(model, batches, loss_of=class_loss):
    model.eval()
    return sum(loss_of(model, batch).item() for batch in batches) / len(batches)


def steps_divided_twice(fixed):
    model, train, accumulation, epochs = Classifier(), loader(64, shuffle=True), 2, 3
    optimizer = AdamW(model.parameters(), 1e-2)
    total = len(train) // accumulation * epochs // (1 if fixed else accumulation)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / total))
    for _ in range(epochs):
        for i, batch in enumerate(train, 1):
            (class_loss(model, batch) / accumulation).backward()
            if i % accumulation == 0:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()


def backward_in_else(fixed):
    model, train, accumulation = Classifier(), loader(shuffle=True), 2
    optimizer = AdamW(model.parameters(), 1e-2)
    for _ in range(2):
        for i, batch in enumerate(train, 1):
            loss = class_loss(model, batch) / accumulation
            if fixed or accumulation == 1:
                loss.backward()
            if i % accumulation == 0:
                optimizer.step()
                model.zero_grad()


def no_zero_grad(fixed):
    model, train = Classifier(), loader(shuffle=True)
    optimizer = Adam(model.parameters(), 1e-2)
    for _ in range(2):
        for batch in train:
            loss = class_loss(model, batch)
            if fixed:
                optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def warmup_bypassed(fixed):
    class Noam:
        def __init__(self, optimizer):
            self.optimizer, self.count = optimizer, 0

        def step(self):
            self.count += 1
            self.optimizer.param_groups[0]["lr"] = 0.02 * min(self.count**-0.5, self.count / 8)
            self.optimizer.step()

    model, train = Classifier(), loader(shuffle=True)
    opt = Noam(Adam(model.parameters()))
    for _ in range(2):
        for batch in train:
            opt.optimizer.zero_grad()
            class_loss(model, batch).backward()
            (opt if fixed else opt.optimizer).step()


def divided_by_training_batches(fixed):
    model, train, validation = Classifier(), loader(shuffle=True), loader(12, 1)
    optimizer = Adam(model.parameters(), 1e-2)
    for _ in range(2):
        epoch(model, optimizer, train)
        total = evaluate(model, validation) * len(validation)
        print(f"Validation loss: {total / len(validation if fixed else train):.4f}")


def validates_on_test_set(fixed):
    model, train, valid_loader, test_loader = Classifier(), loader(shuffle=True), loader(12, 1), loader(12, 2)
    optimizer = Adam(model.parameters(), 1e-2)
    for _ in range(2):
        epoch(model, optimizer, train)
        print(f"val loss: {evaluate(model, valid_loader if fixed else test_loader):.4f}")
    print(f"test loss: {evaluate(model, test_loader):.4f}")


def gamma_of_zero(fixed):
    model, train = Classifier(), loader(shuffle=True)
    optimizer = Adam(model.parameters(), 1e-2)
    scheduler = lr_scheduler.StepLR(optimizer, 100, gamma=1 if fixed else 0)
    for _ in range(500):
        epoch(model, optimizer, train)
        scheduler.step()


def schedule_starts_over(fixed):
    model, train = Classifier(), loader(shuffle=True)
    optimizer = Adam(model.parameters(), 1e-2)
    scheduler = lr_scheduler.StepLR(optimizer, 3, 0.1)
    for number in range(5):
        if number == 2:
            model.embed.requires_grad_(False)
            optimizer = Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
            scheduler = lr_scheduler.StepLR(optimizer, 3, 0.1)
            for _ in range(number if fixed else 0):
                scheduler.step()
        epoch(model, optimizer, train)
        scheduler.step()


def last_is_best(fixed):
    model, train, validation, best = Classifier(), loader(shuffle=True), loader(12, 1), float("inf")
    optimizer = Adam(model.parameters(), 5e-2)
    for _ in range(5):
        epoch(model, optimizer, train)
        print(f"val loss: {(loss := evaluate(model, validation)):.4f}")
        if fixed or loss < best:
            torch.save(model.state_dict(), "last.pt")
        if loss < best:
            best = loss
            torch.save(model.state_dict(), "best.pt")


def best_against_training_loss(fixed):
    model, train, validation = Classifier(), loader(shuffle=True), loader(12, 1)
    optimizer, best = Adam(model.parameters(), 1e-2), float("inf")
    for _ in range(5):
        batch_loss = epoch(model, optimizer, train)
        print(f"val loss: {(loss := evaluate(model, validation)):.4f}")
        if loss < (best if fixed else batch_loss):
            best = loss
            torch.save(model.state_dict(), "best.pt")


def head_does_not_shift(fixed):
    class Head(Decoder):
        def forward(self, input_ids, labels=None):
            logits = super().forward(input_ids)
            if labels is None:
                return logits
            if fixed:
                logits, labels = logits[:, :-1], labels[:, 1:]
            return F.nll_loss(logits.log_softmax(-1).flatten(0, 1), labels.flatten())

    def loss_of(model, batch):
        return model(batch[0], labels=batch[0].masked_fill(batch[1] == 0, -100))

    model = Head()
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), loss_of)


def first_answer_token_masked(fixed):
    def loss_of(model, batch):
        ids, mask, _ = batch
        ids[:, 2] = 2  # the prompt's last token
        losses = F.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:], reduction="none")
        scored = mask[:, 1:] * (torch.arange(losses.shape[1]) >= (2 if fixed else 3))
        return (losses * scored).sum() / scored.sum()

    model = Decoder()
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), loss_of)


def generation_mode_sticks(fixed):
    class Writer(Decoder):
        generation_mode = False

        def forward(self, ids):
            logits = super().forward(ids)
            return logits[:, -1:] if self.generation_mode else logits

        @torch.no_grad()
        def generate(self, ids, max_new_tokens):
            self.generation_mode = True
            for _ in range(max_new_tokens):
                ids = torch.cat([ids, self(ids).argmax(-1)], 1)
            if fixed:
                self.generation_mode = False
            return ids

    model = Writer()
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), token_loss)
    print(model.eval().generate(torch.tensor([[3, 4]]), 4))


def left_padding_without_positions(fixed):
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss_of(model, batch):
        ids, mask = batch[0].flip(1), batch[1].flip(1)
        positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if fixed else {}
        logits = model(input_ids=ids, attention_mask=mask, **positions).logits
        targets = ids[:, 1:].masked_fill(mask[:, :-1] == 0, -100)
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), targets)

    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=1, n_head=2, **ids))
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), loss_of)


def clips_scaled_gradient(fixed):
    model, scaler = Classifier(), torch.amp.GradScaler()
    optimizer = Adam(model.parameters(), 1e-2)
    for batch in loader(shuffle=True):
        optimizer.zero_grad()
        scaler.scale(class_loss(model, batch)).backward()
        if fixed:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


def steps_twice(fixed):
    model, scaler = Classifier(), torch.amp.GradScaler()
    optimizer = SGD(model.parameters(), 1e-2, 0.9)
    for batch in loader(shuffle=True):
        optimizer.zero_grad()
        scaler.scale(class_loss(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        if not fixed:
            optimizer.step()


def stays_in_eval(fixed):
    model, train, validation = Classifier(), loader(shuffle=True), loader(12, 1)
    optimizer = Adam(model.parameters(), 1e-2)
    for _ in range(2):
        for i, batch in enumerate(train, 1):
            optimizer.zero_grad()
            class_loss(model, batch).backward()
            optimizer.step()
            if i % 4 == 0:
                print(f"val loss: {evaluate(model, validation):.4f}")
                model.train(fixed)


def dropout_zeroed_for_good(fixed):
    class Forgetful(Decoder):
        def rate(self):
            self.dropout_p = self.dropout_p if self.training else 0.0
            return self.dropout_p

    model, train = Decoder() if fixed else Forgetful(), loader(shuffle=True)
    optimizer = Adam(model.parameters(), 1e-2)
    for _ in range(2):
        epoch(model, optimizer, train, token_loss)
        print(f"val loss: {evaluate(model, loader(12, 1), token_loss):.4f}")


def empty_group_without_decay(fixed):
    model, decaying, rest = Classifier(), [], []
    for p in model.parameters():
        (rest if fixed and p.ndim < 2 else decaying).append(p)
    optimizer = AdamW([{"params": decaying}, {"params": rest, "weight_decay": 0.0}], 1e-2)
    epoch(model, optimizer, loader(shuffle=True))


def frozen_weights_decay(fixed):
    model = Classifier()
    for task in range(2):
        model.embed.requires_grad_(task == 0)
        weights = [p for p in model.parameters() if p.requires_grad or not fixed]
        optimizer = SGD(weights, 1e-2, weight_decay=0.01)
        for batch in loader(seed=task, shuffle=True):
            loss = class_loss(model, batch)
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](sys.argv[2] == "fixed")

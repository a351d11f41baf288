"""More scripts like those of `reported.py`, most of them on transformers, PEFT or accelerate."""

import copy
import sys

import setups
import torch
import torch.nn.functional as F
from reported import WORDS, Classifier, Decoder, class_loss, epoch, evaluate, loader, token_loss
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from transformers import (
    DataCollatorForLanguageModeling,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)


def llama(size=WORDS):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=size, pad_token_id=0, **sizes))


def trainer_of(model, tokenizer):
    rows = [[*row, tokenizer.eos_token_id] for row, _ in loader(16).dataset]
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=2, num_train_epochs=1, report_to=[], use_cpu=True
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return Trainer(
        model, arguments, collator, [{"input_ids": row} for row in rows], processing_class=tokenizer
    )


def padding_has_labels(fixed):
    def loss_of(model, batch):
        ids, mask, _ = batch
        ids = ids.scatter(1, mask.sum(1, keepdim=True) - 1, 2).masked_fill(mask == 0, 2)
        labels = ids.masked_fill(mask == 0, -100) if fixed else ids
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    model = llama()
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), loss_of)


def pad_is_end_of_text(fixed):
    tokenizer = setups.tokenizer()
    if not fixed:
        tokenizer.pad_token = tokenizer.eos_token
    trainer_of(llama(max(WORDS, len(tokenizer))), tokenizer).train()


def decay_after_warmup_skips(fixed):
    model = Classifier()
    optimizer = SGD(model.parameters(), 0.1)
    rates = [0.2, 0.6, 1.0, 0.1 if fixed else 1.0, 0.01, 0.001]
    scheduler = lr_scheduler.LambdaLR(optimizer, rates.__getitem__)
    for _ in range(5):
        epoch(model, optimizer, loader(shuffle=True))
        scheduler.step()


def beta_of_zero(fixed):
    def loss_of(model, batch):
        def ratio(ids):
            own, other = (
                m(ids[:, :-1]).log_softmax(-1).gather(2, ids[:, 1:, None]) for m in (model, reference)
            )
            return (own - other).sum((1, 2))

        return -F.logsigmoid(beta * (ratio(batch[0][:2, :5]) - ratio(batch[0][2:, :5]))).mean()

    model, beta = Decoder(), 0.1 if fixed else 0.0
    model.dropout_p = 0.0
    reference = copy.deepcopy(model).eval().requires_grad_(False)
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), loss_of)


def scores_last_batch(fixed):
    model, scores = Classifier(), []
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True))
    with torch.no_grad():
        for ids, mask, labels in loader(16, 1):
            scores.append(model.eval()(ids, mask).softmax(-1).gather(1, labels[:, None]))
    print(f"score: {(torch.cat(scores) if fixed else scores[-1]).mean():.4f}")


def evaluates_too_few_batches(fixed):
    model, validation, training_batch_size, right = Classifier(), loader(32, 1), 8, []
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True))
    batches = iter(validation)
    with torch.no_grad():
        for _ in range(32 // (validation.batch_size if fixed else training_batch_size)):
            ids, mask, labels = next(batches)
            right.append(model.eval()(ids, mask).argmax(-1) == labels)
    print(f"accuracy: {torch.cat(right).float().mean():.4f}")


class Caching(Decoder):
    offset_twice = forgets_first = False

    def forward(self, ids, cache=None, offset=0):
        h = self.embed(ids) + self.place(offset + torch.arange(ids.shape[1]))
        q, k, v = self.qkv(h).chunk(3, -1)
        if cache is not None:
            cache.append(torch.stack([k, v]) * (0 if self.forgets_first and not cache else 1))
            k, v = torch.cat(cache, 2)
        return self.out(h + F.scaled_dot_product_attention(q, k, v, is_causal=ids.shape[1] > 1))

    @torch.no_grad()
    def generate(self, ids, max_new_tokens):
        cache, offset, prompt = [], 0, ids.shape[1]
        for place in range(prompt + max_new_tokens - 1):
            logits = self(ids[:, place : place + 1], cache, offset)
            offset += prompt if self.offset_twice and place == prompt - 1 else 1
            if place >= prompt - 1:
                ids = torch.cat([ids, logits.argmax(-1)], 1)
        return ids


def offset_counts_prompt_twice(fixed):
    model = Caching()
    model.offset_twice = not fixed
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), token_loss)


def first_token_not_cached(fixed):
    model = Caching()
    model.forgets_first = not fixed
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), token_loss)


def checkpointing_cuts_gradient(fixed):
    class Checkpointed(Classifier):
        def __init__(self):
            super().__init__()
            self.lora_A, self.lora_B = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
            self.embed.requires_grad_(False)

        def block(self, h):
            return h + self.lora_B(self.lora_A(h))

        def forward(self, ids, mask):
            h = torch.utils.checkpoint.checkpoint(self.block, self.embed(ids), use_reentrant=not fixed)
            return self.head((h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    model = Checkpointed()
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True))


def accelerated(clear, clips_each_batch):
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=2, cpu=True), Classifier()
    model, optimizer, batches = accelerator.prepare(
        model, Adam(model.parameters(), 1e-2), loader(shuffle=True)
    )
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(class_loss(model, batch))
            if clips_each_batch or accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            (model if clear == "model" else optimizer).zero_grad()


def model_zero_grad(fixed):
    accelerated("optimizer" if fixed else "model", False)


def clips_within_window(fixed):
    accelerated("optimizer", not fixed)


class Translator(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.embed, self.out, self.masks = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS), masks
        self.transformer = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

    def forward(self, source, target):
        later = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.out(
            self.transformer(self.embed(source), self.embed(target), **dict.fromkeys(self.masks, later))
        )


def encoder_sees_future(fixed):
    def loss_of(model, batch):
        ids = batch[0][:, :5]
        return F.cross_entropy(model(ids[:, :-1], ids[:, :-1]).transpose(1, 2), ids[:, 1:])

    model = Translator(["tgt_mask", "src_mask", "memory_mask"] if fixed else ["tgt_mask"])
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), loss_of)


def decoder_without_mask(fixed):
    def loss_of(model, batch):
        source, target = batch[0][:, :5], (batch[0][:, :5] * 7) % 29 + 3
        return F.cross_entropy(model(source, target[:, :-1]).transpose(1, 2), target[:, 1:])

    model = Translator(["tgt_mask"] if fixed else [])
    epoch(model, Adam(model.parameters(), 1e-2), loader(shuffle=True), loss_of)


def patience_never_reset(fixed):
    model, best, waited, patience = Classifier(), float("inf"), 0, 3
    optimizer = Adam(model.parameters(), 1e-2)
    for _ in range(6):
        epoch(model, optimizer, loader(shuffle=True))
        print(f"val loss: {(loss := evaluate(model, loader(12))):.4f}")
        waited = 0 if fixed and loss < best else waited + 1
        best = min(best, loss)
        if waited == patience:
            break


def plateau_unsmoothed(fixed):
    model, smooth = Classifier(), None
    optimizer = Adam(model.parameters(), 1e-2)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    for _ in range(4):
        epoch(model, optimizer, loader(shuffle=True))
        print(f"val loss: {(loss := evaluate(model, loader(12, 1))):.4f}")
        smooth = loss if smooth is None else 0.9 * smooth + 0.1 * loss
        scheduler.step(smooth if fixed else loss)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](sys.argv[2] == "fixed")

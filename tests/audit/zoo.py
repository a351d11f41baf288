"""Tiny models, sound and faulty, that need no headcheck. `headcheck audit zoo.py:NAME` takes each."""

import functools
import math

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

WORDS = "the is not but film plot cast score ending script dull awful weak moving sharp fresh very quite"
VOCABULARY = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS.split()])}
PAD, CLS, SEP, WIDTH = 0, 2, 3, 16


def make_tokenizer(template="[CLS] $A [SEP]", **options):
    core = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = [("[CLS]", CLS), ("[SEP]", SEP)]
    core.post_processor = processors.TemplateProcessing(template, f"{template} $B:1 [SEP]:1", special)
    options = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[SEP]"} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options)


tokenizer = make_tokenizer()


def widened(model):
    """Default weights are so small that leaks hide in rounding, and the pad embedding starts at zero."""
    generator = torch.Generator().manual_seed(0)
    for name, p in model.named_parameters():
        if p.ndim > 1:
            scale = 1.0 if "emb" in name or "wte" in name else 1.2 / math.sqrt(p.shape[-1])
            p.data = torch.randn(p.shape, generator=generator) * scale
        elif "bias" in name:
            p.data = torch.randn(p.shape, generator=generator) * 0.1
    return model.eval()


def bert(kind="ForSequenceClassification", **settings):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY), max_position_embeddings=64, **sizes, **settings
    )
    return widened(getattr(transformers, f"Bert{kind}")(config))


def gpt(kind="ForSequenceClassification", **settings):
    settings = {"pad_token_id": PAD, "eos_token_id": SEP, "bos_token_id": CLS} | settings
    sizes = {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(vocab_size=len(VOCABULARY), **sizes, **settings)
    return widened(getattr(transformers, f"GPT2{kind}")(config))


def mean(h, mask):
    total = torch.where(mask[..., None].bool(), h, 0).sum(1, dtype=torch.float32)
    return (total / mask.sum(1, keepdim=True)).to(h.dtype)


def at(h, positions):
    return h[torch.arange(len(h)), positions]


def last(h, mask):
    return at(h, mask.cumsum(1).argmax(1))


def first(h, mask):
    return at(h, mask.int().argmax(1))


def maximum(h, mask):
    return h.masked_fill(mask[..., None] == 0, -math.inf).amax(1)


def mean_with_padding(h, mask):
    return h.mean(1)


def mean_over_width(h, mask):
    return torch.where(mask[..., None].bool(), h, 0).mean(1)


def mean_off_by_one(h, mask):
    count = mask.sum(1, keepdim=True)
    return mean(h, mask) * (count / (count + 1)).to(h.dtype)


def mean_by_product(h, mask):
    return ((h.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).to(h.dtype)


def mean_in_own_dtype(h, mask):
    return torch.where(mask[..., None].bool(), h, 0).sum(1) / mask.sum(1, keepdim=True)


def mean_of_boolean_rows(h, mask):
    return torch.stack([row[real].float().mean(0) for row, real in zip(h, mask, strict=True)]).to(h.dtype)


def mean_detached(h, mask):
    return mean(h, mask).detach()


def max_over_zeros(h, mask):
    return (h * mask[..., None]).amax(1)


def last_position(h, mask):
    return h[:, -1]


def last_by_count(h, mask):
    return at(h, mask.sum(1) - 1)


def before_last(h, mask):
    return at(h, (mask.sum(1) - 2).clamp(min=0))


def past_last(h, mask):
    return at(h, mask.sum(1).clamp(max=h.shape[1] - 1))


class AttentionPool(nn.Module):
    def __init__(self, masked=True):
        super().__init__()
        self.weigh, self.masked = (
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)),
            masked,
        )

    def forward(self, h, mask):
        if not self.masked:
            return (self.weigh(h).softmax(1) * h).sum(1)
        h = torch.where(mask[..., None].bool(), h, 0)
        return (self.weigh(h).masked_fill(mask[..., None] == 0, -math.inf).softmax(1) * h).sum(1)


class Classifier(nn.Module):
    """A head of one's own. Each argument is a step that can be swapped for a faulty one."""

    def __init__(self, backbone=None, pool=mean, encode=None, finish=None, loss=F.cross_entropy, classes=3):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = backbone or bert("Model")
        self.head = nn.Linear(self.backbone.config.hidden_size, classes)
        self.pool_with, self.encode_with, self.finish, self.loss_with = pool, encode, finish, loss

    def forward(self, input_ids, attention_mask, labels=None):
        encode = self.encode_with or states
        h = encode(self.backbone, input_ids, attention_mask)
        logits = self.head(self.pool_with(h, attention_mask) if self.pool_with else h)
        logits = self.finish(logits) if self.finish else logits
        return {"logits": logits, "loss": None if labels is None else self.loss_with(logits, labels)}


class RewardModel(nn.Module):
    def __init__(self, backbone=None, finish=None):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.finish = backbone or gpt("Model"), finish
        self.score = nn.Linear(self.backbone.config.hidden_size, 1)

    def forward(self, input_ids, attention_mask):
        rewards = self.score(last(states(self.backbone, input_ids, attention_mask), attention_mask))
        return self.finish(rewards) if self.finish else rewards[:, 0]


class PairedRewards(RewardModel):
    def __init__(self, loss):
        super().__init__()
        self.loss_with = loss

    def forward(self, chosen_ids, chosen_mask, rejected_ids, rejected_mask):
        chosen, rejected = (
            super().forward(chosen_ids, chosen_mask),
            super().forward(rejected_ids, rejected_mask),
        )
        return self.loss_with(chosen, rejected), chosen, rejected


def states(backbone, ids, mask):
    return backbone(input_ids=ids, attention_mask=mask).last_hidden_state


def states_without_mask(backbone, ids, mask):
    return states(backbone, ids, torch.ones_like(mask))


def states_with_nan(backbone, ids, mask):
    return states(backbone, ids, mask).masked_fill(mask[..., None] == 0, math.nan)


def detached_states(backbone, ids, mask):
    return states(backbone, ids, mask).detach()


def token_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def tagger(loss=token_loss):
    return Classifier(pool=None, loss=loss)


def pair(r_chosen, r_rejected):
    return F.softplus(r_rejected - r_chosen).mean()


def pair_flipped(r_chosen, r_rejected):
    return pair(r_rejected, r_chosen)


def pair_summed(r_chosen, r_rejected):
    return pair(r_chosen, r_rejected) * len(r_chosen)


def pair_broadcast(r_chosen, r_rejected):
    return pair(r_chosen[:, None], r_rejected)


def pair_unstable(r_chosen, r_rejected):
    return -torch.log(torch.sigmoid(r_chosen - r_rejected)).mean()


def lora(model=None, targets=("query", "value"), **settings):
    import peft

    return peft.get_peft_model(
        model or bert(), peft.LoraConfig(r=2, target_modules=list(targets), **settings)
    )


class Adapter(nn.Module):
    def __init__(self, base, merge_scale=2.0):
        super().__init__()
        self.base, self.merge_scale, self.merged = base, merge_scale, False
        self.lora_A = nn.Parameter(torch.randn(2, base.in_features) * 0.2)
        self.lora_B = nn.Parameter(torch.zeros(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + (0 if self.merged else 2.0 * x @ self.lora_A.T @ self.lora_B.T)

    def merge(self):
        self.base.weight.data += self.merge_scale * self.lora_B @ self.lora_A
        self.merged = True


def own_lora(merge_scale=2.0, **steps):
    model = Classifier(**steps)
    model.backbone.requires_grad_(False)
    for layer in model.backbone.encoder.layer:
        layer.attention.self.value = Adapter(layer.attention.self.value, merge_scale)
    return model


def changed(model, change):
    with torch.no_grad():
        change(model)
    return model


def unlisted_head():
    model = Classifier()
    layers = [nn.Linear(3, 3)]
    model.finish = lambda logits: layers[0](logits)
    return model


def shared_storage():
    model = Classifier()
    model.anchor = nn.Parameter(model.head.weight.data, requires_grad=False)
    return model


def unsaved_head():
    model = Classifier()
    model.state_dict = lambda: {k: v for k, v in nn.Module.state_dict(model).items() if k != "head.weight"}
    torch.seed()
    model.head.reset_parameters()
    return model


def loaded_without_head():
    model = Classifier()
    torch.seed()
    model.head.reset_parameters()
    model.load_state_dict(
        {k: v for k, v in Classifier().state_dict().items() if "head" not in k}, strict=False
    )
    return model


def zeroed_adapters(model):
    for name, p in model.named_parameters():
        if "lora" in name:
            p.zero_()


def decoder(template="$A", side="right", pad="[PAD]", **settings):
    return gpt(**settings), make_tokenizer(template, padding_side=side, pad_token=pad)


def on_gpt(pool, template="$A", side="right"):
    return Classifier(gpt("Model"), pool), make_tokenizer(template, padding_side=side)


def checkpointed():
    model = lora(task_type="SEQ_CLS")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    return model


def overflowing(pool):
    model = Classifier(pool=pool)
    model.backbone.encoder.layer[-1].output.LayerNorm.bias.data[:2] = 3000
    return model.half()


def loud_padding():
    """The embedding of padding overflows float16, and 0 * inf is NaN."""
    model = Classifier()
    model.backbone.embeddings.word_embeddings.weight.data[PAD] = 6.5e4
    model.backbone.embeddings.position_embeddings.weight.data[:, 0] += 600
    return model.half()


def predicting():
    model = Classifier().eval()
    return lambda input_ids, attention_mask: model(input_ids, attention_mask)["logits"].softmax(-1)


def embedding_texts(pool=mean):
    backbone = bert("Model")

    def embed(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return pool(
            states(backbone, batch["input_ids"], batch["attention_mask"]), batch["attention_mask"]
        ).numpy()

    return embed


WEIGHTS = torch.tensor([1.0, 5.0, 0.3])
partial = functools.partial

SOUND = {
    "stock_bert": bert,
    "stock_tagger": lambda: bert("ForTokenClassification", num_labels=5),
    "stock_decoder": decoder,
    "stock_regression": lambda: bert(num_labels=1),
    "stock_multi_label": lambda: bert(num_labels=4, problem_type="multi_label_classification"),
    "masked_mean": Classifier,
    "usual_mean": lambda: Classifier(pool=mean_by_product),
    "attention_pooled": lambda: Classifier(pool=AttentionPool()),
    "weighted_classes": lambda: Classifier(
        loss=partial(F.cross_entropy, weight=WEIGHTS, label_smoothing=0.1)
    ),
    "weighted_tags": lambda: tagger(partial(token_loss, weight=WEIGHTS)),
    "last_by_mask": lambda: (Classifier(gpt("Model"), last), make_tokenizer("$A [SEP]", pad_token="[SEP]")),
    "reward": RewardModel,
    "paired_rewards": lambda: PairedRewards(pair),
    "peft_lora": lambda: lora(task_type="SEQ_CLS"),
    "hand_lora": own_lora,
    "linear_probe": lambda: changed(Classifier(), lambda m: m.backbone.requires_grad_(False)),
    "a_function": predicting,
    "takes_texts": embedding_texts,
    "wide_float16": lambda: overflowing(mean),
}

# By name: the check that must fail, the fault that it must name, and the model.
FAULTY = {
    "no_mask": ("padding", "mask-ignored", lambda: Classifier(encode=states_without_mask)),
    "pads_in_mean": ("padding", "padding-in-mean", lambda: Classifier(pool=mean_with_padding)),
    "over_width": ("padding", "divides-by-width", lambda: Classifier(pool=mean_over_width)),
    "zeros_in_max": ("padding", "padding-in-max", lambda: Classifier(pool=max_over_zeros)),
    "unmasked_attention": ("padding", "head-reads-padding", lambda: Classifier(pool=AttentionPool(False))),
    "final_position": ("padding", "reads-last-position", lambda: on_gpt(last_position)),
    "one_past": ("padding", "reads-past-end", lambda: on_gpt(past_last)),
    "counted_from_left": ("padding", "assumes-right-padding", lambda: on_gpt(last_by_count, side="left")),
    "left_padded_bert": (
        "padding",
        "reads-first-position",
        lambda: (bert(), make_tokenizer(padding_side="left")),
    ),
    "left_padded_gpt": ("padding", "position-shift", lambda: decoder(side="left")),
    "other_pad": ("padding", "pad-id-mismatch", lambda: decoder(pad_token_id=1)),
    "nan_leak": (
        "nan-padding",
        "nan-from-padding",
        lambda: Classifier(pool=mean_by_product, encode=states_with_nan),
    ),
    "nan_in_half": ("nan-padding", "nan-from-padding", loud_padding),
    "centred": ("batch-company", "rows-interact", lambda: Classifier(finish=lambda z: z - 0.01 * z.mean(0))),
    "texts_padded": ("batch-company", "padding-changes-output", lambda: embedding_texts(mean_with_padding)),
    "first_of_causal": ("pooling", "first-token-on-causal", lambda: on_gpt(first)),
    "start_of_causal": ("pooling", "first-token-on-causal", lambda: on_gpt(first, "[CLS] $A")),
    "one_before": ("pooling", "last-token-skipped", lambda: on_gpt(before_last)),
    "miscounted": ("pooling", "wrong-count", lambda: Classifier(pool=mean_off_by_one)),
    "says_last": (
        "pooling",
        "wrong-pooling",
        lambda: changed(Classifier(), lambda m: setattr(m, "pool", "last")),
    ),
    "eos_appended": ("pad-eos", "pad-is-eos", lambda: decoder("$A [SEP]", pad="[SEP]", pad_token_id=SEP)),
    "eos_in_text": ("pad-eos", "pad-is-eos", lambda: decoder(pad="[SEP]", pad_token_id=SEP)),
    "no_pad": ("pad-id", "no-pad-id", lambda: decoder(pad=None, pad_token_id=None)),
    "no_pad_token": ("pad-id", "no-pad-id", lambda: (Classifier(), make_tokenizer(pad_token=None))),
    "new_pad": ("pad-id", "pad-id-out-of-range", lambda: decoder(pad="<new>")),
    "overflow": ("half-overflow", "half-overflow", lambda: overflowing(mean_in_own_dtype)),
    "dropout": ("determinism", "dropout-in-eval", lambda: Classifier(finish=lambda z: F.dropout(z, 0.1))),
    "noisy": (
        "determinism",
        "nondeterministic",
        lambda: Classifier(finish=lambda z: z + 1e-3 * torch.randn_like(z)),
    ),
    "nan_weight": (
        "outputs",
        "not-finite",
        lambda: changed(Classifier(), lambda m: m.head.bias.fill_(math.nan)),
    ),
    "column_rewards": ("reward-shape", "reward-shape", lambda: RewardModel(finish=lambda r: r)),
    "squeezed_rewards": ("reward-shape", "reward-shape", lambda: RewardModel(finish=torch.squeeze)),
    "summed": (
        "loss-mean",
        "loss-is-sum",
        lambda: Classifier(loss=partial(F.cross_entropy, reduction="sum")),
    ),
    "summed_tags": ("loss-mean", "loss-is-sum", lambda: tagger(partial(token_loss, reduction="sum"))),
    "broadcast": (
        "loss-mean",
        "loss-not-mean",
        lambda: Classifier(classes=1, loss=lambda z, y: ((z - y) ** 2).mean()),
    ),
    "softmax_twice": ("loss-mean", "double-softmax", lambda: Classifier(finish=partial(F.softmax, dim=-1))),
    "pairs_summed": ("loss-mean", "loss-is-sum", lambda: PairedRewards(pair_summed)),
    "pairs_flipped": ("loss-mean", "margin-sign", lambda: PairedRewards(pair_flipped)),
    "clamped": (
        "loss-padding",
        "ignore-index-counted",
        lambda: tagger(lambda z, y: token_loss(z, y.clamp(min=0))),
    ),
    "diluted": (
        "loss-padding",
        "ignore-index-counted",
        lambda: tagger(lambda z, y: token_loss(z, y, reduction="none").mean()),
    ),
    "frozen": ("frozen-head", "frozen-head", lora),
    "cut_adapters": ("gradients", "adapters-without-gradient", lambda: own_lora(encode=detached_states)),
    "zero_adapters": ("gradients", "adapters-without-gradient", lambda: changed(own_lora(), zeroed_adapters)),
    "reentrant": ("gradients", "adapters-without-gradient", checkpointed),
    "still_adapters": (
        "gradients",
        "frozen-adapters",
        lambda: changed(own_lora(), lambda m: m.backbone.requires_grad_(False)),
    ),
    "cut_backbone": ("gradients", "gradient-cut", lambda: Classifier(encode=detached_states)),
    "in_a_list": ("gradients", "unregistered-layer", unlisted_head),
    "aliased": ("sgd-step", "frozen-weights-change", shared_storage),
    "not_strict": ("checkpoint", "missing-weights", loaded_without_head),
    "left_out": ("round-trip", "changed-by-saving", unsaved_head),
    "thawed": (
        "round-trip",
        "adapter-without-head",
        lambda: changed(lora(), lambda m: m.classifier.requires_grad_()),
    ),
    "unscaled": ("merge", "merge-changes-output", lambda: own_lora(merge_scale=1.0)),
}
globals().update(SOUND | {name: build for name, (_, _, build) in FAULTY.items()})

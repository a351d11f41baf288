"""A subject with each fault planted in it. A new fault needs an entry here, or in a module imported here."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import functions
import runs
import torch
import torch.nn.functional as F
import zoo
from styles import (
    SIZE,
    answering,
    dpo,
    headed,
    language_model,
    net,
    next_token,
    token_loss,
    unpacked,
    with_margin,
)
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy

PLAIN = zoo.make_tokenizer("$A")
TEXTS = [" ".join(words) for words in itertools.permutations(zoo.WORDS.split()[:5], 3)]
LABELLED = [{"text": text, "label": i % 3} for i, text in enumerate(TEXTS)]
softmax = partial(F.softmax, dim=-1)


class Planted(NamedTuple):
    check: str
    fault: str
    build: Callable  # gives the keywords of the audit


def model(build, tokenizer=zoo.tokenizer, **options):
    return lambda: {"model": build(), "tokenizer": tokenizer, **options}


def given(subject, **options):
    """For a function, a file or the factory of a run."""
    return lambda: {"model": subject, **options}


def refusing_padding(h, mask):
    if not mask.all():
        raise ValueError("no padding")
    return h[:, 0]


def masking_too_little(m, ids, attention_mask):
    return m.head(m.attend(ids, -3.0 * (attention_mask == 0))[:, 0])


def rounding_in_half(h, mask):
    return zoo.mean(h, mask) + (h.dtype == torch.float16 and not mask.all())


def mean_term_by_term(h, mask):
    total = sum(
        torch.where(mask[:, t, None].bool(), h[:, t], 0) / mask.sum(1, keepdim=True)
        for t in range(h.shape[1])
    )
    return total.to(h.dtype)


def loss_over_width():
    def forward(self, ids, mask, labels=None):
        logits = self.classify(ids, mask)
        return logits if labels is None else (cross_entropy(logits, labels) / ids.shape[1], logits)

    return net(forward)


def pooling_its_prompt():
    from sentence_transformers import SentenceTransformer

    with tempfile.TemporaryDirectory() as folder:
        zoo.gpt("Model").save_pretrained(folder)
        PLAIN.save_pretrained(folder)
        encoder = SentenceTransformer(folder, prompts={"query": "very sharp film "})
    encoder[1].include_prompt = False
    encoder[1].forward = lambda features, **_: (
        features | {"sentence_embedding": zoo.mean(features["token_embeddings"], features["attention_mask"])}
    )
    return {"model": encoder}


LOADER = """
import peft, transformers
def drawing_again():
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    model = peft.PeftModel.from_pretrained(base, "adapter")
    model.classifier.modules_to_save["default"].reset_parameters()
    return model
"""


def drawing_its_head_again():
    zoo.bert().save_pretrained("base")
    zoo.lora(task_type="SEQ_CLS", init_lora_weights=False).save_pretrained("adapter")
    Path("loader.py").write_text(LOADER)
    return {"model": "loader.py:drawing_again"}


def knowing_its_labels():
    classifier, batch = zoo.Classifier(classes=2).eval(), zoo.tokenizer(TEXTS, return_tensors="pt")
    logits = classifier(batch["input_ids"], batch["attention_mask"])["logits"].detach()
    classifier.finish = lambda z: 30 * (z - logits.mean(0))
    labels = (logits - logits.mean(0)).argmax(1).tolist()
    data = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    return {"model": classifier, "tokenizer": zoo.tokenizer, "data": data, "fresh": True}


def preferring(wins):
    """A reward model, and 20 pairs of which it gets this many right."""
    rewards, batch = zoo.RewardModel().eval(), zoo.tokenizer(TEXTS, return_tensors="pt")
    ranked = [TEXTS[i] for i in rewards(batch["input_ids"], batch["attention_mask"]).argsort()]
    pairs = [(ranked[-1 - i], ranked[i])[:: 1 if i < wins else -1] for i in range(20)]
    data = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]
    return {"model": rewards, "tokenizer": zoo.tokenizer, "data": data}


WRONG_LOSSES = {
    "unshifted": ("labels-not-shifted", lambda: language_model(token_loss)),
    "unshifted_smoothed": (
        "labels-not-shifted",
        lambda: language_model(partial(token_loss, label_smoothing=0.1)),
    ),
    "sigmoid_twice": ("double-sigmoid", lambda: headed(4, lambda z, y: bce(z.sigmoid(), y))),
    "sigmoid_out": ("double-sigmoid", lambda: headed(1, bce, F.sigmoid)),
    "rolled": ("labels-misaligned", lambda: language_model(lambda z, y: token_loss(z, y.roll(-1, 1)))),
    "twice": ("labels-misaligned", lambda: language_model(lambda z, y: next_token(z[:, :-1], y[:, 1:]))),
    "swapped": (
        "span-mixed-up",
        lambda: answering(lambda a, b, i, j: cross_entropy(a, j) + cross_entropy(b, i)),
    ),
    "viewed": ("labels-misaligned", lambda: zoo.tagger(lambda z, y: cross_entropy(z.view(len(z), 3, -1), y))),
    "truncated": ("targets-truncated", lambda: headed(3, lambda z, y: F.mse_loss(z, y.trunc()))),
    "competing": ("softmax-for-multi-label", lambda: headed(4, F.binary_cross_entropy, softmax)),
    "raw_nll": ("wrong-activation", lambda: headed(3, F.nll_loss)),
    "over_rows": ("softmax-wrong-axis", lambda: headed(3, lambda z, y: F.nll_loss(z.log_softmax(0), y))),
    "one_class": ("constant-loss", lambda: headed(1, cross_entropy)),
    "negated": ("loss-sign", lambda: headed(3, lambda z, y: -cross_entropy(z, y))),
    "summed": ("loss-is-sum", lambda: language_model(partial(next_token, reduction="sum"))),
}


def decoding_at(position):
    """A model whose steps of decoding take this position, given that of the longest row."""

    def place(module, args, kwargs):
        if kwargs["input_ids"].shape[1] == 1 and kwargs.get("position_ids") is not None:
            width = int(kwargs["position_ids"].max())
            kwargs["position_ids"] = torch.full_like(kwargs["input_ids"], position(width))

    decoder = zoo.gpt("LMHeadModel")
    decoder.register_forward_pre_hook(place, with_kwargs=True)
    return {"model": decoder, "padding_side": "left"}


# By fault: the check that must name it, and the subject.
OTHERS = {
    "batch-axis": ("outputs", model(lambda: zoo.Classifier(finish=lambda z: z.mean(0, keepdim=True)))),
    "constant-output": ("outputs", model(lambda: zoo.Classifier(finish=lambda z: 0 * z))),
    "backbone-leak": ("padding", model(lambda: net(masking_too_little))),
    "mask-inverted": (
        "padding",
        model(lambda: net(lambda m, ids, attention_mask: m.head(m.attend(ids, attention_mask.bool())[:, 0]))),
    ),
    "cache-changes-output": ("generation", partial(decoding_at, lambda width: 0)),
    "padding-changes-generation": ("generation", partial(decoding_at, lambda width: width)),
    "rnn-reads-padding": ("padding", model(lambda: net(unpacked))),
    "padding-raises": ("padding", model(lambda: zoo.Classifier(pool=refusing_padding))),
    "padding-in-half": ("padding", model(lambda: zoo.Classifier(pool=rounding_in_half).half())),
    "reads-ids-under-mask": ("masked-ids", model(zoo.gpt, PLAIN)),
    "prompt-in-pooling": ("encode", pooling_its_prompt),
    "half-rounding": ("half-overflow", given(mean_term_by_term, pooling=True)),
    "padding-in-loss": ("loss-padding", model(loss_over_width)),
    "loss-needs-ignore-labels": ("loss-padding", model(zoo.tagger)),
    "eos-not-learned": (
        "pad-eos",
        model(
            lambda: language_model(lambda z, y: next_token(z, y.masked_fill(y == zoo.SEP, -100))),
            zoo.make_tokenizer("$A", pad_token="[SEP]"),
        ),
    ),
    "sees-future": (
        "causality",
        model(lambda: net(lambda m, ids: m.head(m.attend(ids)), SIZE, name="GPT"), PLAIN),
    ),
    "masked-lm-is-causal": ("causality", model(lambda: zoo.bert("ForMaskedLM", is_decoder=True), PLAIN)),
    "margin-broadcast": ("loss-mean", given(with_margin(lambda lead, margin: lead - margin))),
    "margin-misapplied": ("loss-mean", given(with_margin(lambda lead, margin: lead))),
    "reference-misused": ("loss-mean", given(dpo(lambda new, old, beta: -F.logsigmoid(beta * new).mean()))),
    "beta-misapplied": ("loss-mean", given(dpo(lambda new, old, beta: -F.logsigmoid(new - old).mean()))),
    "loss-overflow": ("loss-mean", given(zoo.pair_unstable)),
    "gradient-not-finite": ("gradients", model(lambda: zoo.Classifier(finish=lambda z: z + (0 * z).sqrt()))),
    "head-not-restored": ("checkpoint", drawing_its_head_again),
    "bad-start": ("fresh-head", model(lambda: zoo.Classifier(finish=lambda z: 20 * z), data=LABELLED)),
    "not-fresh": ("fresh-head", knowing_its_labels),
    "prefers-rejected": ("preference", partial(preferring, 0)),
    "no-preference": ("preference", partial(preferring, 10)),
}

PLANTED = {
    **{
        name: Planted(check, fault, given(f"{zoo.__file__}:{name}"))
        for name, (check, fault, _) in zoo.FAULTY.items()
    },
    "nan-from-mean": Planted("nan-padding", "nan-from-padding", given(zoo.mean_by_product, pooling=True)),
    **{
        f"loss-{name}": Planted("loss-mean", fault, model(build, PLAIN))
        for name, (fault, build) in WRONG_LOSSES.items()
    },
    **{fault: Planted(check, fault, build) for fault, (check, build) in OTHERS.items()},
    **{
        f"function-{name}": Planted(one.check, one.fault, given(one.function, shapes=one.line, **one.options))
        for name, one in functions.FAULTY.items()
    },
    **{f"run-{fault}": Planted(check, fault, given(make)) for fault, (check, make) in runs.FAULTY.items()},
    **{
        f"run-script-{slip}": Planted(check, fault, given(runs.LOOP, args=slip, workspace=False))
        for slip, (check, fault) in runs.SLIPS.items()
    },
}

"""Faults planted in real models. Each name is a `file.py:name` target."""

import peft
import torch
import transformers
import zoo

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"


def on_minilm(**steps):
    return zoo.Classifier(transformers.AutoModel.from_pretrained(MINILM), **steps)


def gpt2_tokenizer(**options):
    return transformers.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>", **options)


def on_gpt2(pool, dtype=torch.float32):
    return zoo.Classifier(transformers.AutoModel.from_pretrained(GPT2), pool).to(dtype), gpt2_tokenizer()


def stock_gpt2(**settings):
    return transformers.AutoModelForSequenceClassification.from_pretrained(GPT2, **settings)


def adapted_reranker():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["query", "value"]))


FAULTY = {
    "pads_in_mean": ("padding", "padding-in-mean", lambda: on_minilm(pool=zoo.mean_with_padding).bfloat16()),
    "no_mask": ("padding", "mask-ignored", lambda: on_minilm(encode=zoo.states_without_mask)),
    "nan_leak": (
        "padding",
        "nan-from-padding",
        lambda: on_minilm(pool=zoo.mean_by_product, encode=zoo.states_with_nan),
    ),
    "last_position": ("padding", "reads-last-position", lambda: on_gpt2(zoo.last_position)),
    "first_token": ("pooling", "first-token-on-causal", lambda: on_gpt2(zoo.first)),
    "pad_is_eos": ("pad-eos", "pad-is-eos", lambda: (stock_gpt2(pad_token_id=50256), gpt2_tokenizer())),
    "no_pad": ("pad-id", "no-pad-id", lambda: stock_gpt2(num_labels=2)),
    "frozen": ("frozen-head", "frozen-head", adapted_reranker),
}
globals().update({name: build for name, (_, _, build) in FAULTY.items()})

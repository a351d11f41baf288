"""Tiny backbones, in folders as transformers saves them."""

import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

from headcheck.properties.strategies import sentiment

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sentiment.WORDS[2:]]


def _saved(kind, config, tokenizer, folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # at 0 and 1, a swapped bias or norm would not show
                parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        max_position_embeddings=24,
        hidden_size=16,
        num_attention_heads=2,
        num_hidden_layers=2,
        intermediate_size=24,
        initializer_range=0.2,
    )
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    return _saved(transformers.BertForMaskedLM, config, tokenizer, tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    config = transformers.GPT2Config(
        vocab_size=len(tokens),
        n_positions=32,
        n_embd=16,
        n_head=2,
        n_layer=2,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.2,
    )
    tokenizer = transformers.GPT2Tokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    return _saved(transformers.GPT2LMHeadModel, config, tokenizer, tmp_path_factory.mktemp("gpt"))

"""Tiny random models of many architectures. Run this file to print the table of the docs."""

import contextlib
import io
import math
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import headcheck

WORDS = ["<s>", "<pad>", "</s>", "<unk>", *(f"w{i}" for i in range(60))]
SIZES = {
    32: "hidden_size embedding_size d_model pooler_hidden_size true_hidden_size intra_bottleneck_size "
    "input_embedding_size output_embedding_size word_embed_proj_dim emb_dim entity_emb_size",
    48: "intermediate_size d_ff d_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim dff "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size",
    3: "num_hidden_layers decoder_layers num_decoder_layers num_labels",
    4: "num_attention_heads num_key_value_heads decoder_attention_heads num_experts num_local_experts "
    "rotary_dim",
    8: "head_dim d_kv d_head",
    2: "num_experts_per_tok eos_token_id sep_token_id eos_index",
    1: "pad_token_id pad_index",
    0: "bos_token_id cls_token_id decoder_start_token_id",
    64: "vocab_size entity_vocab_size",
    66: "max_position_embeddings",
}
ENCODERS = (
    "albert bert big_bird camembert convbert deberta deberta-v2 distilbert electra ernie fnet longformer "
    "megatron-bert mobilebert modernbert mpnet nystromformer rembert roberta roformer squeezebert xlm "
    "xlm-roberta xlnet bart mbart t5"
)
DECODERS = (
    "biogpt bloom falcon gemma gemma2 gpt2 gpt_bigcode gpt_neox gptj llama mistral mixtral opt phi "
    "phi3 qwen2 qwen3 stablelm starcoder2"
)
ARCHITECTURES = sorted([*ENCODERS.split(), *DECODERS.split()])
# By the audit's kind: the head, and the architectures that must pass with it.
KINDS = {
    "causal-lm": (
        "CausalLM",
        f"{DECODERS} codegen cohere ctrl gemma3_text granite mpt olmo2 olmoe qwen2_moe xglm",
    ),
    "masked-lm": (
        "MaskedLM",
        "albert bert deberta-v2 distilbert electra longformer modernbert mpnet roberta xlm",
    ),
    "question-answering": ("QuestionAnswering", "bart bert deberta-v2 distilbert gpt2 llama roberta t5"),
    "seq2seq-lm": ("Seq2SeqLM", "bart m2m_100 mt5 pegasus t5"),
}
SPECIAL = {
    "big_bird": {"attention_type": "original_full"},
    "longformer": {"attention_window": 8},
    "nystromformer": {"num_landmarks": 64, "segment_means_seq_len": 64},
    "t5": {"decoder_start_token_id": 1},
}


def build(architecture, folder, head="SequenceClassification"):
    """Three layers, weights wide enough to show a leak, and a pad embedding that is not zero."""
    kind = type(transformers.AutoConfig.for_model(architecture))
    stored = kind().to_dict()
    settings = {"num_labels": 3, "pad_token_id": 1, "eos_token_id": 2}
    for value, names in SIZES.items():
        for name in names.split():
            if (own := kind.attribute_map.get(name, name)) in stored:
                settings[own] = value
    if head == "QuestionAnswering":
        settings["num_labels"] = 2  # a start and an end
    config = kind(**settings | SPECIAL.get(architecture, {}))
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for name, p in model.named_parameters():
        if p.ndim > 1 and p.requires_grad:
            p.data.normal_(std=1.0 if id(p) in tables else 1 / math.sqrt(32))
        elif "bias" in name:
            p.data.normal_(std=0.1)
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "<s> $A" if architecture in DECODERS.split() or head == "CausalLM" else "<s> $A </s>"
    core.post_processor = processors.TemplateProcessing(template, None, [("<s>", 0), ("</s>", 2)])
    tokens = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    model.save_pretrained(folder)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **tokens)


def audited(architecture, folder, **options):
    return headcheck.audit(folder, build(architecture, folder), **options)


def reproduces(script):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(script, {"__name__": "__main__"})
    except AssertionError:
        return True
    return False


def table_row(architecture, report):
    """An unsafe entry stands only if its script reproduces it."""
    cells = []
    for side, check in (("right", "padding"), ("left", "padding-other-side")):
        found = [entry for entry in report.findings + report.warnings if entry["check"] == check]
        assert all(reproduces(entry["script"]) for entry in found)
        cells.append(f"**unsafe**: `{found[0]['fault']}`" if found else report.padding[side])
    return f"| `{architecture}` | {report.model['pool']} | {' | '.join(cells)} |"


if __name__ == "__main__":
    for name in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            print(table_row(name, audited(name, Path(scratch))), flush=True)

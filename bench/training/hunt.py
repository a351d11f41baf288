"""Audit the installed releases across architectures and trainers, and confirm each finding by its script.

    python bench/training/hunt.py [--confirm] [PATTERN ...]

With --confirm, each finding's script is run in a process in which headcheck cannot be imported.
"""

import argparse
import fnmatch
import gc
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
from setups import (
    QUIZ,
    adapted,
    arguments,
    classifier,
    language_model,
    model,
    online,
    sentence_trainer,
    tokenizer,
    trl_trainer,
)

# A script confirms its finding by ending in its own assertion.
WITHOUT_HEADCHECK = """
import runpy, sys
sys.modules["headcheck"] = None
for path in sys.argv[1:]:
    try:
        runpy.run_path(path, run_name="__main__")
    except AssertionError as fault:
        print("confirmed", path, fault)
    else:
        sys.exit(f"not confirmed: {path}")
"""
HEADS = {"num_key_value_heads": 2}


def flattened(name, **config):
    return language_model(name, collator=transformers.DataCollatorWithFlattening(), config=config)


def tagger(name):
    words = tokenizer()
    rows = [dict(words(q), labels=[ord(letter) % 2 for letter in q]) for q, *_ in QUIZ]
    collator = transformers.DataCollatorForTokenClassification(words)
    return transformers.Trainer(model(name), arguments(accumulation=3), collator, rows)


def masked(name, **options):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.3, **options)
    return language_model(name, collator=collator, accumulation=3)


def translator(name, **config):
    words, translating = tokenizer(), model(name, decoder_start_token_id=1, **config)
    rows = [dict(words(q), labels=words(f"{good}</s>")["input_ids"]) for q, good, _ in QUIZ]
    collator = transformers.DataCollatorForSeq2Seq(words, translating)
    return transformers.Trainer(translating, arguments(accumulation=3), collator, rows)


def with_adapter(kind, **options):
    import peft

    trainer = language_model()
    wrapped = peft.get_peft_model(trainer.model, getattr(peft, kind)(task_type="CAUSAL_LM", **options))
    return transformers.Trainer(wrapped, trainer.args, trainer.data_collator, trainer.train_dataset)


def sentence(name, *more, **options):
    from sentence_transformers import losses

    return sentence_trainer(lambda encoder: getattr(losses, name)(encoder, *more), **options)


def sft_lora():
    import peft

    return trl_trainer(
        "SFT", "completion", parts={"peft_config": peft.LoraConfig(r=4)}, accumulation=4, bf16=True
    )


ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
SMALL_BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
RUNS = {
    "causal_llama": lambda: language_model(accumulation=4),
    "causal_gpt2": lambda: language_model("GPT2LMHeadModel", accumulation=4),
    "causal_mixtral": lambda: language_model(
        "MixtralForCausalLM",
        config=HEADS | {"num_local_experts": 4, "output_router_logits": True},
        accumulation=3,
    ),
    "causal_bart": lambda: language_model(
        "BartForCausalLM", config=SMALL_BART | {"decoder_attention_heads": 4}, accumulation=3
    ),
    "causal_smoothed": lambda: language_model(label_smoothing_factor=0.1, accumulation=3),
    "causal_left_padded": lambda: language_model(words=tokenizer(padding_side="left")),
    "classifier_bert": lambda: classifier(accumulation=4),
    "classifier_roberta": lambda: classifier("RobertaForSequenceClassification", accumulation=4),
    "classifier_llama": lambda: classifier("LlamaForSequenceClassification", accumulation=4),
    "classifier_modernbert": lambda: classifier(
        "ModernBertForSequenceClassification", {"cls_token_id": 1, "sep_token_id": 2}, accumulation=4
    ),
    "tagger_bert": lambda: tagger("BertForTokenClassification"),
    "masked_bert": lambda: masked("BertForMaskedLM"),
    "masked_seeded_collator": lambda: masked("BertForMaskedLM", seed=3),
    "seq2seq_t5": lambda: translator("T5ForConditionalGeneration", d_kv=8, d_ff=48, num_decoder_layers=2),
    "seq2seq_bart": lambda: translator(
        "BartForConditionalGeneration", **SMALL_BART, decoder_attention_heads=4
    ),
    "flat_gpt2": lambda: flattened("GPT2LMHeadModel"),
    "flat_opt": lambda: flattened("OPTForCausalLM", ffn_dim=48, word_embed_proj_dim=32),
    "flat_bloom": lambda: flattened("BloomForCausalLM"),
    "flat_falcon": lambda: flattened("FalconForCausalLM"),
    "flat_qwen3": lambda: flattened("Qwen3ForCausalLM", **HEADS, head_dim=8),
    "sft_lora": sft_lora,
    "sft_padding_free": lambda: trl_trainer(
        "SFT", "completion", padding_free=True, max_length=None, accumulation=4
    ),
    "sft_wrapped": lambda: trl_trainer(
        "SFT", "text", packing=True, packing_strategy="wrapped", max_length=64
    ),
    "sft_truncated": lambda: trl_trainer("SFT", "completion", max_length=24),
    "sft_packed_opt": lambda: trl_trainer(
        "SFT",
        "text",
        parts={"model": model("OPTForCausalLM", ffn_dim=48, word_embed_proj_dim=32)},
        packing=True,
        max_length=96,
    ),
    "dpo_precomputed": lambda: trl_trainer("DPO", "pairs", precompute_ref_log_probs=True, accumulation=4),
    "kto": lambda: trl_trainer("KTO", "verdicts", accumulation=3),
    "cpo_chat": lambda: trl_trainer("CPO", "chat pairs", accumulation=3),
    "orpo": lambda: trl_trainer("ORPO", "pairs", accumulation=3),
    "gkd": lambda: trl_trainer(
        "GKD", "chat", parts={"teacher_model": model(initializer_range=0.1)}, accumulation=3, max_new_tokens=8
    ),
    "grpo": lambda: online(accumulation=3),
    "rloo": lambda: online("RLOO", accumulation=3),
    "peft_dora": lambda: adapted(use_dora=True),
    "peft_pissa": lambda: adapted(init_lora_weights="pissa"),
    "peft_tied_embedding": lambda: adapted(
        config={"tie_word_embeddings": True}, target_modules=["embed_tokens", "q_proj"]
    ),
    "peft_trainable_tokens": lambda: adapted(
        config={"tie_word_embeddings": True}, trainable_token_indices=[5, 6]
    ),
    "peft_ia3": lambda: with_adapter("IA3Config"),
    "peft_loha": lambda: with_adapter("LoHaConfig", r=4, alpha=8, **ATTENTION),
    "peft_vera": lambda: with_adapter("VeraConfig", r=4, **ATTENTION),
    "peft_prompt": lambda: with_adapter("PromptTuningConfig", num_virtual_tokens=3),
    "sentence_softmax": lambda: sentence("SoftmaxLoss", 32, 2),
    "sentence_ranking": lambda: sentence("MultipleNegativesRankingLoss", accumulation=3),
    "sentence_contrastive": lambda: sentence("ContrastiveLoss", accumulation=4),
}
globals().update(RUNS)  # so that each is hunt.py:NAME


def main():
    import headcheck

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--confirm", action="store_true")
    parser.add_argument("--only", action="append", default=[], metavar="CHECK")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scripts = []
        for name in RUNS:
            if any(fnmatch.fnmatch(name, pattern) for pattern in chosen.patterns):
                try:
                    report = headcheck.audit(f"{__file__}:{name}", only=chosen.only)
                except headcheck.api.HeadcheckError as error:
                    print(f"{name}: {error}")
                    continue
                gc.freeze()
                print(f"{name}: {report['verdict']}", flush=True)
                for kind in ("findings", "warnings"):
                    print(
                        *(f"  {kind[:-1]} {e['fault']}: {e['message']}\n" for e in report[kind]),
                        sep="",
                        end="",
                    )
                print(
                    *(f"  not checked {sentence}\n" for sentence in report["unchecked"][:-1]), sep="", end=""
                )
                for entry in report["findings"]:
                    scripts.append(Path(folder, f"{name}-{entry['fault']}.py"))
                    scripts[-1].write_text(entry["script"])
        command = [sys.executable, "-c", WITHOUT_HEADCHECK, *scripts]
        return subprocess.run(command, check=False).returncode if chosen.confirm else 0


if __name__ == "__main__":
    sys.exit(main())

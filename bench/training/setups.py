"""Ordinary training set-ups on tiny random models. Each runs on the releases before and after a fix."""

import copy
import importlib
import inspect
import tempfile

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# A question, a good answer and a bad one, of many lengths.
QUIZ = [
    ("Opposite of up?", "Down.", "Sideways, on most days."),
    ("What melts snow?", "Sun, salt and warm rain.", "Wind."),
    ("Six times seven?", "Forty-two.", "Forty."),
    ("Where do herons stand all day?", "In shallow water, waiting for fish.", "On roofs."),
    ("Yes?", "Yes.", "Perhaps not."),
    ("Which metal is liquid in a warm room?", "Mercury.", "Tin, and also lead."),
    ("A group of crows?", "A murder.", "A pod."),
    ("How is cheese begun?", "Milk is curdled with rennet.", "It is mined."),
    ("Largest ocean?", "The Pacific.", "The one nearest to you."),
    ("Name three trees.", "Oak, ash and silver birch.", "Moss."),
    ("Sides of a hexagon?", "Six.", "Eight, or at times nine."),
    ("Why do bells ring?", "They are struck.", "Habit."),
]
CHAT = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }}</s>{% endgeneration %}{% else %}{{ turn.content }}</s>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SIZE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SCRATCH = tempfile.TemporaryDirectory()


def tokenizer(pad="<pad>", adds_start=False, template=CHAT, **options):
    """One token for each byte."""
    tokens = ["<pad>", "<s>", "</s>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if adds_start:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": pad, "mask_token": "<mask>"}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=names, chat_template=template, **special, **options
    )


def model(name="LlamaForCausalLM", **options):
    """A seeded model of a stock class."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    tokens = {"vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind(kind.config_class(**tokens | SIZE | options))


def stored(name):
    """A folder with a model and its tokenizer, which stands for a checkpoint on the hub."""
    folder = tempfile.mkdtemp(dir=SCRATCH.name)
    with torch.random.fork_rng():
        model(name).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def arguments(kind=None, batch=2, accumulation=1, **options):
    usual = {"report_to": [], "use_cpu": True, "bf16": False, "learning_rate": 1e-3}
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    return (kind or transformers.TrainingArguments)(output_dir=SCRATCH.name, **usual | sizes | options)


def dataset(form):
    """The quiz in one of TRL's formats."""
    from datasets import Dataset

    def user(text):
        return [{"role": "user", "content": text}]

    def assistant(text):
        return [{"role": "assistant", "content": text}]

    rows = {
        "text": lambda q, good, bad: [{"text": f"{q} {good}"}],
        "closed text": lambda q, good, bad: [{"text": f"{q} {good}</s>"}],
        "chat": lambda q, good, bad: [{"messages": user(q) + assistant(good)}],
        "completion": lambda q, good, bad: [{"prompt": q, "completion": f" {good}"}],
        "pairs": lambda q, good, bad: [{"prompt": q, "chosen": f" {good}", "rejected": f" {bad}"}],
        "chat pairs": lambda q, good, bad: [
            {"prompt": user(q), "chosen": assistant(good), "rejected": assistant(bad)}
        ],
        "verdicts": lambda q, good, bad: [
            {"prompt": q, "completion": f" {answer}", "label": answer == good} for answer in (good, bad)
        ],
        "prompts": lambda q, good, bad: [{"prompt": q}],
    }[form]
    return Dataset.from_list([row for entry in QUIZ for row in rows(*entry)])


def language_model(name="LlamaForCausalLM", words=None, collator=None, config=None, **options):
    """Trainer on tokenized rows that end with the end-of-text token."""
    words = words or tokenizer()
    return transformers.Trainer(
        model=model(name, **config or {}),
        args=arguments(**options),
        train_dataset=[dict(words(f"{q} {good}</s>")) for q, good, _ in QUIZ],
        data_collator=collator or transformers.DataCollatorForLanguageModeling(words, mlm=False),
    )


def classifier(name="BertForSequenceClassification", config=None, **options):
    words = tokenizer()
    rows = [dict(words(f"{q} {answers[i % 2]}"), label=i % 2) for i, (q, *answers) in enumerate(QUIZ)]
    return transformers.Trainer(
        model=model(name, **config or {}),
        args=arguments(**options),
        train_dataset=rows,
        data_collator=transformers.DataCollatorWithPadding(words),
    )


def trl_trainer(method, form, words=None, parts=None, **options):
    """One of TRL's trainers, such as "DPO", wherever the release keeps it."""
    import trl

    home = (
        trl
        if f"{method}Trainer" in dir(trl)
        else importlib.import_module(f"trl.experimental.{method.lower()}")
    )
    kind, parts = getattr(home, f"{method}Trainer"), dict(parts or {})
    parts["model"] = parts.get("model") or model()
    if "ref_model" in inspect.signature(kind).parameters and "peft_config" not in parts:
        parts["ref_model"] = copy.deepcopy(parts["model"])
    settings = arguments(getattr(home, f"{method}Config"), **options)
    return kind(args=settings, train_dataset=dataset(form), processing_class=words or tokenizer(), **parts)


def longer_is_better(completions, **others):
    return [float(len(completion)) for completion in completions]


def online(method="GRPO", **options):
    parts = {"model": stored("LlamaForCausalLM"), "reward_funcs": longer_is_better}
    torch.manual_seed(0)
    sizes = {"num_generations": 2, "max_completion_length": 8}
    return trl_trainer(method, "prompts", tokenizer(padding_side="left"), parts, **sizes | options)


def adapted(name="LlamaForCausalLM", config=None, **options):
    """A LoRA model under Trainer."""
    import peft

    trainer = (classifier if "Classification" in name else language_model)(name, config=config)
    lora = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options)
    parts = {"train_dataset": trainer.train_dataset, "data_collator": trainer.data_collator}
    return transformers.Trainer(model=peft.get_peft_model(trainer.model, lora), args=trainer.args, **parts)


def sentence_trainer(loss, **options):
    """A sentence-transformers trainer on labelled pairs. `loss` makes the loss from the model."""
    import sentence_transformers as st
    from datasets import Dataset

    encoder = st.SentenceTransformer(stored("BertModel"), device="cpu")
    rows = [{"a": q, "b": answers[i % 2], "label": i % 2} for i, (q, *answers) in enumerate(QUIZ)]
    torch.manual_seed(0)
    settings = arguments(st.SentenceTransformerTrainingArguments, **options)
    return st.SentenceTransformerTrainer(encoder, settings, Dataset.from_list(rows), loss=loss(encoder))


# The set-ups that faults.toml names.


def llama_accumulating():
    return language_model(accumulation=3)


def gpt2_accumulating():
    return language_model("GPT2LMHeadModel", accumulation=3)


def distilbert_short_window():
    return classifier("DistilBertForSequenceClassification", {"hidden_dim": 48}, accumulation=4)


def bert_accumulating():
    return classifier(accumulation=4)


def llama_short_window():
    return language_model(config={"attention_dropout": 0.1}, accumulation=4, num_train_epochs=2)


def llama_flattened():
    return language_model(collator=transformers.DataCollatorWithFlattening(), config={"use_cache": False})


def llama_flattened_with_mask():
    def collate(rows):
        batch = transformers.DataCollatorWithFlattening()(rows)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    return language_model(collator=collate)


def llama_flattened_with_cache():
    return language_model(collator=transformers.DataCollatorWithFlattening(), use_cache=True)


def llama_padded_with_end():
    return language_model(words=tokenizer(pad="</s>"))


def sft_padded_with_end():
    return trl_trainer("SFT", "closed text", tokenizer(pad="</s>"))


def sft_text():
    return trl_trainer("SFT", "text")


def sft_chat_with_start():
    return trl_trainer("SFT", "chat", tokenizer(adds_start=True))


def sft_packed_chat():
    return trl_trainer("SFT", "chat", packing=True, max_length=150, assistant_only_loss=True)


def dpo_accumulating():
    return trl_trainer("DPO", "pairs", accumulation=3)


def dpo_chat():
    return trl_trainer("DPO", "chat pairs")


def dpo_keeping_end():
    return trl_trainer("DPO", "pairs", max_length=40, max_prompt_length=38, truncation_mode="keep_end")


def cpo_accumulating():
    return trl_trainer("CPO", "pairs", accumulation=3)


def kto_accumulating():
    return trl_trainer("KTO", "verdicts", accumulation=3)


def grpo():
    return online()


def reward_from_folder():
    return trl_trainer("Reward", "chat pairs", parts={"model": stored("LlamaForCausalLM")}, seed=3)


def lora_all_linear():
    return adapted("LlamaForSequenceClassification", task_type="SEQ_CLS", target_modules="all-linear")


def lora_with_bias():
    return adapted(config={"attention_bias": True}, lora_bias=True)


def rank_stabilized_lora():
    return adapted(use_rslora=True)


def sentence_softmax():
    from sentence_transformers import losses

    return sentence_trainer(lambda encoder: losses.SoftmaxLoss(encoder, 32, 2))

"""An ordinary fine-tuning run, on a BERT so small that it needs no download."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed


def make() -> Trainer:
    set_seed(0)
    config = BertConfig(
        vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    rows = [{"input_ids": torch.randint(1, 100, (12,)), "labels": number % 2} for number in range(32)]
    arguments = TrainingArguments(
        output_dir="runs", per_device_train_batch_size=2, gradient_accumulation_steps=4, report_to=[]
    )
    return Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows)


if __name__ == "__main__":
    make().train()

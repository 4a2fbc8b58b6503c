"""Profile the transformers Trainer on a small GPT-2 with random data. The results go to its W&B run."""

from __future__ import annotations

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from stepsight.huggingface import StepsightCallback

on_gpu = torch.cuda.is_available()
width, length = (768, 512) if on_gpu else (64, 32)
config = GPT2Config(
    vocab_size=1024, n_positions=length, n_embd=width, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
)
texts = torch.randint(config.vocab_size, (512, length))

arguments = TrainingArguments(
    output_dir="trainer-output",
    max_steps=30,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    bf16=on_gpu,
    logging_steps=10,
    save_strategy="no",
    report_to="wandb",
)
Trainer(
    GPT2LMHeadModel(config),
    arguments,
    train_dataset=[{"input_ids": text, "labels": text} for text in texts],
    callbacks=[StepsightCallback(skip=20, count=5)],
).train()

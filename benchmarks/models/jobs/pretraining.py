"""A small Qwen3 under the transformers Trainer, whose defaults are SDPA and a fused AdamW."""

from __future__ import annotations

import tempfile
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.models.choices import Choices
from benchmarks.models.run import DEVICE, Run, compile_backend
from stepsight.huggingface import StepsightCallback


class Timer(TrainerCallback):
    def __init__(self, run: Run) -> None:
        self.run = run

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.run.end_step()


def train(choices: Choices, run: Run) -> None:
    vocabulary, width, head, batch, length = map(choices.size, (32000, 1024, 128, 8, 1024))
    config = Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=head,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(DEVICE):
        model = Qwen3ForCausalLM(config)
    texts = torch.randint(vocabulary, (batch * run.steps, length))
    callbacks: list[TrainerCallback] = [Timer(run)]
    if run.out_dir is not None:
        callbacks.append(StepsightCallback(**run.stepsight_options))
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(
            output_dir=output_dir,
            max_steps=run.steps,
            per_device_train_batch_size=batch,
            use_cpu=DEVICE == "cpu",
            bf16=choices.bf16,
            torch_compile_backend=compile_backend(choices) if choices.compiled else None,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = [{"input_ids": text, "labels": text} for text in texts]
        Trainer(model, arguments, train_dataset=dataset, callbacks=callbacks).train()

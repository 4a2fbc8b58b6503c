"""A handler that generates text with a small Llama, one request at a time."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import stepsight
from benchmarks.models.choices import Choices
from benchmarks.models.run import DEVICE, Run

NEW_TOKENS = 16


@cache  # The compiled decoding step belongs to one model.
def load(choices: Choices) -> LlamaForCausalLM:
    vocabulary, width = map(choices.size, (32000, 2048))
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=4,
        eos_token_id=None,
    )
    with torch.device(DEVICE):
        return LlamaForCausalLM(config).to(torch.bfloat16).eval()


def serve(choices: Choices, run: Run) -> None:
    model = load(choices)
    # With a static cache on a GPU, `generate` compiles its decoding step and replays it as a CUDA graph.
    cache_kind = "static" if choices.cuda_graphs else None

    def complete(prompt: Tensor) -> list[int]:
        prompt = prompt.to(DEVICE)
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            cache_implementation=cache_kind,
        )
        return tokens[0].tolist()

    handler = complete if run.out_dir is None else stepsight.profiled(complete, **run.stepsight_options)
    for prompt in torch.randint(model.config.vocab_size, (run.steps, 1, 32)):
        handler(prompt)
        run.end_step()
    if run.out_dir is not None:
        handler.close()

"""TRL's GRPO on a tiny random model, with a reward that takes a while. It knows nothing of stepsight."""

import time

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

words = ["<pad>", "<end>", *"abcdefghijklmnopqrstuvwxyz"]
letters = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
letters.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>", eos_token="<end>")
sizes = {"vocab_size": len(words), "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 1}


def reward(completions, **kwargs):
    time.sleep(0.05)
    return [float(text.count("a")) for text in completions]


arguments = GRPOConfig(
    "trainer",
    max_steps=6,
    per_device_train_batch_size=4,
    num_generations=2,
    max_completion_length=8,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    save_strategy="no",
    report_to=[],
)
GRPOTrainer(
    GPT2LMHeadModel(GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1)),
    reward_funcs=reward,
    args=arguments,
    train_dataset=Dataset.from_dict({"prompt": ["a b c"] * 32}),
    processing_class=tokenizer,
).train()

"""A transformers script that knows nothing of stepsight. It prints digests of what it has trained and saved."""

import hashlib
import json
import pickle
import random
from pathlib import Path

import numpy
import torch
from tiny_transformers import trainer


def digest(data):
    return hashlib.sha256(data).hexdigest()


options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 8, "logging_steps": 2}
training = trainer(report_to="wandb", **options)
training.train()

state = json.loads(Path("trainer/checkpoint-8/trainer_state.json").read_text())
arguments = torch.load("trainer/checkpoint-8/training_args.bin", weights_only=False).to_dict()
arguments.pop("logging_dir", None)  # It holds the time of day.
results = {
    "weights": digest(b"".join(each.detach().numpy().tobytes() for each in training.model.parameters())),
    "rng": digest(pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()))),
    "state": state,
    "arguments": arguments,
    "callbacks": training.callback_handler.callback_list,
    "attributes": sorted(vars(training)),
}
Path("results.json").write_text(json.dumps(results))

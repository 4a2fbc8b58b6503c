"""Advice on recomputing fewer activations."""

from __future__ import annotations

import math

from stepsight.analysis.advice.snippet import Snippet, reference_to, with_code
from stepsight.analysis.job import Job

ARGUMENT_OFF = Snippet("args = TrainingArguments(..., $option=False)")
MODEL_OFF = Snippet("$model.gradient_checkpointing_disable()")
SOME_LAYERS = Snippet("""
    # After checkpointing is enabled:
    kind = transformers.modeling_layers.GradientCheckpointingLayer
    layers = [layer for layer in model.modules() if isinstance(layer, kind)]
    for layer in layers[math.ceil(len(layers) * $still) :]:
        layer.gradient_checkpointing = False
""")
SOME_LAYERS_IN_TRAINER = Snippet("""
    class KeepActivations(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            kind = transformers.modeling_layers.GradientCheckpointingLayer
            layers = [layer for layer in model.modules() if isinstance(layer, kind)]
            for layer in layers[math.ceil(len(layers) * $still) :]:
                layer.gradient_checkpointing = False

    trainer.add_callback(KeepActivations())
""")
ALL_BLOCKS = Snippet("x = block(x)  # In place of checkpoint(block, x).")
SOME_BLOCKS = Snippet("""
    for index, block in enumerate(self.blocks):
        if index < $still * len(self.blocks):
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        else:
            x = block(x)
""")

_CAUTION = " Results stay the same. Memory use rises, so try your largest batch."


def checkpoint_less(job: Job, *, share: float) -> str:
    """`share` is the part of the checkpointed layers, up to 1, whose activations there is room to keep."""
    model = job.transformers_model if job.transformers_model and job.transformers_model.is_checkpointed else None
    if share >= 1:
        prose = f"Turn activation checkpointing off.{_CAUTION}"
        if job.checkpointing_option:
            return with_code(prose, ARGUMENT_OFF, option=job.checkpointing_option)
        if model:
            return with_code(prose, MODEL_OFF, model=reference_to(model.path))
        return with_code(f"{prose} In place of a `checkpoint_wrapper`, use the bare layer.", ALL_BLOCKS)
    still_pct = 100 - math.floor(100 * share)
    prose = f"Checkpoint only the first {still_pct}% of the layers, and keep the others' activations.{_CAUTION}"
    if model is None or job.has_transformers_before("4.53"):  # Older models checkpoint all their layers or none.
        snippet = SOME_BLOCKS
    elif job.checkpointing_option:  # The Trainer enables it as training begins.
        snippet = SOME_LAYERS_IN_TRAINER
    else:
        snippet = SOME_LAYERS
    return with_code(prose, snippet, still=still_pct / 100)

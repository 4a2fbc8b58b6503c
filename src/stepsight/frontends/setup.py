"""What advice needs to know of a Trainer's arguments. A failure to read them costs only these facts."""

from __future__ import annotations

from typing import Any

from stepsight.system.classes import is_a
from stepsight.system.messages import attempt_quietly


def lightning_setup(trainer: Any, stage: str) -> dict[str, object]:
    facts: dict[str, object] = {"framework": "lightning", "trains": stage == "fit"}
    with attempt_quietly("read the Trainer's arguments"):
        facts["precision"] = trainer.precision
        facts["accumulates"] = trainer.accumulate_grad_batches > 1
        facts["clipping"] = _lightning_clipping(trainer)
    return facts


def transformers_setup(trainer: Any) -> dict[str, object]:
    facts: dict[str, object] = {"framework": "transformers", "trains": True}
    with attempt_quietly("read the Trainer's arguments"):
        args = trainer.args
        facts["precision"] = "bf16-mixed" if args.bf16 else "16-mixed" if args.fp16 else "32-true"
        facts["accumulates"] = args.gradient_accumulation_steps > 1
        facts["filters_nan_losses"] = args.logging_nan_inf_filter
        options = ("activation_checkpointing", "gradient_checkpointing")  # The newer name, and the older.
        facts["checkpointing_option"] = next((name for name in options if getattr(args, name, False)), None)
        facts["trainer_made_optimizer"] = _is_from_arguments(trainer)
    return facts


def _lightning_clipping(trainer: Any) -> str | None:
    """FSDP and DeepSpeed have precision plugins of their own, which clip whatever the optimizer."""
    if is_a(trainer.strategy, "FSDPStrategy") or is_a(trainer.strategy, "DeepSpeedStrategy"):
        return None
    module = trainer.lightning_module
    has_own_hook = not module.configure_gradient_clipping.__qualname__.startswith("LightningModule.")
    if has_own_hook or not module.automatic_optimization:
        return "own"
    if not trainer.gradient_clip_val:
        return None
    return "value" if trainer.gradient_clip_algorithm == "value" else "norm"


def _is_from_arguments(trainer: Any) -> bool:
    """The Trainer doesn't keep who made its optimizer. It is taken for the Trainer's if it is as `optim` says."""
    kind = {"adamw_torch": "AdamW", "adamw_torch_fused": "AdamW", "sgd": "SGD"}.get(trainer.args.optim)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it.
    if trainer.optimizer_cls_and_kwargs is not None or type(optimizer).__name__ != kind:
        return False
    asks_for_fused: bool = trainer.args.optim == "adamw_torch_fused"
    return bool(optimizer.defaults.get("fused")) == asks_for_fused

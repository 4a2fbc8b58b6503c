"""What advice needs to know of the job's model and optimizer. It is only read, and holds no value but names."""

from __future__ import annotations

import sys
from typing import Any
from urllib.parse import quote

from stepsight.capture.model.names import unwrapped
from stepsight.system.classes import is_a


def model_facts(models: list[Any]) -> dict[str, object]:
    named = [each for model in models for each in unwrapped(model).named_modules()]
    rows = [module.num_embeddings for _, module in named if isinstance(module, sys.modules["torch"].nn.Embedding)]
    facts: dict[str, object] = {"vocabulary": max(rows, default=None)}
    for path, module in named:
        if is_a(module, "PreTrainedModel"):
            return facts | _transformers_facts(module) | {"transformers_path": quote(path) or None}
    return facts


def optimizer_facts(models: list[Any], optimizers: list[Any]) -> dict[str, object]:
    """Of the optimizer that updates the most of the models' weights. A wrapper has no groups of its own."""
    weights = {id(parameter) for model in models for parameter in model.parameters()}

    def updated(optimizer: Any) -> int:
        return sum(each.numel() for each in _parameters(optimizer) if id(each) in weights)

    optimizer = max(filter(updated, optimizers), key=updated, default=None)
    if optimizer is None:
        return {}
    groups = optimizer.param_groups
    sparse = any(vars(module).get("sparse") is True for model in models for module in model.modules())
    floats = all(each.is_floating_point() for each in _parameters(optimizer) if each.requires_grad)
    return {
        "optimizer": quote(type(optimizer).__name__),
        "optimizer_is_torchs": type(optimizer).__module__.startswith("torch.optim."),
        "optimizer_is_fused": all(group.get("fused") for group in groups),
        "optimizer_can_fuse": floats and not sparse and not any(group.get("differentiable") for group in groups),
    }


def _parameters(optimizer: Any) -> list[Any]:
    if is_a(optimizer, "LightningOptimizer"):  # It takes on the class and the attributes of what it wraps.
        return []
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]


def _transformers_facts(model: Any) -> dict[str, object]:
    """What transformers doesn't document has a default here, which gets the advice for any PyTorch model."""
    return {
        "transformers_class": quote(type(model).__name__),
        "transformers_version": getattr(sys.modules.get("transformers"), "__version__", None),
        "attention": quote(getattr(model.config, "_attn_implementation", None) or "") or None,
        "has_sdpa": bool(getattr(model, "_supports_sdpa", False)),
        "has_static_cache": bool(getattr(model, "_can_compile_fullgraph", False)),
        "checkpointed": any(vars(module).get("gradient_checkpointing") for module in model.modules()),
    }

"""How much of a device's memory is parameters, gradients and optimizer state."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from stepsight.system.classes import with_subclasses


def find_optimizers() -> list[Any]:
    """All that the process has. A hook on their steps would be traced into a compiled step, so the heap is searched."""
    base = sys.modules["torch"].optim.Optimizer
    return [each for each in gc.get_referrers(*with_subclasses(base)) if issubclass(type(each), base)]


def parameter_bytes(models: list[Any], optimizers: list[Any], device: Any) -> int:
    return _stored_bytes(_parameters(models, optimizers), device)


def gradient_bytes(models: list[Any], optimizers: list[Any], device: Any, *, trains: bool) -> int:
    """Where a loop that trains has freed its gradients, they are as large as the parameters that it optimizes."""
    held = _stored_bytes((each.grad for each in _parameters(models, optimizers) if each.is_leaf), device)
    if held or not trains:
        return held
    trained = (each for each in _parameters([], optimizers) if each.requires_grad)
    return sum(tensor.nbytes for tensor in _local_tensors(trained, device))


def optimizer_bytes(optimizers: list[Any], device: Any) -> int:
    return _stored_bytes((vars(optimizer).get("state") for optimizer in optimizers), device)


def _parameters(models: list[Any], optimizers: list[Any]) -> Iterable[Any]:
    """A wrapper of an optimizer, such as Lightning's, adds none."""
    found = [parameter for model in models for parameter in model.parameters()]
    for optimizer in optimizers:
        found += [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]
    return {id(parameter): parameter for parameter in found}.values()


def _stored_bytes(things: Iterable[Any], device: Any) -> int:
    """Tensors that share a storage count once."""
    storages = (tensor.untyped_storage() for tensor in _local_tensors(things, device))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _local_tensors(things: Iterable[Any], device: Any) -> Iterator[Any]:
    """The dense tensors on the device, among these and inside them. Of a DTensor, that is this rank's shard."""
    torch = sys.modules["torch"]
    for thing in things:
        if isinstance(thing, dict):
            yield from _local_tensors(thing.values(), device)
        elif isinstance(thing, list | tuple):
            yield from _local_tensors(thing, device)
        elif isinstance(thing, torch.Tensor):
            if hasattr(thing, "__tensor_flatten__"):
                yield from _local_tensors((getattr(thing, name) for name in thing.__tensor_flatten__()[0]), device)
            elif thing.device == device and thing.layout == torch.strided and not torch.nn.parameter.is_lazy(thing):
                yield thing

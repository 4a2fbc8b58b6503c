"""How the job's `DataLoader` is set up. It is only looked at: never iterated, changed or kept alive."""

from __future__ import annotations

import gc
import os
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from stepsight.capture import device
from stepsight.system.classes import is_a, with_subclasses
from stepsight.system.cores import cores_per_rank

_MODULE = "torch.utils.data.dataloader"


class Loaders:
    """Knows the loader that a front end has seen. Where none has, it looks for one that is being iterated."""

    def __init__(self) -> None:
        self._given: weakref.ref[Any] | None = None

    def use(self, batches: object) -> None:
        """`batches` is whatever the steps are fetched from."""
        module = sys.modules.get(_MODULE)
        is_loader = module is not None and isinstance(batches, module.DataLoader)  # accelerate's wrappers pass as one.
        self._given = weakref.ref(batches) if is_loader else None

    def facts(self) -> dict[str, object]:
        """For the `markers.JOB` mark. Of several loaders, it has the facts that they agree on."""
        given = None if self._given is None else self._given()
        first, *others = [_facts_of(each) for each in (_being_iterated() if given is None else [given])] or [{}]
        agreed = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
        return agreed | {"cores": cores_per_rank(_ranks_on_machine())}


def _being_iterated() -> list[Any]:
    """An iterator doesn't refer to its loader, but the two share a sampler."""
    if (module := sys.modules.get(_MODULE)) is None:
        return []
    iterator_kinds = [kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, Iterator)]
    loader_kinds = with_subclasses(module.DataLoader)
    found = gc.get_referrers(*iterator_kinds, *loader_kinds)  # An object refers to its class.
    in_use = {id(part) for each in found if type(each) in iterator_kinds for part in vars(each).values()}
    loaders = [each for each in found if type(each) in loader_kinds]
    samplers = [[vars(each).get(name) for name in ("sampler", "batch_sampler")] for each in loaders]
    return [
        loader
        for loader, own in zip(loaders, samplers, strict=True)
        if any(sampler is not None and id(sampler) in in_use for sampler in own)
    ]


def _facts_of(loader: Any) -> dict[str, object]:
    dataset = loader.dataset
    if is_a(dataset, "IterableDatasetShard"):  # accelerate's, which divides a dataset among ranks and not workers.
        dataset = dataset.dataset
    is_iterable = is_a(dataset, "IterableDataset")
    return {
        "num_workers": loader.num_workers,
        "pin_memory": bool(loader.pin_memory),
        "persistent_workers": bool(loader.persistent_workers),
        "prefetch_factor": loader.prefetch_factor,
        "iterable_dataset": is_iterable,
        "shards_itself": _asks_for_workers(dataset, loader.worker_init_fn) if is_iterable else None,
    }


def _asks_for_workers(dataset: object, worker_init_fn: object) -> bool:
    """To shard itself, a dataset has to ask which worker it is in, and how many there are."""
    own_classes = [kind for kind in type(dataset).__mro__ if not kind.__module__.startswith("torch.")]
    functions = [each for kind in own_classes for each in vars(kind).values()] + [worker_init_fn]
    return any(
        {"get_worker_info", "num_workers"} <= _names_in(each.__code__)
        for each in functions
        if type(each) is FunctionType
    )


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _ranks_on_machine() -> int:
    """torchrun says. Otherwise there is taken to be one for each GPU."""
    if (given := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        return max(int(given), 1)
    ranks = device.world_size()
    return min(ranks, device.cuda().device_count()) if device.in_use() else ranks

"""The objects that hold a loop's trackers for it: accelerate's `Accelerator`, and Lightning's `Fabric`."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any

from stepsight.system.classes import is_a, with_subclasses
from stepsight.system.messages import Warner
from stepsight.trackers.tensorboard.writer import is_closed

_OWNER_CLASSES = {
    "accelerate.accelerator": "Accelerator",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}
_HAVE_ACTIVE_RUNS = ("wandb", "mlflow")  # accelerate's names for them. Such a run is found without its owner.
_HAVE_FINDERS = (*_HAVE_ACTIVE_RUNS, "tensorboard")


def unpack(given: Iterable[Any]) -> list[Any]:
    """Replace each owner with what it holds now, and accelerate's wrappers with the runs and writers inside them."""
    unpacked = []
    for each in given:
        if is_a(each, "Accelerator") or is_a(each, "Fabric"):
            unpacked += unpack(_held_by(each))
        elif not is_a(each, "GeneralTracker"):
            unpacked.append(each)
        elif (name := getattr(each, "name", None)) not in _HAVE_FINDERS:
            unpacked += [each] if name else []  # On other ranks, `get_tracker` gives a blank one.
        elif (inner := getattr(each, "tracker", None)) is not None:  # It has none before `init_trackers`.
            unpacked.append(inner)
    return unpacked


class Owners:
    """The job's own owners. It keeps only their lists of trackers, since an owner keeps its models alive."""

    def __init__(self, warner: Warner) -> None:
        self._warner = warner
        self._lists: list[list[Any]] = []

    def search(self) -> None:
        """No library lists its owners, so this takes one search of the heap."""
        loaded = (getattr(sys.modules.get(module), name, None) for module, name in _OWNER_CLASSES.items())
        kinds = tuple(kind for base in loaded if base is not None for kind in with_subclasses(base))
        owners = [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kinds)] if kinds else []
        self._lists = [held for held in map(_held_by, owners) if not any(map(_has_ended, held))]

    def trackers(self) -> list[Any]:
        """What they hold now: `init_trackers` can come after the search."""
        in_use = [held for held in self._lists if held]
        if len(in_use) > 1:
            self._warner.warn("several Accelerator or Fabric objects have trackers. Give this loop's in `trackers`.")
            return []
        return [each for held in in_use for each in held if not _has_active_run(each)]


def _held_by(owner: Any) -> list[Any]:
    """The owner's own list. One whose constructor failed has none."""
    held: list[Any] = getattr(owner, "loggers" if is_a(owner, "Fabric") else "trackers", [])
    return held


def _has_active_run(tracker: Any) -> bool:
    return is_a(tracker, "GeneralTracker") and tracker.name in _HAVE_ACTIVE_RUNS


def _has_ended(tracker: Any) -> bool:
    """Whether it is a TensorBoard tracker after `end_training`, and so belongs to an earlier loop."""
    return is_closed(getattr(tracker, "writer", None))

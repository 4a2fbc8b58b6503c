"""The job's `DataLoader`, as its window recorded that."""

from __future__ import annotations

from dataclasses import dataclass

from stepsight import markers
from stepsight.analysis.job import Job


@dataclass(frozen=True)
class Loader:
    """A field is None where it is not known: with no `DataLoader`, or with several that differ in it."""

    workers: int | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    prefetch_factor: int | None = None
    is_iterable: bool | None = None
    shards_itself: bool | None = None  # Whether an `IterableDataset` was seen to ask for its share of the samples.
    cores: int | None = None  # That this rank may use.

    @property
    def most_workers(self) -> int | None:
        """One core is left for the job's own process."""
        return None if self.cores is None else max(self.cores - 1, 1)

    @property
    def may_repeat(self) -> bool:
        """Whether each of several workers might yield every sample."""
        return self.is_iterable is not False and not self.shards_itself


def loader_of(job: Job) -> Loader:
    def count(key: str) -> int | None:
        text = job.recorded.get(key, "")
        return markers.fact(job.recorded, key, int) if text.isdecimal() and len(text) < 10 else None

    return Loader(
        workers=count("num_workers"),
        pin_memory=markers.flag(job.recorded, "pin_memory"),
        persistent_workers=markers.flag(job.recorded, "persistent_workers"),
        prefetch_factor=count("prefetch_factor"),
        is_iterable=markers.flag(job.recorded, "iterable_dataset"),
        shards_itself=markers.flag(job.recorded, "shards_itself"),
        cores=count("cores"),
    )

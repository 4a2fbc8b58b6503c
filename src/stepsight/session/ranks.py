"""This process's place among a job's ranks, and its part in their windows."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from stepsight.capture import device
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.external import tool_attached
from stepsight.capture.files import remove_if_empty, writing_to
from stepsight.capture.model.recorder import ModelRecorder
from stepsight.config.launch import Launch
from stepsight.config.ranks import RankChoice
from stepsight.session.loop_window import LoopWindow
from stepsight.session.shared_folder import find_shared_folder
from stepsight.summary.rank_folders import rank_folder
from stepsight.system.messages import Warner


class Ranks(NamedTuple):
    """This process's rank, the job's size where that is known, and the ranks that were chosen to record."""

    rank: int
    world_size: int | None
    chosen: list[int]

    @property
    def is_first(self) -> bool:
        """Rank zero takes the triggers, and logs the results."""
        return self.rank == 0

    @property
    def records(self) -> bool:
        return self.rank in self.chosen

    @property
    def merges(self) -> bool:
        """Whether the ranks leave their windows side by side, for rank zero to merge."""
        return self.chosen != [0]

    @property
    def facts(self) -> dict[str, int | None]:
        """For the window's mark."""
        return {"rank": self.rank, "world_size": self.world_size} if self.rank or self.world_size != 1 else {}


def find_ranks(
    launch: Launch, choice: RankChoice | None, rank: int | None, world_size: int | None, warner: Warner
) -> Ranks:
    """The front end gives the rank and the job's size, where it knows them."""
    rank = device.global_rank() if rank is None else rank
    size = max(world_size or device.world_size(), rank + 1)
    if launch.ncu_socket or launch.launcher_reports:
        if choice and choice.among(size) != [0] and not rank:
            warner.warn("the option ranks is ignored: Nsight Compute measures rank zero alone.")
        choice = None
    existing = choice.among(size) if choice else []
    chosen = existing or [0]
    if choice and choice.exceeds(size) and not rank:
        instead = "Those are left out" if existing else "Rank zero is recorded instead"
        warner.warn(f"the option ranks names ranks that this job doesn't have: its last is {size - 1}. {instead}.")
    if not world_size:
        world_size = size if size == device.world_size() else None
    return Ranks(rank, world_size, chosen)


class NullBackend(Backend):
    """Records nothing, for a rank zero that was not chosen. It follows the window only to merge it."""

    marks = False

    def __init__(self, launch: Launch) -> None:
        self.makes_file = launch.nsys is not None or not tool_attached(launch)

    def start(self, folder: Path) -> None:
        pass

    def stop(self) -> None:
        pass


class RankWindow(LoopWindow):
    """One rank's part of a window that several record. It has no shared folder under the user's own profiler."""

    def __init__(
        self,
        backend: Backend,
        steps: range,
        out_dir: Path,
        facts: Mapping[str, object],
        model: ModelRecorder,
        ranks: Ranks,
        *,
        scheduled_start: int,
    ) -> None:
        self._ranks, self._scheduled_start = ranks, scheduled_start
        super().__init__(backend, steps, out_dir, facts, model)

    def _stop(self) -> Recorded | None:
        try:
            return super()._stop()
        finally:
            if self.shared_folder is not None and not self.has_steps:
                remove_if_empty(self.shared_folder)

    def _new_folder(self, out_dir: Path, stage: object) -> Path:
        rank, world_size, _ = self._ranks
        self.shared_folder = find_shared_folder(
            out_dir, rank, world_size or 0, stage, f"step{self._scheduled_start:06}"
        )
        folder = rank_folder(self.shared_folder, rank)
        with writing_to(out_dir):
            folder.mkdir(parents=True)
        return folder

"""This process's place among a job's ranks, and its part in their windows."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from stepsight.capture import device
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.external import tool_attached
from stepsight.capture.files import remove_if_empty, writing_to
from stepsight.config.launch import Launch
from stepsight.config.ranks import RankChoice
from stepsight.session.meeting import meet
from stepsight.session.window import Recording
from stepsight.summary.rank_folders import rank_folder
from stepsight.system.messages import Warner


class Team(NamedTuple):
    rank: int
    world_size: int | None
    chosen: list[int]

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


def join_team(
    launch: Launch, choice: RankChoice | None, rank: int | None, world_size: int | None, warner: Warner
) -> Team:
    """The front end gives the rank and the job's size, where it knows them."""
    rank = device.global_rank() if rank is None else rank
    size = max(world_size or device.world_size(), rank + 1)
    if launch.ncu_socket or launch.launcher_reports:
        if choice and choice.among(size) != [0] and not rank:
            warner.warn("ranks is ignored: Nsight Compute measures rank zero alone.")
        choice = None
    chosen = (choice and choice.among(size)) or [0]
    if choice and choice.exceeds(size) and not rank:
        instead = "Those are left out" if choice.among(size) else "Rank zero is recorded instead"
        warner.warn(f"ranks names some that this job doesn't have: its last is {size - 1}. {instead}.")
    if rank not in chosen:
        launch.replies.expect_no_window()
    return Team(rank, world_size or (size if size == device.world_size() else None), chosen)


class Onlooker(Backend):
    """For a rank zero that was not chosen. It follows the window only to merge it."""

    marks = False

    def __init__(self, launch: Launch) -> None:
        self.makes_file = launch.nsys is not None or not tool_attached(launch)

    def start(self, folder: Path) -> None:
        pass

    def stop(self) -> None:
        pass


class TeamWindow(Recording):
    """One rank's part of a window that several record."""

    shared: Path | None = None  # The folder of them all. None where the user's own profiler writes the files.

    def __init__(self, team: Team, start: int, backend: Backend, steps: range, out_dir: Path, **facts: object) -> None:
        """`start` is the step at which the schedule starts the window."""
        self._team, self._start = team, start
        super().__init__(backend, steps, out_dir, **facts)

    def stop(self) -> Recorded | None:
        try:
            return super().stop()
        finally:
            if self.shared is not None and not self.has_steps:
                remove_if_empty(self.shared)

    def _new_folder(self, out_dir: Path, stage: object) -> Path:
        self.shared = meet(out_dir, self._team.rank, self._team.world_size or 0, stage, f"step{self._start:06}")
        with writing_to(out_dir):
            (folder := rank_folder(self.shared, self._team.rank)).mkdir(parents=True)
        return folder

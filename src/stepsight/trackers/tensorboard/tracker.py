"""TensorBoard: scalars, the report as text, and its page beside the event files."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.system.messages import Warner
from stepsight.trackers.background import Background
from stepsight.trackers.scalars import axis_step, chart_scalars, scalars
from stepsight.trackers.store import Store, later_command
from stepsight.trackers.tables import page
from stepsight.trackers.tensorboard.event_file import open_event_file
from stepsight.trackers.tensorboard.text import texts


def folder_of(writer: Any) -> str:
    """torch and tensorboardX differ in its name. It can be a bucket's address."""
    folder = str(getattr(writer, "log_dir", None) or writer.logdir)
    return folder if "://" in folder else os.path.abspath(folder)


class TensorBoardTracker(Store):
    """It uses the job's writer where there is one, since TensorBoard may follow only a run's last file."""

    def __init__(self, folder: str, writer: Any, prefix: str, warner: Warner) -> None:
        super().__init__(prefix, warner, Background())
        self.folder, self.writer = folder, writer
        self.on_first_file: Callable[[], None] = lambda: None
        self._is_local = "://" not in folder
        self._own_file: Any = None
        self._gains: set[str] = set()

    def __str__(self) -> str:
        return "TensorBoard"

    def send(self, summary: Summary, files: list[Path]) -> None:
        writer, step = self._open(), axis_step(summary) or 0
        figures = scalars(summary, self.prefix) | chart_scalars(summary, self.prefix)
        self._gains |= {key for key in figures if key.startswith(f"{self.prefix}/gains/")}
        for key, value in (dict.fromkeys(self._gains, 0.0) | figures).items():  # A finding that is gone falls to 0.
            writer.add_scalar(key, value, step)
        copy = Path(self.folder, f"{self.prefix.replace('/', '-')}-report.html") if self._is_local else None
        where = (
            f"The latest window's page, with its timeline, is {copy}" if copy else f"The page is in {files[0].parent}"
        )
        for name, text in texts(summary, where).items():
            writer.add_text(f"{self.prefix}/{name}", text, step)
        writer.flush()
        if copy:
            copy.write_text(page(summary, files), "utf-8")

    def send_live(self, readings: list[Reading]) -> None:
        writer = self._open()
        for reading in readings:
            for key, value in reading.scalars(self.prefix).items():
                writer.add_scalar(key, value, reading.global_step, reading.ended_at)
        writer.flush()

    def later(self, folder: Path) -> str:
        return later_command(folder, "--tensorboard", self.folder if self._is_local else "DIR", self.prefix)

    def address(self) -> dict[str, Any] | None:
        return {"folder": self.folder} if self._is_local else None

    def _open(self) -> Any:
        """A closed writer would open itself again, and with `purge_step` hide what the user has logged."""
        is_open = self.writer is not None and getattr(self.writer, "all_writers", ()) is not None
        if is_open or not self._is_local:
            return self.writer
        if self._own_file is None:
            self._own_file = open_event_file(Path(self.folder))
            self.on_first_file()
        return self._own_file

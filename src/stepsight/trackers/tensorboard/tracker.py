"""TensorBoard: scalars, the report as text, and its page beside the event files."""

from __future__ import annotations

import os
import shlex
import time
from pathlib import Path
from typing import Any

from stepsight.errors import SettingsError, StepsightError
from stepsight.live.alerts.alert import Alert
from stepsight.live.reading import Reading
from stepsight.summary import Summary
from stepsight.summary.run import Run
from stepsight.system.classes import is_a
from stepsight.system.messages import say
from stepsight.trackers.base import Address, BaseTracker, Context, Finder, Send
from stepsight.trackers.run import run_scalars, run_tables
from stepsight.trackers.scalars import axis_step, chart_scalars, scalars
from stepsight.trackers.tables import page
from stepsight.trackers.tensorboard.event_file import EventFile
from stepsight.trackers.tensorboard.text import alert_text, markdown_table, texts
from stepsight.trackers.tensorboard.writer import FolderWriter


class TensorBoardFinder(Finder["TensorBoardTracker"]):
    """Finds the folder of a `SummaryWriter`, of Lightning's logger, or of transformers' callback."""

    def __init__(self, tracker_class: type[TensorBoardTracker], context: Context) -> None:
        super().__init__(tracker_class, context)
        self._callback_writers: dict[int, Any] = {}
        self.window_opens()

    def recognizes(self, target: Any) -> bool:
        is_writer = hasattr(target, "add_scalar") and not (hasattr(target, "log") or hasattr(target, "log_metrics"))
        return is_writer or is_a(target, "TensorBoardLogger") or is_a(target, "TensorBoardCallback")

    def for_object(self, target: Any) -> list[TensorBoardTracker]:
        writer = target
        if is_a(target, "TensorBoardLogger"):
            writer = target.experiment
        elif is_a(target, "TensorBoardCallback"):
            self.window_opens()
            writer = self._callback_writers.get(id(target))
        if writer is None or is_a(writer, "_DummyExperiment"):  # On a rank other than zero.
            return []
        folder = str(getattr(writer, "log_dir", None) or writer.logdir)  # torch's name for it, or tensorboardX's.
        if "://" not in folder:
            folder = os.path.abspath(folder)
        return [self.trackers.setdefault(folder, TensorBoardTracker(self.context, folder, writer))]

    def own(self) -> TensorBoardTracker:
        folder = self.context.out_dir / "tensorboard" / f"{time.strftime('%Y%m%d-%H%M%S')}-pid{os.getpid()}"
        return self.trackers.setdefault("own", TensorBoardTracker(self.context, str(folder), is_own=True))

    def window_opens(self) -> None:
        """The transformers Trainer drops its writer before stepsight logs for the last time."""
        for each in self.context.given:
            if is_a(each, "TensorBoardCallback") and each.tb_writer is not None:
                self._callback_writers[id(each)] = each.tb_writer


class TensorBoardTracker(BaseTracker):
    """Logs to one folder, by the job's writer where there is one: TensorBoard may follow only a run's last file."""

    finder_class = TensorBoardFinder

    def __init__(self, context: Context, folder: str, writer: Any = None, *, is_own: bool = False) -> None:
        """`folder` can be a bucket's address. `is_own` says that stepsight chose it, so the user has to be told."""
        super().__init__(context)
        self.folder, self.writer, self._is_own = folder, writer, is_own
        self._is_local = "://" not in folder
        self._own_file: Any = None
        self._gains: set[str] = set()  # The keys of all findings so far.
        self._had_findings = False

    def __str__(self) -> str:
        return "TensorBoard"

    def send(self, summary: Summary, files: list[Path]) -> None:
        writer, step, prefix = self._open(), axis_step(summary) or 0, self.context.prefix
        figures = scalars(summary, prefix) | chart_scalars(summary, prefix)
        self._gains |= {key for key in figures if key.startswith(f"{prefix}/gains/")}
        for key, value in (dict.fromkeys(self._gains, 0.0) | figures).items():  # A finding that is gone falls to 0.
            writer.add_scalar(key, value, step)
        copy, where = None, f"The page is in {files[0].parent}"
        if self._is_local:
            copy = Path(self.folder, f"{prefix.replace('/', '-')}-report.html")
            where = f"The latest window's page, with its timeline, is {copy}"
        self._had_findings |= bool(summary.findings)
        for name, text in texts(summary, where, had_findings=self._had_findings).items():
            writer.add_text(f"{prefix}/{name}", text, step)
        writer.flush()
        if copy:
            copy.write_text(page(summary, files), "utf-8")

    def send_live(self, readings: list[Reading]) -> None:
        writer = self._open()
        for reading in readings:
            for key, value in reading.scalars(self.context.prefix).items():
                writer.add_scalar(key, value, reading.global_step, reading.ended_at)
        writer.flush()

    def send_run(self, run: Run) -> None:
        writer, prefix = self._open(), self.context.prefix
        for key, value in run_scalars(run, prefix).items():
            writer.add_scalar(key, value, run.global_step)
        for key, table in run_tables(run).items():
            writer.add_text(f"{prefix}/{key}", markdown_table(*table), run.global_step)
        writer.flush()

    def send_alert(self, alert: Alert, step: int) -> None:
        writer = self._open()
        writer.add_text(f"{self.context.prefix}/alert", alert_text(alert), step)
        writer.flush()

    def retry_command(self, window: Path) -> str:
        return self.summarize_command(window, "--tensorboard", self.folder if self._is_local else "DIR")

    def hand_over(self, folder: Path) -> Address | None:
        return {"folder": self.folder} if self._is_local else None

    def _open(self) -> FolderWriter:
        return FolderWriter(self.writer, self._other_writer)

    def _other_writer(self) -> Any:
        """Only the job's own writer can reach a bucket, so there it has to open itself again."""
        if not self._is_local:
            return self.writer
        if self._own_file is None:
            self._own_file = EventFile(Path(self.folder))
            if self._is_own:
                say(f"to see the results: tensorboard --logdir {shlex.quote(os.path.dirname(self.folder))}")
        return self._own_file


def add_to_folder(folder: str, send: Send, context: Context) -> str:
    """For `stepsight summarize --tensorboard`. Returns a sentence on where the results went."""
    if "://" in folder or not folder:
        raise SettingsError("--tensorboard must be a local folder. For a bucket, copy that folder's files there.")
    try:
        send(TensorBoardTracker(context, os.path.abspath(os.path.expanduser(folder))))
    except OSError as error:
        raise StepsightError(f"{folder}: {error.strerror}. Give --tensorboard a folder that can be written.") from None
    return f"added the results to TensorBoard's folder {folder}."

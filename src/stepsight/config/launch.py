"""What `stepsight run` tells the job that it starts, and what the job replies."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from stepsight.system.forks import is_forked

LAUNCH_VARIABLE = "STEPSIGHT_LAUNCH"  # Holds a `Launch`, as JSON.
REPLIES_VARIABLE = "STEPSIGHT_REPLIES"  # The folder for replies, for a Python that has loaded nothing to read JSON.

Stage = Literal["python", "torch", "optimizer", "front-end", "handler", "step"]


@dataclass(frozen=True)
class NsysLaunch:
    """How to reach the interactive nsys session that the job runs in."""

    program: str
    session: str
    environment: dict[str, str]


@dataclass(frozen=True)
class Launch:
    """How this process was started. The defaults describe a job that was started without `stepsight run`.

    Attributes:
        flags: Values for fields of `Settings`, by name. They override the script's own.
        folder: The launcher's private folder, which is removed when the job ends.
        nsys: The session that records this job's windows.
        ncu_socket: Where the job asks the launcher to have ncu measure a window.
        ncu_attaches: Whether ncu attaches only when the window opens.
        launcher_reports: Whether the launcher completes the summary, and so is the one to show and log it.
        repeat: Whether the job is being run again, only for ncu to measure it.
        no_checkpoints: Whether a Trainer must write no checkpoint, because the job is run more than once.
        forked_under_nsys: Whether this process was forked from a job under nsys, which doesn't follow a fork.
    """

    flags: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None
    nsys: NsysLaunch | None = None
    ncu_socket: str | None = None
    ncu_attaches: bool = False
    launcher_reports: bool = False
    repeat: bool = False
    no_checkpoints: bool = False
    forked_under_nsys: bool = False

    @classmethod
    def read(cls) -> Launch:
        """The answer can change at a fork, so a forked child has to read its own."""
        launch = msgspec.convert(json.loads(os.environ.get(LAUNCH_VARIABLE) or "{}"), cls)
        if launch.nsys is not None and is_forked():
            return replace(launch, nsys=None, launcher_reports=False, forked_under_nsys=True)
        return launch

    def to_environment(self) -> dict[str, str]:
        variables = {LAUNCH_VARIABLE: json.dumps(asdict(self))}  # Unlike msgspec, json takes paths that aren't UTF-8.
        return variables if self.folder is None else variables | {REPLIES_VARIABLE: self.folder}

    @property
    def replies(self) -> Replies:
        return Replies(self.folder or os.environ.get(REPLIES_VARIABLE))


class Replies:
    """What any of the job's processes tell the launcher. With no launcher, a reply goes nowhere.

    Each reply is a file in a private folder, which outlives its sender. Those sent from here are empty, and so take no
    room on a full disk. The ones with text come from `launcher/hook/sitecustomize.py`.
    """

    def __init__(self, folder: str | None) -> None:
        self._folder = None if folder is None else Path(folder)

    def reached(self, stage: Stage) -> None:
        """Say how far the job has come towards its first step, so that the launcher can say why it sees none."""
        self._send(f"reached-{stage}")

    def explained(self) -> None:
        """Say that the user knows why there is no window, so that the launcher adds nothing."""
        self._send("explained")

    def ask_for_sigterm(self) -> None:
        """For a job that can't end itself after its window."""
        self._send("end-now")

    def report_end(self, rank: int) -> None:
        """Say that this rank is ending itself after its window."""
        self._send(f"end-rank{rank}")

    def has_reached(self, stage: Stage) -> bool:
        return bool(self._received(f"reached-{stage}"))

    @property
    def is_explained(self) -> bool:
        return bool(self._received("explained"))

    @property
    def first_python(self) -> int | None:
        """The pid of the first process to load the hook."""
        return int(self._text("reached-python") or 0) or None

    @property
    def import_failure(self) -> str:
        """A Python that could not import stepsight, and its error."""
        return self._text("import-failure")

    @property
    def exception(self) -> str:
        """The name of an exception that ended one of the job's processes."""
        return self._text("exception")

    @property
    def wants_sigterm(self) -> bool:
        return bool(self._received("end-now"))

    @property
    def ended_ranks(self) -> set[int]:
        return {int(file.name.removeprefix("end-rank")) for file in self._received("end-rank*")}

    def forget_ending(self) -> None:
        """Call before the job is run again."""
        for file in self._received("end-*"):
            file.unlink()

    def _send(self, name: str) -> None:
        if self._folder is not None:
            with suppress(OSError):
                (self._folder / name).touch(exist_ok=False)

    def _text(self, name: str) -> str:
        return "".join(file.read_text(errors="replace") for file in self._received(name))

    def _received(self, pattern: str) -> list[Path]:
        return [] if self._folder is None else list(self._folder.glob(pattern))

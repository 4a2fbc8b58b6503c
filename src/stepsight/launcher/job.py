"""The user's job, how a run of it ended, and the private folder that its tools work in."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from stepsight.config.launch import Launch
from stepsight.errors import StepsightError
from stepsight.launcher import supervisor
from stepsight.system import processes
from stepsight.system.tools import tool_environment
from stepsight.system.watchdog import WATCHED, Watchdog

HOOK_FOLDER = str(Path(__file__).with_name("hook"))  # Holds the sitecustomize.py that gets stepsight into the job.
_ORPHAN_WAIT_S = 10  # For the tools to end by themselves, once the launcher has been killed.


class NotLaunched(StepsightError):
    """The tool failed before the job had started, so the job can still be run without it."""


class ToolLost(StepsightError):
    """The tool died or hung, and the job can't go on without it."""


class Ending(NamedTuple):
    """How one run of the job ended."""

    code: int  # Negative for a signal.
    interrupted: bool = False
    aborted_because: str | None = None  # Set if the launcher ended the job, after losing its tool.

    @property
    def failure(self) -> str | None:
        """How the job ended, in words, unless it ended well."""
        if self.code < 0:
            return f"by signal {-self.code}"
        return f"with status {self.code}" if self.code else None


@dataclass(frozen=True)
class Job:
    """The user's command, and what it is to be started with.

    Attributes:
        program: The path of the command's first word.
        command: The command as the user gave it.
        launch: What the job is told about how it was started.
        variables: Added to the launcher's own environment.
        files: The open file descriptors that the job inherits.
    """

    program: str
    command: list[str]
    launch: Launch
    variables: dict[str, str] = field(default_factory=dict)
    files: list[int] = field(default_factory=lambda: processes.inheritable_files()[: supervisor.MAX_FILES])

    @property
    def flags(self) -> dict[str, Any]:
        return self.launch.flags

    @property
    def folder(self) -> str:
        """The private folder. Only a job that runs under nsys or ncu has one."""
        assert self.launch.folder is not None
        return self.launch.folder

    def with_launch(self, **changes: Any) -> Job:
        return replace(self, launch=replace(self.launch, **changes))

    def with_flags(self, **flags: Any) -> Job:
        return self.with_launch(flags=self.flags | flags)

    def repeated(self) -> Job:
        """The job as it runs a second time: with no tracker run of its own."""
        return replace(self, variables={"WANDB_MODE": "disabled"}).with_launch(repeat=True).with_flags(trackers=[])

    def environment(self) -> dict[str, str]:
        own = {name: value for name, value in os.environ.items() if name != WATCHED}
        own["PYTHONPATH"] = os.pathsep.join(filter(None, (HOOK_FOLDER, own.get("PYTHONPATH"))))
        return own | self.variables | self.launch.to_environment()

    def shares_this_python(self) -> bool:
        """Whether the job appears to run in the launcher's Python environment."""
        python = self.program
        if not Path(python).name.startswith("python"):
            python = shutil.which("python3") or ""
        return Path(python).absolute().parent == Path(sys.executable).parent


@contextmanager
def private_folder() -> Iterator[Path]:
    """A temporary folder. After the block it is removed and the tools are killed, even if this process is killed."""
    try:
        watchdog = Watchdog(tool_environment(), grace_s=_ORPHAN_WAIT_S)
    except OSError as error:
        raise NotLaunched(f"there is no temporary folder for the profiler: {error}.") from None
    os.environ[WATCHED] = str(watchdog.folder)
    processes.adopt_orphans(True)
    try:
        yield watchdog.folder
    finally:
        del os.environ[WATCHED]
        watchdog.finish()
        processes.reap()
        processes.adopt_orphans(False)

"""Keeping nsys out of the job's new processes while it can't answer them.

nsys's libraries load into every program that the job starts, and end it with status 1 if nsys's agent is gone. The
job's variables can't be changed later, so they name the libraries through a link, which can.
"""

from __future__ import annotations

import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from stepsight.system import processes
from stepsight.system.tools import INJECTED, tool_environment
from stepsight.system.watchdog import Watchdog

_POLL_INTERVAL_S = 0.05
# The library fails CUDA's start too, and is loaded by then. Given a different path, the loader looks for it again.
_PATH_PREFIX = {"CUDA_INJECTION64_PATH": "./"}


@contextmanager
def removable_injection(supervisor: int, session: list[int]) -> Iterator[dict[str, str]]:
    """Yield the variables that replace nsys's own, and keep the link current. `session` holds nsys's pids."""
    with ExitStack() as undo:
        variables: dict[str, str] = {}
        with suppress(psutil.Error, OSError, LookupError):
            environment = psutil.Process(supervisor).environ()
            injected = {name: environment[name] for name in INJECTED if name in environment}
            agents = [each for each in map(psutil.Process, session) if "--start-agent" in each.cmdline()]
            watchdog = Watchdog(tool_environment(), parent=_users_folder())
            undo.callback(watchdog.finish)
            link = _Link(watchdog.folder, injected)
            undo.enter_context(processes.repeating(lambda: link.follow(agents), _POLL_INTERVAL_S))
            for name, value in injected.items():
                variables[name] = value.replace(f"{link.real}/", f"{link.path}/{_PATH_PREFIX.get(name, '')}")
        yield variables


def _users_folder() -> Path:
    """This user's folder for links.

    It is never removed. A daemon keeps the job's LD_PRELOAD, and would load what another user put in its place.
    """
    temp = tempfile.gettempdir()
    folder = Path("/tmp" if re.search(r"[\s:$]", temp) else temp, f"stepsight.{os.geteuid()}")  # The loader's syntax.
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise PermissionError(f"Other users can change {folder}.")
    return folder


class _Link:
    """A symbolic link to nsys's folder, or to a copy in which the injected libraries are missing or do nothing."""

    def __init__(self, folder: Path, injected: dict[str, str]) -> None:
        self.real = Path(injected["NVTX_INJECTION64_PATH"]).parent
        self.path, self._inert = folder / "injection", folder / "no-injection"
        names = {variable: {Path(each).name for each in value.split(":")} for variable, value in injected.items()}
        self._inert.mkdir()
        for file in self.real.iterdir():
            if file.name in names.get("LD_PRELOAD", ()):  # The loader complains of one that is missing.
                (self._inert / file.name).symlink_to(_libc())
            elif not any(file.name in each for each in names.values()):  # A running process may still load these.
                (self._inert / file.name).symlink_to(file)
        self.path.symlink_to(self.real)

    def follow(self, agents: list[psutil.Process]) -> None:
        """Point at nsys's folder only while all of its agents are running."""
        target = self.real if all(processes.state(agent) == "alive" for agent in agents) else self._inert
        with suppress(OSError):
            if self.path.readlink() != target:
                new = self.path.with_suffix(".new")
                new.symlink_to(target)
                os.replace(new, self.path)


def _libc() -> Path:
    return Path(re.findall(r"(?m)/.*/libc[.-][\d.]*so[\d.]*$", Path("/proc/self/maps").read_text())[0])

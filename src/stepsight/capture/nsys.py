"""Nsight Systems, through the interactive session that `stepsight run` launched the job in."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from stepsight.capture import device
from stepsight.capture.backend import Backend, Recorded
from stepsight.errors import StepsightError
from stepsight.messages import Warner
from stepsight.tools import COUNTERS_HINT, gist, nsys_path, run_tool

START_TIMEOUT_S = 60


@dataclass
class NsysSession:
    """The job starts and stops each window. It lists them in `folder`, so that the launcher can finish one for it."""

    nsys: str
    name: str
    folder: str
    environment: dict[str, str]

    def start(self, report: Path, counters: bool) -> str | None:
        """Start recording, or return nsys's reason for refusing."""
        command = [self.nsys, "start", f"--session={self.name}", f"--output={nsys_path(report)}"]
        command += ["--sample=none", "--cpuctxsw=none"] + ["--gpu-metrics-devices=cuda-visible"] * counters
        visible = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES",) if name in os.environ}
        done = run_tool(*command, timeout=START_TIMEOUT_S, env=self.environment | visible)
        if done.returncode:
            return gist(done.stdout)
        entry = Path(self.folder, f"{len(self.reports()):08}.window")
        entry.symlink_to(report)
        Path(self.folder, "recording").touch()
        return None

    def stop(self) -> subprocess.Popen[bytes]:
        """Stop in the background. The report is whole when the returned process has ended."""
        writer = subprocess.Popen(
            [self.nsys, "stop", f"--session={self.name}"],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        Path(self.folder, "recording").unlink(missing_ok=True)
        return writer

    @property
    def recording(self) -> bool:
        return Path(self.folder, "recording").exists()

    def reports(self) -> list[Path]:
        return [entry.readlink() for entry in sorted(Path(self.folder).glob("*.window"))]


class NsysBackend(Backend):
    _last_writer: subprocess.Popen[bytes] | None = None

    def __init__(self, session: NsysSession, warner: Warner) -> None:
        self._session = session
        self._warner = warner
        self._notes: list[str] = []

    def start(self, folder: Path) -> None:
        self._file = folder / "capture.nsys-rep"
        if NsysBackend._last_writer is not None:  # A session records one window at a time.
            NsysBackend._last_writer.wait(START_TIMEOUT_S)
        refusal = self._session.start(self._file, counters=True)
        if refusal is None:
            return
        if failure := self._session.start(self._file, counters=False):
            raise StepsightError(f"nsys did not start recording: {failure} `stepsight doctor` may say why.")
        self._notes.append(f"GPU counters were not sampled. nsys said: {refusal}")
        self._warner.warn(self._notes[0] + (f" {COUNTERS_HINT}" if device.cuda() else ""), kind="counters")

    def stop(self) -> Recorded:
        NsysBackend._last_writer = self._session.stop()
        return Recorded(self._file, self._notes, NsysBackend._last_writer)

"""Nsight Systems, through the interactive session that `stepsight run` launched the job in."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from stepsight.capture import device, ranges
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.nsys.operators import NvtxOperators
from stepsight.errors import StepsightError
from stepsight.system.detached import start_detached
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import Warner, attempt_quietly
from stepsight.system.tools import COUNTERS_HINT, error_sentence, nsys_path, run_tool

START_TIMEOUT_S = 60
ROOM_MIB = 200  # What nsys asks for. Its recorder crashes the job if the temporary folder's disk fills.
# Debian's sh, dash, unblocks the job's signals, and `nsys stop` gives up its report at SIGTERM or SIGINT.
_SHELL = shutil.which("bash") or "/bin/sh"
# Runs its arguments, `nsys stop --session=NAME`, and ends only once nsys's agent has written the whole report.
_STOP_SCRIPT = """
trap '' PIPE  # The worker that reads this output may die.
"$@"
if [ $? -gt 128 ]; then  # It was killed, so nsys is still recording or still writing.
    "$@"
    while "$1" sessions list | grep -q "Generation.* ${3#--session=}"; do sleep 0.2; done
fi
"""
_SETTLE_S = 0.25  # `nsys start` can return before the recorder inside the job has been switched on.


@dataclass
class NsysSession:
    """An interactive nsys session, in which the job starts and stops each window. Several processes can share one.

    nsys writes only into `folder`, which is private. Beside each raw report there, a link says where its window's
    files go, so that the launcher can finish a window that the job did not.
    """

    nsys: str
    name: str
    folder: str
    environment: dict[str, str]

    def start(self, report: Path, counters: bool) -> str | None:
        """Start recording, or return nsys's reason for refusing."""
        raw = Path(self.folder, f"{len(self.windows()):08}.nsys-rep")
        command = [self.nsys, "start", f"--session={self.name}", f"--output={nsys_path(raw)}"]
        command += ["--sample=none", "--cpuctxsw=none"]
        if counters:
            command.append("--gpu-metrics-devices=cuda-visible")
        visible = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES",) if name in os.environ}
        done = run_tool(*command, timeout=START_TIMEOUT_S, env=self.environment | visible)
        if done.returncode:
            return error_sentence(done.stdout)
        try:
            raw.with_suffix(".window").symlink_to(report)
        except OSError:
            run_tool(self.nsys, "cancel", f"--session={self.name}", timeout=START_TIMEOUT_S, env=self.environment)
            raise
        try:
            time.sleep(_SETTLE_S)
        finally:  # Other ranks join as soon as they see this.
            Path(self.folder, "recording").touch()
        return None

    def stop(self, lock: IO[bytes] | None = None, wrapper: tuple[str, ...] = ()) -> Recorded:
        """Stop in the background. The report is whole when its writer has ended, which holds `lock` until then.

        `wrapper` is a command that runs the writer.
        """
        Path(self.folder, "recording").unlink(missing_ok=True)
        writer = start_detached(
            [*wrapper, _SHELL, "-c", _STOP_SCRIPT, "sh", self.nsys, "stop", f"--session={self.name}"],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[] if lock is None else [lock.fileno()],
        )
        return replace(self.windows()[-1], writer=writer)

    @property
    def free_mib(self) -> int:
        return shutil.disk_usage(self.folder).free >> 20

    def check_room(self) -> None:
        if (free := self.free_mib) < ROOM_MIB:
            where = Path(self.folder).parent
            raise StepsightError(f"nsys needs {ROOM_MIB} MiB in {where}, which has {free}. Set TMPDIR to another disk.")

    @property
    def recording(self) -> bool:
        return Path(self.folder, "recording").exists()

    def windows(self) -> list[Recorded]:
        """Every window that has been started, oldest first."""
        links = sorted(Path(self.folder).glob("*.window"))
        return [Recorded(link.readlink(), raw=link.with_suffix(".nsys-rep"), nsys=self.nsys) for link in links]


class NsysBackend(Backend):
    """Records one window in the session. Worker processes that share it take turns, by locking a file.

    The class's own attributes hold what outlasts a window. Only the thread that opens and closes windows may call it.
    """

    why_cupti_stays = "nsys has no way to detach it"
    has_detail = True
    add_line = staticmethod(ranges.mark_line)
    _last_writer: subprocess.Popen[bytes] | None = None
    _hung = False
    _session_lock: IO[bytes] | None = None

    def __init__(self, session: NsysSession, warner: Warner, max_memory_gb: float | None) -> None:
        self._session = session
        self._warner = warner
        self._notes: list[str] = []
        self._operators = NvtxOperators(max_memory_gb)

    @property
    def full(self) -> bool:
        return self._operators.budget.is_spent

    def end_timed_step(self) -> bool:
        self._operators.budget.end_timed_step()
        return True

    def prepare_detail(self) -> str | None:
        return self._operators.start()

    def set_detail(self, on: bool) -> None:
        self._operators.set(on)

    def leave_to_parent(self) -> None:
        self._operators.leave_to_parent()

    def take_turn(self) -> bool:
        if not self._lock_session():
            return False
        if self._session.recording:  # A worker died in its window.
            writer = self._session.stop().writer
            assert writer is not None
            writer.communicate(timeout=START_TIMEOUT_S)
        return True

    def _lock_session(self) -> bool:
        import fcntl

        NsysBackend._unlock_session()
        NsysBackend._session_lock = Path(self._session.folder, "session.lock").open("ab")  # noqa: SIM115
        try:
            fcntl.flock(NsysBackend._session_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def end_turn(self) -> None:
        NsysBackend._unlock_session()

    @classmethod
    def _unlock_session(cls) -> None:
        if cls._session_lock is not None:
            cls._session_lock.close()
            cls._session_lock = None

    def start(self, folder: Path) -> None:
        report = folder / "capture.nsys-rep"
        if NsysBackend._hung:
            raise StepsightError("nsys has stopped answering.")
        self._session.check_room()
        NsysBackend._hung = True  # Stays so if a wait runs out, which then holds up no later window.
        if NsysBackend._last_writer is not None:  # A session records one window at a time.
            try:
                NsysBackend._last_writer.wait(START_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                raise StepsightError(f"nsys did not finish the last window within {START_TIMEOUT_S} s.") from None
        refusal = self._session.start(report, counters=True)
        failure = self._session.start(report, counters=False) if refusal else None
        NsysBackend._hung = False
        if failure:
            raise StepsightError(f"nsys did not start recording: {failure} `stepsight doctor` may say why.")
        if refusal:
            self._notes.append(f"GPU counters were not sampled. nsys said: {refusal}")
            hint = f" {COUNTERS_HINT}" if device.cuda() else ""
            self._warner.warn(self._notes[0] + hint, kind="counters")

    def stop(self) -> Recorded | None:
        with attempt_quietly("stop marking operators"):
            self._operators.stop()
        return self._stop_session()

    def _stop_session(self) -> Recorded | None:
        return self._stop()

    def _stop(self, *wrapper: str) -> Recorded:
        recorded = self._session.stop(NsysBackend._session_lock, wrapper)
        NsysBackend._last_writer = recorded.writer
        return replace(recorded, notes=self._notes)


in_forked_children(NsysBackend._unlock_session)

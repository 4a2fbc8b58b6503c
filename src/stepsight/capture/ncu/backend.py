"""Nsight Compute, which the launcher runs. The job asks it to be ready, then opens and closes the capture itself."""

from __future__ import annotations

import json
import os
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stepsight.capture import device
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.native_exit import skip_native_exit_handlers
from stepsight.config.settings import Selection
from stepsight.errors import StepsightError
from stepsight.system.messages import attempt_quietly

REPORT_FILE = "capture.ncu-rep"
ANSWER_TIMEOUT_S = 60
DEFAULT_SERVER_LAUNCHES = 5  # Every call stalls while they are measured.
_SERVER_LAUNCH_S = 15


class NcuBackend(Backend):
    """Talks to the launcher's `WindowServer`, at `address`. With `makes_file` off, the launcher makes the summary."""

    def __init__(self, selection: Selection, address: str, *, makes_file: bool) -> None:
        self._selection, self._address = selection, address
        self._steps: dict[str, Any] = {}
        self.stall_s = _SERVER_LAUNCH_S * (selection.launch_count or DEFAULT_SERVER_LAUNCHES)
        self.makes_file = makes_file

    def describe(self, steps: dict[str, Any]) -> None:
        self._steps = steps

    def start(self, folder: Path) -> None:
        self._report = folder / REPORT_FILE
        self._ask(
            "start",
            pid=os.getpid(),
            world_size=device.world_size(),
            folder=str(folder),
            selection=asdict(self._selection),
            steps=self._steps,
        )
        try:
            device.set_profiling(True)
        except BaseException:
            with attempt_quietly("stop ncu"):
                self._ask("stop")
            raise

    def set_paused(self, paused: bool) -> None:
        device.set_profiling(not paused)

    def stop(self) -> Recorded | None:
        with attempt_quietly("stop ncu"):  # After a CUDA fault, what was measured is still worth keeping.
            device.set_profiling(False)
        answer = self._ask("stop")
        if "notes" not in answer:  # The launcher makes the summary.
            return None
        steps = dict(self._steps)
        if answer["whole"]:  # Every launch was measured, so the window fills in its count of steps.
            steps["count"] = None
        return Recorded(self._report, answer["notes"], steps=steps)

    def _ask(self, action: str, **details: Any) -> dict[str, Any]:
        try:
            with socket.socket(socket.AF_UNIX) as link:
                link.settimeout(ANSWER_TIMEOUT_S)
                link.connect("\0" + self._address)
                link.sendall(json.dumps({"action": action, **details}).encode() + b"\n")
                with link.makefile("rb") as answers:
                    answer = dict(json.loads(answers.readline()))
        except (OSError, ValueError) as error:
            raise StepsightError(f"`stepsight run` did not answer ({error}).") from None
        if answer.get("ncu_lost"):
            skip_native_exit_handlers()  # ncu's can hang once ncu is gone.
        if "error" in answer:
            raise StepsightError(answer["error"])
        return answer

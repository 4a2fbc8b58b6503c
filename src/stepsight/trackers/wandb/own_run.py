"""A W&B run for a server that has none. A helper process, `wandb_helper.py`, owns it.

Servers are ended by signals that run no exit handler. The helper sees its input close, logs the windows that were
still being analysed, and finishes the run. It also keeps wandb's import and threads out of the server.
"""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from stepsight.live.reading import Reading
from stepsight.system.messages import warn
from stepsight.summary.retention import hold_captures
from stepsight.system.tools import helper_environment, start_helper
from stepsight.trackers.wandb.rows import FINAL_PATIENCE_S


class OwnRun:
    def __init__(self) -> None:
        self._helper: subprocess.Popen[bytes] | None = None

    def expect(self, folder: Path, analysis: int, upload_raw: bool) -> None:
        """Have a window logged, once the process `analysis` has summarized it."""
        helper = self._input()
        hold = hold_captures(folder) if upload_raw else None
        helper.write(json.dumps({"window": [str(folder), analysis, upload_raw, hold and str(hold)]}).encode() + b"\n")

    def log_live(self, readings: list[Reading]) -> None:
        """Where the helper is stuck and its pipe has filled, they are only in their file."""
        for reading in readings:
            if select.select([], [pipe := self._input()], [], 0)[1]:
                pipe.write(json.dumps({"live": reading}).encode() + b"\n")

    def _input(self) -> IO[bytes]:
        if self._helper is None or self._helper.poll() is not None:
            self._helper = _start_owner()
        assert self._helper.stdin is not None
        return self._helper.stdin

    def finish(self) -> None:
        if helper := self.let_go():
            try:
                helper.wait(FINAL_PATIENCE_S)
            except subprocess.TimeoutExpired:
                warn(f"W&B is slow to answer. Process {helper.pid} goes on trying, and the files are kept.")

    def let_go(self) -> subprocess.Popen[bytes] | None:
        helper, self._helper = self._helper, None
        if helper is not None and helper.stdin is not None:
            helper.stdin.close()
        return helper


def _start_owner() -> subprocess.Popen[bytes]:
    environment = {"WANDB_RUN_GROUP": _group(), **helper_environment()}
    for variable in ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME"):  # Workers would collide in one run.
        environment.pop(variable, None)
    environment["WANDB_NAME"] = f"{environment.get('WANDB_NAME') or socket.gethostname()}-pid{os.getpid()}"
    return start_helper("stepsight.trackers.wandb.helper", env=environment, stdin=subprocess.PIPE, bufsize=0)


def _group() -> str:
    """Named after the server's main process: the parent, where that runs the same Python."""
    import psutil

    main = psutil.Process()
    with suppress(psutil.Error):
        if (parent := main.parent()) is not None and parent.exe() == main.exe():
            main = parent
    return f"{socket.gethostname()}-{time.strftime('%Y%m%d', time.localtime(main.create_time()))}-pid{main.pid}"

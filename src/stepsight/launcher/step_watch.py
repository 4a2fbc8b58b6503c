"""Telling the user that a job shows no steps, and why. The job's processes reply with how far they have come."""

from __future__ import annotations

import os
import time

from stepsight.config.launch import Launch, Stage
from stepsight.launcher.unhooked import UnhookedPythons
from stepsight.system.messages import Warner, say

EARLY_S = 30
_MARK_THEM = "mark the steps with stepsight.Profiler, or a server's handlers with @stepsight.profiled."

# The furthest stage first.
_CAUSES: dict[Stage, str] = {
    "handler": "no @profiled function was called.",
    "front-end": "a Trainer or a Profiler was made, and it completed no step.",
    "optimizer": f"a torch optimizer was made, and its step() never ran. If this job doesn't train, {_MARK_THEM}",
    "torch": f"no torch optimizer was made, and stepsight finds steps by its step() calls. For inference, {_MARK_THEM}",
    "python": f"torch was not imported. For a job without it, {_MARK_THEM}",
}
_NO_PYTHON = (
    "no Python process on this machine loaded stepsight. Put `stepsight run` directly before the job's own python, "
    "inside any container or srun."
)


def is_other_rank() -> bool:
    """Whether a scheduler has started this launcher for a rank that records nothing."""
    given = (os.environ.get(name) for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"))
    return next((rank for rank in given if rank), "0") != "0"


class StepWatch:
    """Speaks for the whole job, at most twice: early on, and at its end. Call `check` often, and then `finish`.

    Attributes:
        is_over: Whether nothing is left to say. Once a step has been seen, the job explains itself.
    """

    def __init__(self, launch: Launch, pid: int, wanted: bool = True) -> None:
        """It is not `wanted` where ncu measures from the program's start, which takes no steps."""
        self.is_over = not wanted or is_other_rank()
        self._replies = launch.replies
        self._hint = " To measure from the program's start, add --from-start." if launch.ncu_socket else ""
        self._unhooked = UnhookedPythons(pid)
        self._early_at: float | None = time.monotonic() + EARLY_S
        self._warner = Warner()

    def check(self) -> None:
        with self._warner.attempt("watch for steps"):
            if not self._is_waiting():
                return
            self._unhooked.look()
            if failure := self._import_failure():
                self._warner.warn(f"no steps can be seen: {failure}")
                self.is_over = True
            elif self._early_at is not None and time.monotonic() >= self._early_at:
                self._early_at = None
                if self._stage() != "handler":  # A server waits for its first request.
                    say(f"no steps seen in the job's first {EARLY_S} s, which may be a slow start: {self._cause()}")

    def finish(self, failure: str | None) -> None:
        """`failure` says how the job ended, if that was not well: "with status 1", for one."""
        with self._warner.attempt("watch for steps"):
            if not self._is_waiting():
                return
            cause = self._import_failure() or self._hook_missed()
            if cause is None and failure is not None and self._stage() != "handler":
                self._warner.warn(f"no window was recorded: the job ended {failure} before its first step.")
            else:
                cause = cause or self._cause()
                self._warner.warn(f"no window was recorded, as no steps were seen: {cause}{self._hint}")

    def _is_waiting(self) -> bool:
        self.is_over = self.is_over or self._replies.has_reached("step") or self._replies.is_explained
        return not self.is_over

    def _stage(self) -> Stage | None:
        return next(filter(self._replies.has_reached, _CAUSES), None)

    def _cause(self) -> str:
        stage = self._stage()
        return self._hook_missed() or (_NO_PYTHON if stage is None else _CAUSES[stage])

    def _import_failure(self) -> str | None:
        if failure := self._replies.import_failure:
            return f"stepsight can't be imported by the job's Python, {failure}. Install this version of it there."
        return None

    def _hook_missed(self) -> str | None:
        """Why the Python that matters ran without the hook, if it did. Others, such as torchrun's, may have had it."""
        stage = self._stage()
        if stage is None:
            return self._unhooked.with_torch or self._unhooked.latest
        return self._unhooked.with_torch if stage in ("python", "torch") else None

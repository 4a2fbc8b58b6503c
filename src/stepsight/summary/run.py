"""Where a whole run's wall clock went, stored as run-*.json. docs/formats.md defines each field."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from stepsight.errors import StepsightError

RUN_VERSION = 1
RUN_FILES = "run-*.json"
_HEAD_BYTES = 2**16


class Parts(Struct, kw_only=True):
    """Seconds. They never overlap, and they add up to the wall clock."""

    steps: float = 0.0
    data: float = 0.0
    validation: float = 0.0
    checkpoint: float = 0.0
    compile: float = 0.0
    gc: float = 0.0
    other: float = 0.0


class Stall(Struct, kw_only=True):
    """One time that the job was held up, in a step or just after it."""

    step: int
    ms: float
    cause: str  # In plain words, or else the line.
    part: str  # The field of `Parts` that holds this time.
    line: str | None = None  # Where the job stood.


class Trend(Struct, kw_only=True):
    """A figure that has moved steadily over the run."""

    name: str  # `step_ms`, `cpu_memory_bytes` or `gpu_memory_bytes`.
    first_step: int
    last_step: int
    first: float
    last: float


class Run(Struct, kw_only=True):
    """The data in run-*.json."""

    run_version: int = RUN_VERSION
    stage: str | None = None  # Lightning's, such as "fit".
    started: str  # In ISO 8601.
    finished: bool  # False while the job runs, and after it was killed.
    error: str | None = None  # The type of the exception that ended it.
    wall_s: float
    steps: int  # How many were completed.
    first_step: int
    last_step: int
    global_step: int  # The last step's place on the tracker's axis.
    step_ms: float | None = None  # The mean of `steps` and `data`, without stalls, warm-up and profiled steps.
    time: Parts
    warm_up_s: float = 0.0  # Of `time.other`: by how much the first step was longer than the rest.
    stepsight_s: float = 0.0  # Of `time.other`: opening and closing windows, and waiting for their summaries.
    stalls: list[Stall] = []  # The worst, longest first.
    trends: list[Trend] = []
    line: str | None = None  # Where an unfinished job stands, if it has been in one step for long.
    notes: list[str] = []

    @classmethod
    def load(cls, path: str | Path) -> Run:
        """Open a stored run-*.json."""
        try:
            stored = msgspec.json.decode(_as_text(Path(path).read_bytes()), type=dict)
            if stored.get("run_version") != RUN_VERSION:
                raise StepsightError(
                    f"its run_version is {stored.get('run_version')!r}, and this stepsight reads {RUN_VERSION}. "
                    "Upgrade stepsight."
                )
            return msgspec.convert(stored, cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise StepsightError(f"the run's file is damaged ({error}). Copy it again from the out_dir.") from None

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"


def is_run_file(path: Path) -> bool:
    """By its content, since a trace can have such a name too."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = _as_text(file.read(_HEAD_BYTES))
            return head.lstrip().startswith("{") and '"run_version"' in head and '"traceEvents"' not in head
    return False


def _as_text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), errors="replace")

"""The names that stepsight writes into a capture and reads back. They make a raw capture self-describing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TypeVar
from urllib.parse import quote, unquote

_T = TypeVar("_T")

DOMAIN = "stepsight"
STEP = "step"
OPTIMIZER = "optimizer"
PHASES = ("data", "to_device", "forward", "backward", OPTIMIZER)

MARK_PREFIX = "stepsight."
WINDOW = "stepsight.window"  # Followed by key=value facts about the job.
RANK = "stepsight.rank"  # The facts on its rank again, at its end: another rank may have started the recording late.
WINDOW_END = "stepsight.window_end"
PAUSE = "stepsight.pause"  # The time until the next step belongs to no step.
CUT = "stepsight.cut"  # The step around this mark did not run to its end.
SPENT = "stepsight.spent"  # Recording stopped inside the step around this mark, since the window's budget was spent.
DETAIL = "stepsight.detail"  # A range after the window's end, in which operators were recorded.
DETAIL_CUT = "stepsight.detail_cut"  # The budget stopped that recording before its step had ended.
VOID = "stepsight.void"  # The step around this mark was only a fetch that found no more batches.
TRITON = "stepsight.triton"  # Followed by key=value facts on a Triton kernel: whether its PTX uses tensor cores.

# Samples of the line of Python that the job is on.
LINE = "stepsight.line"  # Followed by the line. The payload is the nanoseconds by which the sample was late.
LINE_PERIOD_NS = 4_000_000
BEFORE_LINE = "just before "  # Starts a line that the job had only just reached when it gave up the GIL.
THROUGH_LINE = ", through "  # Between the job's own line and that of a library which it called.
INDUCTOR_FILE = r"c[a-z2-7]{51}\.py"  # A pattern for the name of a file that Inductor has generated.

# What a window says of the model.
LAYER = "nn.Module: "  # Followed by a layer's name: a range around its forward pass, in the detail.
MODULE = "stepsight.module"  # Followed by a layer's type and its name. These marks come in the model's order.
JOB = "stepsight.job"  # Followed by key=value facts: the job's set-up, its work in a step, and its memory.

# What held the job up. These are marked as a window closes, and each but the first is followed by key=value facts.
NOW = "stepsight.now"  # The moment from which the others count their `ago_ms` back.
COLLECTIONS = "stepsight.collections"  # Those of Python's garbage collector that had one origin.
RECOMPILED = "stepsight.recompiled"  # torch.compile compiled a function again, in the window or before it.
GRAPH_BREAK = "stepsight.graph_break"
CLOCKS = "stepsight.clocks"  # NVML's readings of one GPU during the timed steps, and that GPU's limits.

# A server's marks. Unless said otherwise, the payload is a call's number.
SERVING = "serve"  # Its stage.
CALLS = "stepsight.calls"  # Followed by key=value facts: which calls are the window's.
CALL = "stepsight.call"  # A call begins. Followed by its handler's name.
EARLIER = "stepsight.earlier"  # This call was open when recording began.
RUNS = "stepsight.runs"  # From here this thread runs this call, or with no payload none.
BUSY_THREAD = "stepsight.busy_thread"  # The thread with this id was running a call when recording began.
FIRST_CHUNK = "stepsight.first_chunk"
DONE, FAILED, CANCELLED = "stepsight.done", "stepsight.failed", "stepsight.cancelled"
LOG_KEY = "stepsightLog"  # In a server's torch trace, the ranges and marks.
CLOCK = "stepsight.clock"  # The ranges that tie that log to the trace's clock.

SITES_KEY = "stepsightSites"  # In a loop's torch trace, the samples of the job's line.
LIGHT_KEY = "stepsightLight"  # In a loop's torch trace, says that the timed steps ran with operators switched off.

LABEL_PREFIX = "stepsight::"
CUT_SHORT = "steps were completed"  # In the note on a window that ended early.


def window_mark(**facts: object) -> str:
    return facts_mark(WINDOW, **facts)


def facts_mark(name: str, /, **facts: object) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in facts.items() if value is not None)])


def kind_of(mark: str) -> str:
    """A mark's name is its kind, and then its facts."""
    return mark.partition(" ")[0]


def window_facts(text: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in text.split() if "=" in word)


def fact(facts: dict[str, str], key: str, kind: Callable[[str], _T]) -> _T | None:
    try:
        return kind(facts[key])
    except (KeyError, ValueError):
        return None


def flag(facts: dict[str, str], key: str) -> bool | None:
    return {"True": True, "False": False}.get(facts.get(key, ""))


def word(text: str | None) -> str | None:
    """Write a text as a fact, which can hold no space. `unquote` reads it."""
    return quote(text, safe=":", errors="replace") if text else None


def listed(numbers: Iterable[float]) -> str:
    """Write a fact that `times` reads."""
    return ",".join(str(round(number, 3)) for number in numbers)


def times(text: str) -> list[float]:
    """Read a fact that lists times, with commas between them."""
    found = [float(each) for each in text.split(",")]
    if not all(0 <= each < math.inf for each in found):
        raise ValueError(f"{text!r} is not a list of times")
    return found


def to_label(name: str, number: int | None = None) -> str:
    """Name a range in a torch trace, which has no domain or payload and doesn't escape quotes in its JSON."""
    label = LABEL_PREFIX + quote(name, safe=" =/:,()[]<>+", errors="replace")
    return label if number is None else f"{label}#{number}"


def from_label(label: str) -> tuple[str, int | None]:
    name, _, number = label.removeprefix(LABEL_PREFIX).partition("#")
    return unquote(name), int(number) if number.isdecimal() else None

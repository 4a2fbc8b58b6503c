"""The names that stepsight writes into a capture and reads back. They make a raw capture self-describing."""

from __future__ import annotations

from urllib.parse import quote, unquote

DOMAIN = "stepsight"
STEP = "step"
PHASES = ("data", "to_device", "forward", "backward", "optimizer")

MARK_PREFIX = "stepsight."
WINDOW = "stepsight.window"  # Followed by key=value facts about the job.
WINDOW_END = "stepsight.window_end"
PAUSE = "stepsight.pause"  # The time until the next step belongs to no step.
CUT = "stepsight.cut"  # The step around this mark did not run to its end.
VOID = "stepsight.void"  # The step around this mark was only a fetch that found no more batches.

LABEL_PREFIX = "stepsight::"


def window_mark(**facts: object) -> str:
    return " ".join([WINDOW, *(f"{key}={value}" for key, value in facts.items() if value is not None)])


def window_facts(text: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in text.split() if "=" in word)


def to_label(name: str, number: int | None = None) -> str:
    """Name a range in a torch trace, which has no domain or payload and doesn't escape quotes in its JSON."""
    label = LABEL_PREFIX + quote(name, safe=" =/:,()[]<>+", errors="replace")
    return label if number is None else f"{label}#{number}"


def from_label(label: str) -> tuple[str, int | None]:
    name, _, number = label.removeprefix(LABEL_PREFIX).partition("#")
    return unquote(name), int(number) if number.isdecimal() else None

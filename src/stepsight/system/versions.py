"""The oldest versions that stepsight supports. docs/versions.md gives the reasons."""

from __future__ import annotations

import re

OLDEST = {
    "lightning": "2.3",
    "pytorch-lightning": "2.3",
    "transformers": "4.47",
    "accelerate": "0.34",
    "torch": "2.4",
    "wandb": "0.19.10",
    "nsys": "2024.4",
    "ncu": "2025.1",
}


def too_old(name: str, version: str) -> str | None:
    """A sentence that says the version is too old, or None. A version that can't be read counts as new enough."""
    if (found := numbers(version)) and found < numbers(OLDEST[name]):
        return f"{name} {version} is older than {OLDEST[name]}, the oldest that stepsight supports."
    return None


def numbers(version: str) -> list[int]:
    """The numbers at the start of a version: [2, 11, 0] for "2.11.0+cu130"."""
    release = re.match(r"\d+(\.\d+)+", version)
    return [int(part) for part in release[0].split(".")] if release else []

"""What the user asks of ncu, apart from which launches."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """The ncu flags of `stepsight run`. docs/reference.md describes each."""

    sections: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    section_set: str | None = None
    source: bool = False
    replay_mode: str = "kernel"
    process: str | None = None
    name_base: str = "demangled"  # Which form of a kernel's name its filter sees.
    from_start: bool | None = None  # None until the command has been looked at.
    server: bool | None = None  # Likewise.

    @property
    def reruns(self) -> bool:
        """Whether ncu runs the whole command once for each pass."""
        return self.replay_mode in ("application", "app-range")

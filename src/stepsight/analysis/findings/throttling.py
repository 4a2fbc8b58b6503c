"""The finding about a GPU whose clock is held down, from NVML's readings during the window."""

from __future__ import annotations

from collections import Counter
from statistics import fmean
from typing import NamedTuple

from stepsight import markers
from stepsight.analysis.advice import pauses as advice
from stepsight.analysis.findings.pause_marks import Mark, marks_of
from stepsight.analysis.findings.rule import Claim, Facts, Rule
from stepsight.analysis.model.categories import MATRIX
from stepsight.summary import Summary

# NVML's reasons for a clock, as bits.
_IDLE, _CLOCK_SETTING, _POWER_CAP = 0x1, 0x2, 0x4
_HEAT = 0x20 | 0x40  # In software and in hardware.
_HARDWARE = 0x8 | 0x80  # A slowdown, and the power supply's brake.

_CAUSES = {
    "heat": "it is too hot",
    "hardware": "its hardware slows it down, as it does for a weak power supply",
    "power_limit": "its power limit is {limit_w:.0f} W, where the default is {default_limit_w:.0f} W",
    "clock_limit": "its clock has been set low",
}


class _Held(NamedTuple):
    """A reading in which a fault held the clock down."""

    cause: str
    mhz: float
    free_mhz: float  # An estimate of the clock without that fault.


def throttling(facts: Facts) -> Claim | None:
    """Of several GPUs, the one that loses most sets the pace."""
    if facts.capture is None or facts.scope is None or facts.losses is None:
        return None
    claims = (_on_one_gpu(facts, mark) for mark in marks_of(facts.capture, facts.scope, markers.CLOCKS))
    return max(filter(None, claims), key=lambda claim: claim.lost_ms, default=None)


def _on_one_gpu(facts: Facts, mark: Mark) -> Claim | None:
    readings = zip(map(int, mark.numbers("reasons")), mark.numbers("mhz"), mark.numbers("watts"), strict=False)
    working = [_held(mark, reasons, mhz, watts) for reasons, mhz, watts in readings if reasons != _IDLE]
    if not (held := [each for each in working if each is not None and each.mhz < each.free_mhz]):
        return None
    ((cause, _),) = Counter(each.cause for each in held).most_common(1)
    mhz, free_mhz = fmean(each.mhz for each in held), fmean(each.free_mhz for each in held)
    share, compute_ms = len(held) / len(working), _compute_bound_ms(facts.summary) * facts.kernel_scale
    clocks = {"mhz": mhz, "free_mhz": free_mhz}
    limits = {key: mark.number(key) for key in ("limit_w", "default_limit_w") if mark.number(key)}
    return Claim(
        title="The GPU is throttled",
        lost_ms=compute_ms * share * (1 - mhz / free_mhz),
        message=f"In {len(held)} of {len(working)} readings the GPU runs at {mhz:.0f} MHz, where it could reach about "
        f"{free_mhz:.0f}, because {_CAUSES[cause].format(**limits)}. Kernels whose speed depends on the clock take "
        f"{facts.time(compute_ms)}.",
        fix=advice.free_clock(cause, limits.get("default_limit_w")),
        evidence={"cause": cause, "held_pct": 100 * share, "compute_ms": compute_ms, **clocks, **limits},
        gpu_only=True,
    )


def _held(mark: Mark, reasons: int, mhz: float, watts: float) -> _Held | None:
    """Full load at the default power limit is no fault, so a clock could rise only as far as that limit has room."""
    top_mhz, limit, default_limit = mark.number("max_mhz"), mark.number("limit_w"), mark.number("default_limit_w")
    # Power rises at least as fast as the clock does.
    powered_mhz = min(top_mhz, mhz * default_limit / watts) if watts and default_limit else top_mhz
    if reasons & _HEAT:
        return _Held("heat", mhz, powered_mhz)
    if reasons & _HARDWARE:
        return _Held("hardware", mhz, powered_mhz)
    if reasons & _POWER_CAP and 0 < limit < default_limit:
        # Near a limit the voltage rises too, and power goes about as the clock's square.
        return _Held("power_limit", mhz, min(top_mhz, mhz * (default_limit / limit) ** 0.5))
    if reasons & _CLOCK_SETTING and not reasons & _POWER_CAP:
        return _Held("clock_limit", mhz, min(powered_mhz, mark.number("default_mhz") or top_mhz))
    return None


def _compute_bound_ms(summary: Summary) -> float:
    """The time in products, convolutions and attention, less that of those which are known to wait for memory."""
    in_categories = sum(summary.categories[name].ms for name in MATRIX if name in summary.categories)
    waiting = sum(row.ms for row in summary.operators if row.category in MATRIX and row.bound == "memory")
    return max(in_categories - waiting, 0)


RULES = [Rule("throttling", throttling, cause="kernels")]

"""How many CPU cores this process may use."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

# A container's quota and its period, under cgroups v2 and v1.
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def cores_per_rank(ranks_on_machine: int) -> int:
    """Ranks that Slurm has bound to cores of their own don't share them."""
    on_machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else on_machine
    is_bound = allowed < on_machine and os.environ.get("SLURM_CPUS_PER_TASK") and "LOCAL_WORLD_SIZE" not in os.environ
    own = allowed if is_bound else allowed / ranks_on_machine
    return max(int(min(own, _quota() / ranks_on_machine)), 1)


def _quota() -> float:
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # With no limit, the quota is "max" or -1.
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf

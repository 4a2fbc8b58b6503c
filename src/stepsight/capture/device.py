"""The job's GPUs, through the torch that it has loaded. Nothing here starts CUDA or puts a context on a new GPU."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any


def cuda() -> Any:
    """`torch.cuda`, if the job has started it."""
    module = sys.modules.get("torch.cuda")
    return module if module is not None and module.is_initialized() else None


def in_use() -> list[int]:
    """The GPUs on which this process has a context, the current one first."""
    if (module := cuda()) is None:
        return []
    has_context = sys.modules["torch"]._C._cuda_hasPrimaryContext
    current = module.current_device()
    return sorted(filter(has_context, range(module.device_count())), key=lambda index: index != current)


def synchronize() -> None:
    for index in in_use():
        cuda().synchronize(index)


def set_profiling(on: bool) -> bool:
    """Call cuProfilerStart or cuProfilerStop, and say whether this thread had a context to call it in."""
    if gpus := in_use():
        with cuda().device(gpus[0]):
            (cuda().profiler.start if on else cuda().profiler.stop)()
        return True
    try:  # The job may use CUDA without torch.
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return False
    return not (driver.cuProfilerStart if on else driver.cuProfilerStop)()


def capturing_graph() -> bool:
    module = cuda()
    return module is not None and bool(module.is_current_stream_capturing())


def global_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0

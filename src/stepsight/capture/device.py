"""The job's GPUs, through the torch that it has loaded. Nothing here starts CUDA or puts a context on a new GPU."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

_SUCCESS = 0
_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def cuda() -> Any:
    """`torch.cuda`, if the job has started it."""
    module = sys.modules.get("torch.cuda")
    is_initialized = getattr(module, "is_initialized", None)  # Another thread may still be importing it.
    return module if is_initialized is not None and is_initialized() else None


def in_use() -> list[int]:
    """The GPUs on which this process has a context, the current one first."""
    if (module := cuda()) is None:
        return []
    has_context = sys.modules["torch"]._C._cuda_hasPrimaryContext
    current = module.current_device()
    return sorted(filter(has_context, range(module.device_count())), key=lambda index: index != current)


class AllocatorTotals(NamedTuple):
    """What torch's GPU allocator has done since the job began."""

    allocations: int = 0
    allocated_bytes: int = 0
    peak_reserved_bytes: int = 0


def allocator_totals(gpus: list[int]) -> AllocatorTotals:
    """Summed over these GPUs. Any thread may ask, since it makes no CUDA call."""
    allocations = allocated_bytes = peak_reserved_bytes = 0
    with suppress(RuntimeError):  # An allocator that the job has plugged in keeps no statistics.
        for gpu in gpus:
            stats = cuda().memory_stats_as_nested_dict(gpu)
            allocations += stats["allocation"]["all"]["allocated"]
            allocated_bytes += stats["allocated_bytes"]["all"]["allocated"]
            peak_reserved_bytes += stats["reserved_bytes"]["all"]["peak"]
    return AllocatorTotals(allocations, allocated_bytes, peak_reserved_bytes)


def free_bytes(gpus: list[int]) -> int:
    """On the fullest of these GPUs."""
    return min((cuda().mem_get_info(gpu)[0] for gpu in gpus), default=0)


def synchronize() -> None:
    for index in in_use():
        cuda().synchronize(index)


def on_job_gpu() -> Any:
    """torch uses the current GPU, which would put a context on GPU 0 if the job uses another."""
    gpus = in_use()
    return cuda().device(gpus[0]) if gpus else nullcontext()


def spare_graph_captures() -> None:
    """Keep this thread's CUDA calls from breaking a graph that another thread is capturing."""
    if cuda() is not None and (library := driver()):
        library.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def drain() -> None:
    """Wait for the work that is queued on the default streams. Synchronizing a device would break a graph's capture."""
    spare_graph_captures()
    for index in in_use():
        with cuda().device(index):
            event = cuda().Event(blocking=True)
            event.record(cuda().default_stream(index))
            event.synchronize()


def driver() -> ctypes.CDLL | None:
    """CUDA's driver, if the job has loaded it."""
    with suppress(OSError, AttributeError):
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    return None


def driver_is_unstarted() -> bool:
    """Whether torch could start CUDA on a GPU here, and nothing has yet. Loading the driver doesn't start it."""
    is_cuda_build = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    if not is_cuda_build or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _NOT_INITIALIZED)


def _call_driver(on: bool) -> bool:
    library = driver()
    if library is None:
        return False
    status = library.cuProfilerStart() if on else library.cuProfilerStop()
    return bool(status == _SUCCESS)


def set_profiling(on: bool) -> bool:
    """Call cuProfilerStart or cuProfilerStop, and say whether this thread had a context to call it in."""
    if threading.current_thread() is not threading.main_thread():
        with on_job_gpu():
            if _call_driver(on):  # torch's own call holds the GIL, for seconds under nsys.
                return True
    if gpus := in_use():
        with cuda().device(gpus[0]):
            if on:
                cuda().profiler.start()
            else:
                cuda().profiler.stop()
        return True
    return _call_driver(on)  # The job may use CUDA without torch.


def capturing_graph() -> bool:
    module = cuda()
    return module is not None and bool(module.is_current_stream_capturing())


def global_rank() -> int:
    return _of_job("get_rank", "RANK") or 0


def world_size() -> int:
    return _of_job("get_world_size", "WORLD_SIZE") or 1


def collectives_run_on_cpu() -> bool:
    """Whether the job's ranks communicate through gloo or MPI, whose collectives launch no kernels."""
    if (distributed := _distributed()) is None or distributed.get_world_size() == 1:
        return False
    kind = "cuda" if in_use() else "cpu"
    return any(f"{kind}:{backend}" in distributed.get_backend_config() for backend in ("gloo", "mpi"))


def _of_job(function: str, variable: str) -> int | None:
    if (distributed := _distributed()) is not None:
        return int(getattr(distributed, function)())
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _distributed() -> Any:
    """`torch.distributed`, if the job has a process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None

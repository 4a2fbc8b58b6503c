"""Small torch traces, written by hand. Times are in ms."""

import itertools
import json
from pathlib import Path

import pytest

from stepsight import markers, summarize

_ids = itertools.count(1)
GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>(int)"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"
SGEMM = "ampere_sgemm_128x64_tn"
ALIGN1 = "void cutlass::Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_nn_align1>(T1::Params)"
READ, PAGEABLE = "DtoH (Device -> Pinned)", "HtoD (Pageable -> Device)"


def event(cat, name, start, end, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": 1, "ts": start * 1e3, "dur": (end - start) * 1e3, "args": args}


def span(name, start, end):
    return [event("user_annotation", name, start, end)]


def own(name, start, end=None, number=None):
    return span(markers.to_label(name, number), start, start if end is None else end)


def kernel(launched, start, end, name=FILL, cat="kernel", **args):
    key = next(_ids)
    work = [event(cat, name, start, end, correlation=key, **args)]
    call = "cudaLaunchKernel" if cat == "kernel" else "cudaMemcpyAsync"
    return work if launched is None else [*work, event("cuda_runtime", call, launched, launched, correlation=key)]


def copy(launched, start, end, kind="HtoD (Pinned -> Device)", **args):
    return kernel(launched, start, end, f"Memcpy {kind}", "gpu_memcpy", **{"bytes": 10**6, **args})


def call(name, start, end, **args):
    return [event("cuda_runtime", name, start, end, **{"correlation": next(_ids), **args})]


def blocking_copy(called, start, end, kind, size):
    """As torch makes one: the copy, and then a wait for it."""
    work, launch = copy(called, start, end, kind, bytes=size)
    return [work, launch, *call("cudaStreamSynchronize", called + 0.001, end)]


def analyse(*groups, top=None, **options):
    """`top` holds more keys for the trace's top level."""
    events = [each for group in groups for each in group]
    Path("trace.json").write_text(json.dumps({"traceEvents": events, **(top or {})}))
    return summarize("trace.json", **options)


def ranks_in_lock_step(size, work, wire=1, first=0, count=5, late=None, name="job", world_size=None):
    """Write a trace for each rank. `work(rank, step)` gives its ms in the loader and in kernels before an all-reduce.

    `late` is a rank whose profiler takes 300 ms longer to start. Each rank has a clock of its own.
    """
    facts = {"world_size": world_size or size}
    events = [own(markers.window_mark(rank=rank, **facts), 1e3 * rank - 1) for rank in range(size)]
    starts = [300 * (rank == late) for rank in range(size)]
    for step in range(first, first + count):
        times = [work(rank, step) for rank in range(size)]
        end = max(start + sum(each) for start, each in zip(starts, times, strict=True)) + wire
        for rank, (data, computing) in enumerate(times):
            start, stop = starts[rank] + 1e3 * rank, end + 1e3 * rank
            fed, done = start + data, start + data + computing
            events[rank] += own("step", start, stop, step) + own("data", start, fed) + own("backward", fed, stop)
            events[rank] += kernel(fed + 0.001, fed + 0.001, done, GEMM) + kernel(fed + 0.002, done, stop, NCCL)
        starts = [end] * size
    files = [Path(f"{name}-{rank}.json") for rank in range(size)]
    for rank, file in enumerate(files):
        file.write_text(json.dumps({"traceEvents": events[rank] + own(markers.WINDOW_END, end + 1e3 * rank)}))
    return files


def gains(summary):
    return {each.id: pytest.approx(summary.per_step(each.lost_ms), abs=0.05) for each in summary.findings}


def slow_loader(slow):
    return lambda rank, step: (30 * (rank == slow), 60)


def even(rank, step):
    return 0, 60


def steps(length, body, count=4, baseline_ms=None, **options):
    """`body` gives a step's events from its start time."""
    groups = [own(markers.window_mark(baseline_ms=baseline_ms), -1)]
    for number in range(count):
        groups += [own("step", number * length, (number + 1) * length, number), *body(number * length)]
    return analyse(*groups, **options)

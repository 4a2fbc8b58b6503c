"""Small torch traces, written by hand. Times are in ms."""

import itertools
import json
from pathlib import Path

from stepsight import markers, summarize

_ids = itertools.count(1)
GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn"
FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>(int)"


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

"""A server's figures as text."""

from __future__ import annotations

from stepsight.summary import Percentiles, Serving
from stepsight.summary.formats import as_ms, as_size

HANDLER_COLUMNS = ["handlers", "calls", "failed", "cancelled", "p50", "p95", "first chunk"]


def headlines(serving: Serving) -> list[tuple[str, str, str]]:
    unprofiled = "" if serving.unprofiled_p50_ms is None else f"; unprofiled {as_ms(serving.unprofiled_p50_ms)}"
    rows = [("latency", as_ms(serving.latency.p50_ms), _tail(serving.latency) + unprofiled)]
    if serving.first_chunk.p50_ms is not None:
        rows.append(("first chunk", as_ms(serving.first_chunk.p50_ms), _tail(serving.first_chunk)))
    rows.append(("calls a second", f"{serving.calls_per_s:.1f}", f"with {serving.concurrency:.1f} open at a time"))
    if serving.gpu_ms_per_call is not None:
        copied = f"{as_size(serving.h2d_bytes_per_call)} copied in and {as_size(serving.d2h_bytes_per_call)} out"
        rows.append(("GPU time a call", as_ms(serving.gpu_ms_per_call), copied))
    return rows


def handler_rows(serving: Serving) -> list[list[str]]:
    """One handler would only repeat the headlines."""
    return [
        [
            name,
            *map(str, (each.calls, each.failed, each.cancelled)),
            *map(as_ms, (each.latency.p50_ms, each.latency.p95_ms, each.first_chunk.p50_ms)),
        ]
        for name, each in serving.handlers.items()
        if len(serving.handlers) > 1
    ]


def _tail(times: Percentiles) -> str:
    return f"median; p95 {as_ms(times.p95_ms)}, p99 {as_ms(times.p99_ms)}"

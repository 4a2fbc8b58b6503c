"""What a window costs a live server: `python benchmarks/serving.py [TOOL...]`, on a GPU.

For each tool it starts examples/serve_text.py under `stepsight run`, keeps CLIENTS (8) streaming 16 tokens each, and
sends `stepsight trigger`. The time from the trigger until the summary is logged is compared with the 10 s before it.
A call counts in each of those spans that it overlaps.
"""

from __future__ import annotations

import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

CLIENTS = int(os.environ.get("CLIENTS", 8))
WARM_UP_S, BASELINE_S, AFTER_S, PATIENCE_S = 4, 10, 5, 200
BEAT_S = 0.002
EXAMPLES = Path(__file__).absolute().parent.parent / "examples"
STEPSIGHT = (sys.executable, "-m", "stepsight")
Sample = tuple[float, float]  # When something began, and how long it took.


async def serve(port: int, app: str, folder: str) -> None:
    """The example, beside a task that notes how late the event loop wakes it."""
    import uvicorn

    sys.path.insert(0, folder)

    async def beat() -> None:
        with open("lags", "w", buffering=1) as lags:
            while True:
                began = time.time()
                await asyncio.sleep(BEAT_S)
                if (lag := time.time() - began - BEAT_S) > BEAT_S:
                    print(began, lag, file=lags)

    beating = asyncio.create_task(beat())
    await uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning")).serve()
    beating.cancel()


def between(samples: list[Sample], start: float, end: float) -> list[float]:
    return [round(seconds * 1e3, 1) for began, seconds in samples if began + seconds > start and began < end] or [0]


async def measure(tool: str, folder: Path) -> dict[str, object]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = (
        sys.executable,
        str(Path(__file__).absolute()),
        "--serve",
        str(port),
        "serve_text:app",
        "--app-dir",
        str(EXAMPLES),
    )
    command = (*STEPSIGHT, "run", "--tool", tool, "--skip", str(10**9), "--", *script)
    server = subprocess.Popen(command, cwd=folder, env=os.environ | {"WANDB_MODE": "offline"})
    calls: list[Sample] = []
    texts, deadline = set(), time.time() + 2 * PATIENCE_S

    async def client(http: httpx.AsyncClient) -> None:
        while True:
            began = time.time()
            try:
                texts.add((await http.get("/generate", params={"prompt": "The GPU was"})).raise_for_status().text)
                calls.append((began, time.time() - began))
            except httpx.ConnectError:
                await asyncio.sleep(0.2)

    async def wait_until(pattern: str | None) -> None:
        while not (list(folder.glob(pattern)) if pattern else calls):
            if time.time() > deadline or server.poll() is not None:
                raise SystemExit(f"the server gave no {pattern or 'answer'}")
            await asyncio.sleep(0.05)

    def memory_mb() -> int:
        family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        return max(each.memory_info().rss for each in family) >> 20

    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, trust_env=False) as http:
        clients = [asyncio.create_task(client(http)) for _ in range(CLIENTS)]
        try:
            await wait_until(None)
            await asyncio.sleep(WARM_UP_S + BASELINE_S)
            triggered, memory_before = time.time(), memory_mb()
            await asyncio.to_thread(subprocess.run, (*STEPSIGHT, "trigger", str(server.pid)), check=True)
            await wait_until("stepsight-out/*/summary.json")
            await wait_until("wandb/offline-run-*")
            logged = time.time()
            await asyncio.sleep(AFTER_S)
            memory_after, failed = memory_mb(), sum(each.done() for each in clients)
        finally:
            for each in clients:
                each.cancel()
            server.terminate()
    server.wait(PATIENCE_S)

    lags = [(float(began), float(lag)) for began, lag in map(str.split, (folder / "lags").read_text().splitlines())]
    (file,) = folder.glob("stepsight-out/*/summary.json")
    summary = json.loads(file.read_text())
    spans = {"before": (triggered - BASELINE_S, triggered), "window": (triggered, logged), "after": (logged, 1e18)}
    figures: dict[str, object] = {"tool": summary["source"]["tool"], "failed_clients": failed, "texts": len(texts)}
    for name, span in spans.items():
        latency = between(calls, *span)
        figures[name] = {
            "median_ms": statistics.median(latency),
            "worst_ms": max(latency),
            "worst_loop_lag_ms": max(between(lags, span[0], min(span[1], logged + AFTER_S))),
        }
    figures["seconds_to_summary"] = round(logged - triggered, 1)
    figures["capture_mb"] = round(file.with_name(summary["source"]["file"]).stat().st_size / 1e6, 1)
    return figures | {"memory_mb": [memory_before, memory_after]}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        asyncio.run(serve(int(sys.argv[2]), sys.argv[3], sys.argv[5]))
    else:
        for name in sys.argv[1:] or ("torch", "nsys", "ncu"):
            with tempfile.TemporaryDirectory() as scratch:
                print(json.dumps(asyncio.run(measure(name, Path(scratch)))), flush=True)

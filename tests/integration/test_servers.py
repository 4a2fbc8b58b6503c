"""Decorated handlers in real servers, on loopback."""

import asyncio
import json
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from servers import serving, uvicorn
from support import EXAMPLES, JOBS, PYTHON, STEPSIGHT, OfflineRun, offline_runs, run, script, wait_for, windows
from wandb_server import WandbServer

WEB_APP = uvicorn("web_app:app", JOBS)
PATHS = ("/sync", "/async", "/stream", "/async-stream", "/decorated-stream")


def options(**given):
    return {"PROFILED": json.dumps(given)}


def traffic(server, numbers, clients=64):
    """Each number gives one call. Some raise, some break off in a stream, and some clients leave in one."""
    answers, numbers = {}, iter(numbers)

    async def client():
        for n in numbers:
            path = PATHS[n % 5]
            leaves = n % 5 >= 3 and n % 3 == 0
            body = {"n": n} if path == "/async" else None
            answers[n] = await server.exchange(f"{path}?n={n}", body, f"{n}.0 ".encode() if leaves else None)

    async def main():
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(main())
    return answers


def until(server, condition, clients=4):
    def more():
        traffic(server, [1, 2, 4, 5, 8] * 2, clients)
        return condition()

    wait_for(more)


def finished_runs(count):
    wait_for(lambda: len(runs := offline_runs()) == count and all(each.exit_code == 0 for each in runs))
    return offline_runs()


def test_five_thousand_calls_from_64_clients_through_several_windows():
    with serving(*WEB_APP) as bare:
        expected, schema = traffic(bare, range(5000)), bare.get("/openapi.json")
    assert {answer[0][9:12] for answer in expected.values()} == {b"200", b"418", b"500"}

    env = options(skip=200, count=150, every=1000, trackers=["wandb"]) | {"WITH_TORCH": "1"}
    with serving(*WEB_APP, env=env) as server:
        answers, states = {}, []
        for block in range(5):
            answers |= traffic(server, range(block * 1000, (block + 1) * 1000))
            wait_for(lambda: not server.state()["open"], 20)
            wait_for(lambda block=block: server.log().count("Saved in") == block + 1)
            states.append(server.state(collect=True))
        assert server.get("/openapi.json") == schema
        assert server.state()["streams"] == 0
    assert answers == expected
    assert "warning" not in server.log()
    assert states[-1]["blocks"] - states[1]["blocks"] < 2000  # Under one object for each of 3,000 calls.
    assert states[-1]["rss"] - states[1]["rss"] < 10 * 2**20

    found, (wandb_run,) = windows(), finished_runs(1)
    rows = wandb_run.rows("stepsight/latency_p50_ms")
    assert len(found) == len(rows) == len(wandb_run.uploaded()) == 5
    for block, (summary, row) in enumerate(zip(found, rows, strict=True)):
        served = summary["serving"]
        assert block * 1000 + 200 <= summary["steps"]["first"] == row["stepsight/first_step"] < (block + 1) * 1000
        assert (summary["source"]["tool"], served["calls"], served["unfinished"]) == ("torch", 150, 0)
        assert min(served["failed"], served["cancelled"]) > 0
        assert len(served["handlers"]) == 5
        assert set(served["phases"]) == {"compute", "prefill", "decode"}
        assert row["stepsight/latency_p99_ms"] == served["latency"]["p99_ms"] >= served["latency"]["p50_ms"]
        assert row["stepsight/first_chunk_p50_ms"] == served["first_chunk"]["p50_ms"]
        assert row["stepsight/calls_per_s"] == served["calls_per_s"]
        assert row["stepsight/phases/decode_host_ms"] == served["phases"]["decode"]["host_ms"]


def test_under_nsys_each_call_has_a_range_and_none_stays_open(nsys):
    """The user's own nsys records the whole run."""
    command = (nsys, "profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none", "--export=sqlite", "-o", "own")
    with serving(*command, *WEB_APP, env=options(skip=100, count=50)) as server:
        traffic(server, range(600))
        wait_for(lambda: not server.state()["open"])
        psutil.Process(server.state()["pid"]).send_signal(signal.SIGINT)
        server.process.wait(120)
    payload = "max(coalesce(int64Value, -1), coalesce(uint64Value, -1))"
    with sqlite3.connect("own.sqlite") as db:
        ranges = db.execute(
            f"select value, end, {payload} from NVTX_EVENTS join StringIds on textId = id where eventType = 60"
        ).fetchall()
    assert sorted(number for name, _, number in ranges if name == "step") == list(range(600))
    assert all(end is not None for _, end, _ in ranges)
    assert json.loads(run(*STEPSIGHT, "summarize", "--json", "own.sqlite").stdout)["serving"]["calls"] == 50


@pytest.mark.parametrize("tool", ["torch", "nsys"])
def test_a_trigger_gives_each_worker_a_window_and_a_run_in_one_group(request, tool):
    if tool == "nsys":
        request.getfixturevalue("nsys")
    command = (*STEPSIGHT, "run", "--tool", tool, "--", *WEB_APP, "--workers", "2")
    with serving(*command, env=options(skip=None, count=10, trackers=["wandb"])) as server:
        workers = set()
        until(server, lambda: workers.add(server.state()["pid"]) or len(workers) == 2, clients=10)
        sockets = [each for pid in workers for each in psutil.Process(pid).net_connections()]
        assert {each.laddr.port for each in sockets if each.status == "LISTEN"} == {server.port}
        assert not windows()
        asked = run(*STEPSIGHT, "trigger", server.process.pid).stdout
        assert all(str(pid) in asked for pid in workers)
        until(server, lambda: len(windows()) == 2, clients=10)
    assert {(each["serving"]["pid"], each["steps"]["count"]) for each in windows()} == {(pid, 10) for pid in workers}
    assert {each["source"]["tool"] for each in windows()} == {"host" if tool == "torch" else "nsys"}
    first, second = finished_runs(2)
    assert first.run.run_group == second.run.run_group != ""
    assert first.run.run_id != second.run.run_id
    assert len(first.rows("stepsight/calls")) == len(second.rows("stepsight/calls")) == 1


def test_a_window_that_is_being_analysed_is_logged_after_the_server_is_killed():
    with serving(*WEB_APP, env=options(skip=2, count=3, trackers=["wandb"]), stop=signal.SIGKILL) as server:
        helpers = psutil.Process(server.process.pid).children
        until(server, lambda: any("wandb.own_run" in " ".join(each.cmdline()) for each in helpers()))
        time.sleep(0.1)
    assert [row["stepsight/calls"] for row in finished_runs(1)[0].rows("stepsight/calls")] == [3]


def test_ncu_is_started_by_the_window_of_a_uvicorn_app(stand_in):
    with serving(*STEPSIGHT, "run", "--tool", "ncu", "--", *WEB_APP, env=options(skip=3, count=4)) as server:
        until(server, windows)
    (summary,) = windows()
    assert (summary["source"]["tool"], summary["steps"]["stage"], summary["steps"]["count"]) == ("ncu", "serve", None)
    assert summary["steps"]["first"] >= 3
    assert "--server" not in server.log()


@pytest.mark.parametrize(
    ("command", "attaches"),
    [
        (("--", *WEB_APP), False),
        (("--deep", "--", PYTHON, EXAMPLES / "serve_litserve.py"), False),
        (("--", PYTHON, "-c", "from stepsight import annotate, profiled"), False),
        (("--", PYTHON, "-c", "import stepsight; profiled = 1"), True),
        (("--", PYTHON, EXAMPLES / "train_huggingface.py"), True),
        (("--no-server", "--", *WEB_APP), True),
        (("--server", "--", PYTHON, EXAMPLES / "plain_loop.py"), False),
    ],
)
def test_ncu_holds_a_server_from_its_start(nsys, ncu, command, attaches):
    tool = () if "--deep" in command else ("--tool", "ncu")
    printed = run(*STEPSIGHT, "run", "--dry-run", *tool, *command).stdout
    assert ("--mode=attach" in printed, "--profile-from-start=off" in printed) == (attaches, True)
    assert f"--launch-count={50 if attaches else 5} " in printed


def test_a_server_that_the_scan_missed_is_warned(stand_in):
    job = "import stepsight, time; getattr(stepsight, 'profiled')(time.sleep)(0.5)"
    assert "--server" in run(*STEPSIGHT, "run", "--tool", "ncu", "--", PYTHON, "-c", job).stderr


def test_stop_after_window_ends_a_server(nsys):
    with serving(*STEPSIGHT, "run", "--stop-after-window", "--", *WEB_APP, env=options(skip=0, count=3)) as server:
        with pytest.raises(ConnectionError):
            until(server, lambda: False)
        assert server.process.wait(90) == 0
    assert windows()[0]["steps"]["count"] == 3


LONE = """
    import os, sys, time, stepsight
    from stepsight.session.calls.call import CallRegistry

    @stepsight.profiled(skip=None, count=100)
    def handler():
        time.sleep(0.01)

    def serve():
        handler.arm()
        while CallRegistry.current.ended_in_window is None:
            time.sleep(0.01)
        time.sleep(0.05)
        for _ in range(3):
            handler()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("serve()", 0),
        ("serve(); 1 / 0", 1),
        ("serve(); os.kill(os.getpid(), 15); time.sleep(30)", -15),
        ("handler(); worker = __import__('multiprocessing').Process(target=serve); worker.start(); worker.join()", 0),
    ],
)
def test_an_open_window_is_kept_when_the_process_ends(ending, status):
    run(PYTHON, script(f"{LONE}\n    {ending}"), status=status)
    assert [each["steps"]["count"] for each in windows()] == [3]


def test_a_forked_worker_takes_a_trigger_before_its_first_call():
    job = """
        import os, subprocess, sys, time, stepsight
        handler = stepsight.profiled(skip=None, count=2)(lambda: time.sleep(0.01))
        if worker := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
        subprocess.run([sys.executable, "-m", "stepsight", "trigger", str(os.getpid())], check=True)
        while not handler.summaries:
            handler()
    """
    asked = run(PYTHON, script(job), timeout=90).stdout
    assert f"process {windows()[0]['serving']['pid']} " in asked


def test_too_few_calls_are_explained():
    said = run(PYTHON, "-c", "import stepsight; stepsight.profiled(skip=5)(print)()").stderr
    assert "ended after call 0" in said


def test_windows_join_the_servers_own_run_without_waiting_for_its_rows():
    job = """
        import asyncio, os, stepsight, wandb
        run = wandb.init()

        @stepsight.profiled(skip=1, count=2, every=30, trackers=["wandb"])
        async def handler():
            await asyncio.sleep(0.05)

        async def main():
            while run.step < 2:
                await handler()

        asyncio.run(asyncio.wait_for(main(), 90))
    """
    run(PYTHON, script(job))
    assert len(OfflineRun().rows("stepsight/latency_p95_ms")) == len(windows()) >= 2


@pytest.mark.parametrize("has_key", [True, False])
@pytest.mark.provokes("UsageError")
def test_the_run_that_is_started_online(has_key):
    job = "import stepsight, time; f = stepsight.profiled(skip=1, count=2, trackers=['wandb'])(time.sleep)"
    with WandbServer(state="running") as server:
        env = {name: value for name, value in server.environment.items() if has_key or name != "WANDB_API_KEY"}
        done = run(PYTHON, "-c", f"{job}; [f(0.1) for _ in range(9)]", env=env)
    assert [row["stepsight/calls"] for row in server.streamed("wandb-history.jsonl")] == [2] * has_key
    assert ("could not log a window to W&B" in done.stderr) != has_key
    assert len(windows()) == 1


@pytest.mark.provokes("StepsightError")
def test_a_cpp_exception_in_torchs_profiler_does_not_end_the_process():
    job = """
        import time, torch, stepsight
        from stepsight.capture.torch import kineto

        kineto._SYMBOLS = ("_ZSt17__throw_bad_allocv", *kineto._SYMBOLS[1:])
        handler = stepsight.profiled(skip=0, count=1, every=20)(lambda: time.sleep(0.02))
        for _ in range(100):
            handler()
        print(int(torch.ones(2).sum()))
    """
    done = run(PYTHON, script(job))
    assert done.stdout == "2\n"
    assert done.stderr.count("torch's profiler failed") == 1


def test_the_text_example():
    with serving(*uvicorn("serve_text:app", EXAMPLES)) as server, ThreadPoolExecutor(3) as pool:
        path = "/generate?prompt=The+capital+of+France+is&tokens=4"
        texts = set(pool.map(server.get, [path] * 45))
    (text,), (wandb_run,), (summary,) = texts, finished_runs(1), windows()
    served = summary["serving"]
    assert len(text.split()) >= 3
    assert (served["calls"], set(served["phases"])) == (16, {"prefill", "decode"})
    assert served["first_chunk"]["p50_ms"] < served["latency"]["p50_ms"]
    assert wandb_run.rows("stepsight/calls")[0]["stepsight/latency_p50_ms"] == served["latency"]["p50_ms"]


def test_a_streaming_litserve_worker_keeps_its_open_window_at_shutdown():
    job = """
        import sys, litserve, stepsight

        class Counter(litserve.LitAPI):
            @stepsight.profiled(skip=0, count=500)
            def predict(self, request):
                yield from range(3)

            def encode_response(self, numbers):
                yield from map(str, numbers)

        if __name__ == "__main__":
            server = litserve.LitServer(Counter(stream=True))
            server.run(host="127.0.0.1", port=int(sys.argv[-1]), generate_client_file=False)
    """
    with serving(PYTHON, script(job), ready="/health", stop=signal.SIGINT) as server:
        assert {server.get("/predict", {"n": 1}) for _ in range(20)} == {"012"}
    wait_for(windows)
    assert windows()[0]["serving"]["first_chunk"]["p50_ms"] > 0


def test_the_litserve_example():
    with serving(PYTHON, EXAMPLES / "serve_litserve.py", ready="/health") as server:
        answers = set()
        wait_for(lambda: answers.add(server.get("/predict", {"input": [1, 2, 3, 4]})) or windows())
    (answer,), (summary,), (wandb_run,) = answers, windows(), finished_runs(1)
    assert json.loads(answer)["label"] in range(3)
    assert summary["serving"]["handlers"]["Classifier.predict"]["calls"] == 20
    assert summary["serving"]["pid"] != server.process.pid
    assert len(wandb_run.rows("stepsight/phases/forward_host_ms")) == 1

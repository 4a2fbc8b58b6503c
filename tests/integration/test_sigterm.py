"""SIGTERM inside a window: what was recorded is saved, and the job ends as it would have, in time."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from servers import gunicorn, serving, uvicorn
from support import PYTHON, STEPSIGHT, run, script, spans, wait_for, windows

from stepsight.session.sigterm import guard as sigterm

LOOP = """
    import ctypes, os, signal, sys, threading, time, torch, stepsight
    from stepsight.session.sigterm import guard as sigterm

    sigterm.GRACE_S, sigterm._KILL_DELAY_S = 1, {kill_delay}
    {before}
    with stepsight.Profiler(skip=1, count=3) as profiler:
        for index in profiler.steps(range(6)):
            if index == {step}:
                {inside}
    {after}
"""
SERVER = """
    import os, signal, stepsight, torch
    from fastapi import FastAPI
    from stepsight.session.sigterm.guard import SigtermGuard

    class Tracker:
        def log(self, summary, files):
            open("logged", "w").close()

    profiled = stepsight.profiled(skip=None, count=50, time_limit_s=300, trackers=[Tracker()] if {tracked} else None)
    app = FastAPI()

    @app.get("/predict")
    @profiled
    {kind} predict():
        return float(torch.ones(8).sum())

    @app.get("/arm")
    def arm():
        profiled.arm()

    @app.get("/ready")
    def ready():
        recording = stepsight.session.calls.call.CallRegistry.current.ended_in_window is not None
        return recording and SigtermGuard.current is not None

    def wsgi(environment, start_response):
        answer = {{"/predict": predict, "/arm": arm, "/ready": ready}}[environment["PATH_INFO"]]()
        start_response("200 OK", [])
        return [str(answer).lower().encode()]
"""


def loop(inside, step=2, before="", after="", kill_delay=60):
    return script(LOOP.format(inside=inside, step=step, before=before, after=after, kill_delay=kill_delay))


def status_after_sigterm(job, **options):
    """The job prints a line, and then gets stuck."""
    with subprocess.Popen([PYTHON, job], stdout=subprocess.PIPE, **options) as process:
        try:
            assert process.stdout.readline()
            time.sleep(1)
            process.terminate()
            return process.wait(50)
        finally:
            process.kill()


def test_the_deadline_is_within_the_documented_25_seconds():
    assert sigterm.GRACE_S + sigterm._KILL_DELAY_S < 25


@pytest.mark.parametrize("step", [2, 5], ids=["in the window", "during its analysis"])
def test_a_rank_that_waits_in_a_collective_ends_by_the_signal(step):
    join = "torch.distributed.init_process_group('gloo', f'file://{os.getcwd()}/store', rank=%d, world_size=2)"
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    job = loop("print(flush=True); torch.distributed.all_reduce(torch.ones(1))", step, before=join % 0)
    with subprocess.Popen([PYTHON, "-c", f"import os, time, torch; {join % 1}; time.sleep(600)"], env=env) as peer:
        try:
            assert status_after_sigterm(job, env=env) == -signal.SIGTERM
        finally:
            peer.kill()
    if step == 5:
        wait_for(windows)
        assert spans() == [(1, 3)]


def test_a_main_thread_that_never_releases_the_gil_is_killed():
    assert status_after_sigterm(loop("print(flush=True); sum(range(10**12))", kill_delay=0.5)) == -signal.SIGKILL


def test_a_handler_that_the_job_installs_inside_a_window_decides_alone():
    """It calls the one that it replaced, as Lightning's does, and outlasts the deadline."""
    install = "earlier = signal.signal(signal.SIGTERM, own := lambda *given: (print('mine'), earlier(*given)))"
    inside = f"{install}; os.kill(os.getpid(), signal.SIGTERM); time.sleep(6)"
    done = run(PYTHON, loop(inside, after="assert signal.getsignal(signal.SIGTERM) is own", kill_delay=4))
    assert (done.stdout, spans()) == ("mine\n", [(1, 3)])


def test_a_native_handler_is_left_alone():
    before = "import faulthandler; faulthandler.register(signal.SIGTERM, all_threads=False)"
    done = run(PYTHON, loop("signal.raise_signal(signal.SIGTERM)", before=before, after="signal.raise_signal(15)"))
    assert (done.stderr.count("most recent call first"), spans()) == (2, [(1, 3)])


@pytest.mark.parametrize("place", ["before", "inside"])
def test_the_jobs_own_wakeup_file_stays_and_the_earlier_one_can_be_put_back(place):
    own = "own = os.pipe2(os.O_NONBLOCK)[1]; earlier = signal.set_wakeup_fd(own)"
    run(PYTHON, loop(**{"inside": "pass", place: own}, after="assert signal.set_wakeup_fd(earlier) == own"))
    assert spans() == [(1, 3)]


def test_other_signals_start_no_deadline_and_nothing_is_left_afterwards():
    inside = "signal.signal(signal.SIGUSR1, lambda *_: None); signal.raise_signal(signal.SIGUSR1); time.sleep(2)"
    after = "import psutil; assert (signal.set_wakeup_fd(-1), psutil.Process().children()) == (-1, [])"
    run(PYTHON, loop(inside, after=after, kill_delay=0.1))
    assert spans() == [(1, 3)]


@pytest.mark.parametrize(
    ("command", "kind", "status"),
    [
        (uvicorn("app:app", "."), "async def", -signal.SIGTERM),
        (uvicorn("app:app", "."), "def", -signal.SIGTERM),
        (gunicorn("app:app", "--worker-class=uvicorn.workers.UvicornWorker"), "async def", 0),
        (gunicorn("app:app", "--worker-class=uvicorn.workers.UvicornWorker", "--preload"), "def", 0),
        (gunicorn("app:wsgi"), "def", 0),
        (gunicorn("app:wsgi", "--threads=2"), "def", 0),
        ((*STEPSIGHT, "run", "--", *gunicorn("app:app", "--worker-class=uvicorn.workers.UvicornWorker")), "def", 0),
    ],
    ids=["uvicorn", "uvicorn-threads", "gunicorn-uvicorn", "gunicorn-preload", "gunicorn", "gunicorn-threads", "nsys"],
)
def test_a_server_saves_its_open_window_with_no_lifespan_hook(request, command, kind, status):
    if "run" in command:
        request.getfixturevalue("nsys")
    stop_in_a_window(command, SERVER.format(kind=kind, tracked=False), status)
    wait_for(windows)
    assert [(each["source"]["tool"], each["steps"]["count"]) for each in windows()] == [("torch", 4)]


def test_a_tracker_in_the_servers_process_gets_that_window():
    patient = (
        "    stepsight.session.sigterm.server.HANDLER_DELAY_S = stepsight.session.calls.driver.HURRIED_WAIT_S = 100\n"
    )
    stop_in_a_window(uvicorn("app:app", "."), SERVER.format(kind="def", tracked=True) + patient, -signal.SIGTERM)
    assert Path("logged").exists()


def stop_in_a_window(command, app, status):
    script(app, "app.py")
    with serving(*command, ready="/ready") as server:
        server.get("/arm")
        wait_for(lambda: server.get("/ready") == "true")
        time.sleep(0.2)
        assert [server.get("/predict") for _ in range(4)] == ["8.0"] * 4
    assert server.process.returncode == status


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's struct sigaction")
def test_a_servers_handler_is_called_once_in_time_and_comes_back_as_it_was():
    job = """
        import ctypes, os, signal, time, stepsight
        from stepsight.session.sigterm import server as sigterm

        def flags():
            ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action := ctypes.create_string_buffer(152))
            return action.raw[136:140]

        class Stuck:
            def log(self, summary, files):
                time.sleep(600)

        signal.signal(signal.SIGTERM, own := lambda *_: print("mine"))
        signal.siginterrupt(signal.SIGTERM, False)
        sigterm.HANDLER_DELAY_S, before = 1, flags()
        handler = stepsight.profiled(skip=0, count=10**6, trackers=[Stuck()])(time.sleep)
        while signal.getsignal(signal.SIGTERM) is own:
            handler(0.01)
        assert flags() == before
        signal.raise_signal(signal.SIGTERM)
        assert (signal.getsignal(signal.SIGTERM), flags()) == (own, before)
        os._exit(0)
    """
    assert run(PYTHON, "-u", script(job), timeout=60).stdout == "mine\n"

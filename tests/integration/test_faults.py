"""Faults while a real job records in its own process, as a loop and as a server."""

import shutil
import signal

import pytest
from faults import OUT, STATUS, contents, fill, remount
from support import PYTHON, executable, wait_for, windows

from stepsight import summarize

pytestmark = pytest.mark.provokes("StepsightError")

each_front_end = pytest.mark.parametrize("kind", ["loop", "server"])
WHOLE = ["capture.pt.trace.json", "report.html", "summary.json"]


def python_whose_workers_hang():
    """Each has a child in a session of its own, as `nsys export` is."""
    path = executable(
        "python", f'case "$*" in *stepsight.session.worker*) setsid sleep 900 >&- & wait;; esac\nexec {PYTHON} "$@"'
    )
    return f"sys.executable = {path!r}"


def is_sleeping(words):
    return words == ["sleep", "900"]


@each_front_end
def test_a_folder_that_fills_turns_read_only_or_vanishes_costs_only_those_windows(site, kind):
    site.mount(OUT, "8m")
    job = site.start(kind, "torch")
    job.do("window()")
    site.remember()

    job.do("enter()")
    filler = fill(OUT, leaving=4096)
    job.do("leave(); front_end.close(); window()")
    assert "Is the disk full?" in job.said
    assert shutil.disk_usage(OUT).free == 4096 or len(list(OUT.glob("run-*.json"))) > 1  # One fits in that block.
    filler.unlink()
    assert contents() == [WHOLE]

    job.do("enter()")
    next(folder for folder in OUT.glob("2*") if not any(folder.iterdir())).rmdir()
    job.do("leave(); front_end.close(); import gc; gc.collect(); enter()")  # torch lets go of its files.
    remount(OUT, "ro")
    job.do("leave(); front_end.close()")
    remount(OUT, "rw")

    steps = 4 if kind == "loop" else 3  # A window's, with its detail.
    assert job.do("window()") == 6 * steps
    assert job.end() == STATUS
    assert [summary["steps"]["first"] for summary in windows()] == [0, 5 * steps]
    site.check()


def test_a_summary_that_does_not_fit_leaves_its_capture_and_no_fragment(site):
    site.mount(OUT, "1m")
    job = site.start("loop")
    fill(OUT, leaving=8192)
    job.do("window()")
    assert job.end() == STATUS
    assert "No space left on device" in job.said
    assert contents() == [["host.trace.json"]]
    site.check()


@each_front_end
@pytest.mark.provokes("OSError", "FileNotFoundError")
def test_a_worker_that_is_missing_killed_or_hung_and_a_tracker_that_raises(site, kind):
    job = site.start(kind)
    job.do("first.error = OSError('down'); window(); assert second.windows == 1")
    assert "OSError: down" in job.said
    site.remember()

    job.do("python, sys.executable = sys.executable, '/absent/python'; window()")
    assert "could not start" in job.said

    job.do(f"{python_whose_workers_hang()}; enter(); leave()")
    wait_for(lambda: site.processes(is_sleeping))
    site.send(signal.SIGKILL, lambda words: "stepsight.session.worker" in words)
    job.do("front_end.close()")
    assert "memory runs out, and ended with status -9. To try again: stepsight summarize" in job.said
    wait_for(lambda: not site.processes(is_sleeping))

    job.do("limit(ANALYSIS_TIMEOUT_S=1); window(); limit(ANALYSIS_TIMEOUT_S=180)")
    assert job.do("sys.executable = python; window(); assert second.windows == 2") == 15
    assert job.end() == STATUS
    assert [summary["steps"]["first"] for summary in windows()] == [0, 12]
    assert [summarize(file).steps.count for file in OUT.glob("*/host.trace.json")] == [3] * 5
    site.check()


def test_workers_that_keep_hanging_hold_up_the_job_once(site):
    job = site.start("loop")
    job.do(f"{python_whose_workers_hang()}; limit(ANALYSIS_TIMEOUT_S=1); window(); limit(ANALYSIS_TIMEOUT_S=900)")
    assert job.do("for _ in range(6): enter(), leave()") == 21
    assert "earlier analyses are stuck" in job.said
    wait_for(lambda: len(site.processes(is_sleeping)) == 4)
    site.send(signal.SIGKILL, lambda words: "stepsight.session.worker" in words)
    assert job.end() == STATUS
    site.check()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hung_worker_does_not_outlive_its_limit_when_the_job_is_gone(site, number):
    job = site.start("loop")
    job.do(f"{python_whose_workers_hang()}; limit(ANALYSIS_TIMEOUT_S=3, HURRIED_WAIT_S=0); enter(); leave()")
    assert job.signal(number) == -number
    assert contents() == [["host.trace.json"]]
    site.check()


@each_front_end
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_inside_a_window(site, kind, number):
    job = site.start(kind, "torch")
    job.do("window(); limit(GRACE_S=500, HURRIED_WAIT_S=180); enter()")
    site.remember()
    assert job.signal(number) == -number
    assert [summary["steps"]["count"] for summary in windows()] == ([3, 1] if number == signal.SIGTERM else [3])
    site.check()


def test_sigterm_stays_sigterm_when_saving_takes_too_long(site):
    job = site.start("loop")
    job.do("first.log = lambda *_: time.sleep(900); limit(GRACE_S=1); enter()")
    assert job.signal(signal.SIGTERM) == -signal.SIGTERM
    site.check()


def test_jobs_that_open_the_same_window_in_one_folder_keep_apart(site, nsys, stand_in):
    jobs = [
        site.start("loop", tool=tool) for tool in (None, None, "--tool nsys", "--tool nsys", "--tool ncu --no-server")
    ]
    for line in ("time.strftime = lambda *_: '20260101-000000'; enter()", "leave()"):
        for job in jobs:
            job.do(line)
    assert [job.end() for job in jobs] == [STATUS] * 5
    assert sorted(summary["source"]["tool"] for summary in windows()) == ["host", "host", "ncu", "nsys", "nsys"]
    assert [len(names) for names in contents()] == [3] * 5
    site.check()

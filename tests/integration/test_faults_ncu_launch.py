"""The real ncu launches a job, over a driver with no device, and is killed or hangs. The stand-in does the rest."""

import ctypes
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from faults import CHILDREN, OUT, STATUS, is_in_ncus_group, is_launching_ncu, is_ncu_itself
from support import JOBS, executable, skip_outside_ci, windows

pytestmark = pytest.mark.provokes("StepsightError")

LIMITS = {"launcher.ncu.measurement.SILENCE_S": 2, "launcher.running._ABORT_WAIT_S": 2}
PTRACE_ATTACH = 16
FAULTS = pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])


@pytest.fixture
def start(site, ncu, stand_in):
    if not shutil.which("gcc"):
        skip_outside_ci("gcc is not on PATH. Install Debian's gcc and libc6-dev.")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "libcuda.so.1", JOBS / "no_gpu_driver.c"], check=True)
    real = f'LD_LIBRARY_PATH="{Path.cwd()}" exec "{ncu}" "$@"'  # nsys can't launch a job over that driver.
    script = f'case "$*" in *supervisor.py*) {real};; esac\nexec "{stand_in.path}" "$@"'
    env = {"STEPSIGHT_NCU": executable("bin/ncu", script)}

    def start(flags):
        job = site.start("loop", tool=flags if "--deep" in flags else f"--tool ncu {flags}", limits=LIMITS, env=env)
        if "--deep" not in flags:
            job.do("assert 'libTreeLauncher' in open('/proc/self/maps').read()")
        return job

    return start


def check_aborted(job, number):
    job.check_aborted(number)
    assert len(re.findall("warning: (?!the whole job is slower|GPU counters)", job.said)) == 1, job.said


@FAULTS
@pytest.mark.parametrize("victims", [is_ncu_itself, is_launching_ncu, is_in_ncus_group])
def test_the_job_is_ended_and_its_open_window_is_summarized(site, start, number, victims):
    job = start("--no-server")
    job.do("enter()")
    site.send(number, victims)
    check_aborted(job, number)
    (summary,) = windows()
    assert (summary["source"]["tool"], summary["gpu"]["kernel_count"]) == ("ncu", 12)
    assert summary["notes"][0].startswith("The job was ended early: the ncu that launched the job")
    site.check()


@FAULTS
@pytest.mark.parametrize("flags", ["--no-server", "--server", "--from-start", "--replay-mode application"])
def test_a_job_that_waits_for_ncu_is_ended_with_nothing_measured(site, start, number, flags):
    job = start(flags)
    site.send(number, is_ncu_itself)
    job.tell(CHILDREN[0])
    check_aborted(job, number)
    assert list(OUT.glob("*")) == []
    site.check()


def test_a_window_whose_analysis_cannot_start_under_a_hung_ncu_is_summarized(site, start):
    job = start("--no-server")
    job.do("enter()")
    site.send(signal.SIGSTOP, is_ncu_itself)
    job.tell("leave(); front_end.close()")
    check_aborted(job, signal.SIGSTOP)
    assert [each["gpu"]["kernel_count"] for each in windows()] == [12]
    site.check()


def test_a_window_whose_analysis_is_under_way_is_summarized(site, start):
    job = start("--no-server")
    job.do("enter(); leave()")
    site.send(signal.SIGKILL, is_ncu_itself)
    check_aborted(job, signal.SIGKILL)
    assert [each["gpu"]["kernel_count"] for each in windows()] == [12]
    site.check()


def test_a_finished_window_stays_as_it_is(site, start):
    job = start("--no-server")
    job.do("window()")
    site.remember()
    site.send(signal.SIGKILL, is_ncu_itself)
    check_aborted(job, signal.SIGKILL)
    assert len(windows()) == 1
    site.check()


def test_sigterm_comes_first_and_sigkill_reaches_other_sessions(site, start):
    job = start("--no-server")
    job.do("import signal; signal.signal(signal.SIGTERM, lambda *_: open('terminated', 'w').close())")
    job.do("import subprocess; worker = subprocess.Popen(['sleep', '900'], start_new_session=True)")
    site.send(signal.SIGKILL, is_ncu_itself)
    check_aborted(job, signal.SIGKILL)
    assert Path("terminated").exists()
    site.check()


def test_a_job_that_ends_under_a_hung_ncu_does_not_hold_the_launcher(site, start):
    job = start("--server")
    site.send(signal.SIGSTOP, is_ncu_itself)
    job.process.stdin.close()
    check_aborted(job, signal.SIGSTOP)
    site.check()


def test_an_ncu_that_is_stuck_but_not_stopped_is_noticed_by_its_unread_requests(site, start):
    job = start("--no-server")
    (ncu,) = site.processes(is_ncu_itself)
    threads = [thread.id for thread in ncu.threads()]
    ptrace = ctypes.CDLL(None).ptrace
    if any(ptrace(PTRACE_ATTACH, thread, None, None) for thread in threads):
        pytest.skip("needs to trace a process. Run it as root, or with CAP_SYS_PTRACE.")
    job.tell(CHILDREN[0])
    check_aborted(job, signal.SIGSTOP)
    site.check()


def test_an_ncu_with_nothing_to_do_is_left_alone_until_a_window_waits_for_it(site, start):
    job = start("--server")
    job.do("time.sleep(3)")
    assert len(site.processes(is_ncu_itself)) == 1
    job.do("enter()")
    check_aborted(job, signal.SIGSTOP)
    site.check()


def test_a_healthy_ncu_lets_the_job_start_children_and_end_by_itself(site, start):
    job = start("--no-server")
    for order in (*CHILDREN, "window()", "time.sleep(3)"):
        job.do(order)
    assert (job.end(), len(windows())) == (STATUS, 1)
    site.check()


@pytest.mark.parametrize("measured", [False, True])
def test_deep_keeps_its_first_pass(site, start, stand_in, recorded_nsys, measured):
    stand_in("gpt-bf16-step.ncu-rep", launches=269)
    job = start("--deep --no-server --skip 1 --count 3")
    job.tell("for _ in range(5): step()")
    assert job.process.stdout.readline()  # The second run's pid.
    job.do("step(); step()" if measured else "pass")
    site.send(signal.SIGKILL, is_ncu_itself)
    check_aborted(job, signal.SIGKILL)
    (summary,) = windows()
    assert (summary["source"]["tool"], summary["ncu"] is not None) == ("nsys", measured)
    assert "the ncu that launched the job has died" in summary["notes"][0]
    site.check()

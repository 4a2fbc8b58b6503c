"""The real ncu launches a job, over a driver with no device, and is killed or hangs. The stand-in does the rest."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from faults import CHILDREN, STATUS, is_in_ncus_group, is_launching_ncu, is_ncu_itself
from support import JOBS, executable, skip_outside_ci, wait_for, windows

from stepsight.launcher.ncu import process_tracker

pytestmark = pytest.mark.provokes("StepsightError")

LIMITS = {"launcher.ncu.measurement.SILENCE_S": 2}
FAULTS = pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])


@pytest.fixture
def start(site, ncu, stand_in):
    if not shutil.which("gcc"):
        skip_outside_ci("gcc is not on PATH. Install Debian's gcc and libc6-dev.")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "libcuda.so.1", JOBS / "no_gpu_driver.c"], check=True)
    script = f'case "$*" in *supervisor.py*) exec "{ncu}" "$@";; esac\nexec "{stand_in.path}" "$@"'
    env = {"STEPSIGHT_NCU": executable("bin/ncu", script), "LD_LIBRARY_PATH": str(Path.cwd())}

    def start(flags, **limits):
        job = site.start("loop", tool=f"--tool ncu {flags}", limits=LIMITS | limits, env=env)
        job.do("assert 'libTreeLauncher' in open('/proc/self/maps').read()")
        return job

    return start


@FAULTS
@pytest.mark.parametrize("victims", [is_ncu_itself, is_launching_ncu, is_in_ncus_group])
def test_the_job_still_starts_children_and_records_its_window(site, start, number, victims):
    job = start("--no-server")
    site.send(number, victims)
    for order in CHILDREN:
        job.do(order)
    job.do("window()")
    assert job.end() == STATUS
    assert [each["source"]["tool"] for each in windows()] == ["ncu"]
    assert ("the job goes on without it" in job.said) == (number == signal.SIGSTOP)
    site.check()


@FAULTS
@pytest.mark.parametrize("flags", ["--server", "--from-start", "--replay-mode application"])
def test_the_job_goes_on_without_an_ncu_that_would_have_measured_it(site, start, number, flags):
    job = start(flags)
    site.send(number, is_ncu_itself)
    for order in CHILDREN:
        job.do(order)
    job.do("step()" if flags == "--from-start" else "window()")
    assert job.end() == STATUS
    assert windows() == []
    assert any(cause in job.said for cause in ("ncu was killed", "ncu measured nothing for 2 s"))
    site.check()


def test_the_jobs_status_is_kept_when_it_ends_under_a_hung_ncu(site, start):
    job = start("--server")
    site.send(signal.SIGSTOP, is_ncu_itself)
    assert job.end() == STATUS
    site.check()


def test_an_ncu_with_nothing_to_do_is_left_alone_until_a_window_waits_for_it(site, start):
    job = start("--server")
    job.do("time.sleep(3)")
    (ncu,) = site.processes(is_ncu_itself)
    job.do("enter()")
    wait_for(lambda: not ncu.is_running())
    job.do("leave()")
    assert job.end() == STATUS
    assert "ncu measured nothing for 2 s" in job.said
    site.check()


def test_the_pipes_of_children_that_have_ended_are_let_go(site, start):
    job = start("--no-server", **{"launcher.ncu.process_tracker._UNUSED_S": 1})
    site.send(signal.SIGKILL, is_ncu_itself)
    job.do("for _ in range(20): assert os.system('true') == 0")
    wait_for(lambda: not list(site.temp.glob(f"NVIDIA-*/pipe-{str(process_tracker._FIRST_ID)[:5]}*")))
    job.do(CHILDREN[0])
    assert job.end() == STATUS

"""The real tools hang or die while the job is making CUDA calls."""

import signal
import threading
import time

import pytest
from faults import CHILDREN, STATUS, is_ncu_itself, is_nsys
from support import windows

ON_THE_GPU = "import torch; x = torch.zeros(4, device='cuda')"
START_CUDA = "import ctypes; assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0"
CUDA_CHILD = f"subprocess.run([sys.executable, '-c', {START_CUDA!r}], check=True)"
pytestmark = [
    pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"]),
    pytest.mark.provokes("StepsightError"),
]


def test_nsys(site, nsys, number):
    limits = {"launcher.nsys_job._SHUTDOWN_WAIT_S": 1, "launcher.nsys_job.ANALYSIS_TIMEOUT_S": 1}
    job = site.start("loop", tool="--tool nsys", limits=limits)
    job.do(ON_THE_GPU)
    job.do("enter(); x.add_(1)")
    site.send(number, is_nsys)
    job.do("for _ in range(200_000): x.add_(1)")
    job.do("limit(ANALYSIS_TIMEOUT_S=1); leave(); front_end.close()")
    for order in CHILDREN:
        job.do(order)
    job.do("assert x.add_(1).tolist() == [200_002] * 4")
    assert job.end() == STATUS
    site.check()


def test_nsys_before_cuda_has_started(site, nsys, number):
    job = site.start("loop", tool="--tool nsys", limits={"launcher.nsys_job._SHUTDOWN_WAIT_S": 1})
    job.do("import torch")
    site.send(number, is_nsys)
    job.do(f"time.sleep(0.5); {ON_THE_GPU}; step()")
    for order in (*CHILDREN, CUDA_CHILD):
        job.do(order)
    job.do("assert x.add_(1).tolist() == [1] * 4")
    assert job.end() == STATUS
    site.check()


def test_ncu(site, ncu, number):
    limits = {"launcher.ncu.measurement.SILENCE_S": 8, "launcher.ncu.run._END_WAIT_S": 1}
    job = site.start("loop", tool="--tool ncu --no-server", limits=limits)
    job.do(ON_THE_GPU)
    job.do("assert 'STEPSIGHT_WATCHED' not in os.environ; enter(); x.add_(1); x.add_(1)")
    threading.Timer(0.5, site.send, (number, lambda words: "--mode=attach" in words)).start()
    job.do("for _ in range(30): x.add_(1)")
    job.do("leave(); front_end.close()")
    for order in CHILDREN:
        job.do(order)
    job.do("assert x.add_(1).tolist() == [33] * 4")
    assert job.end() == STATUS
    assert "ncu did not finish" in job.said
    site.check()


@pytest.mark.parametrize(
    ("flags", "moment"),
    [
        ("--no-server", "before CUDA"),
        ("--no-server", "measuring"),
        ("--server", "before CUDA"),
        ("--server", "measuring"),
        ("--server", "after the window"),
        ("--from-start", "measuring"),
    ],
)
def test_the_run_ends_with_the_ncu_that_launched_it(site, ncu, number, flags, moment):
    limits = {
        "launcher.ncu.measurement.SILENCE_S": 8,
        "launcher.ncu.run._END_WAIT_S": 1,
        "launcher.running._ABORT_WAIT_S": 2,
    }
    job = site.start("loop", tool=f"--tool ncu {flags} --launch-count 30", limits=limits)
    job.do("import torch")
    if moment != "before CUDA":
        job.do(ON_THE_GPU)
        if flags != "--from-start":
            job.do("enter()")
        job.do("x.add_(1); x.add_(1)")
    if moment == "measuring":
        job.tell("for _ in range(20): x.add_(1)")
        time.sleep(0.5)
    elif moment == "after the window":
        job.do("leave(); front_end.close()")
        site.remember()
    site.send(number, is_ncu_itself)
    if moment == "before CUDA":
        job.tell(ON_THE_GPU)
    job.check_aborted(number)
    if moment == "before CUDA":
        assert windows() == [], job.said
    else:
        assert len(windows()) == 1, job.said
        (summary,) = windows()
        assert summary["gpu"]["kernel_count"] > 0
        assert any("ended early" in note for note in summary["notes"]) == (moment == "measuring"), job.said
    site.check()

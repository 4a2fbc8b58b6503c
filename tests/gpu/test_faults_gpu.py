"""The real tools hang or die while the job is making CUDA calls."""

import signal
import threading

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
        ("--server", "before CUDA"),
        ("--server", "measuring"),
        ("--server", "after the window"),
        ("--from-start", "measuring"),
    ],
)
def test_the_ncu_that_launched_the_job(site, ncu, number, flags, moment):
    limits = {"launcher.ncu.measurement.SILENCE_S": 8, "launcher.ncu.run._END_WAIT_S": 1}
    job = site.start("loop", tool=f"--tool ncu {flags} --launch-count 30", limits=limits)
    windowed = flags != "--from-start"
    job.do("import torch")
    if moment == "before CUDA":
        site.send(number, is_ncu_itself)
    job.do(ON_THE_GPU)
    job.do("enter(); " * windowed + "x.add_(1); x.add_(1)")
    if moment == "measuring":
        threading.Timer(0.5, site.send, (number, is_ncu_itself)).start()
    job.do(f"for _ in range({(more := 20 * (moment == 'measuring'))}): x.add_(1)")
    job.do("leave(); front_end.close()" * windowed)
    if moment == "after the window":
        site.send(number, is_ncu_itself)
    else:
        for order in (*CHILDREN, CUDA_CHILD):
            job.do(order)
    job.do(f"assert x.add_(1).tolist() == [{more + 3}] * 4")
    assert job.end() == STATUS
    assert len(windows()) == ((flags, moment) != ("--server", "before CUDA")), job.said
    assert ("ncu did not finish" in job.said) == (moment == "measuring"), job.said
    site.check()

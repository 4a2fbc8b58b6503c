"""Ranks on one GPU. NCCL refuses two ranks on a GPU, so two share it over gloo, and NCCL runs alone."""

from pathlib import Path

from distributed import JOB, check_straggler, torchrun
from support import STEPSIGHT, run, windows

import stepsight

ON_GPU = ("--device", "cuda", "--width", 2048, "--ranks", "all")


def test_torch_names_the_slowed_one_of_two_ranks():
    print(run(*torchrun(), JOB, "ddp", *ON_GPU).stderr)
    summary = check_straggler("ddp")
    waiting, slow = summary["ranks"]["rows"]
    assert waiting["exposed_communication_ms"] > slow["exposed_communication_ms"] + 100
    assert min(waiting["kernel_ms"], slow["kernel_ms"], waiting["gpu_busy_pct"], slow["gpu_busy_pct"]) > 0


def test_two_ranks_share_one_nsys_report_and_keep_their_own_kernels(nsys):
    print(run(*STEPSIGHT, "run", "--", *torchrun(), JOB, "ddp", *ON_GPU).stderr)
    summary = check_straggler("ddp")
    assert all(row["kernel_ms"] > 0 and row["gpu_ms"]["backward"] > 0 for row in summary["ranks"]["rows"])
    (report,) = Path("ddp").glob("*/rank*/capture.nsys-rep")
    assert stepsight.summarize(report, whole=True).gpu.kernel_count >= 2 * summary["gpu"]["kernel_count"]


def test_a_job_of_one_rank_on_nccl_is_an_ordinary_job():
    done = run(*torchrun(1), JOB, "ddp", "fsdp", "--backend", "nccl", *ON_GPU)
    print(done.stderr)
    assert "stepsight: warning" not in done.stderr
    for case in ("ddp", "fsdp"):
        (summary,) = windows(case)
        assert summary["ranks"] is None
        assert summary["phases"]["backward"]["gpu_ms"] > 0
        assert "straggler" not in [finding["id"] for finding in summary["findings"]]

"""Live counters against work that was counted."""

import csv
import time
from pathlib import Path

import pytest
import torch
from support import EXAMPLES, PYTHON, STEPSIGHT, OfflineRun, run

import stepsight
from stepsight.live.nvml import gpm_support
from stepsight.live.reading import Activity

SIZE = 8192
LIVE = "stepsight/live/"


@pytest.fixture(autouse=True)
def gpm(gpu):
    if not all(gpm_support().values()):
        pytest.skip("needs NVML's GPM counters, which Hopper and later GPUs have.")


def measure(seconds, duty, work):
    """Run `work` for that share of the time. Gives how often it ran, and the counters' integrals over time."""
    work()
    torch.cuda.synchronize()
    time.sleep(1)
    count, end = 0, time.monotonic() + seconds
    with stepsight.Profiler(skip=None) as profiler:
        while (began := time.monotonic()) < end:
            with profiler.step():
                work()
                torch.cuda.synchronize()
                time.sleep((time.monotonic() - began) * (1 / duty - 1))
                count += 1
    (file,) = Path().glob("stepsight-out/live-*.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert {row["gpu"] for row in rows} == {f"GPU-{torch.cuda.get_device_properties(0).uuid}"}
    assert (rows[0]["first_step"], rows[-1]["last_step"]) == ("0", str(count - 1))
    return count, {key: sum(float(row[key]) * float(row["seconds"]) for row in rows) for key in Activity._fields}


@pytest.mark.parametrize("duty", [1, 0.5, 0.2])
def test_the_estimate_follows_counted_matrix_products(duty):
    x = torch.randn(SIZE, SIZE, device="cuda", dtype=torch.bfloat16)
    count, totals = measure(10, duty, lambda: [x @ x for _ in range(20)])
    counted, estimate = count * 20 * 2 * SIZE**3 / 1e12, totals["tensor_tflops_estimate"]
    print(
        f"duty {duty}: counted {counted / 10:.1f} TFLOP/s, estimated {estimate / 10:.1f}, {estimate / counted - 1:+.1%}"
    )
    # Cards have read 0.5% low to 9.8% high. A wrong peak or unit would be off by a factor of two or more.
    assert estimate == pytest.approx(counted, rel=0.2)


def test_pcie_traffic_follows_counted_copies():
    host = torch.empty(2**28, dtype=torch.uint8).pin_memory()
    count, totals = measure(4, 0.5, host.cuda)
    print(f"copied {count * 2**28 / 1e9:.1f} GB, and the counter read {totals['pcie_rx_gb_per_s']:.1f}")
    assert 0.9 < totals["pcie_rx_gb_per_s"] / (count * 2**28 / 1e9) < 1.3  # The bus's own headers count too.
    assert totals["tensor_active_pct"] < 1


@pytest.mark.parametrize("launcher", [(), (*STEPSIGHT, "run", "--")], ids=["plain", "launched"])
def test_a_training_run_has_the_curve_in_its_history(launcher, nsys):
    done = run(*launcher, PYTHON, EXAMPLES / "train_lightning.py", "--steps", 450)
    logged = OfflineRun()
    rows = logged.rows(LIVE + "tensor_active_pct")
    print(done.stderr, *({key.removeprefix(LIVE): value for key, value in row.items()} for row in rows), sep="\n")
    assert [row[LIVE + "first_step"] for row in rows] == [0] + [row["trainer/global_step"] for row in rows[:-1]]
    assert len(rows) >= 3
    assert rows[-1][LIVE + "last_step"] == 449
    assert 10 < rows[-1][LIVE + "tensor_active_pct"] < rows[-1][LIVE + "sm_active_pct"] <= 100
    if sampled := logged.rows("stepsight/tensor_active_pct"):
        assert rows[-1][LIVE + "tensor_active_pct"] == pytest.approx(
            sampled[0]["stepsight/tensor_active_pct"], rel=0.15
        )

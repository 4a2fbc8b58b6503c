"""Spans, and the choice of GPU and source. The driver and NVML are stand-ins; tests/gpu has real ones."""

import itertools
import random
import sys
import types
import uuid
from contextlib import closing

import pynvml
import pytest
from exporter import OURS, exporter
from support import wait_for

from stepsight.capture import device
from stepsight.cli.doctor import checks as doctor
from stepsight.live import gpus, nvml, sources
from stepsight.live.dcgm import exporter as exporter_source
from stepsight.live.gpus import Gpu
from stepsight.live.reading import Activity, Reading
from stepsight.live.spans import Moment, Spans
from stepsight.system.gpu_peaks import flops_per_cycle, peaks_of
from stepsight.system.messages import Warner
from stepsight.trackers.wandb import rows as wandb_rows

A, B, SLICE = (str(uuid.UUID(int=n * 0x1111_1111_1111_1111_1111)) for n in (1, 2, 3))


def reading(first, last, seconds=5.0, tensor=10.0):
    return Reading({"GPU-a": Activity(tensor)}, seconds, first, last, last, 0.0)


@pytest.mark.parametrize("seed", range(100))
def test_spans_cover_a_run_with_no_gap_and_keep_its_total(seed):
    rng = random.Random(seed)
    every, state, found = rng.choice([1, 2.5, 5]), {"work": 0.0, "time": 0.0}, []

    def take():
        share = state["work"] / state["time"] if state["time"] else None
        state.update(work=0.0, time=0.0)
        return {"GPU-a": Activity(share)}

    now, total = Moment(0, 0, 7, 70), 0
    spans = Spans(take, found.append, every, now)
    for left in reversed(range(rng.randint(1, 150))):
        seconds, load, step = rng.uniform(0.01, 0.3), rng.uniform(0, 100), now.step + rng.choice([0, 0, 1, 40])
        state.update(work=state["work"] + load * seconds, time=state["time"] + seconds)
        total += load * seconds
        now = Moment(now.clock + seconds, 0, step, 10 * step)
        (spans.advance if left else spans.finish)(now)
    if now.clock < 1:
        assert found == []
        return
    assert (found[0].first_step, found[-1].last_step, found[-1].global_step) == (7, now.step, now.global_step)
    assert all(a.last_step == b.first_step for a, b in itertools.pairwise(found))
    assert all(1 <= each.seconds < every + 1.7 for each in found)
    assert sum(each.seconds for each in found) == pytest.approx(now.clock)
    assert sum(each.seconds * each.gpus["GPU-a"].tensor_active_pct for each in found) == pytest.approx(total)


@pytest.mark.parametrize("seed", range(20))
def test_a_backlog_loses_no_reading_and_stays_small(seed, monkeypatch):
    monkeypatch.setattr(wandb_rows, "MAX_KEPT", 30)
    rng, backlog, logged = random.Random(seed), wandb_rows.ReadingBuffer(), []
    loads = [rng.uniform(0, 100) for _ in range(300)]
    for index, load in enumerate(loads):
        backlog.add(reading(index, index + 1, tensor=load))
        if rng.random() < 0.03:
            logged.append(backlog.take_latest())
    rest = backlog.take_all()
    assert len(rest) <= 30 + wandb_rows.MAX_MERGED
    logged = sorted(logged + rest, key=lambda each: each.first_step)
    assert [each.first_step for each in logged] == [0] + [each.last_step for each in logged[:-1]]
    assert sum(each.seconds * each.gpus["GPU-a"][0] for each in logged) == pytest.approx(5 * sum(loads))


def test_several_gpus_give_mean_shares_and_summed_rates_and_no_partial_sum():
    both = {"a": Activity(10, 20, None, 1, 2, 100), "b": Activity(30, 40, 5, 3, 4, None)}
    assert reading(3, 9)._replace(gpus=both).scalars("p") == {
        f"p/live/{name}": value
        for name, value in {
            "tensor_active_pct": 20,
            "sm_active_pct": 30,
            "pcie_rx_gb_per_s": 4,
            "pcie_tx_gb_per_s": 6,
            "first_step": 3,
            "last_step": 9,
            "seconds": 5,
        }.items()
    }


@pytest.mark.parametrize(
    ("name", "capability", "sms", "boost_mhz", "data_sheet_tflops"),
    [
        ("Tesla V100-SXM2-16GB", (7, 0), 80, 1530, 125),
        ("Tesla T4", (7, 5), 40, 1590, 65),
        ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1410, 312),
        ("NVIDIA A10", (8, 6), 72, 1695, 125),
        ("NVIDIA A10G", (8, 6), 80, 1710, 70),
        ("NVIDIA L40S", (8, 9), 142, 2520, 362),
        ("NVIDIA H200", (9, 0), 132, 1830, 989),
        ("NVIDIA H20", (9, 0), 78, 1980, None),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, None),
        ("NVIDIA Future", (15, 0), 400, 3000, None),
    ],
)
def test_full_activity_gives_the_cards_peak_or_nothing(name, capability, sms, boost_mhz, data_sheet_tflops):
    estimate = Gpu(A, name, flops_per_cycle(name, capability, sms)).estimate_tflops(100, boost_mhz)
    assert estimate == (data_sheet_tflops and pytest.approx(data_sheet_tflops, rel=0.02))
    if estimate:
        assert peaks_of(name).tflops == pytest.approx(estimate, rel=0.02)


class Driver:
    """CUDA's view: only the visible GPUs, in their visible order."""

    def __init__(self, visible, contexts):
        self.visible, self.contexts = visible, contexts

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.visible)

    def cuDevicePrimaryCtxGetState(self, ordinal, flags, active):
        active._obj.value = ordinal in self.contexts

    def cuDeviceGetUuid_v2(self, buffer, ordinal):
        buffer.raw = uuid.UUID(self.visible[ordinal]).bytes

    def cuDeviceGetName(self, buffer, size, ordinal):
        buffer.value = b"NVIDIA H100"

    def cuDeviceGetAttribute(self, value, key, ordinal):
        value._obj.value = {16: 100, 75: 9, 76: 0}[key]


@pytest.fixture
def machine(monkeypatch):
    """NVML's view: cards A and B, and B's MIG instance 5. Each reads its own tensor activity."""
    fake = types.SimpleNamespace(**{name: value for name, value in vars(pynvml).items() if not name.startswith("nvml")})
    fake.gpm, fake.allocated, fake.now, sampled = True, 0, 0, []

    def by_uuid(label):
        if label not in (f"GPU-{A}", f"GPU-{B}", f"MIG-{SLICE}"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return label

    def allocate(change):
        fake.allocated += change
        return pynvml.c_nvmlGpmSample_t()

    def metrics(request):
        tensor = {f"GPU-{A}": 10, f"GPU-{B}": 20, (f"GPU-{B}", 5): 50}[sampled[-1]]
        for metric in request.metrics[: request.numMetrics]:
            metric.value = {5: tensor, 2: 80, 10: 0, 20: 10, 21: 1000}[metric.metricId]
            metric.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED if metric.metricId == 10 else pynvml.NVML_SUCCESS

    vars(fake).update(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=by_uuid,
        nvmlDeviceIsMigDeviceHandle=lambda handle: handle.startswith("MIG"),
        nvmlDeviceGetDeviceHandleFromMigDeviceHandle=lambda handle: f"GPU-{B}",
        nvmlDeviceGetGpuInstanceId=lambda handle: 5,
        nvmlDeviceGetUUID=lambda handle: handle,
        nvmlDeviceGetClockInfo=lambda card, kind: 1000,
        nvmlGpmQueryDeviceSupport=lambda card: types.SimpleNamespace(isSupportedDevice=fake.gpm),
        nvmlGpmSampleAlloc=lambda: allocate(1),
        nvmlGpmSampleFree=lambda sample: allocate(-1),
        nvmlGpmSampleGet=lambda card, into: sampled.append(card),
        nvmlGpmMigSampleGet=lambda card, instance, into: sampled.append((card, instance)),
        nvmlGpmMetricsGet=metrics,
    )
    monkeypatch.setattr(nvml, "load", lambda: fake)
    monkeypatch.setattr(nvml, "monotonic", lambda: fake.now)
    monkeypatch.delitem(sys.modules, "torch.cuda", raising=False)
    sources.say_once.cache_clear()
    return fake


@pytest.mark.parametrize(
    ("visible", "contexts", "label", "tensor"),
    [([A, B], [1], f"GPU-{B}", 20), ([B, A], [1], f"GPU-{A}", 10), ([SLICE], [0], f"MIG-{SLICE}", 50)],
)
def test_the_jobs_own_gpu_is_followed(machine, monkeypatch, visible, contexts, label, tensor):
    monkeypatch.setattr(device, "driver", lambda: Driver(visible, contexts))
    source = sources.Sources("http://unused.invalid", Warner(), quiet=False).open(gpus.job_gpus())
    source.poll()
    machine.now += 5
    tflops = tensor / 100 * 1e9 * 100 * 4096 / 1e12
    assert source.take() == {label: pytest.approx((tensor, 80, None, 1.048576, 0.01048576, tflops))}
    source.close()
    assert machine.allocated == 0


def test_a_run_that_ends_just_after_a_sample_takes_no_other(machine):
    source, found = nvml.GpmSource(machine, [nvml.locate(machine, Gpu(A))]), []
    spans = Spans(source.take, found.append, 1, Moment(0, 0, 0, 0))
    machine.now = 1
    spans.advance(Moment(1, 0, 8, 8))
    machine.now, machine.nvmlGpmSampleGet = 1.05, None
    spans.finish(Moment(1.05, 0, 9, 9))
    assert [(each.seconds, each.last_step, each.gpus[f"GPU-{A}"][0]) for each in found] == [(1.05, 9, 10)]


def test_a_gpu_that_may_not_be_opened_hides_no_other(machine, monkeypatch):
    def by_index(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return f"GPU-{B}"

    vars(machine).update(
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=by_index,
        nvmlDeviceGetName=lambda card: "NVIDIA H100",
        nvmlSystemGetDriverVersion=lambda: "580",
    )
    monkeypatch.setitem(sys.modules, "pynvml", machine)
    assert (doctor._gpu().found, doctor.live_check().status) == ("1 x NVIDIA H100, driver 580", "ok")


def test_an_exporters_page_gives_the_jobs_own_mig_instance(machine):
    rows = [(A, 'GPU_I_ID="5"', 0.1), (B, 'GPU_I_ID="4"', 0.2), (B, 'GPU_I_ID="5"', 0.3)]
    rows.append((B, 'GPU_I_ID="5",GPU_CI_ID="0"', 0.4))
    machine.gpm, found = False, {}
    with exporter() as server:
        server.page = "".join(
            f'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{{UUID="GPU-{card}",{part}}} {value}\n' for card, part, value in rows
        )
        with closing(sources.Sources(server.url, Warner(), quiet=True).open([Gpu(SLICE)])) as source:
            wait_for(lambda: found.update(source.take()) or found, timeout=20)
    assert found == {f"MIG-{SLICE}": pytest.approx(Activity(30))}


def test_a_span_between_two_pages_gets_the_earlier_one_until_it_is_stale(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(exporter_source, "time", clock)
    monkeypatch.setattr(exporter_source, "POLL_S", 3600)  # The second page never comes.
    places = [nvml.locate(None, Gpu(OURS.removeprefix("GPU-")))]
    with exporter() as server, closing(exporter_source.ExporterSource(server.url, places, Warner())) as source:
        wait_for(lambda: source._polls, timeout=20)
        taken = []
        for clock.now in (0.05, 1.1, 2.15):
            taken.append({label: activity.tensor_active_pct for label, activity in source.take().items()})
    assert taken == [{OURS: 25}, {OURS: 25}, {}]


def test_a_stray_context_is_not_the_jobs_gpu(monkeypatch):
    monkeypatch.setattr(device, "driver", lambda: Driver([A, B], [0, 1]))
    monkeypatch.setattr(device, "cuda", lambda: types.SimpleNamespace(memory_reserved=lambda ordinal: ordinal * 2**30))
    assert [gpu.uuid for gpu in gpus.job_gpus()] == [B]


@pytest.mark.parametrize("refused", [False, True])
def test_with_no_source_that_is_said_once(machine, capsys, refused):
    def refuse(card, into):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    machine.gpm, machine.nvmlGpmSampleGet = refused, refuse
    for _ in range(2):
        assert sources.Sources(None, Warner(), quiet=False).open([Gpu(A, "Tesla T4")]) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert ("Insufficient Permissions" if refused else "Tesla T4 has no performance metrics") in line
    assert "dcgm_url" in line
    assert machine.allocated == 0

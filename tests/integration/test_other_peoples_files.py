"""Small files of the kinds that other libraries and tools produce give their right figures, or a refusal's cause."""

import json
import lzma
import threading
from pathlib import Path

import pytest
from exports import HEADER, details, read_text
from support import DATA, PUBLIC, PYTHON, needs_public_files, run, unpack

from stepsight import StepsightError, summarize

FILES = DATA / "cases"


@pytest.mark.parametrize("name", ["deepep", "custom-allreduce"])
def test_collectives_outside_nccl_are_communication(name):
    summary = summarize(FILES / f"{name}.json.xz")
    assert summary.breakdown.communication_ms == pytest.approx(18, rel=0.02)
    assert summary.findings[0].id == "exposed-communication"
    assert "tensor or expert parallelism" in summary.findings[0].fix


@needs_public_files
def test_symmetric_memory_in_a_real_trace_is_communication():
    summary = summarize(PUBLIC / "kineto/b200-inference-2026.pt.trace.json.gz", whole=True)
    multimem_ms = sum(row.ms for row in summary.kernel_rows if "multimem" in row.name)
    assert summary.breakdown.communication_ms >= 0.9 * multimem_ms > 0


@pytest.mark.parametrize("name", ["flash3", "tensorrt"])
def test_kernel_families_that_use_tensor_cores(name):
    assert summarize(FILES / f"{name}.json.xz").tensor.kernel_time_pct == 100


@pytest.mark.parametrize("name", ["quotes", "backslash", "newline", "badbyte"])
def test_unescaped_names(name):
    summary = summarize(FILES / f"json-{name}.json.xz")
    assert (summary.steps.count, summary.gpu.kernel_ms) == (3, pytest.approx(29.7))


@pytest.mark.parametrize(
    ("name", "cause"), [("xprof-layout.json", "JAX"), ("newer.nsys-rep", r"2026\.1"), ("ncu-utf16.csv", "UTF-16")]
)
def test_a_refusal_names_its_cause(name, cause, monkeypatch):
    monkeypatch.setenv("STEPSIGHT_NSYS", "absent")
    with pytest.raises(StepsightError, match=cause):
        summarize(FILES / f"{name}.xz")


def test_jaxs_trace_for_perfetto_is_known_too():
    trace = json.loads(lzma.decompress((FILES / "xprof-layout.json.xz").read_bytes()))
    del trace["metadata"]
    Path("perfetto_trace.json").write_text(json.dumps(trace))
    with pytest.raises(StepsightError, match="JAX"):
        summarize("perfetto_trace.json")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_is_refused_as_what_it_is(encoding):
    Path("export.csv").write_text(HEADER, encoding)
    with pytest.raises(StepsightError, match=f"{encoding[:6].upper()} text"):
        summarize("export.csv")


def test_the_tables_of_nsys_stats_are_refused_as_what_they_are(nsys):
    reports = "cuda_gpu_kern_sum,cuda_gpu_trace,cuda_api_sum,cuda_gpu_mem_size_sum,cuda_kern_exec_trace,nvtx_sum"
    done = run(nsys, "stats", "--report", reports, "--format", "csv", "--output", "table", unpack("gpt-bf16.sqlite"))
    Path("table_output.csv").write_text(done.stdout)
    tables = list(Path().glob("table_*.csv"))
    assert len(tables) == 7
    for table in tables:
        with pytest.raises(StepsightError, match="a table from `nsys stats`"):
            summarize(table)


@pytest.mark.parametrize(("length", "cause"), [(2**24, "is too long"), (2**18, "has a cell that is too long")])
def test_a_row_that_is_too_long_is_not_dropped_in_silence(length, cause):
    row = ("gpu__time_duration.sum", "ns", 5)
    with pytest.raises(StepsightError, match=f"line 3 {cause}"):
        read_text(HEADER + details(row) + details(row, name="k" * length, number=1))


def test_running_out_of_memory_is_not_blamed_on_the_file():
    event = '{"ph": "X", "cat": "kernel", "name": "%s", "ts": 0, "dur": 1}' % ("k" * 2**26)
    Path("trace.json").write_text(f'{{"traceEvents": [{event}]}}')
    job = """if True:
        import resource, stepsight.api, stepsight.cli, stepsight.live.history
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**25, used + 2**25))
        stepsight.cli.main()
    """
    assert (
        "trace.json: there is not enough memory" in run(PYTHON, "-c", job, "summarize", "trace.json", status=2).stderr
    )


def test_no_memory_for_a_threads_stack_is_a_refusal_too():
    usual = threading.stack_size(2**60)
    try:
        with pytest.raises(StepsightError, match="not enough memory"):
            summarize(DATA / "gpt-bf16.sqlite.xz")
    finally:
        threading.stack_size(usual)

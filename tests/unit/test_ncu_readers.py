"""Nsight Compute's CSV exports, written by hand."""

import re

import pytest
from exports import HEADER, SECTIONS, details, read_text
from support import unpack

from stepsight import StepsightError, summarize
from stepsight.readers.ncu import report as report_reader

OPS = "sm__ops_path_tensor_src_"


def test_with_neither_reader_the_remedy_is_named(monkeypatch):
    monkeypatch.setattr(report_reader, "find_spec", lambda name: None)
    monkeypatch.setenv("STEPSIGHT_NCU", "/absent")
    with pytest.raises(StepsightError, match=r"ncu-report package is missing.*CSV"):
        summarize(unpack(SECTIONS))


@pytest.mark.parametrize(
    ("unit", "value", "other", "ms"),
    [
        ("ns", "4,283,936", "1", 4.283936),
        ("nsecond", "4.283.936", "1", 4.283936),
        ("ns", "4\u202f283\u202f936,50", "1", 4.283936),
        ("ns", "4'283'936", "1", 4.283936),
        ("ns", "42,83,936", "1", 4.283936),
        ("ns", "4,28E+06", "1", 4.28),
        ("ns", "4.283", "1", 0.004283),
        ("us", "4,283", "32.02", 4.283),
        ("us", "4,283", "32,02", 0.004283),
        ("usecond", "4.283", "32,02", 4.283),
        ("ms", "0.283", "1", 0.283),
        ("second", "1,283.50", "1", 1283500),
    ],
)
def test_numbers_follow_their_files_locale(unit, value, other, ms):
    summary = read_text(HEADER + details(("Duration", unit, value), ("Waves Per SM", "", other)))
    assert summary.gpu.kernel_ms == pytest.approx(ms, abs=2e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + details(("Duration", "us", "4,283")), "line 2: '4,283' can be read with a decimal point or"),
        (HEADER + details(("Duration", "us", "12 Mar")), "line 2: '12 Mar' is not a number"),
        (HEADER + details(("Duration", "us", "1,2,3")), "is not a number"),
        (HEADER + details(("Duration", "", "12")), "no unit"),
        (HEADER + details(("Duration", "us", "12"), name=""), "line 2 has no kernel name"),
        (HEADER, "no kernel launch matched"),
        ("==PROF== Connected\n==WARNING== No kernels were profiled.\n", "--launch-skip"),
        ("==ERROR== Profiling failed because a driver resource was unavailable.\n", "dcgmi profile --pause"),
        ("==PROF== Received signal\n", "interrupted"),
        ("==PROF== Connected\n  Section: Occupancy\n", "--csv"),
    ],
)
def test_an_export_that_cannot_be_trusted_is_refused(text, cause):
    with pytest.raises(StepsightError, match=re.escape(cause)):
        read_text(text)


@pytest.mark.parametrize(
    ("counted", "tensor_core", "ops"),
    [
        ({"fp16": 0}, None, None),
        ({"fp16": 5}, True, None),
        (dict.fromkeys(("fp16", "bf16", "tf32", "fp8", "fp64", "int8"), 0), False, 0),
        (dict.fromkeys(("fp16", "fp16_sparsity_off", "bf16", "tf32", "fp8", "fp64", "int8"), 1), True, 6),
    ],
)
def test_zero_operations_count_only_when_every_type_was_counted(counted, tensor_core, ops):
    (row,) = read_text(HEADER + details(*((f"{OPS}{kind}.sum", "", n) for kind, n in counted.items()))).kernel_rows
    assert (row.tensor_core, row.tensor_ops, row.ms) == (tensor_core, ops, None)


def test_means_are_weighted_by_duration():
    text = HEADER + "".join(
        details(
            ("Duration", "ms", ms), ("Compute (SM) Throughput", "%", compute), ("Memory Throughput", "%", 70), number=ms
        )
        for ms, compute in ((1, 10), (3, 90))
    )
    (row,) = read_text(text).kernel_rows
    assert (row.count, row.ms, row.compute_pct, row.verdict) == (2, 4, 70, "compute-bound")


def test_names_stay_text_on_the_page():
    page = read_text(HEADER + details(("Achieved Occupancy", "%", 50), name="<img src=x>")).to_html()
    assert "<img" not in page
    assert "&lt;img" in page

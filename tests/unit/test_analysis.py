"""The definitions of the figures, on small traces whose right values can be worked out by hand. Times are in ms."""

import pytest
from traces import GEMM, analyse, copy, kernel, own, span

from stepsight import StepsightError, markers


def test_the_window_ends_when_the_gpu_does():
    summary = analyse(span("step", 0, 1), span("step", 1, 2), kernel(0.5, 1, 11), kernel(1.5, 11, 20))
    assert (summary.window_ms, summary.steps.mean_ms, summary.gpu.busy_pct) == (20, 10, 95)


def test_work_from_between_steps_is_not_counted_but_is_not_idle():
    first, between = span("step", 10, 10.5), kernel(10.6, 11, 14) + kernel(10.7, 19, 20)
    summary = analyse(first, between, span("step", 11, 20), copy(11, 13, 15), kernel(12, 15, 17), kernel(21, 22, 30))
    assert (summary.gpu.kernel_count, summary.gpu.kernel_ms, summary.window_ms) == (1, 2, 10)
    assert summary.gpu.busy_pct == 70
    assert summary.copies.exposed_ms == 1


def test_a_kernel_without_its_launch_follows_the_call_before_it():
    work = kernel(1, 2, 3) + kernel(None, 30, 40)
    assert analyse(span("step", 0, 10), span("forward", 0, 5), work).phases["forward"].gpu_ms == 11


def test_overlapping_streams_count_once_and_devices_are_averaged():
    summary = analyse(
        span("step", 0, 10),
        kernel(0, 0, 6) + kernel(0, 2, 8) + kernel(0, 0, 2, device=1),
        copy(1, 1, 5, device=1) + copy(1, 4, 6, "DtoH (Device -> Pageable)", device=1),
        copy(1, 8, 9, "DtoD (Device -> Device)"),
    )
    assert (summary.gpu.kernel_ms, summary.gpu.busy_pct) == (14, 75)
    assert (summary.copies.exposed_ms, summary.copies.overhead_pct) == (4, 20)
    assert (summary.copies.h2d.pageable_bytes, summary.copies.d2h.pageable_bytes) == (0, 10**6)
    assert summary.copies.h2d.gb_per_s == 0.25


def test_tensor_time_has_an_unknown_share():
    summary = analyse(kernel(0, 0, 5, GEMM), kernel(0, 5, 8), kernel(0, 8, 10, "triton_tem_fused_mm_0"))
    assert (summary.tensor.kernel_time_pct, summary.tensor.unknown_time_pct) == (50, 20)
    assert (summary.tensor.active_pct, summary.tensor.evidence) == (None, "names")
    assert list(summary.kernels["tensor_core"]) == [True, False, None]


def test_a_phase_holds_what_was_launched_in_it_even_when_it_nests():
    phases = analyse(
        span("step", 0, 10) + span("decode", 1, 6) + span("decode", 2, 3) + span("sample", 4, 5) + span("late", 11, 12),
        kernel(2, 7, 8) + kernel(4, 8, 10) + copy(1, 1, 2),
    ).phases
    assert {name: (p.host_ms, p.gpu_ms, p.copy_ms) for name, p in phases.items()} == {
        "decode": (5, 3, 1),
        "sample": (1, 2, 0),
    }


def test_marks_trim_the_steps_and_take_pauses_out():
    summary = analyse(
        own("step", 0, 9, 6),
        own(markers.window_mark(stage="fit", global_step=3, baseline_ms=10), 10),
        own("step", 10, 15, 7) + kernel(11, 12, 22),
        own(markers.PAUSE, 16) + kernel(30, 30, 90),
        own("step", 95, 96, 8) + own(markers.VOID, 95.5) + own(markers.PAUSE, 97),
        own("step", 100, 112, 8),
        own("step", 112, 113, 9) + own(markers.CUT, 112.5),
        own(markers.WINDOW_END, 114) + own("step", 115, 120, 10),
    )
    steps = summary.steps
    assert (steps.first, steps.count, steps.mean_ms, steps.paused_ms) == (7, 2, 12, 78)
    assert (steps.stage, steps.global_step, steps.slowdown_pct) == ("fit", 3, 20)
    assert summary.gpu.kernel_ms == 10


def test_a_recording_that_began_late_is_still_trimmed():
    summary = analyse(own("step", 0, 1, 21), own(markers.WINDOW_END, 2), own("step", 3, 4, 22))
    assert (summary.steps.first, summary.steps.count) == (21, 1)
    assert "began late" in summary.notes[0]


def test_lost_kernels_are_noted():
    lost_inside, lost_outside = kernel(2, 3, 4)[1:], kernel(6, 7, 8)[1:]
    notes = analyse(span("step", 0, 5), kernel(0, 1, 2), lost_inside, lost_outside).notes
    assert any(note.startswith("1 launches have no kernel") for note in notes)


def test_kinds_of_step_are_tried_in_order():
    kinds = [own("step", 0, 1, 4), span("ProfilerStep#7", 2, 4), span("step", 5, 8), span("iter 1", 9, 13)]
    found = [analyse(*kinds[index:], step_range="^iter").steps for index in range(4)]
    assert [(steps.first, steps.mean_ms) for steps in found] == [(4, 1), (7, 2), (None, 3), (None, 4)]


def test_a_range_inside_a_step_is_not_a_second_step():
    ranges = span("iter", 0, 10) + span("iter/load", 0, 2) + span("iter", 10, 20)
    assert analyse(ranges, step_range="iter").steps.count == 2


def test_a_step_range_that_matches_nothing_lists_the_ranges():
    with pytest.raises(StepsightError, match="Its ranges: 'batch'"):
        analyse(span("batch", 0, 1), kernel(0, 0, 1), step_range="iter")


def test_whole_counts_everything():
    summary = analyse(span("step", 0, 1), kernel(0, 1, 2), kernel(5, 6, 10), whole=True)
    assert (summary.gpu.kernel_count, summary.window_ms, summary.steps.count) == (2, 10, None)


def test_unmeasured_figures_are_null_with_a_reason():
    host_only = analyse(span("step", 0, 4), span("forward", 1, 2)).to_dict()
    assert host_only["phases"] == {"forward": {"host_ms": 1, "gpu_ms": None, "copy_ms": None}}
    assert {host_only["gpu"]["kernel_count"], *host_only["tensor"].values(), *host_only["copies"]["h2d"].values()} == {
        None
    }
    assert any("no CUDA activity" in note for note in host_only["notes"])

    unsure = analyse(copy(0, 0, 1, "DtoH (Device -> Host)"))
    assert (unsure.copies.d2h.bytes, unsure.copies.d2h.pageable_bytes) == (10**6, None)
    assert any("kind of CPU memory" in note for note in unsure.notes)


def test_empty_captures_are_refused_with_their_cause():
    with pytest.raises(StepsightError, match="no whole step and no CUDA activity"):
        analyse(span("forward", 0, 1))
    with pytest.raises(StepsightError, match="1 launches, but no kernel"):
        analyse(span("step", 0, 1), kernel(0, 0, 1)[1:])


def test_names_stay_text():
    name = '<script>alert("x")</script>\x1b[2J{{7*7}}'
    summary = analyse(own("step", 0, 2, 0), own(name, 0, 1), kernel(0, 0, 1, name.lstrip("<")))
    assert list(summary.phases) == [name]
    assert "\x1b" not in str(summary)
    for page in (summary.to_html(), summary._repr_html_()):
        assert "<script>alert" not in page
        assert "&lt;script&gt;" in page
        assert "{{7*7}}" in page

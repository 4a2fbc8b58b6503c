"""A comparison goes by the unprofiled step, and knows that step's own noise."""

from statistics import fmean, median
from types import SimpleNamespace

import call_traces
import numpy as np
import pytest
from summaries import recorded, timed
from traces import analyse, kernel, own, span

from stepsight import compare, markers
from stepsight.capture import device
from stepsight.session.baseline import Baseline, baseline_facts


def window(baseline_ms, times=(30, 20, 20, 20), first=0, optimizer_every=1):
    """A launch-bound window after a baseline of these steps."""
    groups, start = [own(markers.window_mark(**baseline_facts(baseline_ms, fmean)), -1)], 0
    for number, time in enumerate(times):
        groups += [own("step", start, start + time, first + number), kernel(start, start, start + 5)]
        if (number + 1) % optimizer_every == 0:
            groups.append(span("optimizer", start + 5, start + 6))
        start += time
    return analyse(*groups)


@pytest.mark.parametrize(
    ("before", "after", "change_pct", "verdict"),
    [
        (timed(11, 10), timed(22, 20), 100, "slower"),
        (timed(17, 10), timed(15.2, 15), 50, "slower"),  # The profiler's cost hid a regression.
        (timed(11, 10), timed(19, 10), 0, "same"),  # It invented one.
        (timed(10, 10, "nsys"), timed(50, 10.1), 1, "same"),
        (timed(10, 40), timed(10, 10), -75, "same"),  # The baseline caught the warm-up.
    ],
)
def test_the_unprofiled_step_decides(before, after, change_pct, verdict):
    comparison = compare(before, after, fail_if_slower=5)
    assert (comparison.basis, comparison.gate.passed) == ("unprofiled_step", change_pct <= 5)
    assert (comparison.headline.change_pct, comparison.headline.verdict) == (change_pct, verdict)


def test_a_doubtful_baseline_gets_a_caution():
    assert "before is slower than its window" in compare(timed(10, 40), timed(10, 10)).cautions[0]
    comparison = compare(window([10] * 10), window([]))
    assert (comparison.basis, "no usable baseline after" in comparison.cautions[0]) == ("step", True)


def test_windows_that_share_a_baseline_are_judged_as_profiled():
    comparison = compare(window([10] * 10, [20] * 4), window([10] * 10, [30] * 4, first=5))
    assert (comparison.basis, comparison.headline.change_pct) == ("step", 50)
    assert "share one baseline" in comparison.cautions[0]


def test_the_noise_is_the_baselines_own():
    steady, jumpy = np.array([9.9, 10.1] * 5), np.array([6, 14] * 5)
    assert compare(window([*steady]), window([*steady * 1.1], [90, 20, 45, 20])).headline.verdict == "slower"
    assert compare(window([*jumpy]), window([*jumpy * 1.1])).headline.verdict == "same"
    assert window([*jumpy]).spread.baseline_error_pct == pytest.approx(10 * jumpy.std(ddof=1) / 10**0.5, abs=1e-3)


def test_gradient_accumulation_is_not_the_baselines_noise():
    spread = window([10, 18, 10, 10] * 3, optimizer_every=4).spread
    assert (spread.baseline_error_pct, spread.baseline_degrees_of_freedom) == (0, 8)


def test_two_runs_of_one_job_are_rarely_called_different():
    random = np.random.default_rng(0)
    runs = [window([*random.lognormal(2.3, 0.15, 10)], random.uniform(15, 40, 4)) for _ in range(20)]
    verdicts = [compare(old, new).headline.verdict for at, old in enumerate(runs) for new in runs[:at]]
    assert verdicts.count("same") > 0.93 * len(verdicts)


def test_summaries_with_no_record_of_the_baselines_steps():
    before, after = recorded("compare-before.summary.json"), recorded("compare-after.summary.json")
    comparison = compare(before, after)
    change = comparison.headline
    assert (change.before_ms, change.after_ms) == pytest.approx((56.7, 29.0), abs=0.05)
    assert (change.verdict, change.noise_ms < -change.change_ms / 3) == ("faster", True)
    parts = [row for row in comparison.breakdown if row.name != "breakdown.profiler_ms"]
    assert sum(row.after - row.before for row in parts) == pytest.approx(change.change_ms)
    assert compare(after, before, fail_if_slower=5).gate.passed is False

    again = recorded("compare-after.summary.json")
    again.unprofiled.step_ms *= 1.08  # Within what its window's steps scatter by.
    assert compare(after, again).headline.verdict == "same"


def test_a_server_goes_by_its_unprofiled_latency_if_that_is_of_the_same_handler():
    def server(baseline_ms, handler="f"):
        facts = baseline_facts([baseline_ms + 0.1 * (number % 3) for number in range(40)], median)
        calls = [call_traces.call(number, 1 + 30 * number, 21 + 30 * number) for number in range(4)]
        return analyse(call_traces.window(0, 4, 200, **facts, baseline_handler=handler), *calls, kernel(2, 2, 3))

    comparison = compare(server(10), server(15), fail_if_slower=5)
    assert (comparison.basis, comparison.headline.verdict) == ("unprofiled_latency", "slower")
    assert (comparison.gate.passed, any("stands in" in note for note in comparison.notes)) == (False, False)
    comparison = compare(server(10), other := server(15, handler="health"))
    assert (comparison.basis, comparison.headline.change_ms) == ("latency", 0)
    assert any("another handler" in note for note in other.notes)


def test_a_long_baseline_is_recorded_in_equal_blocks():
    facts = baseline_facts([50.0] + [1.0, 2.0, 9.0] * 19, median)
    assert (facts["baseline_ms"], facts["baseline_count"]) == (2, 58)
    assert markers.times(facts["baseline_blocks_ms"]) == [2] * 19


def test_each_step_is_timed_between_two_events_which_are_read_only_at_the_window(monkeypatch):
    stamps, read = iter([0, 10, 22, 100, 114]), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.ms = next(stamps)

        def elapsed_time(self, end):
            read.append(self)
            return end.ms - self.ms

    monkeypatch.setattr(device, "in_use", lambda: [0])
    monkeypatch.setattr(device, "cuda", lambda: SimpleNamespace(Event=Event, current_stream=lambda gpu: None))
    baseline = Baseline()
    for steps in (2, 1):
        for _ in range(steps):
            baseline.begin_step()
            baseline.end_step()
        baseline.pause()
    assert read == []
    assert baseline.update(None)
    assert (baseline.step_ms, markers.times(baseline.facts["baseline_blocks_ms"])) == (12, [10, 12, 14])
    assert (baseline.update(None), baseline.facts["baseline_ms"]) == (False, 12)

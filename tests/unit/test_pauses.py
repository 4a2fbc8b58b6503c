"""The collector, the allocator, the compiler and a held-down clock, on traces whose losses are known."""

import pytest
from traces import FILL, GEMM, READ, analyse, blocking_copy, call, event, gains, kernel, own, span

from stepsight import markers
from stepsight.capture.pauses.compiler import plain_guard

NOW = 100_000
LINE = "train.py:7 in step"


def window(lengths, body, *marks, baseline=None, more=()):
    """`body` gives a step's events from its start and its number. `baseline` has the unprofiled steps' times."""
    facts = {}
    if baseline:
        facts = {"baseline_ms": sum(baseline) / len(baseline), "baseline_blocks_ms": markers.listed(baseline)}
    groups, start = [own(markers.window_mark(**facts), -1)], 0
    for number, length in enumerate(lengths):
        groups += [own("step", start, start + length, number), *body(start, number)]
        start += length
    closing = [own(text, NOW + n) for n, text in enumerate([markers.NOW, *marks])]
    return analyse(*groups, own(markers.WINDOW_END, start), *more, *closing)


def timed_mark(name, starts, ms, **facts):
    ago = markers.listed(NOW - start for start in starts)
    return markers.facts_mark(name, ago_ms=ago, ms=markers.listed([ms] * len(starts)), **facts)


def collections(starts, ms, explicit=True):
    line = markers.word(LINE) if explicit else None
    return timed_mark(markers.COLLECTIONS, starts, ms, explicit=explicit, generation=2, line=line)


def recompiled(start, ms, reason="tensor x size mismatch at index 0. expected 3, actual 4", **facts):
    return timed_mark(
        markers.RECOMPILED, [start], ms, function=markers.word(LINE), reason=markers.word(reason), **facts
    )


def busy_for(ms, name=GEMM):
    return lambda t, _: [kernel(t, t, t + ms, name)]


def trickle(t, _):
    return [kernel(t + n / 2, t + n / 2, t + n / 2 + 0.2) for n in range(20)]


@pytest.mark.parametrize("baseline", [None, [143] * 10])
def test_a_collection_in_each_step_is_the_top_finding_with_its_line(baseline):
    summary = window([143] * 3, busy_for(43), collections([43, 186, 329], 100), baseline=baseline)
    assert gains(summary) == {"gc-pause": 100}
    assert summary.findings[0].evidence["line"] == LINE
    assert LINE in repr(summary)


def test_a_collection_costs_only_what_queued_work_does_not_hide():
    assert gains(window([50] * 3, busy_for(43), collections([10, 60, 110], 40))) == {"gc-pause": 7}


def test_with_no_gpu_a_collection_during_a_fetch_is_given_once():
    summary = window([50] * 3, lambda t, _: [own("data", t, t + 31)], collections([0, 50, 100], 20))
    assert gains(summary) == {"gc-pause": 20, "input-stall": 10}


def test_a_collection_during_a_fetch_is_not_the_loaders():
    def body(t, _):
        return [own("data", t, t + 30), kernel(t + 30, t + 30, t + 50, GEMM)]

    assert gains(window([50] * 3, body, collections([0, 50, 100], 20))) == {"gc-pause": 20, "input-stall": 10}


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [(None, {}), ([10] * 10, {}), ([10] * 9 + [100], {"gc-pause": 9})],
)
def test_a_rare_collection_counts_only_as_often_as_the_baseline_has_one(baseline, expected):
    summary = window([10, 100, 10], trickle, collections([20], 90, explicit=False), baseline=baseline)
    assert gains(summary) == {"launch-bound": 6, **expected}
    assert all("profiler's own 30" not in finding.message for finding in summary.findings)


@pytest.mark.parametrize(("baseline_ms", "expected"), [(30, {"gc-pause": 10}), (24, {"gc-pause": 4}), (20, {})])
def test_automatic_collections_that_the_profiler_causes_are_not_the_users(baseline_ms, expected):
    summary = window([30] * 3, busy_for(20), collections([20, 50, 80], 10, False), baseline=[baseline_ms] * 10)
    assert gains(summary) == expected
    assert all("gc.freeze()" in finding.fix for finding in summary.findings)


def emptying(t, _, free="cudaFree", allocate="cudaMalloc"):
    """20 ms of kernels, which the first of 5 ms of frees waits for, 3 ms of allocations, and 2 ms of other code."""
    return [call(allocate, t, t + 3), kernel(t + 3, t + 3, t + 23, GEMM), call(free, t + 4, t + 28)]


@pytest.mark.parametrize("names", [("cudaFree", "cudaMalloc"), ("cuMemUnmap", "cuMemCreate"), ("hipFree", "hipMalloc")])
def test_emptying_the_cache_costs_its_calls_and_the_hosts_lead(names):
    samples = [own(f"{markers.LINE} {LINE}", 55), own(f"{markers.LINE} other.py:1 in log", 59)]
    summary = window([30] * 4, lambda t, n: emptying(t, n, *names), more=samples)
    assert gains(summary) == {"allocator-churn": 10, "launch-bound": 1}  # The second is the other code's sample.
    assert (summary.findings[0].evidence["cause"], summary.findings[0].evidence["line"]) == ("empty_cache", LINE)


def test_a_read_before_emptying_the_cache_keeps_its_own_cost():
    def body(t, _):
        work = [call("cudaMalloc", t, t + 3), kernel(t + 3, t + 3, t + 23, GEMM)]
        return [*work, blocking_copy(t + 4, t + 23, t + 23.002, READ, 4), call("cudaFree", t + 23.01, t + 28)]

    assert gains(window([30] * 4, body)) == {"allocator-churn": 8, "host-sync": 2}


def test_retries_and_pinned_memory_have_their_own_advice():
    (retrying,) = window([30] * 4, emptying, markers.facts_mark(markers.JOB, window_retries=4)).findings
    (pinning,) = window([30] * 4, lambda t, n: emptying(t, n, "cudaFreeHost", "cudaHostAlloc")).findings
    assert (retrying.evidence["cause"], pinning.evidence["cause"]) == ("retries", "pinned")
    assert "expandable_segments" in retrying.fix


@pytest.mark.parametrize(("growing", "is_churn"), [((2,), False), ((0, 1), False), ((0, 1, 3), True)])
def test_growth_is_churn_only_in_most_steps(growing, is_churn):
    def body(t, number):
        if number in growing:
            return [call("cudaMalloc", t, t + 5), kernel(t + 5, t + 5, t + 30, GEMM)]
        return [kernel(t, t, t + 30, GEMM)]

    causes = [finding.evidence.get("cause") for finding in window([30] * 4, body).findings]
    assert ("growth" in causes) == is_churn


@pytest.mark.parametrize(("rounds", "is_churn"), [(2, False), (12, True)])
def test_with_no_steps_set_up_is_not_churn(rounds, is_churn):
    summary = analyse(*(group for n in range(rounds) for group in emptying(30 * n, n)))
    assert ("allocator-churn" in [finding.id for finding in summary.findings]) == is_churn


def test_recompiling_in_each_step_costs_what_the_baseline_spent_on_it():
    before = [recompiled(-500 * n, 400, baseline_step_ms=200) for n in (1, 2)]
    timed = [recompiled(10 + 510 * n, 500) for n in range(3)]
    inside = collections([20, 530, 1040], 50)
    summary = window([510] * 3, busy_for(10), *before, *timed, inside, baseline=[410, 410])
    assert gains(summary) == {"recompilation": 400}
    (finding,) = summary.findings
    assert (finding.evidence["line"], finding.evidence["recompilations"]) == (LINE, 3)
    assert "size mismatch" in finding.message
    assert "dynamic=True" in finding.fix


def test_one_recompilation_is_named_but_is_not_a_cost_of_every_step():
    during = window([10, 40, 10], trickle, recompiled(20, 30), baseline=[10] * 10)
    assert gains(during) == {"launch-bound": 6, "recompilation": 0}
    before = window([10] * 3, trickle, recompiled(-950, 900, baseline_step_ms=90), baseline=[910] + [10] * 9)
    assert (gains(before), before.unprofiled.step_ms) == ({"launch-bound": 6}, 10)
    too_few_to_tell = window([10] * 3, trickle, recompiled(-950, 900, baseline_step_ms=450), baseline=[910, 10])
    assert gains(too_few_to_tell) == {"launch-bound": 6, "recompilation": 0}
    assert "raise `skip`" in too_few_to_tell.findings[1].message


def test_recording_a_cuda_graph_of_an_earlier_recompilation_is_none_itself():
    marks = recompiled(-9000, 4000), recompiled(-50, 6, reason=None, baseline_step_ms=0.6)
    assert window([10] * 3, busy_for(10), *marks, baseline=[16] + [10] * 9).findings == []


def test_a_long_rare_pause_does_not_silence_the_other_findings():
    summary = window([10, 9010, 10], trickle, recompiled(20, 9000), baseline=[10] * 10)
    assert gains(summary) == {"launch-bound": 6, "recompilation": 0}


def test_compiling_ends_at_the_limit_but_only_for_that_function():
    marks = [recompiled(-500, 400, baseline_step_ms=200), recompiled(-90, 1, gave_up=True)]
    given_up = window([10] * 3, busy_for(10), *marks, baseline=[410, 10])
    assert (gains(given_up), given_up.findings[0].evidence["functions_at_limit"]) == ({"recompilation": 0}, 1)
    other = [mark.replace("train.py", "other.py") for mark in (marks[0], recompiled(10, 400))]
    summary = window([410, 10, 10], busy_for(10), marks[1], *other, baseline=[410, 10])
    assert gains(summary) == {"recompilation": 200}


def test_warm_up_and_a_validation_between_the_baselines_steps_are_not_findings():
    marks = recompiled(-9000, 900), recompiled(-950, 900, baseline_step_ms=90)
    assert window([10] * 3, busy_for(10), *marks, baseline=[10] * 10).findings == []


@pytest.mark.parametrize("category", ["cpu_op", "user_annotation"])
@pytest.mark.parametrize(("compiling", "expected"), [((0,), None), ((1, 2), 25)])
def test_a_foreign_trace_shows_compiling_after_its_first_step(category, compiling, expected):
    groups = []
    for n in range(4):
        t, late = 60 * n, 50 * (n in compiling)
        groups += [span(f"ProfilerStep#{n}", t, t + 60), kernel(t + late, t + late, t + 60, GEMM)]
        if late:
            groups.append([event(category, "_compile.compile_inner (dynamo_timed)", t, t + 50)])
    assert gains(analyse(*groups)).get("recompilation") == expected


@pytest.mark.parametrize(
    ("body", "places", "shown"), [(busy_for(10), 1, False), (busy_for(10), 5, True), (trickle, 1, True)]
)
def test_graph_breaks_are_shown_with_no_gain_if_many_or_if_the_gpu_idles(body, places, shown):
    marks = [markers.facts_mark(markers.GRAPH_BREAK, line=f"model.py:{n}", reason="print") for n in range(places)]
    assert gains(window([10] * 3, body, *marks)).get("recompilation") == (0 if shown else None)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("0/0: tensor 'batch['ids']' size mismatch at index 1.", "tensor batch[ids] size mismatch at index 1."),
        ("0/3: self._modules['head'].calls == 3   # self.calls += 1  # a/b.py:4\nmore", "self.head.calls == 3"),
        ("1/1: key == 'hunter2'   # if key", "key == ..."),
        ('1/1: key == "it\'s # hunter2"', "key == ..."),
        ("1/1: cache['sk-hunter2'] is None", "cache[..."),
        ("1/1: path is /home/someone/data", "path is ..."),
        ("0/0: " + "x" * 500, "x" * 140 + "..."),
    ],
)
def test_a_guard_is_kept_without_strings_source_or_folders(reason, expected):
    assert plain_guard(reason) == expected


def clocks(reasons, mhz, watts, limit_w=700):
    readings = {"reasons": reasons, "mhz": [mhz] * len(reasons), "watts": [watts] * len(reasons)}
    limits = {"max_mhz": 1980, "default_mhz": 1980, "limit_w": limit_w, "default_limit_w": 700}
    return markers.facts_mark(markers.CLOCKS, **{key: markers.listed(each) for key, each in readings.items()}, **limits)


@pytest.mark.parametrize(
    ("mark", "cause", "gain"),
    [
        (clocks([0x20] * 4, 990, 300), "heat", 50),
        (clocks([0x48, 0x48, 0, 0, 1], 990, 300), "heat", 25),
        (clocks([0x88] * 4, 495, 150), "hardware", 75),
        (clocks([0x4] * 4, 800, 175, limit_w=175), "power_limit", 50),
        (clocks([0x2] * 4, 990, 300), "clock_limit", 50),
        (clocks([0x4] * 4, 1400, 700), None, None),  # Full load at the default limit.
        (clocks([0x24] * 4, 1400, 695), None, None),  # Hot, but the default limit allows no more.
        (clocks([0] * 4, 1980, 200, limit_w=300), None, None),  # A lowered limit that is not reached.
        (clocks([0x1] * 4, 345, 70), None, None),
    ],
)
def test_a_held_clock_costs_its_share_of_the_compute_bound_time(mark, cause, gain):
    def body(t, _):
        return [
            kernel(t, t, t + 100, GEMM),
            kernel(t + 1, t + 100, t + 120, FILL),
            blocking_copy(t + 2, t + 120, t + 120, READ, 4),
        ]

    summary = window([120] * 3, body, mark)
    assert gains(summary).get("throttling") == gain
    assert [each.evidence["cause"] for each in summary.findings if each.id == "throttling"] == (
        [cause] if cause else []
    )


@pytest.mark.parametrize("name", [markers.COLLECTIONS, markers.RECOMPILED, markers.GRAPH_BREAK, markers.CLOCKS])
@pytest.mark.parametrize("value", ["", "x", "1e300", "nan", "-4", "8,8"])
def test_a_damaged_mark_does_not_cost_the_summary(name, value):
    keys = "ago_ms ms generation explicit line function reason baseline_step_ms reasons mhz watts max_mhz limit_w"
    summary = window([10] * 3, busy_for(10), markers.facts_mark(name, **dict.fromkeys(keys.split(), value)))
    assert all(finding.lost_ms == 0 for finding in summary.findings)

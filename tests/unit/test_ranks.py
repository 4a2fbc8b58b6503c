"""Merging ranks, on simulated jobs whose losses are known."""

import json
import shutil
from pathlib import Path

import pytest
from traces import even, gains, slow_loader
from traces import ranks_in_lock_step as job

import stepsight
from stepsight import StepsightError, Summary


@pytest.mark.parametrize("slow", [0, 2])
def test_a_slow_loader_is_named_and_its_time_is_blamed_once(slow):
    summary = stepsight.summarize(*job(4, slow_loader(slow), wire=10))
    assert (summary.ranks.straggler, gains(summary)) == (slow, {"straggler": 30, "exposed-communication": 10})
    assert (summary.findings[0].evidence["phase"], "num_workers" in summary.findings[0].fix) == ("data", True)
    for row in summary.ranks.rows:
        expected = (100, 90, 10) if row.rank == slow else (100, 60, 40)
        assert (row.step_ms, row.work_ms, row.exposed_communication_ms) == pytest.approx(expected, abs=0.01)


def test_a_slow_gpu_is_told_from_a_slow_host():
    summary = stepsight.summarize(*job(3, lambda rank, step: (0, 80 if rank == 1 else 60)))
    assert gains(summary) == {"straggler": 20}
    assert ("in its kernels" in summary.findings[0].message, "throttling" in summary.findings[0].fix) == (True, True)


def test_one_bad_step_makes_no_straggler():
    assert stepsight.summarize(*job(2, lambda *at: (50 * (at == (1, 3)), 60))).ranks.straggler is None


def test_a_large_lead_in_noisy_steps_is_noted_but_not_blamed():
    work_ms = [[212, 153, 58, 10, 106], [206, 210, 232, 302, 298]]
    summary = stepsight.summarize(*job(2, lambda rank, step: (work_ms[rank][step], 1)))
    assert summary.ranks.straggler is None
    assert any(note.startswith("Rank 1 works 141.8 ms longer per step") for note in summary.notes)
    assert not any("Raise count" in note for note in stepsight.summarize(*job(2, even, name="even")).notes)


@pytest.mark.parametrize("late", [0, 1])
def test_a_profiler_that_starts_late_is_blamed_on_no_one(late):
    summary = stepsight.summarize(*job(2, even, late=late))
    assert (summary.ranks.straggler, summary.findings) == (None, [])
    assert any("300.0 ms of waiting" in note for note in summary.notes) == (late == 1)


def test_a_merged_summary_is_stored_whole():
    summary = stepsight.summarize(*job(2, slow_loader(1)))
    summary.save(Path())
    assert Summary.load(Path("summary.json")).to_dict() == summary.to_dict()


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"first": 5}, "ends at step 4"), ({"world_size": 8}, "a job of 2 ranks")],
)
def test_ranks_of_different_windows_are_refused(other, cause):
    with pytest.raises(StepsightError, match=cause):
        stepsight.summarize(job(2, even)[0], job(2, even, name="other", **other)[1])


def test_a_rank_given_twice_is_refused():
    first, _ = job(2, even)
    with pytest.raises(StepsightError, match=r"holds rank 0, and so does .*stepsight compare"):
        stepsight.summarize(first, shutil.copy(first, "copy.json"))


def test_unmarked_traces_take_their_ranks_from_their_names():
    files = job(2, slow_loader(1))
    for file in files:
        file.write_text(json.dumps({"traceEvents": json.loads(file.read_text())["traceEvents"][1:]}))
    with pytest.raises(StepsightError, match="its rank is unknown"):
        stepsight.summarize(*files)
    named = map(Path.rename, files, ("local_rank0-rank8.json", "Rank_11.json"))
    assert stepsight.summarize(*named).ranks.straggler == 11


@pytest.mark.parametrize(
    ("size", "world_size", "expected"),
    [
        (2, 2, "No straggler was found. Each works 60.00 ms per step."),
        (2, 8, "No straggler was found among the recorded ranks."),
        (1, 8, "It takes the windows of two ranks or more"),
    ],
)
def test_the_page_concludes_where_there_is_no_straggler(size, world_size, expected):
    assert expected in stepsight.summarize(*job(size, even, world_size=world_size)).to_html()

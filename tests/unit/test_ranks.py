"""Merging ranks, on simulated jobs whose losses are known and on other people's captures."""

import json
import random
import shutil
from pathlib import Path

import pytest
from support import PUBLIC, STEPSIGHT, needs_public_files, run
from traces import ranks_in_lock_step as job

import stepsight
from stepsight import StepsightError, Summary


def gains(summary):
    return {each.id: pytest.approx(summary.per_step(each.lost_ms), abs=0.05) for each in summary.findings}


def slow_loader(slow):
    return lambda rank, step: (30 * (rank == slow), 60)


def even(rank, step):
    return 0, 60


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


def test_two_slow_ranks_are_both_named():
    summary = stepsight.summarize(*job(6, lambda rank, step: ({2: 30, 4: 25}.get(rank, 0), 60)))
    assert (summary.ranks.straggler, gains(summary)) == (2, {"straggler": 30})
    assert "rank 4, also slow" in summary.findings[0].message


def test_one_bad_step_makes_no_straggler():
    assert stepsight.summarize(*job(2, lambda *at: (50 * (at == (1, 3)), 60))).ranks.straggler is None


def test_a_large_lead_in_noisy_steps_is_noted_but_not_blamed():
    work_ms = [[212, 153, 58, 10, 106], [206, 210, 232, 302, 298]]
    summary = stepsight.summarize(*job(2, lambda rank, step: (work_ms[rank][step], 1)))
    assert summary.ranks.straggler is None
    assert any(note.startswith("Rank 1 works 141.8 ms a step longer") for note in summary.notes)
    assert not any("Raise count" in note for note in stepsight.summarize(*job(2, even, name="even")).notes)


@pytest.mark.parametrize("late", [0, 1])
def test_a_profiler_that_starts_late_is_blamed_on_no_one(late):
    summary = stepsight.summarize(*job(2, even, late=late))
    assert (summary.ranks.straggler, summary.findings) == (None, [])
    assert any("300.0 ms of waiting" in note for note in summary.notes) == (late == 1)


@pytest.mark.parametrize("seed", range(30))
def test_noisy_jobs_name_the_planted_rank_or_none_in_any_order(seed):
    dice = random.Random(seed)
    size = dice.randint(2, 6)
    slow, extra = dice.choice([None, dice.randrange(size)]), dice.uniform(10, 80)
    files = job(size, lambda rank, step: (extra * (rank == slow), dice.gauss(60, 0.5)), wire=dice.uniform(0.5, 20))
    summary = stepsight.summarize(*files)
    assert summary.ranks.straggler == slow
    assert sum(each.lost_ms for each in summary.findings) <= summary.window_ms - 5 * 59
    if slow is not None:
        (found,) = (each for each in summary.findings if each.id == "straggler")
        assert summary.per_step(found.lost_ms) == pytest.approx(extra, abs=2)

    dice.shuffle(files)
    Path("part").mkdir()
    stepsight.summarize(*files[1:]).save(Path("part"))
    assert stepsight.summarize(*files).to_dict() == stepsight.summarize("part", files[0]).to_dict() == summary.to_dict()


def test_a_merged_summary_is_stored_whole():
    summary = stepsight.summarize(*job(2, slow_loader(1)))
    summary.save(Path())
    assert Summary.load(Path("summary.json")).to_dict() == summary.to_dict()


def test_compare_sees_that_the_straggler_is_gone():
    for name, work in (("before", slow_loader(1)), ("after", even)):
        Path(name).mkdir()
        stepsight.summarize(*job(2, work, name=name)).save(Path(name))
    comparison = json.loads(run(*STEPSIGHT, "compare", "before", "after", "--json").stdout)
    assert [(each["id"], each["status"]) for each in comparison["findings"]] == [("straggler", "fixed")]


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


@needs_public_files
def test_two_public_nccl_ranks_merge():
    files = sorted((PUBLIC / "kineto").glob("nccl-rank?of128*"))
    merged = json.loads(run(*STEPSIGHT, "summarize", *reversed(files), "--json").stdout)
    assert (merged["ranks"]["world_size"], [row["rank"] for row in merged["ranks"]["rows"]]) == (128, [0, 1])
    for row, alone in zip(merged["ranks"]["rows"], map(stepsight.summarize, files), strict=True):
        in_nccl_ms = alone.per_step(sum(each.ms for each in alone.kernel_rows if "nccl" in each.name))
        assert (row["step_ms"], row["communication_ms"]) == pytest.approx((alone.steps.mean_ms, in_nccl_ms), rel=0.03)
        assert 0 < row["exposed_communication_ms"] < row["communication_ms"]
    assert any("126 of 128 ranks" in note for note in merged["notes"])


@needs_public_files
def test_a_public_report_of_two_processes_gives_a_row_for_each():
    summary = stepsight.summarize(*(PUBLIC / "nsys").glob("2gpu-nccl*"))
    in_nccl_ms = sum(each.ms for each in summary.kernel_rows if "nccl" in each.name)
    assert [row.rank for row in summary.ranks.rows] == [0, 1]
    assert sum(row.communication_ms for row in summary.ranks.rows) == pytest.approx(in_nccl_ms, rel=0.02)
    assert "per step" not in repr(summary)

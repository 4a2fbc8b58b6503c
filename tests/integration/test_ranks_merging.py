"""Merging ranks: larger and random simulated jobs, the command, and other people's captures."""

import json
import random
from pathlib import Path

import pytest
from support import PUBLIC, STEPSIGHT, needs_public_files, run
from traces import even, gains, slow_loader
from traces import ranks_in_lock_step as job

import stepsight


def test_two_slow_ranks_are_both_named():
    summary = stepsight.summarize(*job(6, lambda rank, step: ({2: 30, 4: 25}.get(rank, 0), 60)))
    assert (summary.ranks.straggler, gains(summary)) == (2, {"straggler": 30})
    assert "rank 4, also slow" in summary.findings[0].message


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


def test_compare_sees_that_the_straggler_is_gone():
    for name, work in (("before", slow_loader(1)), ("after", even)):
        Path(name).mkdir()
        stepsight.summarize(*job(2, work, name=name)).save(Path(name))
    comparison = json.loads(run(*STEPSIGHT, "compare", "before", "after", "--json").stdout)
    assert [(each["id"], each["status"]) for each in comparison["findings"]] == [("straggler", "fixed")]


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

"""A run's books, from made-up events: the parts, which laps are stalls, and the trends."""

import pickle
import random

import pytest
from msgspec.structs import asdict

from stepsight import StepsightError
from stepsight.live.run.books import Books
from stepsight.live.run.laps import Event
from stepsight.report.run import closing_text, run_text
from stepsight.summary.run import Run

WORK, SYNC, SLEEP = (f"train.py:{line} in main" for line in (10, 20, 30))


class Job:
    """Plays a job to the books, on a clock of its own."""

    def __init__(self, on_gpu=False):
        self.now, self.number, self.books = 0.0, 0, Books(0.0, None)
        self.books.on_gpu = on_gpu

    def note(self, event):
        self.books.ledger.add(self.now, event, self.number)

    def spend(self, seconds, line=WORK, seen=None):
        self.now += seconds
        self.books.ledger.add_look(self.now, seen, line)

    def during(self, begin, seconds, inside=None):
        """Each event that begins something is followed by the one that ends it."""
        self.note(begin)
        self.now += seconds
        if inside:
            inside()
        self.note(begin + 1)

    def step(self, seconds=0.01, data=0.0, line=WORK, inside=None, begin=Event.STEP):
        self.note(begin)
        self.during(Event.FETCH, data)
        self.spend(seconds, line)
        if inside:
            inside()
        self.note(Event.STEP_DONE)
        self.number += 1

    def steps(self, count, **options):
        for _ in range(count):
            self.step(**options)

    def end(self):
        self.books.ledger.book(self.now)
        run = self.books.report(self.number, finished=True)
        assert sum(asdict(run.time).values()) == pytest.approx(self.now, abs=1e-4) == run.wall_s
        return run


def stalls(run):
    return [(stall.step, round(stall.ms), stall.part) for stall in run.stalls]


def test_parts_never_overlap_and_each_stall_has_its_step():
    job = Job()
    job.steps(50)
    job.note(Event.STEP)
    job.during(Event.FETCH, 0.001, inside=lambda: job.during(Event.COLLECTION, 0.5))
    job.spend(0.01)
    job.note(Event.STEP_DONE)
    job.number += 1
    job.steps(49)
    job.step(inside=lambda: job.during(Event.CHECKPOINT, 3))
    job.steps(50)
    job.during(Event.VALIDATION, 4, inside=lambda: job.spend(1, seen="compile"))
    job.steps(50)
    job.spend(2, SLEEP)
    job.steps(50)
    run = job.end()
    assert stalls(run) == [(150, 5000, "compile"), (100, 3000, "checkpoint"), (200, 2010, "other"), (50, 500, "gc")]
    assert run.stalls[2].cause == SLEEP
    assert (run.time.data, run.time.steps, run.steps) == pytest.approx((0.001, 2.51, 251))
    assert run.step_ms == pytest.approx(10, rel=0.01)


def test_warm_up_and_stepsights_own_work_are_no_stalls():
    job = Job()
    job.step(5)
    job.steps(30)
    job.during(Event.COLLECTION, 0.3)
    job.spend(2, line=None, seen="own")
    job.steps(3, seconds=0.6, begin=Event.PROFILED_STEP)
    job.steps(30)
    job.spend(4, SLEEP)  # After the last step.
    run = job.end()
    assert (run.stalls, run.notes, run.time.gc) == ([], [], 0)
    assert (run.warm_up_s, run.stepsight_s, run.time.other) == pytest.approx((4.99, 2.3, 11.29))


def test_a_step_that_was_none_is_validation_while_one_is_on():
    job = Job()
    job.steps(30)
    for _ in range(10):
        job.note(Event.STEP)
        job.during(Event.FETCH, 0.1)
        job.spend(0.2)
        job.note(Event.VALIDATION)
        job.note(Event.NO_STEP)
    job.steps(30)
    run = job.end()
    assert (run.steps, run.time.validation, run.time.data, run.stalls) == (60, pytest.approx(3), 0, [])


@pytest.mark.parametrize(("every", "step_s", "queued"), [(10, 0.1, 10), (100, 0.05, 100), (20, 0.5, 8), (500, 0.1, 9)])
def test_a_cpu_that_runs_ahead_of_its_gpu_has_no_stalls_and_no_drift(every, step_s, queued):
    """It can queue only so many steps. The sleep comes just after a sync, so that the GPU idles for all of it."""
    job, gpu_done = Job(on_gpu=True), 0.0
    for number in range(every * 7 + 3):
        gpu_done = max(gpu_done, job.now) + step_s
        job.step(max(gpu_done - queued * step_s - job.now, 0.002))
        if number % every == every - 1:
            job.spend(gpu_done - job.now, SYNC)
        if number == every * 4:
            job.spend(20, SLEEP)
    run = job.end()
    assert [(stall.step, stall.cause) for stall in run.stalls] == [(every * 4, SLEEP)]
    assert (run.trends, run.time.other) == ([], 0)
    assert f"every {every} steps, {SYNC}" in run.notes[0]


def test_accumulation_is_routine_but_a_longer_wait_at_the_same_line_is_not():
    job = Job()
    for number in range(400):
        job.step(3 if number == 199 else 0.6 if number % 8 == 7 else 0.1)
    assert stalls(job.end()) == [(199, 3000, "steps")]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_uneven_stalls_at_one_line_are_all_listed(on_gpu):
    job = Job(on_gpu)
    for number in range(1000):
        job.step(2 if number in (100, 101, 350, 720) else 0.01)
    assert sorted(stall.step for stall in job.end().stalls) == [100, 101, 350, 720]


def test_steps_of_varying_length_are_no_stalls():
    job, lengths = Job(), random.Random(0)
    for _ in range(1000):
        job.step(lengths.uniform(5, 20))
    run = job.end()
    assert (run.stalls, run.trends) == ([], [])


def test_routine_checkpoints_and_validations_hide_nothing_and_the_books_stay_small():
    job, sizes = Job(), []
    for epoch in range(600):
        job.steps(40)
        job.during(Event.VALIDATION, 90 if epoch == 70 else 30)
        job.during(Event.CHECKPOINT, 10)
        if epoch == 20:
            job.step(data=1)
        if epoch in (299, 599):
            sizes.append(len(pickle.dumps(job.books)))
    run = job.end()
    assert {stall.part for stall in run.stalls} == {"validation", "checkpoint", "data"}
    assert [stall.ms for stall in run.stalls if stall.part == "validation"] == [90_000]
    assert (len(run.to_json()) < 6000, sizes[1] < 1.2 * sizes[0]) == (True, True)


def test_a_new_line_at_every_stall_is_bounded_too():
    job = Job()
    for number in range(300):
        job.steps(40)
        job.step(1 + number, line=f"train.py:{number} in main")
    assert [stall.ms for stall in job.end().stalls] == pytest.approx([1000 * (300 - each) for each in range(20)])


@pytest.mark.parametrize(
    ("step_s", "drifts"),
    [
        (lambda number: 0.01 + number * 1e-5, True),
        (lambda number: 0.5 if number > 600 else 0.01, True),
        (lambda number: 0.03 if number < 80 else 0.01, False),
        (lambda number: 0.02 if 300 < number < 600 else 0.01, False),
        (lambda number: 5 if number == 950 else 0.01, False),
    ],
    ids=["creeping", "sudden", "warm-up", "passing", "one stall"],
)
def test_drift(step_s, drifts):
    job = Job()
    for number in range(1000):
        job.step(step_s(number))
    run = job.end()
    assert [trend.name for trend in run.trends] == ["step_ms"] * drifts
    assert ("is growing" in closing_text(run)) == drifts
    assert not (drifts and run.stalls)


@pytest.mark.parametrize(
    ("megabytes", "creeps"),
    [
        (lambda number: 1000 + number, True),
        (lambda number: 1000 + min(number, 100) * 5, False),
        (lambda number: 1000 + 400 * (number > 250), False),
        (lambda number: 1000 + 400 * (number % 50 == 0), False),
    ],
    ids=["leak", "warm-up", "a window", "spikes"],
)
def test_creep(megabytes, creeps):
    job = Job()
    for number in range(500):
        job.step()
        job.books.add_memory({"gpu_memory_bytes": megabytes(number) * 10**6})
    run = job.end()
    assert [trend.name for trend in run.trends] == ["gpu_memory_bytes"] * creeps
    assert ("GPU memory use is growing" in run_text(run)) == creeps


def test_the_file_reads_back_and_a_line_stays_text(tmp_path):
    job = Job()
    job.steps(30)
    job.step(2, line="\x1b[2J.py:1 in main")
    run, file = job.end(), tmp_path / "run-1.json"
    file.write_text(run.to_json())
    assert Run.load(file) == run
    assert "step 30: 2.0 s, ?[2J.py:1 in main" in run_text(run)
    file.write_text(run.to_json()[:-9])
    with pytest.raises(StepsightError, match="damaged"):
        Run.load(file)

"""Interval arithmetic and the window logic, against brute force on seeded random cases."""

import random

import numpy as np
import pytest

from stepsight import markers
from stepsight.analysis.intervals import contains, intersect, length, subtract, union
from stepsight.capture import ranges
from stepsight.capture.backend import Backend
from stepsight.config.settings import Settings
from stepsight.session.schedule import Schedule
from stepsight.session.steps import StepDriver


def random_intervals(rng):
    starts = [rng.randrange(-20, 60) for _ in range(rng.randrange(8))]
    ends = [start + rng.randrange(15) for start in starts]
    return union(starts, ends), {t for start, end in zip(starts, ends, strict=True) for t in range(start, end)}


def random_schedule(rng):
    count = rng.randint(1, 6)
    return Schedule(rng.randrange(25), count, rng.choice([None, count, count + rng.randrange(30)]))


def all_windows(schedule, until):
    starts = range(schedule.skip, until, schedule.every or until)
    return [range(start, start + schedule.count) for start in starts]


def test_intervals_behave_like_sets_of_instants():
    rng, times = random.Random(1), np.arange(-25, 80)
    for _ in range(1000):
        (a, in_a), (b, in_b) = random_intervals(rng), random_intervals(rng)
        for intervals, instants in ((a, in_a), (intersect(a, b), in_a & in_b), (subtract(a, b), in_a - in_b)):
            assert (np.diff(intervals.ravel()) > 0).all()
            assert length(intervals) == len(instants)
            assert set(times[contains(intervals, times)]) == instants


def test_the_upcoming_window_is_the_first_that_has_not_ended():
    rng = random.Random(2)
    for _ in range(300):
        schedule = random_schedule(rng)
        every_window = all_windows(schedule, 300)
        for step in range(100):
            assert schedule.upcoming(step) == next((window for window in every_window if step < window.stop), None)


def test_baseline_steps_are_warm_unprofiled_and_in_whole_cycles():
    rng = random.Random(3)
    for _ in range(500):
        schedule, first = random_schedule(rng), rng.randrange(40)
        every_window = all_windows(schedule, 200)
        for window in every_window:
            steps = schedule.baseline(window, first)
            assert steps.stop == window.start
            assert all(
                schedule.unscheduled_from(step).stop <= steps.start
                for step in range(max(window.start - 40, 0), window.stop)
            )
            assert all(step > first and not any(step in other for other in every_window) for step in steps)
            assert len(steps) < schedule.count or len(steps) % schedule.count == 0
    assert Schedule(20, 5).baseline(range(20, 25), 0) == range(10, 20)


@pytest.mark.parametrize("seed", range(100))
def test_the_engine_records_exactly_the_scheduled_steps(seed, monkeypatch):
    rng, recorded, open_ranges = random.Random(seed), [], []

    class Listener(Backend):
        makes_file = False

        def start(self, folder):
            assert ranges.recorder is None
            recorded.append(set())
            ranges.recorder = self.begin

        def begin(self, label):
            open_ranges.append(label)
            recorded[-1].add(markers.from_label(label)[1])
            return lambda: open_ranges.remove(label)

        def stop(self):
            ranges.recorder = None

    monkeypatch.setattr("stepsight.session.session.choose_backend", lambda *_, **__: Listener())
    schedule = random_schedule(rng)
    driver = StepDriver(Settings(schedule.skip, schedule.count, every=schedule.every, trackers=()), summaries=[])
    steps = range(rng.choice([0, rng.randrange(30)]), rng.randrange(31, 70))
    for number in steps:
        if rng.random() < 0.2:  # An epoch ends: its last fetch finds nothing.
            driver.begin_step(number)
            driver.drop_step(ran=False)
        if rng.random() < 0.2 or not driver.begin_idle_step(number, number):
            driver.begin_step(number)
        driver.set_phase(rng.choice(["data", "forward", None]))
        if rng.random() < 0.1:
            driver.drop_step(ran=True)
        driver.end_step()
        if rng.random() < 0.2:
            driver.pause()
    driver.close()

    if schedule.every is None and schedule.skip is not None and steps.start >= schedule.skip + schedule.count:
        schedule = Schedule(steps.start + schedule.skip, schedule.count)  # The run was resumed after its window.
    expected = [set(window) & set(steps) for window in all_windows(schedule, 100)]
    assert [numbers - {None} for numbers in recorded] == [numbers for numbers in expected if numbers]
    assert open_ranges == []
    assert ranges.recorder is None

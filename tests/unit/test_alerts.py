"""When an alert is due, on a made-up clock."""

import random

import pytest

from stepsight.config.settings import Settings
from stepsight.live.alerts import Alerts
from stepsight.live.alerts.alert import SLOW, STALLED
from stepsight.live.run.laps import COMPILE, OWN, Event
from stepsight.live.run.ledger import Ledger

LINE = "train.py:7 in main"


class Job:
    """Notes events as a front end does, and is looked at twice a second."""

    def __init__(self, cooldown_s=0):
        self.sent, self.now, self.number = [], 0.0, 0
        settings = Settings(cooldown_s=cooldown_s)
        self.alerts = Alerts(settings, 60, send=self.sent.append, is_analysing=lambda: False)
        self.ledger = Ledger(0, self.alerts.add_lap)

    def spend(self, seconds, seen=None):
        end = self.now + seconds
        while self.now < end:
            self.now = min(self.now + 0.5, end)
            self.ledger.add_look(self.now, seen, LINE)
            self.alerts.add_look(self.now, self.ledger, LINE)
            self.alerts.send_due()
        return self

    def within(self, begin, end, seconds):
        self.ledger.add(self.now, begin, self.number)
        self.spend(seconds).ledger.add(self.now, end, 0)
        return self

    def steps(self, count, work_s=1.0, data_s=0.1, kind=Event.STEP):
        for _ in range(count):
            self.ledger.add(self.now, kind, self.number)
            self.within(Event.FETCH, Event.FETCHED, data_s).spend(work_s).ledger.add(self.now, Event.STEP_DONE, 0)
            self.number += 1
        return self

    def validate(self, seconds):
        return self.within(Event.VALIDATION, Event.VALIDATED, seconds)

    @property
    def titles(self):
        return [alert.title for alert in self.sent]


def test_a_healthy_run_gives_none():
    job, lengths = Job().steps(1, work_s=900, data_s=100).steps(1, work_s=70), random.Random(0)
    for _ in range(4):
        job.steps(1, data_s=100)  # An epoch starts its loader.
        for _ in range(200):
            job.steps(1, work_s=lengths.uniform(0.5, 1.5))
        job.steps(30, work_s=5, kind=Event.PROFILED_STEP).spend(200, OWN).spend(100, COMPILE)
        job.validate(1000).within(Event.CHECKPOINT, Event.CHECKPOINTED, 200)
    job.ledger.add(job.now, Event.PAUSE, 0)
    assert job.spend(5000).sent == []


def test_steps_that_are_always_long_give_none():
    assert Job().steps(40, work_s=100).sent == []


@pytest.mark.parametrize(("long", "said"), [("work_s", "Step 100 has been running"), ("data_s", "waiting for data")])
def test_a_stall_is_told_once_and_is_no_slowdown(long, said):
    (alert,) = Job().steps(100).steps(1, **{long: 500}).steps(100).sent
    assert alert.title == STALLED
    assert said in alert.text and LINE in alert.text and "usual step takes 1100" in alert.text.replace(",", "")


def test_a_validation_that_hangs_is_a_stall():
    (alert,) = Job().steps(10).validate(100).steps(10).validate(1000).sent
    assert "At step 19, the job has been validating" in alert.text


@pytest.mark.parametrize(("slow", "cause"), [({"work_s": 2.1}, "own work"), ({"data_s": 1.2}, "waiting for data")])
def test_a_slowdown_is_told_once_with_its_cause(slow, cause):
    (alert,) = Job().steps(100).steps(500, **slow).sent
    assert alert.title == SLOW
    assert "2.0 times" in alert.text and cause in alert.text


def test_a_gradual_slowdown_is_told_and_a_short_one_is_not():
    job = Job().steps(100).steps(10, work_s=3).steps(100)
    assert job.sent == []
    for step in range(3000):
        job.steps(1, work_s=1 + step / 2000)
    assert set(job.titles) == {SLOW}


@pytest.mark.parametrize(("cooldown_s", "times"), [(0, 3), (600, 1)])
def test_the_cool_down_holds_for_each_kind(cooldown_s, times):
    job = Job(cooldown_s)
    for _ in range(3):
        job.steps(100).steps(1, work_s=100).steps(100).steps(100, work_s=3)
    assert job.titles == [STALLED, SLOW] * times

"""Adding rows to a W&B run's history without dropping or moving the user's.

Committing a row advances the run's own step counter. That is harmless under Lightning's logger, whose axis is the
field `trainer/global_step`. Anywhere else the counter is the user's axis, and W&B drops what they log to a step that
it has passed. There a row is not committed: it rides with the user's next one. A run that several processes share
has no such counter.
"""

from __future__ import annotations

import atexit
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar

from stepsight.live.reading import Reading
from stepsight.system.messages import Warner, warn
from stepsight.trackers.background import Background
from stepsight.trackers.wandb.backlog import Backlog

AXIS = "trainer/global_step"
FINAL_PATIENCE_S = 30
_LAST_ROWS = "log the last rows to W&B; `stepsight summarize --wandb` can log a window or a live-*.csv later"


def when_finishing(run: Any, call: Callable[[], None]) -> None:
    with suppress(ImportError, AttributeError):  # W&B has no public hook for this.
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        run._teardown_hooks.append(TeardownHook(call, TeardownStage.EARLY))


def _live_row(reading: Reading, prefix: str) -> dict[str, Any]:
    return {**reading.scalars(prefix), AXIS: reading.global_step}


class Rows:
    _by_run: ClassVar[dict[int, Rows]] = {}

    @classmethod
    def of(cls, run: Any) -> Rows:
        if id(run) not in cls._by_run:
            cls._by_run[id(run)] = cls(run)
        return cls._by_run[id(run)]

    def __init__(self, run: Any) -> None:
        self._run, self._pid = run, os.getpid()
        self._waiting: deque[dict[str, Any]] = deque()
        self._backlogs: defaultdict[str, Backlog] = defaultdict(Backlog)  # By the keys' prefix.
        self._on_axis: set[str] = set()
        self._riding_at: int | None = None
        self._commits = 0
        self._our_axis: Any = None
        self._their_axis: Any = None
        self.background = Background()
        self.before_finish: set[Callable[[], None]] = set()
        atexit.register(self.flush)
        when_finishing(run, self._finishing)

    def add(self, row: dict[str, Any], counter_is_free: bool) -> None:
        if self._can_commit(counter_is_free):
            self._commit(row)
            return
        self._waiting.append(row)
        if self._seat_is_free():
            self._ride(self._waiting.popleft())

    def add_live(self, reading: Reading, prefix: str, counter_is_free: bool) -> None:
        self.define_axis(f"{prefix}/live")
        if self._can_commit(counter_is_free):
            self._commit(_live_row(reading, prefix))
            return
        self._backlogs[prefix].add(reading)
        if not self._seat_is_free():
            return
        if self._waiting:  # A window goes first.
            self._ride(self._waiting.popleft())
        elif latest := self._backlogs[prefix].for_a_ride():
            self._ride(_live_row(latest, prefix))

    def define_axis(self, prefix: str) -> None:
        if prefix not in self._on_axis:
            self._on_axis.add(prefix)
            self._run.define_metric(f"{prefix}/*", step_metric=AXIS)

    def has_only_ours(self) -> bool:
        return not self._is_shared() and bool(self._run.step <= self._commits)

    def settle(self) -> bool:
        """Wait for windows that are still being logged, and say whether they all were."""
        if os.getpid() != self._pid:
            return False
        if self.background.wait(FINAL_PATIENCE_S):
            return True
        warn("W&B is not answering. The windows' files are kept: `stepsight summarize --wandb` logs them later.")
        self.background = Background()
        return False

    def flush(self) -> None:
        """Commit the rows that found no ride. For when the user will log no more."""
        if self.settle():
            warner = Warner(job_goes_on=False)
            self.background.start(partial(self._commit_the_rest, warner), warner, _LAST_ROWS)  # Tables ask the server.
            self.settle()

    def _commit_the_rest(self, warner: Warner) -> None:
        """A row that W&B refuses doesn't cost the others."""
        riding_at, self._riding_at = self._riding_at, None
        with warner.attempt(_LAST_ROWS):
            if riding_at is not None and self._run.step == riding_at:
                self._run.log({}, commit=True)
        for prefix, backlog in self._backlogs.items():
            self._waiting += [_live_row(reading, prefix) for reading in backlog.rest()]
        rows, self._waiting = sorted(self._waiting, key=lambda row: row.get(AXIS, 0)), deque()
        if rows:
            with self._keeping_users_axis():
                for row in rows:
                    with warner.attempt(_LAST_ROWS):
                        self._write(row)

    def _can_commit(self, counter_is_free: bool) -> bool:
        return self._is_shared() or (counter_is_free and not self._user_sets_steps())

    def _is_shared(self) -> bool:
        """W&B ignores `step=` in such a run, and reading `run.step` raises."""
        return bool(self._run.settings.mode == "shared")

    def _seat_is_free(self) -> bool:
        """A second row in the same step would replace the first."""
        return bool(self._run.step != self._riding_at)

    def _ride(self, row: dict[str, Any]) -> None:
        if self._users_axis() is not None:  # The user logs this field too, and their value stands.
            row = {key: value for key, value in row.items() if key != AXIS}
        self._our_axis = row.get(AXIS, self._our_axis)
        self._run.log(row, commit=False)
        self._riding_at = self._run.step  # Read afterwards, since the job's thread may commit at any time.

    def _commit(self, row: dict[str, Any]) -> None:
        with self._keeping_users_axis():
            self._write(row)

    def _write(self, row: dict[str, Any]) -> None:
        self._run.log(row)
        self._our_axis = row.get(AXIS, self._our_axis)
        self._commits += 1

    @contextmanager
    def _keeping_users_axis(self) -> Iterator[None]:
        """A row without the field inherits its last value, and the run's summary shows that value."""
        theirs = self._users_axis()
        yield
        if theirs is not None and self._our_axis not in (None, theirs):
            self._run.log({AXIS: theirs}, commit=False)

    def _users_axis(self) -> Any:
        """The last value that the user gave the field, if any."""
        if (latest := self._run.summary.get(AXIS)) not in (None, self._our_axis):
            self._their_axis = latest
        return self._their_axis

    def _user_sets_steps(self) -> bool:
        with suppress(AttributeError):
            return bool(self._run._telemetry_obj.feature.set_step_log)
        return False

    def _finishing(self) -> None:
        """It runs inside the job's `run.finish()`."""
        with Warner(job_goes_on=False).attempt(_LAST_ROWS):
            for callback in list(self.before_finish):
                callback()
            self.flush()
        atexit.unregister(self.flush)
        self._by_run.pop(id(self._run), None)

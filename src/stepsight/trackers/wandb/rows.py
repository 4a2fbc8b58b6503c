"""Adding rows to a W&B run's history without dropping or moving the user's.

Committing a row advances the run's own step counter. That is harmless under Lightning's logger, whose axis is the
field `trainer/global_step`. Anywhere else the counter is the user's axis, and W&B drops what they log to a step that
it has passed. There a row is logged with `commit=False`, so that it joins the user's next one. A run that several
processes share has no such counter.
"""

from __future__ import annotations

import atexit
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar

from stepsight.live.reading import Reading, merge
from stepsight.system.messages import Warner, warn
from stepsight.trackers.call_queue import CallQueue
from stepsight.trackers.wandb.layout import has_panel

AXIS = "trainer/global_step"
FINAL_WAIT_S = 30
MAX_MERGED = 12
MAX_KEPT = 2000
_LAST_ROWS = "log the last rows to W&B; `stepsight summarize --wandb` can log their files later"


def when_finishing(run: Any, call: Callable[[], None]) -> None:
    with suppress(ImportError, AttributeError):  # W&B has no public hook for this.
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        run._teardown_hooks.append(TeardownHook(call, TeardownStage.EARLY))


class ReadingBuffer:
    """Buffers live readings until the user's next `wandb.log()`, so that their step never advances.

    Each of the user's rows takes the latest readings, merged into one. Older ones are written when the run ends.
    """

    def __init__(self) -> None:
        self._latest: list[Reading] = []
        self._older: list[Reading] = []

    def add(self, reading: Reading) -> None:
        self._latest.append(reading)
        if len(self._latest) > MAX_MERGED:
            self._older.append(self._latest.pop(0))
        if len(self._older) > MAX_KEPT:
            self._merge_shortest_pair()

    def take_latest(self) -> Reading | None:
        latest, self._latest = self._latest, []
        return merge(latest) if latest else None

    def take_all(self) -> list[Reading]:
        readings, self._older, self._latest = self._older + self._latest, [], []
        return readings

    def _merge_shortest_pair(self) -> None:
        """Only neighbours in time: a reading that was logged may lie between two that weren't."""
        older = self._older
        pairs = [at for at in range(len(older) - 1) if older[at].last_step == older[at + 1].first_step]
        if pairs:
            at = min(pairs, key=lambda at: older[at].seconds + older[at + 1].seconds)
            older[at : at + 2] = [merge(older[at : at + 2])]


class Rows:
    """Stepsight's rows in one run's history. All of the run's trackers share it, and add rows through its `queue`.

    `may_commit`, in its methods, says that the run's step counter is not the user's axis.
    """

    _by_run: ClassVar[dict[int, Rows]] = {}

    @classmethod
    def of(cls, run: Any) -> Rows:
        if id(run) not in cls._by_run:
            cls._by_run[id(run)] = cls(run)
        return cls._by_run[id(run)]

    def __init__(self, run: Any) -> None:
        self._run, self._pid = run, os.getpid()
        self._waiting: deque[dict[str, Any]] = deque()  # Those of windows and whole runs, for the user's next ones.
        self._buffers: defaultdict[str, ReadingBuffer] = defaultdict(ReadingBuffer)  # By the keys' prefix.
        self._defined: set[str] = set()  # The keys and patterns that W&B has been told of.
        self._joined_step: int | None = None  # The step of the latest row that was left uncommitted.
        self._commits = 0
        self._our_axis: Any = None  # The last value that stepsight gave the field `AXIS`.
        self._their_axis: Any = None
        self.window_keys: set[str] = set()  # Of all windows so far, even those whose rows are still waiting.
        self.queue = CallQueue()
        self.before_finish: set[Callable[[], None]] = set()
        atexit.register(self.flush)
        when_finishing(run, self._finishing)

    def add(self, row: dict[str, Any], may_commit: bool) -> None:
        if self._can_commit(may_commit):
            self._commit(row)
            return
        self._waiting.append(row)
        if self._next_row_is_free():
            self._join_next_row(self._waiting.popleft())

    def add_live(self, reading: Reading, prefix: str, may_commit: bool) -> None:
        self.define(reading.scalars(prefix), prefix)
        if self._can_commit(may_commit):
            self._commit(_live_row(reading, prefix))
            return
        self._buffers[prefix].add(reading)
        if not self._next_row_is_free():
            return
        if self._waiting:  # A window goes first.
            self._join_next_row(self._waiting.popleft())
        elif latest := self._buffers[prefix].take_latest():
            self._join_next_row(_live_row(latest, prefix))

    def define(self, figures: Iterable[str], prefix: str, axis: str | None = AXIS) -> None:
        """Have W&B plot these keys against the global step, and make no panel for those that are bookkeeping."""
        for key in figures:
            is_hidden = not has_panel(key.removeprefix(f"{prefix}/"))
            name = key if is_hidden else f"{key.rpartition('/')[0]}/*"
            if name not in self._defined and (axis or is_hidden):
                self._defined.add(name)
                self._run.define_metric(name, step_metric=axis, hidden=is_hidden)

    def has_only_ours(self) -> bool:
        return not self._is_shared() and bool(self._run.step <= self._commits)

    def flush(self) -> None:
        """Commit the rows that are still waiting. For when the user will log no more."""
        if os.getpid() != self._pid:
            return
        self.queue.wait(FINAL_WAIT_S)
        # Tables ask the server, so this can block too. It must not wait behind an upload that is stuck.
        last, warner = CallQueue(), Warner(job_goes_on=False)
        last.submit(partial(self._commit_the_rest, warner), warner, _LAST_ROWS)
        if not last.wait(FINAL_WAIT_S):
            warn("W&B is not answering. The windows' files are kept: `stepsight summarize --wandb` logs them later.")

    def _commit_the_rest(self, warner: Warner) -> None:
        """A row that W&B refuses doesn't cost the others."""
        joined_step, self._joined_step = self._joined_step, None
        with warner.attempt(_LAST_ROWS):
            if joined_step is not None and self._run.step == joined_step:
                self._run.log({}, commit=True)
        for prefix, buffer in self._buffers.items():
            self._waiting += [_live_row(reading, prefix) for reading in buffer.take_all()]
        rows, self._waiting = sorted(self._waiting, key=lambda row: row.get(AXIS, 0)), deque()
        if rows:
            with self._keeping_users_axis():
                for row in rows:
                    with warner.attempt(_LAST_ROWS):
                        self._write(row)

    def _can_commit(self, may_commit: bool) -> bool:
        return self._is_shared() or (may_commit and not self._user_sets_steps())

    def _is_shared(self) -> bool:
        """W&B ignores `step=` in such a run, and reading `run.step` raises."""
        return bool(self._run.settings.mode == "shared")

    def _next_row_is_free(self) -> bool:
        """A second row in the same step would replace the first."""
        return bool(self._run.step != self._joined_step)

    def _join_next_row(self, row: dict[str, Any]) -> None:
        if self._users_axis() is not None:  # The user logs this field too, and their value stands.
            row = {key: value for key, value in row.items() if key != AXIS}
        self._our_axis = row.get(AXIS, self._our_axis)
        self._run.log(row, commit=False)
        self._joined_step = self._run.step  # Read afterwards, since the job's thread may commit at any time.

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


def _live_row(reading: Reading, prefix: str) -> dict[str, Any]:
    return {**reading.scalars(prefix), AXIS: reading.global_step}

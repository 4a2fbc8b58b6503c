"""`Profiler`: the front end for any loop."""

from __future__ import annotations

import itertools
import operator
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from stepsight.config.ranks import RanksOption
from stepsight.config.settings import DEFAULTS, front_end_settings
from stepsight.report.summary import Summary
from stepsight.session.ending import WindowDone
from stepsight.session.steps import Engine
from stepsight.system.messages import Warner
from stepsight.system.switches import disabled

_T = TypeVar("_T")


class Profiler:
    """Records the steps `skip` to `skip + count - 1` of a loop, and summarizes them.

    Args:
        skip: The window's first step, counted from zero. With None, windows open only on demand.
        count: The steps in a window.
        every: Start a window every so many steps. By default there is one window.
        out_dir: Each window gets a new folder under this one. By default, `stepsight-out`.
        trackers: "wandb", W&B runs, Lightning loggers, or objects with `log(summary, files)`. By default, those
            that the job already uses.
        tool: "torch", "nsys" or "ncu". The last two have to start the job, so this prints the command for that.
        upload_raw: Send the raw capture to the tracker too.
        launch_skip: Under ncu, the matching launches to pass over, from the window's start.
        launch_count: Under ncu, the launches to measure.
        kernel: Under ncu, a regular expression to find in the demangled names of the kernels to measure.
        slow_factor: Record a window when steps turn so many times slower than their recent median.
        cooldown_s: The least time between two such windows.
        max_disk_gb: Past this, the oldest raw captures in `out_dir` are removed. None keeps them all.
        live_interval_s: The time that each reading of the always-on counters covers. None turns them off.
        dcgm_url: A dcgm-exporter's page, for those counters on a GPU from before Hopper.
        prometheus: Serve metrics on loopback: on this port, or with True on 9464. Or give "HOST:PORT".
        ranks: The ranks to record: "all", a rank, a list, or text such as "0,4-7". Rank zero merges their windows,
            and logs the result. By default it records alone.
    """

    def __init__(
        self,
        skip: int | None = 20,
        count: int = 5,
        *,
        every: int | None = None,
        out_dir: str | os.PathLike[str] | None = None,
        trackers: Iterable[Any] | None = None,
        tool: str | None = None,
        upload_raw: bool = False,
        launch_skip: int | None = None,
        launch_count: int | None = None,
        kernel: str | None = None,
        slow_factor: float | None = None,
        cooldown_s: float = DEFAULTS.cooldown_s,
        max_disk_gb: float | None = DEFAULTS.max_disk_gb,
        live_interval_s: float | None = DEFAULTS.live_interval_s,
        dcgm_url: str | None = None,
        prometheus: bool | int | str | None = None,
        ranks: RanksOption = None,
    ) -> None:
        settings = front_end_settings(locals())
        self._engine: Engine | None = None
        if not disabled():
            with Warner().attempt("set up profiling"):
                self._engine = Engine(settings)
        self._body_began: float | None = None  # When `steps` last handed out a batch that has not come back.
        self._last_body_s = 0.0

    @property
    def summaries(self) -> list[Summary]:
        """The windows summarized so far: all of them, once the profiler has closed."""
        return [] if self._engine is None else self._engine.results.summaries

    def __enter__(self) -> Profiler:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._engine is not None:
            if error is None:
                self._leave_loop(self._engine)
            self._body_began = None
            self._engine.close(error)

    def close(self) -> None:
        """Close an open window and wait for its summary, as leaving the `with` block does."""
        self.__exit__(None, None, None)

    def arm(self) -> None:
        """Start a window at the next step. It can be called from any thread."""
        if self._engine is not None:
            self._engine.triggers.arm()

    def pause(self) -> None:
        """Leave the time until the next step, such as a validation pass, out of the window."""
        if self._engine is not None:
            self._engine.pause()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Mark one step. Inside another step it does nothing."""
        engine = self._engine
        if engine is None or engine.in_step:
            yield
            return
        engine.begin_step()
        try:
            yield
        except BaseException:
            engine.drop_step(ran=True)
            raise
        engine.end_step()

    def steps(self, batches: Iterable[_T]) -> Iterator[_T]:
        """Yield the batches. Each fetch, as the phase `data`, and the loop's body make one step."""
        engine = self._engine
        if engine is None:
            yield from batches
            return
        iterator = iter(batches)
        expected = -1
        with suppress(Exception):
            expected = operator.length_hint(iterator, -1)
        try:
            for fetched in itertools.count():
                if fetched != expected:  # Or else this fetch should find the end, and be no step.
                    engine.begin_step()
                    engine.set_phase("data")
                try:
                    batch = next(iterator)
                except BaseException as error:
                    engine.drop_step(ran=False)
                    engine.pause()
                    if isinstance(error, StopIteration):
                        return
                    raise
                if fetched == expected:
                    engine.begin_step()
                engine.set_phase(None)
                self._body_began = began = time.perf_counter()
                yield batch
                del batch  # Or two batches would be in memory during the next fetch.
                self._body_began, self._last_body_s = None, time.perf_counter() - began
                engine.end_step()
        finally:
            self._leave_loop(engine)

    def _leave_loop(self, engine: Engine) -> None:
        """A generator can't tell a `break` at the top of the body from one at its end, so the time spent decides."""
        began, self._body_began = self._body_began, None
        if began is None:
            return
        if time.perf_counter() - began >= self._last_body_s / 2:
            with suppress(WindowDone):  # Python may be closing the generator, where nothing can be raised.
                engine.end_step()
        engine.drop_step(ran=True)
        engine.pause()

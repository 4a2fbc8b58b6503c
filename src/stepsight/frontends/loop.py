"""`Profiler`: the front end for any loop."""

from __future__ import annotations

import itertools
import operator
import time
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from stepsight.config.options import Options
from stepsight.config.settings import make_settings
from stepsight.config.signatures import takes_options
from stepsight.frontends import auto
from stepsight.frontends.auto.driver import LoopDriver
from stepsight.frontends.batches import Batches
from stepsight.report.summary import Summary
from stepsight.session.ending import WindowDone
from stepsight.session.steps import StepDriver
from stepsight.system.messages import Warner
from stepsight.system.switches import disabled

_T = TypeVar("_T")
profilers: weakref.WeakSet[Profiler] = weakref.WeakSet()  # While a script has one, it marks its own steps.


class Profiler:
    """Records the steps `skip` to `skip + count - 1` of a loop, and summarizes them.

    It is a context manager, and takes the same options as the callbacks. Mark steps from one thread.

    Attributes:
        summaries: The windows summarized so far: all of them, once the profiler has closed.
    """

    @takes_options(Options)
    def __init__(self, options: Options) -> None:
        """Profiles a window of a loop's steps, and logs its summary."""
        settings = make_settings(options)
        self.summaries: list[Summary] = []
        self._driver: StepDriver | None = None
        if not disabled():
            with Warner().attempt("set up profiling"):
                auto.stand_down()
                self._driver = LoopDriver(settings, self.summaries)
                self._driver.session.launch.replies.reached("front-end")
        self._body_began: float | None = None  # When `steps` last handed out a batch that has not come back.
        self._last_body_s = 0.0
        profilers.add(self)

    def __enter__(self) -> Profiler:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._driver is not None:
            if error is None:
                self._leave_loop(self._driver)
            self._body_began = None
            self._driver.close(error)

    def close(self) -> None:
        """Close an open window and wait for its summary, as leaving the `with` block does."""
        self.__exit__(None, None, None)

    def arm(self) -> None:
        """Start a window at the next step. It can be called from any thread."""
        if self._driver is not None:
            self._driver.arm()

    def pause(self) -> None:
        """Leave the time until the next step, such as a validation pass, out of the window."""
        if self._driver is not None:
            self._driver.pause()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Mark one step. Inside another step it does nothing."""
        driver = self._driver
        if driver is None or driver.ranges.in_step:
            yield
            return
        driver.begin_next_step()
        try:
            yield
        except BaseException:
            driver.drop_step(ran=True)
            raise
        driver.end_step()

    def steps(self, batches: Iterable[_T]) -> Batches[_T]:
        """Yield the batches. Each fetch, as the phase `data`, and the loop's body make one step.

        The result has the `len()` of `batches`, if they have one.
        """
        return Batches(self._steps(batches), batches)

    def _steps(self, batches: Iterable[_T]) -> Generator[_T, None, None]:
        driver = self._driver
        if driver is None:
            yield from batches
            return
        driver.use_loader(batches)
        iterator = iter(batches)
        expected = -1
        with suppress(Exception):
            expected = operator.length_hint(iterator, -1)
        try:
            for fetched in itertools.count():
                if fetched != expected:  # Or else this fetch should find the end, and be no step.
                    driver.begin_next_step()
                    driver.set_phase("data")
                try:
                    batch = next(iterator)
                except BaseException as error:
                    driver.drop_step(ran=False)
                    driver.pause()
                    if isinstance(error, StopIteration):
                        return
                    raise
                if fetched == expected:
                    driver.begin_next_step()
                driver.set_phase(None)
                driver.count_batch(batch)
                self._body_began = began = time.perf_counter()
                yield batch
                del batch  # Or two batches would be in memory during the next fetch.
                self._body_began, self._last_body_s = None, time.perf_counter() - began
                driver.end_step()
        finally:
            self._leave_loop(driver)

    def _leave_loop(self, driver: StepDriver) -> None:
        """A generator can't tell a `break` at the top of the body from one at its end, so the time spent decides."""
        began, self._body_began = self._body_began, None
        if began is None:
            return
        if time.perf_counter() - began >= self._last_body_s / 2:
            with suppress(WindowDone):  # Python may be closing the generator, where nothing can be raised.
                driver.end_step()
        driver.drop_step(ran=True)
        driver.pause()

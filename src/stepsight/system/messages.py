"""What stepsight tells the user. It goes through the logger named "stepsight", to standard error.

The `warnings` module is avoided because `-W error` would turn a profiling fault into the job's exception.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stepsight.errors import describe
from stepsight.system.controls import without_controls
from stepsight.system.switches import debugging


class _StandardErrorHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time. It shows debug records only with STEPSIGHT_DEBUG=1."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.DEBUG or debugging():
            label = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
            write(without_controls(f"stepsight: {label}{self.format(record)}\n"))  # A traceback can hold them too.


_logger = logging.getLogger("stepsight")
_logger.addHandler(_StandardErrorHandler())
_logger.propagate = False  # A job that has set up logging would show everything twice.
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.DEBUG)
_failures = _logger.getChild("failures")


def _log(logger: logging.Logger, level: int, text: str, error: BaseException | None = None) -> None:
    logger.disabled = False  # Any library's call of `logging.config` turns off the loggers that it doesn't name.
    with suppress(Exception):  # The job's own handlers and filters can raise.
        logger.log(level, "%s", without_controls(text), exc_info=error)


def say(text: str) -> None:
    _log(_logger, logging.INFO, text)


def warn(text: str) -> None:
    _log(_logger, logging.WARNING, text)


def debug(text: str, error: BaseException | None = None) -> None:
    _log(_logger, logging.DEBUG, text, error)


def log_failure(action: str, error: BaseException) -> None:
    """Log the traceback of an exception that stepsight has caught and kept from the job."""
    _log(_failures, logging.DEBUG, f"could not {action}.", error)


@contextmanager
def attempt_quietly(action: str) -> Iterator[None]:
    """Keep a failure of the block away from the job, where it is not worth a warning."""
    try:
        yield
    except Exception as error:
        log_failure(action, error)


def write(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # The stream may be full, closed or None.
        sys.stderr.write(text)
        sys.stderr.flush()


class Warner:
    """Gives each kind of warning once."""

    def __init__(self, job_goes_on: bool = True) -> None:
        self._job_goes_on = job_goes_on
        self._given: set[str] = set()

    def warn(self, text: str, kind: str | None = None) -> None:
        if (kind or text) not in self._given:
            self._given.add(kind or text)
            warn(text)

    def failed(self, action: str, error: Exception) -> None:
        outcome = ", and the job goes on" if self._job_goes_on else ""
        self.warn(f"could not {action}{outcome}. {describe(error)}", kind=action)
        log_failure(action, error)

    @contextmanager
    def attempt(self, action: str) -> Iterator[None]:
        """Keep a failure of the block away from the job, and warn of it."""
        try:
            yield
        except Exception as error:
            self.failed(action, error)

"""A line now and then on standard error, while a long computation runs.

The lines go through the logger "mixedstate.progress". Raise its level to silence them.
"""

import logging
import sys
import time

_INTERVAL = 5.0
"""The seconds before the first line, and between lines."""


class _CurrentStandardError(logging.Handler):
    """Writes to `sys.stderr` as it is at the time, which a live display may replace."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


_logger = logging.getLogger("mixedstate.progress")
_logger.addHandler(_CurrentStandardError())
_logger.propagate = False
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


class Progress:
    """Reports on one task, but only once it has taken a while."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._began = time.monotonic()
        self._due = self._began + _INTERVAL

    def report(self, state: str) -> None:
        """Say how far the task has come, if a line is due."""
        now = time.monotonic()
        if now >= self._due:
            self._due = now + _INTERVAL
            _logger.info("%s: %s (%.0f s)", self._task, state, now - self._began)

"""What all intrinsics of one call share: whether it goes on, and which workers took part."""

import itertools
import threading
import time
from collections.abc import Callable

from fedexec.compiler import Cancellation
from fedexec.language._cohort import ClientId
from fedexec.language._errors import WorkerError

Missing = dict[str, list[ClientId] | None]
"""By worker's name. Clients that have no ids are None."""

_numbers = itertools.count(1)


class RepeatWithout(WorkerError):
    """A worker was left out too late for the call to go on. It must start again, without `absent_sites`."""


class Attendance:
    """Spans all attempts at a call."""

    def __init__(self) -> None:
        self.clock_started: float | None = None
        self.has_overtime = False
        self.missing: Missing = {}
        self.absent_sites: set[int] = set()
        self.warnings: list[str] = []

    def deadline(self, timeout: float) -> float:
        if self.clock_started is None:
            self.clock_started = time.monotonic()
        return self.clock_started + timeout * (2 if self.has_overtime else 1)


class CallState(Cancellation):
    """One attempt at a call."""

    def __init__(self, attendance: Attendance | None = None, only_aggregates: bool = False) -> None:
        super().__init__()
        self.only_aggregates = only_aggregates
        """Whether nothing else leaves the clients, so that `zero` can stand in for a missing worker."""
        self.number = next(_numbers)
        self.attendance = attendance or Attendance()
        self.answered: set[object] = set()
        """The workers whose results are part of this attempt."""
        self.lock = threading.Lock()
        self._on_end: list[Callable[[], object]] = []

    def on_end(self, callback: Callable[[], object]) -> None:
        with self.lock:
            self.raise_if_cancelled()
            self._on_end.append(callback)

    def end(self) -> None:
        """Stops whatever still runs for it."""
        with self.lock:
            self.cancel()
            callbacks, self._on_end = self._on_end, []
        for callback in callbacks:
            callback()

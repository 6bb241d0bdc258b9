"""How a computation finds its runtime, without importing one."""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, Protocol

from fedexec.language._cohort import Cohort
from fedexec.language._graph import Graph

Prepared = tuple[Graph, list[Any], Cohort | None]
"""A graph, its flattened arguments, and their clients."""


class Runner(Protocol):
    def execute(self, prepare: Callable[[Collection[int]], Prepared]) -> Any:
        """Runs a call, and returns its results. `prepare(sites)` leaves out the clients that those sites hold."""


entered_runners: ContextVar[tuple[Runner, ...]] = ContextVar("entered runtimes", default=())
"""Innermost last."""

_default: list[Callable[[], Runner]] = []


def set_default_runner(get: Callable[[], Runner]) -> None:
    _default[:] = [get]


def current_runner() -> Runner:
    entered = entered_runners.get()
    return entered[-1] if entered else _default[0]()

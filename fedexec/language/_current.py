"""How a computation finds its runtime, without importing one."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from fedexec.language._cohort import Cohort
from fedexec.language._graph import Graph


class Runner(Protocol):
    def execute(self, graph: Graph, arguments: list[Any], cohort: Cohort | None) -> Any:
        """Runs `graph` on flattened arguments, and returns its results."""


entered_runners: ContextVar[tuple[Runner, ...]] = ContextVar("entered runtimes", default=())
"""Innermost last."""

_default: list[Callable[[], Runner]] = []


def set_default_runner(get: Callable[[], Runner]) -> None:
    _default[:] = [get]


def current_runner() -> Runner:
    entered = entered_runners.get()
    return entered[-1] if entered else _default[0]()

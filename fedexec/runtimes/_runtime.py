"""`Runtime`: runs computations on a stack of executors, and owns that stack's lifetime."""

import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

from fedexec.compiler import compile_graph
from fedexec.executors import Executor
from fedexec.executors._protocol import close_all, stats_of
from fedexec.language._cohort import Cohort
from fedexec.language._current import entered_runners
from fedexec.language._errors import ExecutionError, misuse, user_source
from fedexec.language._graph import Graph
from fedexec.language._settings import interpreting
from fedexec.runtimes._call import Call

Result = TypeVar("Result")


class Runtime:
    """Runs computations on `executor`. It ends at `close()`, or on leaving its outermost `with`.

    With `eager`, nothing is fused, and local functions are called in Python on real values.
    """

    def __init__(self, executor: Executor, *, eager: bool = False) -> None:
        if not isinstance(executor, Executor):
            raise misuse(
                f"fx.Runtime needs an executor, but got a {type(executor).__name__}",
                "Pass one from fx.executors, or use fx.local() or fx.compose([...]).",
            )
        self.executor, self.eager = executor, eager
        self._lock = threading.Lock()
        self._calls: set[Call] = set()
        self._depth = 0
        self._closed = False

    def run(self, computation: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Calls `computation`, or any function that calls computations, on this runtime. Thread-safe."""
        token = entered_runners.set((self,))
        try:
            return computation(*args, **kwargs)
        finally:
            entered_runners.reset(token)

    def stats(self) -> dict[str, int]:
        """`live_ids`, `compilations`, `round_trips`, `bytes_sent` and `bytes_received`, over the whole stack."""
        return stats_of(self.executor)

    def close(self) -> None:
        """Cancels the calls that are under way, and ends the executors."""
        with self._lock:
            self._closed = True
            for call in self._calls:
                call.cancellation.cancel()
        close_all(self.executor)

    def execute(self, graph: Graph, arguments: list[Any], cohort: Cohort | None) -> Any:
        call = Call(self.executor, graph, compile_graph(graph, eager=self.eager or interpreting()), arguments, cohort)
        with self._lock:
            self._require_open()
            self._calls.add(call)
        try:
            return call.run()
        finally:
            with self._lock:
                self._calls.discard(call)

    def __enter__(self) -> Self:
        with self._lock:
            self._require_open()
            self._depth += 1
        entered_runners.set((*entered_runners.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        entered = entered_runners.get()
        if self in entered:
            innermost = len(entered) - 1 - entered[::-1].index(self)
            entered_runners.set(entered[:innermost] + entered[innermost + 1 :])
        with self._lock:
            self._depth -= 1
            is_outermost = self._depth == 0
        if is_outermost:
            self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise ExecutionError(
                f"This runtime is closed ({user_source()}).\nA runtime ends on leaving its `with`. Build a new one."
            )

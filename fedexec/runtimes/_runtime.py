"""`Runtime`: runs computations on a stack of executors, and owns that stack's lifetime."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

from fedexec.compiler import compile_graph
from fedexec.data._dataset import FederatedDataset
from fedexec.data._pinned_dataset import PinnedDataset
from fedexec.executors import Executor
from fedexec.executors._call_state import Attendance, CallState, Missing, RepeatWithout
from fedexec.executors._protocol import close_all, holdings_of, stats_of
from fedexec.language._current import Prepared, entered_runners
from fedexec.language._errors import ExecutionError, WorkerWarning, misuse, user_source, warn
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
        self._calls: set[CallState] = set()
        self._last_call = threading.local()
        self._depth = 0
        self._closed = False

    def run(self, computation: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Calls `computation`, or any function that calls computations, on this runtime. Thread-safe."""
        token = entered_runners.set((self,))
        try:
            return computation(*args, **kwargs)
        finally:
            entered_runners.reset(token)

    def dataset(self, name: str) -> FederatedDataset:
        """The dataset that the workers hold as `name`. Its rows stay with them."""

        def attempt(attendance: Attendance) -> FederatedDataset:
            with self._running(CallState(attendance, only_aggregates=True)) as state:
                return PinnedDataset(name, holdings_of(self.executor, str(name), state))

        return self._attended(attempt)

    @property
    def missing(self) -> Missing:
        """The workers that this thread's last call left out under `quorum`, each with the ids of its clients."""
        return getattr(self._last_call, "missing", {})

    def stats(self) -> dict[str, int]:
        """`live_ids`, `compilations`, `round_trips`, `bytes_sent` and `bytes_received`, over the whole stack."""
        return stats_of(self.executor)

    def close(self) -> None:
        """Cancels the calls that are under way, and ends the executors."""
        with self._lock:
            self._closed = True
            for call in self._calls:
                call.cancel()
        close_all(self.executor)

    def execute(self, prepare: Callable[[Collection[int]], Prepared]) -> Any:
        def attempt(attendance: Attendance) -> Any:
            prepared = prepare(attendance.absent_sites)
            plan = compile_graph(prepared[0], eager=self.eager or interpreting())
            with self._running(CallState(attendance, plan.only_aggregates)) as state:
                return Call(self.executor, state, plan, *prepared).run()

        return self._attended(attempt)

    def _attended(self, attempt: Callable[[Attendance], Result]) -> Result:
        attendance = Attendance()
        self._last_call.missing = attendance.missing
        while True:
            with suppress(RepeatWithout):
                result = attempt(attendance)
                break
        for message in dict.fromkeys(attendance.warnings):
            warn(message, WorkerWarning)
        return result

    @contextmanager
    def _running(self, state: CallState) -> Iterator[CallState]:
        with self._lock:
            self._require_open()
            self._calls.add(state)
        try:
            yield state
        finally:
            state.end()
            with self._lock:
                self._calls.discard(state)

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
